"""The wrapper works with any transform, and transforms stack."""

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

import weightbook as wb
from tests import helpers
from tests.helpers import normal, sequential
from weightbook import _codebooks, _model, _transforms, _wrappers
from weightbook._transforms import substitution


class Gain(_transforms.Transform):
    """Multiplies a weight by a trained number, and counts its updates."""

    stage = _transforms.Stage.QUANTIZED

    def __init__(self, source):
        super().__init__(source)
        self.gain = keras.Variable(2.0)
        self.updates = keras.Variable(0.0, trainable=False)

    def state(self):
        return {"gain": self.gain, "updates": self.updates}

    def apply(self, inputs, rows, training):
        if training:
            self.updates.assign_add(1.0)
        return _transforms.Masked(inputs.values * self.gain, inputs.mask)


class WithGain(_wrappers.Wrapper):
    _stage = Gain.stage

    def __init__(self, layer):
        self._wrap(layer, None, None)

    def _create_transforms(self):
        weights = _model.weights(self.layer)
        chosen = _model.select(weights, _model.classify).chosen
        return [
            Gain(weight.transform or substitution.Latent(weight))
            for weight in weights
            if weight.key in chosen
        ]


def pruned(kind):
    """A model whose outputs are its one weight, a third of which is zero, and its inputs."""
    if kind == "dense":
        model, x = sequential((9,), layers.Dense(6, use_bias=False)), np.eye(9, dtype="float32")
    else:
        model, x = sequential((), layers.Embedding(9, 6), dtype="int32"), np.arange(9)
    model.weights[0].assign(normal(9, 6) * (np.arange(54).reshape(9, 6) % 3 > 0))
    return model, x


@helpers.quick
class StackTest(helpers.TestCase):
    def test_a_transform_alone(self):
        model, x = pruned("dense")
        latent = model.weights[0].numpy()
        wrapper = WithGain(model)
        self.assertAllClose(wrapper(x), 2 * latent)
        self.assertAllEqual(model.weights[0], latent)
        self.assertAllClose(_wrappers.transforms_of(wrapper)[0].describe(), 2 * latent)
        self.assertAllClose(_wrappers.strip(wrapper).weights[0], 2 * latent)

    @parameterized.parameters("dense", "embedding")
    def test_a_mask_then_clusters_then_a_gain(self, kind):
        model, x = pruned(kind)
        is_zero = model.weights[0].numpy() == 0
        clustered = wb.cluster_weights(model, 4, preserve_sparsity=True)
        (book,) = wb.clustering.codebooks(clustered).values()
        stacked = WithGain(clustered)
        self.assertAllClose(stacked(x), 2 * book.dense())

        (latent,) = helpers.by_key(stacked).values()
        (centroids,) = helpers.named(stacked, "centroids")
        with tf.GradientTape() as tape:
            total = tf.reduce_sum(stacked(x))
        gradients = tape.gradient(total, [latent, centroids, stacked.gain_0])
        self.assertAllClose(tf.convert_to_tensor(gradients[0]), 2.0 * ~is_zero)
        self.assertAllClose(gradients[1], 2 * np.bincount(book.indices.ravel())[1:])
        self.assertAllClose(gradients[2], book.dense().sum())

        stripped = _wrappers.strip(stacked)
        self.assertEmpty(_wrappers.wrappers(stripped))
        self.assertAllClose(stripped.weights[0], 2 * book.dense())

    @parameterized.parameters("dense", "embedding")
    def test_a_training_call_updates_every_transform_once(self, kind):
        model, x = pruned(kind)
        clustered = wb.cluster_weights(model, 4, overrides={"*": {"preserve_sparsity": False}})
        stacked, (indices,) = WithGain(clustered), helpers.named(clustered, "indices")
        expected = indices.numpy()
        indices.assign(np.zeros_like(expected))
        stacked(x)
        self.assertEqual((stacked.updates_0.numpy(), indices.numpy().any()), (0, False))
        stacked(x, training=True)
        self.assertEqual(stacked.updates_0.numpy(), 1)
        self.assertAllEqual(indices.numpy().view("uint8")[:54], expected.view("uint8")[:54])


@helpers.quick
class FastPathTest(helpers.TestCase):
    @parameterized.product(
        kind=["dense", "embedding"], granularity=["tensor", "channel", "group", "mixed"]
    )
    def test_a_call_computes_with_what_decode_gives(self, kind, granularity):
        model, x = pruned(kind)
        model.weights[0].assign(normal(9, 6))
        overrides = {"*": {"bits": 2, "granularity": granularity}}
        clustered = wb.compress(model, bits=2, overrides=overrides)
        helpers.train(clustered, x, 2)
        (book,) = wb.clustering.codebooks(clustered).values()
        self.assertEqual(book.spec.is_plain, granularity in ("tensor", "channel"))
        expected = _codebooks.decode(book.spec, book.arrays, _codebooks.NUMPY)
        self.assertAllClose(clustered(x), expected, atol=1e-6)


if __name__ == "__main__":
    tf.test.main()
