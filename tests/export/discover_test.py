"""Finding the codebooks of a stripped model."""

import json

import keras
import numpy as np
import tensorflow as tf

import weightbook as wb
from tests import helpers
from tests.export import runtimes
from weightbook._codebooks import discovery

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


class DiscoverTest(helpers.TestCase):
    def test_any_codebook_is_found_bit_for_bit(self):
        rng = np.random.default_rng(0)
        for _ in range(40):
            shape = tuple(rng.integers(10, 70, 3))
            axis = [None, (0,), (1,), (2,)][rng.integers(4)]
            k, dtype = rng.integers(2, 9), rng.choice(["f2", "f4", "f8"])
            centroids = rng.normal(size=[*(shape[a] for a in axis or ()), k]).astype(dtype)
            centroids.flat[:2] = [[0.0, -0.0], [np.nan, np.inf], [1, 1]][rng.integers(3)]
            source = wb.clustering.Codebook(centroids, rng.integers(k, size=shape), axis)
            found = discovery.find_codebook(source.dense(), [(0,), (1,), (2,)])
            self.assertEqual(found.dense().tobytes(), source.dense().tobytes())
            self.assertLessEqual(found.nbytes, source.nbytes)

    def test_ordinary_weights_have_none(self):
        for dtype in "f2", "f4":
            values = helpers.normal(900, 900).astype(dtype)
            self.assertIsNone(discovery.find_codebook(values, [(0,), (1,)]))

    def test_a_model_that_tfmot_stripped(self):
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
