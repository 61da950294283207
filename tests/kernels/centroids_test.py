"""The functions on centroids, on the XLA path, against NumPy."""

import numpy as np
import tensorflow as tf
from absl.testing import parameterized

from tests import helpers
from weightbook import kernels
from weightbook._base import flags, packing
from weightbook.kernels import _index_words
from weightbook.kernels._selfcheck import on_tensorflow, problems


def broadcastable(centroids, values, axis):
    """The centroids, shaped to broadcast against `values[..., None]`."""
    if axis is None:
        return centroids
    axes = [a % values.ndim for a in np.atleast_1d(axis)]
    return centroids.reshape([n if a in axes else 1 for a, n in enumerate(values.shape)] + [-1])


def reference_indices(values, centroids, axis=None):
    centroids = broadcastable(centroids, values, axis).astype(np.float64)
    values = values.astype(np.float64)
    best, least = np.zeros(values.shape, int), np.full(values.shape, np.inf)
    for j in range(centroids.shape[-1]):
        distance = np.abs(values - centroids[..., j])
        best, least = np.where(distance < least, j, best), np.fmin(distance, least)
    return best


def reference_gather(indices, centroids, axis):
    table = broadcastable(centroids, indices, axis)
    table = np.broadcast_to(table, indices.shape + table.shape[-1:])
    return np.take_along_axis(table, indices[..., None], -1)[..., 0]


def problem(shape, k, axis, seed=0):
    rng = np.random.default_rng(seed)
    channels = [] if axis is None else [int(np.prod(np.take(shape, axis)))]
    return rng.normal(size=shape).astype("f4"), rng.normal(size=[*channels, k]).astype("f4")


# Sizes on both sides of each threshold, so that every search runs.
LAYOUTS = (
    ("one_centroid", (5,), 1, None),
    ("scalar", (), 3, None),
    ("small", (7, 9), 5, None),
    ("small_channels", (7, 9, 3), 4, 1),
    ("two_channel_axes", (3, 3, 4, 2), 4, (-2, -1)),
    ("one_channel", (6, 1), 4, -1),
    ("wide_indices", (900,), 300, None),
    ("select", (129, 131), 16, None),
    ("select_last_axis", (129, 131), 16, -1),
    ("select_first_axis", (129, 131), 16, 0),
    ("select_middle_axis", (33, 17, 31), 7, 1),
    ("bisect", (129, 131), 100, None),
    ("bisect_last_axis", (129, 131), 40, -1),
    ("cells", (600, 500), 64, None),
    ("blocks_of_rows", (600, 500), 3, -1),
    ("blocks_of_channels", (600, 500), 3, 0),
    ("blocks_of_one_channel", (3, 140_000), 3, 0),
)
SEARCHES = (
    ("small", 500, 12),
    ("select", 20_000, 12),
    ("bisect", 20_000, 64),
    ("cells", 300_000, 64),
)


