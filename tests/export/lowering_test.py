"""Each pass that rebuilds a model's trace. No converter runs: a stand-in is its weight's values."""

import collections
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers, ops

import weightbook as wb
from tests import helpers
from tests.codebooks.examples import KINDS, random_codebook, reference_values
from tests.helpers import normal, sequential
from weightbook.export._lowering import evaluator, program
from weightbook.export._lowering.stand_ins import Role
from weightbook.export._runtime import matrices
from weightbook.export._runtime.exported_model import ExportedModel


class Custom(keras.Layer):
    """Computes `function(x, kernel)`."""

    def __init__(self, shape, function):
        super().__init__(name="custom")
        self.function, self.kernel = function, self.add_weight(shape, name="kernel")

    def call(self, x):
        return self.function(x, tf.convert_to_tensor(self.kernel))


def with_weights(model):
    for i, variable in enumerate(model.weights):
        values = normal(*variable.shape, seed=i)
        variable.assign(1 + np.abs(values) if "variance" in variable.name else values / 3)
    return model


def clustered(shape, *stack, **options):
    return wb.cluster_weights(with_weights(sequential(shape, *stack, **options)), 4, in_place=True)


class PassTestCase(helpers.TestCase):
    def lower(self, model, *batches, unrolls=False, patches=False, multiple=1):
        """Compares the new graph with Keras, and returns its uses and the types of its ops."""
        preferences = evaluator.Preferences(
            unrolls_loops=unrolls,
            sizes_lists=True,
            has_recurrent_ops=False,
            updates_slices=False,
            takes_patches=lambda use: patches,
            row_multiple=lambda use: multiple,
        )

        def values(self, use):
            self.uses.append(use)
            return tf.constant(use.matrix.values().reshape(use.shape))

        with (
            mock.patch.object(evaluator.Evaluator, "stand_in", values),
            mock.patch.object(tf.saved_model, "save") as save,
        ):
            lowered = program.lower(ExportedModel.of(model, "test", contents={}), preferences, "")
        (function,) = save.call_args.args[2].values()
        found = {op.type for op in evaluator._needed(function.graph)}
        for x in batches:
            # Without oneDNN, only XLA has a depthwise convolution with dilations.
            (y,) = tf.function(function, jit_compile="DepthwiseConv2dNative" in found)(x).values()
            self.assertAllClose(y, model(x), atol=1e-4, rtol=1e-4)
        return lowered.uses, found


@helpers.quick
class BasicsTest(PassTestCase):
    def test_a_weight_is_followed_into_a_compiled_function(self):
        times = tf.function(lambda x, w: x @ tf.stop_gradient(w)[:], jit_compile=True)
        (use,), found = self.lower(clustered((5,), Custom((5, 3), times)), normal(2, 5))
        self.assertEqual((use.matrix.key, use.role), ("custom/kernel", Role.PRODUCT))
        self.assertNotIn("PartitionedCall", found)


@helpers.quick
class ViewsTest(PassTestCase):
    def test_parts_of_a_weight_keep_their_codebook(self):
        def parts(x, w):
            left, right = tf.split(w, 2, 1)
            return x @ left + x @ tf.transpose(tf.reshape(right, [4, 5])) + x @ w[:, 1::2]

        uses, _ = self.lower(clustered((5,), Custom((5, 8), parts)), normal(2, 5))
        found = [(use.role, use.shape, use.matrix.content.spec.clusters) for use in uses]
        self.assertEqual(found, [(Role.PRODUCT, (4, 5), 4)] * 3)

    @parameterized.parameters(*KINDS)
    def test_any_order_of_axes_is_right_or_has_no_codebook(self, kind):
        rng, kept = np.random.default_rng(0), 0
        for seed in range(40):
            book = random_codebook(kind, seed, ["float32"])
            order, cut = rng.permutation(book.indices.ndim), rng.integers(book.indices.ndim + 1)

            def arrange(array, order=order, cut=cut):
                moved = array.transpose(order)[::-1]
                return moved.reshape(np.prod(moved.shape[:cut], dtype=int), -1)

            if (content := matrices.rearranged(book, arrange)) is not None:
                self.assertAllClose(content.dense(), arrange(reference_values(book)))
                kept += 1
        self.assertGreaterEqual(kept, 5)


