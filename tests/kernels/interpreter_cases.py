"""The Triton kernels in the interpreter. `triton_test.py` runs this with TRITON_INTERPRET=1."""

import types
from unittest import mock

import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from triton.runtime import interpreter as triton_interpreter

from weightbook import kernels
from weightbook.kernels._selfcheck import launches, problems, reference
from weightbook.kernels._triton import interpreter, jobs, tile_sizes, tiling

SPECIAL = np.float32([np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-40, -1e-40, 2.0**-126, -(2.0**-126)])
PAST_INT32 = 2**31 + 5


def launcher(shape_of=interpreter.shape_of, launch=interpreter.launch):
    return types.SimpleNamespace(shape_of=shape_of, launch=launch)


def last_tile_only(call, *operands):
    """Runs the one program that reaches the end, on memory that is real only where touched."""
    if call.kernel.name in ("build_trees", "sum_parts"):
        return interpreter.launch(call, *operands)
    results = [np.zeros(shape, dtype) for shape, dtype in call.results]
    arrays = np.int64(call.sizes), *operands, *results
    tiles = -(-PAST_INT32 // tile_sizes.current().block)
    axis = int(np.argmax(call.grid))
    place = [(tiles - 1) % call.grid[axis] if a == axis else 0 for a in range(3)]
    builder = triton_interpreter.interpreter_builder
    set_size, set_place = builder.set_grid_dim, builder.set_grid_idx
    with (
        mock.patch.object(builder, "set_grid_dim", lambda *_: set_size(*call.grid)),
        mock.patch.object(builder, "set_grid_idx", lambda *_: set_place(*place)),
    ):
        pointers = [interpreter.Pointer(x.ctypes.data, x.dtype.name) for x in arrays]
        interpreter.run(call.kernel, (1, 1, 1), pointers)
    return results


class InterpreterCases(tf.test.TestCase, parameterized.TestCase):
    @parameterized.product(k=[1, 2, 7, 40], dtype=problems.FLOATS)
    def test_indices_equal_xlas(self, k, dtype):
        rng = np.random.default_rng(k)
        any_bits = rng.integers(2**32, size=9, dtype="uint32").view("float32")
        pool = np.concatenate([SPECIAL, any_bits, np.arange(-4, 5, dtype="f4"), 3 * SPECIAL[-2:]])
        with np.errstate(all="ignore"):
            table = rng.choice(pool, (6, k)).astype(dtype)
            wide = table.astype("f8")
            middles = (wide[:, :7, None] / 2 + wide[:, None, :7] / 2).reshape(6, -1).astype("f4")
            beside = [np.nextafter(middles, np.float32(side)) for side in (-np.inf, np.inf)]
            values = np.hstack([middles, *beside, np.tile(pool, (6, 1))]).astype(dtype)[None]
        (indices,) = jobs.snap(interpreter, values, table, gather=False)
        self.assertAllEqual(indices, kernels.nearest_centroid(values, table, axis=1))
        if dtype == "float32":  # Enough values for the compiled searches.
            many = np.tile(values, 2**14 // values.size + 1)
            found = kernels.nearest_centroid(many, table, axis=1)
            self.assertAllEqual(indices, found[..., : values.shape[-1]])

    def test_sizes_that_are_unknown_while_tracing(self):
        def shape_of(array):  # Only a Python integer counts as known.
            return [n if n == 1 else np.int64(n) for n in array.shape]

        labels = "2051", "x0 ", "37x36", "19x50", "3x5x7", "width 64", "no "
        chosen = [p for p in problems.to_check() if any(word in p.label for word in labels)]
        self.assertLen({(problem.job, len(problem.operands)) for problem in chosen}, 7)
        with mock.patch.object(tiling, "_GUESSED_PROGRAMS", 2):
            for problem in chosen:
                job = getattr(jobs, problem.job)
                results = job(launcher(shape_of), *problem.operands, **problem.options)
                self.assertIsNone(problem.mismatch(results), problem.label)

    def test_more_values_than_an_int32_counts(self):
        far = launcher(launch=last_tile_only)
        values, table = np.zeros((1, 1, PAST_INT32), "float16"), np.float16([[0, 2, 1]])
        values[..., -3:] = 0.9, 2.2, 1.1
        with tile_sizes.changed(programs=2**20, staged_programs=2**20, summing_programs=2**16):
            indices, snapped = jobs.snap(far, values, table, gather=True)
            self.assertAllEqual(indices[0, 0, -4:], [0, 2, 1, 2])
            self.assertAllEqual(snapped[0, 0, -4:], [0, 1, 2, 1])
            (gathered,) = jobs.gather_centroids(far, indices, table)
            self.assertAllEqual(gathered[0, 0, -4:], [0, 1, 2, 1])
            (sums,) = jobs.centroid_gradient(far, snapped, indices, k=3)
            self.assertAllEqual(sums, [[0, 2, 2]])

    def test_rows_beyond_what_an_int32_counts(self):
        rows = 2**26 + 1
        table, packed = np.zeros((rows, 32), "float16"), np.zeros((rows, 32), "uint8")
        table[-1], packed[-1], ids = range(32), range(32), np.int32([rows - 1, rows])
        self.assertAllEqual(jobs.gather_rows(interpreter, table, ids)[0], [range(32), [0] * 32])
        centroids, options = np.arange(16, dtype="f4")[None], {"width": 64, "axis": None}
        self.assertAllEqual(
            jobs.gather_packed_rows(interpreter, packed, centroids, ids, **options),
            reference.gather_packed_rows(packed[-1:], centroids, np.arange(2), **options),
        )

    @parameterized.parameters(16, 256, 300, 2**16)
    def test_the_gradient_loads_each_value_once(self, k):
        rng, builder = np.random.default_rng(k), triton_interpreter.interpreter_builder
        load, addresses = builder.create_masked_load, []

        def counted(pointers, mask, *others, **options):
            addresses.extend(pointers.data[mask.data.astype(bool)].tolist())
            return load(pointers, mask, *others, **options)

        for layout in ((1, 1, 1100), (1, 3, 41), (40, 3, 1)) if k < 2**16 else ((1, 1, 100),):
            addresses.clear()
            operands = rng.random(layout, "f4"), rng.integers(k, size=layout, dtype="u2")
            with mock.patch.object(builder, "create_masked_load", counted):
                results = jobs.centroid_gradient(interpreter, *operands, k=k)
            self.assertAllClose(results, reference.centroid_gradient(*operands, k))
            for x in operands:
                offsets = np.array(addresses) - x.ctypes.data
                inside = np.sort(offsets[(offsets >= 0) & (offsets < x.nbytes)])
                self.assertAllEqual(inside, range(0, x.nbytes, x.itemsize))

    def test_other_tile_sizes_give_the_same_results(self):
        chosen = [p for p in problems.to_check() if "170x20" in p.label or "x2051" in p.label]
        for pick in 0, -1:
            sizes = {name: others[pick] for name, others in tile_sizes.alternatives().items()}
            for problem in chosen:
                usual = [launch.call for launch in launches.of(problem)]
                with tile_sizes.changed(**sizes):
                    self.assertNotEqual([launch.call for launch in launches.of(problem)], usual)
                    job = getattr(jobs, problem.job)
                    results = job(interpreter, *problem.operands, **problem.options)
                self.assertIsNone(problem.mismatch(results), problem.label)

    def test_an_index_out_of_range_reads_nothing(self):
        indices, table = np.int64([[[-1, 1, 2, 2**40]]]), np.float32([[3, 4]])
        self.assertAllEqual(jobs.gather_centroids(interpreter, indices, table), [[[[0, 4, 0, 0]]]])

    def test_a_value_that_is_not_written_fails_the_check(self):
        problem = next(problems.to_check())
        with mock.patch.object(interpreter, "run"):
            results = jobs.snap(interpreter, *problem.operands, **problem.options)
        self.assertIn("2051 values differ", problem.mismatch(results))
