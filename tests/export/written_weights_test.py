"""A weight that a layer writes during a call stays a variable in an exported model."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import weightbook as wb
from tests import helpers
from tests.export import runtimes

X = helpers.normal(4, 6)


class Masked(layers.Dense):
    def call(self, x):
        self.kernel.assign(self.kernel * np.tri(6, dtype="float32"))
        return super().call(x)


class Drifting(layers.Dense):
    def call(self, x):
        self.bias.assign_add(keras.ops.ones(6))
        return super().call(x)


def clustered(cls, **options):
    source = helpers.sequential((6,), cls(6, name="writes"), layers.Dense(3))
    return wb.cluster_weights(source, 4, **options)


class WrittenWeightsTest(helpers.TestCase):
    def served(self, model):
        wb.export.save_saved_model(model, path := str(helpers.temp_dir(self) / "saved"))
        runtimes.assert_saved_model_compressed(self, path)
        return tf.saved_model.load(path)

    def test_a_masked_kernel_that_is_left_unclustered(self):
        model = clustered(Masked, overrides={"writes/kernel": None})
        served = self.served(model)
        with helpers.packing_everything():
            wb.export.save_litert(model, path := helpers.temp_dir(self) / "model.tflite")
        runtimes.assert_compressed(self, path, wb.clustering.codebooks(model))
        self.assertAllClose(served.serve(X), model(X))
        self.assertAllClose(runtimes.run_litert(path, X)[0], model(X), atol=1e-5)

    def test_a_bias_that_each_call_changes(self):
        model = clustered(Drifting)
        served = self.served(model)
        self.assertAllClose([served.serve(X) for _ in range(3)], [model(X) for _ in range(3)])


if __name__ == "__main__":
    tf.test.main()
