"""The collectives against NumPy, on each replica of `cluster`."""

import functools
import inspect
import os
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

from tests.distribute import cluster
from tests.distribute.cluster import RANKS, REPLICAS, SIZE, STRATEGY, WORKERS
from weightbook import distribute as hvd
from weightbook.distribute._cluster import nccl
from weightbook.distribute._cluster.world import world_of
from weightbook.distribute._collectives.exchange import Exchange

MODES = "eager", "graph"
OPS = {
    hvd.Sum: np.sum,
    hvd.Average: np.mean,
    hvd.Min: np.min,
    hvd.Max: np.max,
    hvd.Product: np.prod,
}


def on_each(function, mode="eager"):
    """The results of `function(rank)` on this worker's replicas."""

    def run():
        return STRATEGY.experimental_local_results(STRATEGY.run(lambda: function(hvd.rank())))

    return run() if mode == "eager" else tf.function(run, autograph=False)()


def drawn(rank, *shape, dtype="float32"):
    values = np.random.default_rng(rank).uniform(-4, 4, shape)
    return (np.abs(values) if dtype == "uint8" else values).astype(dtype)


def unknown(array):
    """A tensor whose first size a graph learns only when it runs."""
    tensor = tf.constant(array)
    return tensor if tf.executing_eagerly() else tensor[: tf.random.uniform([], 99, 100, "int32")]


def everyones(*shape, dtype="float32"):
    return np.stack([drawn(rank, *shape, dtype=dtype) for rank in range(SIZE)])