class NearestCentroidTest(tf.test.TestCase, parameterized.TestCase):
    @parameterized.named_parameters(*LAYOUTS)
    def test_equals_argmin(self, shape, k, axis):
        values, centroids = problem(shape, k, axis)
        indices, snapped = kernels.snap_to_centroids(values, centroids, axis)
        expected = reference_indices(values, centroids, axis)
        self.assertEqual(indices.dtype, tf.uint8 if k <= 256 else tf.uint16)
        self.assertAllEqual(indices, expected)
        self.assertAllEqual(snapped, reference_gather(expected, centroids, axis))
        with flags.uncompiled():
            self.assertAllEqual(kernels.nearest_centroid(values, centroids, axis), expected)

    @parameterized.parameters(1, 2, 3, 5, 6, 11, 17, 31, 32)
    def test_the_search_by_selects_with_any_number_of_centroids(self, k):
        values, centroids = problem((20_000,), k, None, seed=k)
        self.assertAllEqual(
            kernels.nearest_centroid(values * 3, centroids),
            reference_indices(values * 3, centroids),
        )

    @parameterized.named_parameters(*SEARCHES)
    def test_ties_and_repeated_centroids_go_to_the_lowest_index(self, size, k):
        for seed in range(5):
            rng = np.random.default_rng(seed)
            centroids = (rng.integers(-k, k, k) / 2).astype("f4")
            centroids[rng.choice(k, 2, replace=False)] = 0.0, -0.0
            values = (rng.integers(-3 * k, 3 * k, size) / 4).astype("f4")
            values[0] = -0.0
            self.assertAllEqual(
                kernels.nearest_centroid(values, centroids), reference_indices(values, centroids)
            )

    @parameterized.named_parameters(*SEARCHES)
    def test_values_beside_the_midpoints(self, size, k):
        for seed, scale in enumerate([1.0, 1e-20, 1e20, 1e-3]):
            centroids = problem((), k, None, seed)[1] * np.float32(scale)
            if scale == 1e-3:  # Crowds the rest into one cell.
                centroids[0] = 1e4
            ordered = np.sort(centroids).astype("f8")
            middle = ((ordered[1:] + ordered[:-1]) / 2).astype("f4")
            near = [middle, np.nextafter(middle, np.inf), np.nextafter(middle, -np.inf)]
            values = np.resize(np.concatenate(near), size)
            self.assertAllEqual(
                kernels.nearest_centroid(values, centroids), reference_indices(values, centroids)
            )

    @parameterized.named_parameters(*SEARCHES)
    @helpers.quick
    def test_nan_and_infinity(self, size, k):
        values, centroids = problem((size,), k, None)
        centroids[1] = np.nan
        values[:3] = np.nan, -np.inf, np.inf
        expected = reference_indices(values, centroids)
        expected[:3] = np.nanargmin(centroids), np.nanargmin(centroids), np.nanargmax(centroids)
        self.assertAllEqual(kernels.nearest_centroid(values, centroids), expected)

    @parameterized.product(dtype=[tf.float16, tf.bfloat16, tf.float64], size=[300, 20_000])
    def test_other_types(self, dtype, size):
        values, centroids = (x.astype(dtype.as_numpy_dtype) for x in problem((size,), 9, None))
        indices, snapped = kernels.snap_to_centroids(values, centroids)
        self.assertAllEqual(indices, reference_indices(values, centroids))
        self.assertEqual(snapped.dtype, dtype)

    @parameterized.parameters((None,), (-1,))
    @helpers.quick
    def test_unknown_and_empty_batch(self, axis):
        values, centroids = problem((6, 4), 5, axis)
        snap = tf.function(
            lambda x: kernels.snap_to_centroids(x, centroids, axis),
            input_signature=[tf.TensorSpec([None, 4])],
        )
        self.assertAllEqual(snap(values)[0], reference_indices(values, centroids, axis))
        self.assertEqual(snap(values[:0])[1].shape, (0, 4))
        self.assertEqual(kernels.nearest_centroid(values[:0], centroids, axis).shape, (0, 4))

    def test_inside_a_compiled_function(self):
        values, centroids = problem((600, 500), 64, None)
        nearest = tf.function(kernels.nearest_centroid, jit_compile=True)
        self.assertAllEqual(
            nearest(tf.constant(values), tf.constant(centroids)),
            reference_indices(values, centroids),
        )

    @parameterized.parameters(
        ([1, 2], [0.0, 1.0], None, "floating-point"),
        ([[1.0, 2.0]], [0.0, 1.0], 1, r"shape \[2, k\]"),
        ([1.0], [], None, "k from 1"),
        ([1.0], [[0.0]], 3, "axis=3"),
        ([[[1.0]]], [[0.0]], (0, 2), "consecutive"),
    )
    def test_bad_arguments(self, values, centroids, axis, message):
        with self.assertRaisesRegex(ValueError, message):
            kernels.nearest_centroid(values, centroids, axis)


