"""The collectives with no strategy, their errors, and the private names behind `fit`."""

import json
import os
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

from tests import helpers
from weightbook import distribute as hvd
from weightbook._compat import keras_optimizers, keras_training
from weightbook.distribute import _init

X = helpers.normal(3, 2)
SLICES = tf.IndexedSlices(X, [0, 1, 2])


class WorldOfOneTest(helpers.TestCase):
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
            "cluster": {"worker": ["127.0.0.1:1"] * 2},
            "task": {"type": "worker", "index": 1},
        }
        with mock.patch.dict(os.environ, TF_CONFIG=json.dumps(config)):
            self.assertRaisesRegex(ValueError, r"init\(\) first", hvd.rank)
        with mock.patch.dict(os.environ, TF_CONFIG="{'cluster'"):
            self.assertRaisesRegex(ValueError, "TF_CONFIG is JSON", hvd.init)


class PrivateNamesTest(helpers.TestCase):
    """`cluster_test` and `failure_test` cover those that need workers."""

    def compiled(self):
        inputs = keras.Input((2,))
        inner = helpers.sequential((2,), keras.layers.Dense(2, name="deep"))
        model = keras.Model(inputs, [inner(inputs), keras.layers.Dense(2)(inputs)])
        model.compile("sgd", ["mse", "mae"])
        model.train_on_batch(X, [X, X])
        return model

    def test_losses_and_layers(self):
        model = self.compiled()
        with keras_training.with_losses(model, lambda loss: lambda *_: 21.0):
            self.assertEqual(model.compute_loss(X, [X, X], model(X)), 42)
        self.assertNotEqual(model.compute_loss(X, [X, X], model(X)), 42)
        self.assertLen(keras_training.output_loss_metrics(model), 2)
        self.assertIn("deep", [layer.name for layer in keras_training.layers_in(model)])

    def test_strategy_and_first_batch(self):
        model, asked = self.compiled(), mock.Mock(return_value=None)
        with keras_training.with_strategy(model, "another"):
            self.assertEqual(model.distribute_strategy, "another")
        with keras_training.with_first_batch(model, asked):
            model.evaluate(X, [X, X], verbose=0)
        asked.assert_called_once()

    def test_without_reduction(self):
        variable, optimizer = keras.Variable(1.0), keras.optimizers.SGD()
        context = type(tf.distribute.get_replica_context())
        with mock.patch.object(context, "all_reduce", side_effect=lambda op, x: x) as all_reduce:
            optimizer.apply([tf.ones([])], [variable])
            with keras_optimizers.without_reduction(optimizer):
                optimizer.apply([tf.ones([])], [variable])
        all_reduce.assert_called_once()

    def test_masks(self):
        masked, copy = keras.layers.Masking()(np.float32([[[0], [1]]])), tf.ones([1, 2, 1])
        keras_training.set_mask(copy, keras_training.mask_of(masked))
        self.assertAllEqual(keras_training.mask_of(keras.layers.Dense(1)(copy)), [[False, True]])

    def test_the_sign_of_no_seed(self):
        self.assertNotEqual(tf.compat.v1.get_seed(1), _init._UNSEEDED)
        tf.random.set_seed(None)
        self.assertEqual(tf.compat.v1.get_seed(1), _init._UNSEEDED)


if __name__ == "__main__":
    tf.test.main()