def adasum(vectors):
    if len(vectors) == 1:
        return vectors[0]
    a, b = adasum(vectors[: len(vectors) // 2]), adasum(vectors[len(vectors) // 2 :])
    return (1 - a @ b / (2 * a @ a)) * a + (1 - a @ b / (2 * b @ b)) * b


def gradient_of(function, x, upstream):
    with tf.GradientTape() as tape:
        tape.watch(x := tf.convert_to_tensor(x))
        y = function(x)
    return tape.gradient(y, x, tf.convert_to_tensor(upstream))


class CollectivesTest(tf.test.TestCase, parameterized.TestCase):
    def assertEach(self, function, expected, mode="eager", **tolerance):
        for rank, result in zip(RANKS, on_each(function, mode), strict=True):
            self.assertAllClose(result, expected(rank), **tolerance)

    def test_the_workers_agree_on_nccl(self):
        with mock.patch.object(tf.test, "is_built_with_cuda", return_value=True):
            world, own = world_of(STRATEGY), [f"card {rank}" for rank in RANKS]
            with mock.patch.object(nccl, "own_gpus", return_value=own):
                self.assertTrue(nccl.is_usable(world))
            # Here the first two workers share a card. Any third must give up NCCL as well.
            shared = [f"card {max(world.worker, 1)} {i}" for i in range(len(RANKS))]
            with mock.patch.object(nccl, "own_gpus", return_value=shared):
                self.assertEqual(nccl.is_usable(world), WORKERS == 1)
            with mock.patch.object(nccl, "own_gpus", return_value=[] if world.worker else own):
                self.assertEqual(nccl.is_usable(world), WORKERS == 1)

    @parameterized.parameters(*MODES)
    def test_ranks(self, mode):
        self.assertEach(
            lambda _: [hvd.rank(), hvd.local_rank(), hvd.size()], lambda r: [r, r, SIZE], mode
        )
        with cluster.outside_replicas():
            self.assertEqual((hvd.rank(), hvd.size()), (RANKS[0], SIZE))

    @parameterized.parameters(*MODES)
    def test_each_op_and_type(self, mode):
        dtypes = "float32", "float64", "float16", "bfloat16", "int32", "int64", "uint8", "int8"
        cases = [
            (op, dtype)
            for op in OPS
            for dtype in dtypes[: 8 if op is hvd.Sum else 5 : 1 if op is hvd.Sum else 4]
        ]

        def reduce(rank):
            return [hvd.allreduce(unknown(drawn(rank, 3, 2, dtype=t)), op=op) for op, t in cases]

        for results in on_each(reduce, mode):
            for (op, dtype), result in zip(cases, results, strict=True):
                expected = OPS[op](everyones(3, 2, dtype=dtype).astype("f8"), 0).astype(dtype)
                self.assertEqual(result.dtype, dtype)
                atol = 0.1 if dtype.endswith("float16") else 1e-4
                self.assertAllClose(tf.cast(result, "float64"), expected.astype("f8"), atol=atol)

    def test_scalars_and_empty_tensors(self):
        self.assertEach(lambda r: hvd.allreduce(r + 1, op=hvd.Sum), lambda _: sum(range(SIZE + 1)))
        self.assertEach(lambda r: hvd.allreduce(tf.zeros([0, 3])), lambda _: np.zeros((0, 3)))
        self.assertEach(lambda r: hvd.allgather(tf.zeros([0, 3])), lambda _: np.zeros((0, 3)))
        self.assertEach(
            lambda r: hvd.allgather(tf.zeros([2, 0])), lambda _: np.zeros((2 * SIZE, 0))
        )
        self.assertEach(lambda r: hvd.allreduce(np.int64(2**60 + 1)) - 2**60, lambda _: 1)

    def test_allreduce_of_tensors_and_of_numpy_values_agree(self):
        shared = set(inspect.signature(hvd.keras.allreduce).parameters) - {"value"}
        self.assertContainsSubset(shared, inspect.signature(hvd.allreduce).parameters)
        value = drawn(RANKS[0], 5) * 1e-2
        # Outside a replica, a worker's value stands for each of its replicas.
        values = np.repeat(everyones(5)[::REPLICAS] * 1e-2, REPLICAS, 0)
        for op, reference in OPS.items():
            for compression in hvd.Compression:
                options = {"op": op, "prescale_factor": 30, "postscale_factor": 0.25}
                with cluster.outside_replicas():
                    plain = hvd.keras.allreduce(value, compression=compression, **options)
                    tensor = hvd.allreduce(value, compression=compression, **options)
                self.assertIsInstance(plain, np.ndarray)
                self.assertAllEqual(plain, tensor)
                rounded = compression is hvd.Compression.fp16
                self.assertAllClose(
                    plain, reference(values * 30, 0) / 4, atol=2e-3 if rounded else 1e-6
                )
                self.assertEqual(np.all(plain == plain.astype("f2")), rounded)
        for allreduce in hvd.allreduce, hvd.keras.allreduce:
            with cluster.outside_replicas(), self.assertWarns(DeprecationWarning):
                self.assertEqual(allreduce(2, average=False), 2 * SIZE)

    def test_the_collectives_for_numpy_values(self):
        with cluster.outside_replicas():
            self.assertAllEqual(hvd.keras.allgather([cluster.WORKER]), np.arange(SIZE) // REPLICAS)
            self.assertEqual(hvd.keras.broadcast(cluster.WORKER + 0.1, SIZE - 1), WORKERS - 1 + 0.1)
            self.assertAllEqual(
                hvd.keras.reducescatter(np.arange(SIZE), op=hvd.Sum), [RANKS[0] * SIZE]
            )
            tf.function(hvd.barrier)()

    @parameterized.parameters(*MODES)
    def test_adasum(self, mode):
        def reduce(rank):
            tensors = drawn(rank, 6), tf.one_hot(rank, SIZE), tf.ones(3), tf.zeros(2)
            return hvd.grouped_allreduce(tensors, op=hvd.Adasum)

        if SIZE == 3:
            with cluster.outside_replicas(), self.assertRaisesRegex(ValueError, "power of two"):
                reduce(0)
            return
        # Orthogonal gradients add up, and parallel ones average.
        expected = [adasum(everyones(6)), np.ones(SIZE), np.ones(3), np.zeros(2)]
        self.assertEach(reduce, lambda _: expected, mode, atol=1e-5)

    @parameterized.parameters(*MODES)
    def test_grouped_with_slices(self, mode):
        def reduce(rank):
            slices = tf.IndexedSlices(np.full((rank, 2), 6.0), np.arange(rank), tf.constant([9, 2]))
            tensors = [unknown(drawn(rank, 2, 3)), slices, tf.constant(2 * rank), drawn(rank, 4)]
            first, slices, *others = hvd.grouped_allreduce(tensors)
            self.assertIsInstance(slices, tf.IndexedSlices)
            return [first, tf.convert_to_tensor(slices), *others]

        dense = np.outer(np.maximum(SIZE - 1 - np.arange(9), 0), [6 / SIZE] * 2)
        expected = [everyones(2, 3).mean(0), dense, SIZE - 1, everyones(4).mean(0)]
        self.assertEach(reduce, lambda _: expected, mode)

    @parameterized.parameters(*MODES)
    def test_grouped_with_none_and_several_slices(self, mode):
        def slices(rank, width, dtype):
            rows = np.arange(rank + width, dtype=dtype) % 3
            return tf.IndexedSlices(
                unknown(drawn(rank, len(rows), width)), unknown(rows), [3, width]
            )

        def reduce(rank):
            values = [None, slices(rank, 0, "int64"), [1.0 * rank], None, slices(rank, 2, "int32")]
            results = hvd.grouped_allreduce([*values, slices(rank, 1, "int64")], op=hvd.Sum)
            self.assertEqual([i for i, x in enumerate(results) if x is None], [0, 3])
            self.assertEqual(hvd.grouped_allreduce([None]), [None])
            return [results[2], *([x.values, x.indices] for x in results[4:])]

        def joined(width):
            values = [drawn(rank, rank + width, width) for rank in range(SIZE)]
            return [np.concatenate(values), np.concatenate([np.arange(len(x)) % 3 for x in values])]

        self.assertEach(
            reduce, lambda _: [np.array([sum(range(SIZE))]), joined(2), joined(1)], mode
        )

    def test_none_in_different_places_is_a_mismatch(self):
        with self.assertRaisesRegex(ValueError, r"with None at \[1\].* with None at \[0\]"):
            on_each(lambda rank: hvd.grouped_allreduce([None, 1.0] if rank else [1.0, None]))

    @parameterized.parameters(*MODES)
    def test_allgather_and_broadcast(self, mode):
        for dtype in "float32", "bool", "uint64":
            joined = np.concatenate(
                [drawn(r, 2 * r, 3).__abs__().astype(dtype) for r in range(SIZE)]
            )

            def gather(rank, dtype=dtype):
                rows = unknown(abs(drawn(rank, 2 * rank, 3)).astype(dtype))
                return hvd.allgather(rows), hvd.broadcast(
                    abs(drawn(rank, 2)).astype(dtype), SIZE - 1
                )

            for rows, root in on_each(gather, mode):
                self.assertAllEqual(rows, joined)
                self.assertAllEqual(root, abs(drawn(SIZE - 1, 2)).astype(dtype))

    @parameterized.parameters(*MODES)
    def test_alltoall(self, mode):
        for splits in (
            np.random.default_rng(0).integers(3, size=(SIZE, SIZE)),
            np.zeros((SIZE, SIZE), int),
        ):
            splits[0] = 0
            sent = [drawn(r, splits[r].sum(), 2) for r in range(SIZE)]
            parts = [np.split(sent[r], np.cumsum(splits[r])[:-1]) for r in range(SIZE)]
            self.assertEach(
                lambda r, sent=sent, splits=splits: hvd.alltoall(unknown(sent[r]), splits[r]),
                lambda r, parts=parts, splits=splits: (
                    np.concatenate([p[r] for p in parts]),
                    splits[:, r],
                ),
                mode,
            )
        self.assertEach(
            lambda r: hvd.alltoall(drawn(r, SIZE)), lambda r: everyones(SIZE)[:, r], mode
        )

    @parameterized.parameters(*MODES)
    def test_alltoall_keeps_the_bits_of_any_type_and_shape(self, mode):
        def sent(rank):
            values = abs(drawn(rank, SIZE, 2))
            others = [values.astype(dtype) for dtype in ("bool", "uint64", "bfloat16")]
            return [*others, values * np.float32([-0.0, 1e-40]), values[:, :0]]

        def exchange(rank):
            # The last two again, with rows whose size a graph learns only when it runs.
            hidden = [tf.transpose(unknown(values.T)) for values in sent(rank)[-2:]]
            return [hvd.alltoall(values) for values in [*sent(rank), *hidden]]

        for rank, results in zip(RANKS, on_each(exchange, mode), strict=True):
            expected = [np.stack(x)[:, rank] for x in zip(*map(sent, range(SIZE)), strict=True)]
            for result, array in zip(results, expected + expected[-2:], strict=True):
                self.assertEqual((result.dtype, result.shape), (array.dtype, array.shape))
                self.assertEqual(result.numpy().tobytes(), array.tobytes())

    def test_an_exchange_delivers_arrays_and_returns_answers(self):
        if WORKERS == 1:
            self.skipTest("It is between workers.")
        me, world = cluster.WORKER, world_of(STRATEGY).of_workers
        for limit in 12, 1:  # With 1, nobody has anything to send.
            # counts[sender, message, receiver], and each byte spells those three.
            counts = np.random.default_rng(0).integers(limit, size=(WORKERS, 3, WORKERS))
            labels = np.arange(counts.size, dtype="u1").reshape(counts.shape)
            own = [list(map(np.repeat, *each)) for each in zip(labels[me], counts[me], strict=True)]
            exchange = Exchange(world, "bytes", [1], own, 2 * counts[me])
            received = exchange.send()
            answers = exchange.reply([[x.repeat(2) for x in each] for each in received])
            for m, w in np.ndindex(3, WORKERS):
                self.assertAllEqual(received[m][w], labels[w, m, me].repeat(counts[w, m, me]))
                self.assertAllEqual(answers[m][w], own[m][w].repeat(2))

    @parameterized.parameters(*MODES)
    def test_reducescatter(self, mode):
        shares = np.array_split(everyones(SIZE + 1, 2).sum(0) * 3, SIZE)
        scatter = functools.partial(hvd.reducescatter, op=hvd.Sum, prescale_factor=3)
        self.assertEach(
            lambda r: scatter(unknown(drawn(r, SIZE + 1, 2))), shares.__getitem__, mode, atol=1e-5
        )

    @parameterized.parameters(*MODES)
    def test_gradients_are_horovods(self, mode):
        def gradients(rank):
            x, g = drawn(rank + 9, SIZE), drawn(rank, SIZE)
            return [
                gradient_of(lambda x: hvd.allreduce(x, op=hvd.Sum, prescale_factor=2), x, g),
                gradient_of(lambda x: hvd.grouped_allreduce([x, 2 * x])[1], x, g),
                gradient_of(hvd.allgather, x[:1], g),
                gradient_of(lambda x: hvd.broadcast(x, 1), x, g),
                gradient_of(hvd.alltoall, x, g),
                gradient_of(lambda x: hvd.reducescatter(x, op=hvd.Sum), x, g[:1]),
            ]

        def expected(rank):
            g = everyones(SIZE)
            mean = g.mean(0)
            return [
                2 * g.sum(0),
                2 * mean,
                mean[rank, None],
                mean * (rank == 1),
                g[:, rank],
                SIZE * g[:, 0],
            ]

        self.assertEach(gradients, expected, mode, atol=1e-5)

    def test_broadcast_variables(self):
        with STRATEGY.scope():
            mirrored = keras.Variable(np.zeros(2, "float32"))
        plain = tf.Variable(cluster.WORKER)
        copies = STRATEGY.experimental_local_results(mirrored.value)
        for mode in "outside", "graph":
            for rank, copy in zip(RANKS, copies, strict=True):
                copy.assign(drawn(rank, 2))
            plain.assign(cluster.WORKER)
            if mode == "outside":
                with cluster.outside_replicas():
                    hvd.broadcast_variables([mirrored, plain], SIZE - 1)
            else:
                on_each(lambda _: hvd.broadcast_variables([mirrored, plain], SIZE - 1), mode)
            self.assertAllEqual(copies, [drawn(SIZE - 1, 2)] * REPLICAS)
            self.assertEqual(int(plain), WORKERS - 1)

    def test_collectives_leave_no_threads_behind(self):
        with cluster.outside_replicas():
            hvd.barrier()
            before = len(os.listdir("/proc/self/task"))
            for _ in range(100):
                hvd.barrier()
        self.assertLess(len(os.listdir("/proc/self/task")), before + 50)

    def test_in_a_loop_and_with_an_unused_result(self):
        @tf.function
        def double(x):
            for _ in tf.range(3):
                x = hvd.allreduce(x, op=hvd.Sum)
            root = hvd.broadcast(x + cluster.WORKER, 0)
            return root if cluster.WORKER else x

        with cluster.outside_replicas():
            self.assertEqual([int(double(tf.constant(n))) for n in (1, 2)], [SIZE**3, 2 * SIZE**3])

    @parameterized.parameters(*MODES)
    def test_a_mismatch_is_an_error_on_every_worker_and_later_calls_work(self, mode):
        errors, odd = (ValueError, tf.errors.InvalidArgumentError), REPLICAS if WORKERS > 1 else 1
        for call, message in (
            (lambda r: hvd.allreduce(unknown(np.ones(2 + r))), r"\[2\], and rank . .*\[3\]"),
            (lambda r: hvd.allreduce(tf.ones([2, 3][:: 1 if r else -1])), r"\[3, 2\].*\[2, 3\]"),
            (lambda r: hvd.allgather(np.ones(2, "f4" if r else "i4")), "int32.*float32"),
            (lambda r: hvd.broadcast(1.0, r), "root_rank=0.*root_rank=1"),
            (lambda r: hvd.barrier() if r else hvd.allreduce(1.0), "allreduce.*barrier"),
        ):
            with self.assertRaisesRegex(errors, f"Mismatched collective.*{message}"):
                on_each(lambda rank, call=call: call(int(rank >= odd)), mode)
        self.assertEach(lambda r: hvd.allreduce(1, op=hvd.Sum), lambda _: SIZE)
