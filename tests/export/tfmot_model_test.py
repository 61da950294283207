"""A model that tfmot clustered and stripped goes through every exporter."""

import json

import keras
import numpy as np
import tensorflow as tf

import weightbook as wb
from tests import helpers
from tests.export import runtimes

_STRIP_WITH_TFMOT = """
import numpy as np, tensorflow_model_optimization as tfmot, tf_keras as keras
keras.utils.set_random_seed(0)
layers = keras.layers
stack = layers.Conv2D(16, 3, name="conv"), layers.Flatten(), layers.Dense(20, name="dense")
model = keras.Sequential([keras.Input((6, 6, 16)), *stack])
api = tfmot.clustering.keras
stripped = api.strip_clustering(api.cluster_weights(model, 8, cluster_per_channel=True))
stripped.save("tfmot.h5")
x = np.random.default_rng(0).normal(size=(3, 6, 6, 16)).astype("float32")
np.savez("data.npz", x=x, y=stripped(x))
"""


class TfmotModelTest(helpers.TestCase):
    def test_its_codebooks_are_found_and_exported(self):
        directory = helpers.temp_dir(self)
        helpers.python("-c", _STRIP_WITH_TFMOT, cwd=directory)
        x, y = np.load(directory / "data.npz").values()
        result = helpers.weightbook("inspect", "tfmot.h5", "--json", cwd=directory)
        rows = json.loads(result.stdout)["weights"]
        found = {row["key"]: (row["codebooks"], row["clusters"]) for row in rows if row["clusters"]}
        self.assertEqual(found, {"conv/kernel": (16, 8), "dense/kernel": (1, 8)})

        model, restored = (keras.saving.load_model(directory / "tfmot.h5") for _ in range(2))
        restored.set_weights([0 * w for w in model.get_weights()])
        wb.export.restore_checkpoint(restored, wb.export.save_checkpoint(model, directory / "c"))
        wb.export.save_packed(model, directory / "packed")
        wb.export.save_saved_model(model, directory / "saved")
        wb.export.save_litert(model, directory / "litert")
        served = tf.saved_model.load(str(directory / "saved"))
        trainable = wb.export.load_packed(directory / "packed", clustered=True)
        self.assertEqual(list(wb.clustering.codebooks(trainable)), list(found))
        for outputs in restored(x), trainable(x), served.serve(x):
            self.assertAllClose(outputs, y, atol=1e-5)
        self.assertAllClose(runtimes.run_litert(directory / "litert", x)[0], y, atol=1e-5)
        self.assertLess((directory / "litert").stat().st_size, 4 * model.count_params() / 2)


if __name__ == "__main__":
    tf.test.main()