@helpers.quick
class ProductsTest(PassTestCase):
    @parameterized.parameters(
        ("abc,cde->abde", (4, 2, 3), (6, 4)),
        ("abc,bcd->ad", (3, 4, 5), (5, 12)),
        ("abc,dc->adb", (5, 4), (5, 4)),
        ("...c,cd->...d", (4, 2), (2, 4)),
    )
    def test_an_einsum_is_a_product_with_a_matrix(self, equation, shape, matrix):
        layer = Custom(shape, lambda x, w: tf.einsum(equation, x, w))
        (use,), found = self.lower(clustered((3, 4), layer), normal(2, 3, 4))
        self.assertEqual((use.role, use.shape), (Role.PRODUCT, matrix))
        self.assertNotIn("Einsum", found)

    def test_a_grids_rows_are_padded_for_products_and_lookups(self):
        model = sequential((None,), layers.Embedding(50, 21), layers.Dense(7), dtype="int32")
        small = wb.compress(with_weights(model), bits=4, runtime="litert")
        uses, _ = self.lower(small, np.int32([[3, 49, 0]]), multiple=16)
        found = [(use.role, use.shape) for use in uses]
        self.assertEqual(found, [(Role.LOOKUP, (50, 32)), (Role.PRODUCT, (7, 32))])


@helpers.quick
class TensordotsTest(PassTestCase):
    @parameterized.parameters(3, None)
    def test_a_dense_layer_of_sequences_reshapes_nothing(self, length):
        model = clustered((length, 4), layers.Dense(5, "relu"), layers.Dense(2))
        _, found = self.lower(model, normal(2, 3, 4))
        self.assertNoCommonElements(found, ["Reshape", "Shape"])

    def test_another_shape_afterwards_is_kept(self):
        def swapped(x, w):
            sizes = tf.concat([tf.gather(tf.shape(x), [1, 0]), [5]], 0)
            return tf.reshape(tf.reshape(x, [-1, 4]) @ w, sizes)

        self.lower(clustered((None, 4), Custom((4, 5), swapped)), normal(2, 3, 4))


@helpers.quick
class ConvolutionsTest(PassTestCase):
    def test_each_kind_has_its_role_and_its_filters_first(self):
        stack = layers.Conv2D(6, (3, 2), groups=2), layers.DepthwiseConv2D(2, depth_multiplier=2)
        stack += layers.Conv2D(12, 2, groups=12), layers.Conv2DTranspose(5, 3, 2)
        uses, _ = self.lower(clustered((7, 7, 4), *stack), normal(2, 7, 7, 4))
        roles = Role.CONVOLUTION, Role.DEPTHWISE, Role.DEPTHWISE, Role.TRANSPOSED
        shapes = (6, 3, 2, 2), (12, 2, 2, 1), (12, 2, 2, 1), (5, 3, 3, 12)
        self.assertEqual(
            [(use.role, use.shape) for use in uses], [*zip(roles, shapes, strict=True)]
        )


@helpers.quick
class PatchesTest(PassTestCase):
    def test_any_window_over_any_image(self):
        rng, stack = np.random.default_rng(0), []
        for padding in "same", "valid", "same", "same":
            size, strides = rng.integers(1, (4, 3), (2, 2)).T.tolist()
            stack.append(layers.Conv2D(3, size, strides, padding))
        batches = normal(1, 19, 24, 2), normal(2, 22, 21, 2)
        uses, found = self.lower(clustered((None, None, 2), *stack), *batches, patches=True)
        self.assertEqual([use.role for use in uses], [Role.PRODUCT] * 4)
        self.assertNotIn("Conv2D", found)


@helpers.quick
class DilationsTest(PassTestCase):
    @parameterized.parameters(11, None)
    def test_no_shuffling_is_left(self, length):
        stack = [
            layers.Conv1D(4, 3, 1, way, dilation_rate=2) for way in ("same", "causal", "valid")
        ]
        stack += [layers.Reshape((-1, 2, 2)), layers.DepthwiseConv2D(3, 1, "same", dilation_rate=3)]
        uses, found = self.lower(clustered((length, 3), *stack), normal(2, 11, 3))
        self.assertEqual([use.role for use in uses], [Role.CONVOLUTION] * 3 + [Role.DEPTHWISE])
        self.assertNotIn("SpaceToBatchND", found)


