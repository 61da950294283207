"""The collectives with no strategy, and their errors."""

import json
import os
from unittest import mock

import keras
import tensorflow as tf
from absl.testing import parameterized

from tests import helpers
from weightbook import distribute as hvd

X = helpers.normal(3, 2)
SLICES = tf.IndexedSlices(X, [0, 1, 2])


@helpers.quick
class OneReplicaTest(helpers.TestCase):
    def test_each_collective_gives_its_input(self):
        self.assertEqual((hvd.rank(), hvd.local_rank(), hvd.size()), (0, 0, 1))
        ops = hvd.Average, hvd.Sum, hvd.Min, hvd.Max, hvd.Product, hvd.Adasum
        calls = [lambda x, op=op: hvd.allreduce(x, op=op) for op in ops]
        calls += hvd.allgather, hvd.alltoall, hvd.reducescatter, lambda x: hvd.broadcast(x, 0)
        for call in calls:
            for jit_compile in None, True:
                self.assertAllEqual(tf.function(call, jit_compile=jit_compile)(tf.constant(X)), X)
        self.assertEqual(hvd.grouped_allreduce([]), [])

    def test_scaled_integers_are_rounded_toward_zero(self):
        self.assertAllEqual(
            hvd.allreduce([7, -7], prescale_factor=0.5, postscale_factor=2), [6, -6]
        )

    def test_prepare_leaves_a_model_on_one_device_alone(self):
        model = helpers.sequential((2,), keras.layers.Dense(1))
        before = dict(vars(model))
        self.assertIs(hvd.prepare(model), model)
        self.assertEqual(vars(model).keys(), before.keys())

    @parameterized.parameters(
        (lambda: hvd.allreduce(X, op=hvd.Sum, average=True), "Both op and average"),
        (lambda: hvd.keras.allreduce(X, op=hvd.Sum, average=True), "Both op and average"),
        (lambda: hvd.allreduce(X, hvd.Sum), "Pass an op as op="),
        (lambda: hvd.allreduce(X, op="sum"), "op must be one of"),
        (lambda: hvd.allreduce(X, compression="fp16"), "compression must be"),
        (lambda: hvd.allreduce(X, prescale_factor="2"), "prescale_factor must be"),
        (lambda: hvd.allreduce([True]), "cannot combine bool"),
        (lambda: hvd.allreduce(["a"]), "takes real numbers"),
        (lambda: hvd.keras.allreduce({"a": 1}), "takes numbers"),
        (lambda: hvd.allreduce([1], op=hvd.Adasum), "needs floats"),
        (lambda: hvd.allreduce(SLICES, op=hvd.Max), "only Sum or Average"),
        (lambda: hvd.allreduce(SLICES, prescale_factor=2), "with no factors"),
        (lambda: hvd.allgather(1.0), "got a scalar"),
        (lambda: hvd.reducescatter(X, op=hvd.Min), "takes Sum or Average"),
        (lambda: hvd.broadcast(X, 1), "from 0 to 0"),
        (lambda: hvd.broadcast_variables([X], 0), "takes variables"),
        (lambda: hvd.alltoall(X, [2]), "add up to the rows"),
        (lambda: hvd.alltoall(X, [2, 1]), "must be 1 integers"),
        (lambda: tf.function(lambda: hvd.keras.allreduce(1))(), "tf.function does not have"),
        (lambda: hvd.prepare(keras.layers.Dense(1)), "must be a keras.Model"),
        (lambda: hvd.init(timeout=0), "timeout must be"),
    )
    def test_bad_arguments(self, call, message):
        with self.assertRaisesRegex(ValueError, message):
            call()

    def test_a_worker_that_has_not_joined_does_not_act_alone(self):
        config = {
            "cluster": {"worker": ["127.0.0.1:1", "127.0.0.1:2"]},
            "task": {"type": "worker", "index": 1},
        }
        with mock.patch.dict(os.environ, TF_CONFIG=json.dumps(config)):
            self.assertRaisesRegex(ValueError, r"init\(\) first", hvd.rank)
        with mock.patch.dict(os.environ, TF_CONFIG="{'cluster'"):
            self.assertRaisesRegex(ValueError, "TF_CONFIG is JSON", hvd.init)


if __name__ == "__main__":
    tf.test.main()