class CentroidGradientTest(tf.test.TestCase, parameterized.TestCase):
    @parameterized.named_parameters(*LAYOUTS)
    def test_sums_over_members(self, shape, k, axis):
        gradient, centroids = problem(shape, k, axis)
        indices = np.random.default_rng(1).integers(k, size=shape)
        positions = reference_gather(
            np.asarray(indices), np.arange(centroids.size).reshape(centroids.shape), axis
        )
        expected = np.bincount(positions.ravel(), gradient.ravel(), centroids.size)
        sums = kernels.centroid_gradient(gradient, indices, k, axis)
        rounding = 1e-5 + 1e-7 * gradient.size  # Of a sum in float32.
        self.assertAllClose(sums, expected.reshape(centroids.shape), atol=rounding)

    @parameterized.parameters(1, 7, 9)
    @helpers.quick
    def test_an_infinite_gradient_stays_in_its_cluster(self, k):
        gradient, indices = np.ones(k * 2**17, "f4"), np.arange(k * 2**17) % k
        gradient[0] = np.inf
        sums = kernels.centroid_gradient(gradient, indices, k)
        self.assertAllEqual(sums, [np.inf] + [2**17] * (k - 1))

    def test_half_floats_are_summed_in_float32(self):
        sums = kernels.centroid_gradient(tf.ones([4096], tf.float16), tf.zeros([4096], tf.uint8), 2)
        self.assertAllEqual(sums, [4096, 0])

    def test_bad_arguments(self):
        with self.assertRaisesRegex(ValueError, "one shape"):
            kernels.centroid_gradient([1.0, 2.0], [0], 2)
        with self.assertRaisesRegex(ValueError, "must be integers"):
            kernels.gather_centroids([1.0], [0.0, 1.0])


class AllJobsTest(tf.test.TestCase, parameterized.TestCase):
    @helpers.quick
    def test_passes_the_checks_of_the_triton_kernels(self):
        for problem in problems.to_check():
            results = on_tensorflow.solve(problem, *map(tf.constant, problem.operands))
            self.assertIsNone(problem.mismatch([r.numpy() for r in results]), problem.label)

    def test_more_values_than_an_int32_counts_can_be_traced(self):
        for shape in [2**16, 2**16], [None, 2**16]:
            specs = tf.TensorSpec(shape), tf.TensorSpec([4])
            snap = tf.function(kernels.snap_to_centroids).get_concrete_function(*specs)
            self.assertEqual([output.shape.as_list() for output in snap.outputs], [shape] * 2)


@helpers.quick
class IndexWordsTest(tf.test.TestCase, parameterized.TestCase):
    @parameterized.product(dtype=[tf.uint8, tf.uint16], shape=[(1,), (3, 5), (4, 8)])
    def test_round_trip(self, dtype, shape):
        indices = np.random.default_rng(0).integers(dtype.max, size=shape)
        words = _index_words.to_words(tf.constant(indices, dtype))
        self.assertEqual(words.shape, [_index_words.word_count(indices.size, dtype)])
        self.assertAllEqual(_index_words.from_words(words, shape, dtype), indices)


class BitsTest(tf.test.TestCase, parameterized.TestCase):
    @parameterized.parameters(range(1, 17))
    def test_against_python_integers(self, bits):
        indices = np.random.default_rng(bits).integers(2**bits, size=37, dtype="uint16")
        stream = sum(int(index) << i * bits for i, index in enumerate(indices))
        packed = packing.pack(indices, bits)
        self.assertEqual(packed.tobytes(), stream.to_bytes(-(-37 * bits // 8), "little"))
        self.assertAllEqual(packing.unpack(packed, bits, 37), indices)
        fields = packing.split_fields(indices, bits)
        joined = sum(packing.unpack(data, n, 37).astype(int) << shift for shift, n, data in fields)
        self.assertAllEqual(joined, indices)


if __name__ == "__main__":
    tf.test.main()