@helpers.quick
class FoldingTest(PassTestCase):
    @parameterized.parameters(None, 8, 4)
    def test_a_batch_norm_of_both_signs_goes_into_the_weight_and_the_bias(self, bits):
        stack = layers.Conv1D(9, 3), layers.BatchNormalization(), layers.Rescaling(-3, 1)
        model = with_weights(sequential((6, 5), *stack))
        small = (
            wb.compress(model, bits=bits, runtime="litert")
            if bits
            else wb.cluster_weights(model, 4)
        )
        (use,), found = self.lower(small, normal(2, 6, 5))
        self.assertNoCommonElements(found, ["Mul", "AddV2"])
        self.assertEqual(use.matrix.content.bits, bits or 2)
        if bits:
            self.assertGreater(use.matrix.scales.min(), 0)

    def test_a_result_that_another_op_reads_is_computed_once(self):
        layer = Custom((5, 5), lambda x, w: (y := x @ w) * 2 + tf.sin(y))
        self.assertLen(self.lower(clustered((5,), layer), normal(2, 5))[0], 1)


@helpers.quick
class ControlFlowTest(PassTestCase):
    def test_weights_stay_known_in_branches(self):
        def choose(x, w):
            return tf.cond(tf.reduce_sum(x) > 0, lambda: x @ w, lambda: x @ tf.transpose(w))

        x = normal(2, 5)
        uses, _ = self.lower(clustered((5,), Custom((5, 5), choose)), x, -x)
        self.assertEqual([use.role for use in uses], [Role.PRODUCT] * 2)


@helpers.quick
class ListsTest(PassTestCase):
    @parameterized.parameters(False, True)
    def test_a_recurrent_layer_in_a_loop_or_unrolled(self, unrolls):
        model = clustered((3, 4), layers.SimpleRNN(5, return_sequences=True, go_backwards=True))
        uses, found = self.lower(model, normal(2, 3, 4), unrolls=unrolls)
        self.assertEqual({use.role for use in uses}, {Role.PRODUCT})
        self.assertEqual(any("While" in op or "TensorList" in op for op in found), not unrolls)


@helpers.quick
class TimeStepsTest(PassTestCase):
    def test_the_inner_layer_is_traced_once_for_any_length(self):
        model = clustered((None, 4), layers.TimeDistributed(layers.Dense(3)))
        uses, found = self.lower(model, normal(2, 5, 4), normal(3, 1, 4))
        self.assertLen(uses, 1)
        self.assertFalse(any("While" in op for op in found))


@helpers.quick
class PlainOpsTest(PassTestCase):
    def test_argmax_reads_no_bits(self):
        model = clustered((5,), Custom((5, 7), lambda x, w: ops.argmax(x @ w, -1)))
        self.assertNotIn("Bitcast", self.lower(model, normal(9, 5))[1])

    @parameterized.parameters(
        [np.s_[None, None, :, :]], [np.s_[:, None, ..., None]], [np.s_[..., None, :, None]]
    )
    def test_new_axes_are_no_slices(self, *index):
        model = clustered((None, 5), Custom((5, 7), lambda x, w: (x @ w)[index[0]]))
        self.assertNotIn("StridedSlice", self.lower(model, normal(2, 3, 5))[1])

    @parameterized.parameters(0, 2, 5)
    def test_a_slice_is_updated_and_a_late_start_is_moved_back(self, start):
        def updated(x, w):
            return ops.slice_update(x @ w, [0, start, 1], -x[:, :2, :3])

        _, found = self.lower(clustered((6, 5), Custom((5, 7), updated)), normal(2, 6, 5))
        self.assertNotIn("XlaDynamicUpdateSlice", found)

    def test_rounding_to_other_than_256_values(self):
        def rounded(x, w):
            low, high = tf.constant(-0.7), tf.constant(1.3)
            return tf.quantization.fake_quant_with_min_max_vars(x @ w, low, high, 4, True)

        _, found = self.lower(clustered((5,), Custom((5, 7), rounded)), normal(9, 5))
        self.assertNotIn("FakeQuantWithMinMaxVars", found)


@helpers.quick
class PlacesTest(PassTestCase):
    def test_each_use_knows_its_layer_in_nested_models(self):
        inner = keras.Sequential([layers.Dense(4, name="a"), layers.Dense(4, name="b")], name="in")
        uses, _ = self.lower(clustered((4,), inner, layers.Dense(2, name="c")), normal(2, 4))
        places = collections.Counter(use.place for use in uses)
        self.assertEqual(places, {"in/a": 1, "in/b": 1, "c": 1})


if __name__ == "__main__":
    tf.test.main()
