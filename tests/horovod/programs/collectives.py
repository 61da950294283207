"""Horovod's collectives between processes, against NumPy."""

from unittest import mock

import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import weightbook as wb
from tests import helpers
from tests.horovod.programs.common import CREATED_BEFORE_INIT, RANK, SIZE, hvd
from weightbook.distribute._collectives import transfer

MODES = parameterized.parameters(lambda f: f, tf.function)
RANKS = np.arange(SIZE)


class Doubling:
    compress = staticmethod(lambda tensor: (tensor * 2, "context"))
    decompress = staticmethod(lambda tensor, context: tensor + len(context))


class CollectivesTest(helpers.TestCase):
    def test_a_rank_is_a_process_with_no_strategy(self):
        self.assertEqual(hvd.allgather([RANK]).numpy().tolist(), list(RANKS))
        self.assertEqual((hvd.local_rank(), hvd.local_size()), (RANK, SIZE))
        self.assertEqual((hvd.cross_rank(), hvd.cross_size()), (0, 1))
        self.assertEqual((wb.distribute.rank(), wb.distribute.local_rank()), (RANK, RANK))
        self.assertFalse(tf.distribute.has_strategy())
        self.assertEqual(hvd.allreduce(CREATED_BEFORE_INIT, op=hvd.Sum), SIZE)

    @MODES
    def test_the_arguments_arrive(self, wrap):
        def calls(x):
            return [
                hvd.allreduce(x, None, "", "", hvd.Compression.fp16, hvd.Sum, 2.0, 3.0, "name"),
                hvd.allreduce(x, compression=Doubling, process_set=hvd.global_process_set),
                hvd.keras.allreduce(x, "name", op=hvd.Max),
                hvd.broadcast(x, SIZE - 1),
                hvd.alltoall(x),
                hvd.grouped_reducescatter([x], op=hvd.Sum, postscale_factor=2.0)[0],
            ]

        rows = np.float32(RANKS + 10 * RANKS[:, None])
        total, mean = rows.sum(0), rows.mean(0)
        expected = [6 * total, 2 * mean + 7, rows[-1], rows[-1], rows[:, RANK], [2 * total[RANK]]]
        for result, values in zip(wrap(calls)(tf.constant(rows[RANK])), expected, strict=True):
            self.assertAllClose(result, values)

    def test_the_average_of_integer_slices_is_not_rounded(self):
        slices = tf.IndexedSlices(tf.constant([1]), tf.constant([RANK]))
        self.assertAllClose(hvd.allreduce(slices).values, [1 / SIZE] * SIZE)
        self.assertEqual(hvd.allreduce(slices, op=hvd.Sum).dtype, tf.int32)

    def test_errors(self):
        with self.assertRaisesRegex(tf.errors.InvalidArgumentError, "Pass splits"):
            hvd.alltoall(tf.zeros(SIZE + 1))
        with tf.Graph().as_default(), self.assertRaisesRegex(NotImplementedError, "TensorFlow 1"):
            hvd.allreduce(1.0)
        with self.assertRaisesRegex(tf.errors.FailedPreconditionError, "Mismatched"):
            hvd.allreduce(tf.zeros(RANK + 1))
        with self.assertRaisesRegex(ValueError, "XLA cannot compile.*jit_compile=False"):
            tf.function(hvd.allreduce, jit_compile=True)(tf.zeros(1))

    def test_objects(self):
        def of(rank):
            return {"text": "é" * rank, 3: (rank, None), "array": np.arange(5.0 + rank).tobytes()}

        with mock.patch.object(transfer, "_PIECE_BYTES", 24):
            self.assertEqual(hvd.broadcast_object(of(RANK), SIZE - 1), of(SIZE - 1))
        self.assertEqual(hvd.allgather_object(of(RANK)), list(map(of, range(SIZE))))
        self.assertEqual(hvd.broadcast_object(object() if RANK else 5), 5)
        for send in hvd.allgather_object, lambda value: hvd.broadcast_object(value, 1):
            with self.assertRaisesRegex(ValueError, "On rank 1: A function cannot be sent.*pickle"):
                send(of if RANK == 1 else 0)
