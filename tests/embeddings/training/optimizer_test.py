"""The tables' steps, against NumPy and against Keras's optimizers on dense variables."""

import collections

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from keras import optimizers

from tests import helpers
from tests.embeddings import support
from weightbook.embeddings import DynamicEmbedding, DynamicEmbeddingOptimizer, RowwiseAdagrad

KEYS = support.EXTREMES


def _sgd(w, g, s, t):
    s["momentum"] = 0.9 * s["momentum"] - 0.1 * g
    return w + s["momentum"]


def _adagrad(w, g, s, t):
    s["accumulator"] += g * g
    return w - 0.1 * g / np.sqrt(s["accumulator"] + 1e-7)


def _rowwise(w, g, s, t):
    s["accumulator"] += np.mean(g * g, keepdims=True)
    return w - 0.1 * g / np.sqrt(s["accumulator"] + 1e-7)


def _adam(w, g, s, t):
    s["momentum"] = 0.9 * s["momentum"] + 0.1 * g
    s["velocity"] = 0.999 * s["velocity"] + 0.001 * g * g
    size = 0.1 * np.sqrt(1 - 0.999**t) / (1 - 0.9**t)
    return w - size * s["momentum"] / (np.sqrt(s["velocity"]) + 1e-7)


def _ftrl(w, g, s, t):
    root = np.sqrt(s["accumulator"] + g * g)
    s["linear"] += g - (root - np.sqrt(s["accumulator"])) / 0.1 * w
    s["accumulator"] = root**2
    return -np.sign(s["linear"]) * np.maximum(abs(s["linear"]) - 0.5, 0) / (root / 0.1)


def twin_models(dtype=None):
    """The same model with a shared dynamic table, and with an ordinary one."""
    models = []
    for table in DynamicEmbedding(4, dtype=dtype), keras.layers.Embedding(6, 4, dtype=dtype):
        inputs = keras.Input((2,), dtype="int64")
        kernel = keras.initializers.GlorotUniform(seed=0)
        dense = keras.layers.Dense(1, kernel_initializer=kernel, dtype=dtype)
        outputs = dense(table(inputs[:, 0]) * 3 + table(inputs[:, 1]))
        models.append((keras.Model(inputs, outputs), table))
    models[1][1].set_weights([models[0][1](np.arange(6))])
    x = np.stack([np.arange(12) % 6, np.arange(12) % 4], 1)
    return *models, x, 5 * helpers.normal(12, 1)


def loop(model, optimizer, x, y, dense=False):
    with tf.GradientTape() as tape:
        loss = optimizer.scale_loss(tf.reduce_mean((tf.cast(model(x), "float32") - y) ** 2))
    gradients = tape.gradient(loss, model.trainable_variables)
    gradients = list(map(tf.convert_to_tensor, gradients)) if dense else gradients
    optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))


class OptimizerTest(support.TestCase):
    @parameterized.named_parameters(
        ("sgd", lambda: optimizers.SGD(0.1, momentum=0.9), _sgd),
        ("adagrad", lambda: optimizers.Adagrad(0.1), _adagrad),
        ("rowwise", lambda: RowwiseAdagrad(0.1), _rowwise),
        ("adam", lambda: optimizers.Adam(0.1), _adam),
        ("adamw", lambda: optimizers.AdamW(0.1, 0.5), lambda w, *r: _adam(w * 0.95, *r)),
        ("ftrl", lambda: optimizers.Ftrl(0.1, l1_regularization_strength=0.5), _ftrl),
    )
    def test_only_the_touched_rows_take_one_summed_step(self, make, rule):
        layer, optimizer = DynamicEmbedding(3, shards=3), DynamicEmbeddingOptimizer(make())
        rows, rng = layer(KEYS).numpy().astype("float64"), np.random.default_rng(0)
        slots = [collections.defaultdict(float, accumulator=0.1) for _ in KEYS]
        for t in range(1, 9):
            places, gradient = rng.integers(0, len(KEYS), 6), helpers.normal(6, 3, seed=t)
            support.step(layer, optimizer, KEYS[places], gradient)
            for i in set(places):
                rows[i] = rule(rows[i], gradient[places == i].sum(0), slots[i], t)
        self.assertAllClose(layer(KEYS), rows, atol=1e-5)
        for slot in slots[0].keys() - ({"accumulator"} if "momentum" in slots[0] else set()):
            expected = [slots[i][slot] for i in np.argsort(KEYS)]
            self.assertAllClose(layer.items(slot)[1], expected, atol=1e-5)

    @parameterized.parameters(
        ("SGD", {"momentum": 0.8, "nesterov": True, "clipnorm": 0.5}),
        ("SGD", {"global_clipnorm": 0.5, "loss_scale_factor": 64.0}),
        ("SGD", {"learning_rate": optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)}),
        ("Adagrad", {"clipvalue": 0.3, "initial_accumulator_value": 1.0}),
        ("RMSprop", {"momentum": 0.5, "centered": True}),
        ("RMSprop", {"centered": True}),
        ("RMSprop", {"momentum": 0.5}),
        ("Adam", {"amsgrad": True, "beta_2": 0.5, "weight_decay": 0.3}),
        (
            "Ftrl",
            {"beta": 0.1, "l2_regularization_strength": 0.2, "learning_rate_power": -0.4}
            | {"l2_shrinkage_regularization_strength": 0.3},
        ),
    )
    @helpers.quick
    def test_equals_keras_when_every_row_is_touched(self, name, options):
        (ours, table), (theirs, _), x, y = twin_models()
        inner, stock = (getattr(optimizers, name)(**{"learning_rate": 0.1} | options) for _ in "ab")
        optimizer = DynamicEmbeddingOptimizer(inner)
        for _ in range(4):
            loop(ours, optimizer, x, y)
            loop(theirs, stock, x, y, dense=True)
        self.assertAllClose(ours(x), theirs(x), atol=1e-4)
        self.assertEqual(optimizer.iterations.numpy(), 4)
        slots = {
            v.name.partition("embeddings_")[2]: v for v in stock.variables if v.shape == (6, 4)
        }
        for slot, variable in slots.items():
            self.assertAllClose(table.items(slot)[1], variable, atol=1e-4, rtol=1e-4)

    def test_rowwise_adagrad_trains_ordinary_weights_alike_and_is_saved(self):
        (ours, table), (theirs, _), x, y = twin_models()
        ours.compile(DynamicEmbeddingOptimizer(RowwiseAdagrad(0.3)), "mse")
        theirs.compile(RowwiseAdagrad(0.3), "mse")
        for _ in range(2):
            for model in ours, theirs:
                model.train_on_batch(x, y)
            ours = self.reloaded(ours)
        self.assertAllClose(ours(x), theirs(x), atol=1e-5)
        self.assertEqual(ours.get_layer(table.name).items("accumulator")[1].shape, (6, 1))

    @parameterized.product(eager=[False, True], table_steps=["shared", None, 3])
    def test_accumulated_batches_equal_one_large_batch(self, eager, table_steps):
        def make(steps):
            # In Keras, the schedule of an optimizer that accumulates counts every batch.
            rates = 0.1 if table_steps else optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)
            own_steps = steps and table_steps != "shared" and table_steps
            own = optimizers.Adam(
                rates, clipnorm=0.1, gradient_accumulation_steps=own_steps or None
            )
            dense = optimizers.Adam(0.1, gradient_accumulation_steps=steps)
            keras.utils.set_random_seed(0)
            model = support.Recommender({"admit_after": 2})
            optimizer = DynamicEmbeddingOptimizer(dense, None if table_steps == "shared" else own)
            model.compile(optimizer, "mse", run_eagerly=eager)
            model.fit(*support.batch(72), batch_size=24 // (steps or 1), shuffle=False, verbose=0)
            return model

        self.assertSameModel(make(3), make(None), tolerance=1e-4)

    def test_a_large_batch_is_summed_too(self):
        layer = DynamicEmbedding(64, initializer="zeros")
        ids, gradient = np.random.default_rng(0).zipf(1.3, 2500) % 99, helpers.normal(2500, 64)
        support.step(layer, DynamicEmbeddingOptimizer(optimizers.SGD(1.0)), ids, gradient)
        expected = np.zeros((99, 64))
        np.subtract.at(expected, ids, gradient)
        self.assertAllClose(layer(np.arange(99)), expected, atol=1e-4)

    def test_tables_may_have_an_optimizer_and_a_schedule_of_their_own(self):
        (model, table), _, x, y = twin_models()
        rates = optimizers.schedules.PiecewiseConstantDecay([0], [0.5, 0.0])
        optimizer = DynamicEmbeddingOptimizer("lion", optimizers.Adagrad(rates))
        initial, seen = table(np.arange(6)), []
        for _ in range(2):
            loop(model, optimizer, x, y)
            seen.append((table.items()[1], model.layers[-1].kernel.numpy()))
        self.assertNotAllClose(initial, seen[0][0])
        self.assertAllEqual(seen[0][0], seen[1][0])
        self.assertNotAllClose(seen[0][1], seen[1][1])

    def test_mixed_float16_skips_the_steps_that_overflow(self):
        keras.config.set_dtype_policy("mixed_float16")
        self.addCleanup(keras.config.set_dtype_policy, "float32")
        (ours, table), (theirs, _), x, y = twin_models()
        ours.compile(DynamicEmbeddingOptimizer(optimizers.SGD(0.05)), "mse")
        self.assertIsInstance(ours.optimizer, optimizers.LossScaleOptimizer)
        ours.train_on_batch(x, y)
        self.assertEqual((table.size(), float(ours.optimizer.dynamic_scale)), (0, 2.0**14))
        ours.fit(x, y, epochs=10, verbose=0, shuffle=False)
        stock = optimizers.SGD(0.05, loss_scale_factor=16.0)
        for _ in range(steps := int(ours.optimizer.iterations)):
            loop(theirs, stock, x, y, dense=True)
        self.assertGreater(steps, 3)
        self.assertAllClose(ours(x), theirs(x), atol=0.02)

    @helpers.quick
    def test_loss_scaling_may_be_given_inside(self):
        (ours, _), (theirs, _), x, y = twin_models()
        loop(ours, DynamicEmbeddingOptimizer(optimizers.LossScaleOptimizer(optimizers.SGD())), x, y)
        loop(theirs, optimizers.SGD(), x, y)
        self.assertAllClose(ours(x), theirs(x))

    def test_loss_scaling_may_be_added_to_an_optimizer_in_use(self):
        (ours, _), (theirs, _), x, y = twin_models()
        optimizer = DynamicEmbeddingOptimizer(optimizers.SGD(loss_scale_factor=8.0))
        for wrap in lambda optimizer: optimizer, optimizers.LossScaleOptimizer:
            loop(ours, wrap(optimizer), x, y)
            loop(theirs, optimizers.SGD(), x, y)
        self.assertAllClose(ours(x), theirs(x))

    @parameterized.parameters(
        (lambda: optimizers.SGD(),),
        (lambda: optimizers.Adam(),),
        (lambda: optimizers.LossScaleOptimizer(optimizers.Adam()),),
    )
    def test_forgetting_the_wrapper_is_an_error(self, make):
        (model, _), _, x, y = twin_models()
        loop(model, DynamicEmbeddingOptimizer("sgd"), x, y)
        before = model(x)
        model.compile(make(), "mse")
        for train in lambda: model.fit(x, y, verbose=0), lambda: loop(model, make(), x, y):
            with self.assertRaisesRegex(ValueError, "Wrap the optimizer in"):
                train()
        self.assertAllEqual(model(x), before)

    def test_a_new_optimizer_starts_afresh_and_the_old_one_stops(self):
        layer = DynamicEmbedding(1)
        first, second = (DynamicEmbeddingOptimizer(optimizers.Adagrad()) for _ in "ab")
        traced = tf.function(lambda: support.step(layer, first, [1]), autograph=False)
        traced()
        support.step(layer, second, [2])
        self.assertAllClose(layer.items("accumulator")[1], [[0.1], [1.1]])
        self.assertRaisesRegex(tf.errors.InvalidArgumentError, "Another optimizer", traced)
        self.assertRaisesRegex(ValueError, "Another optimizer", support.step, layer, first, [1])

    def test_a_gradient_that_has_lost_rows_is_refused(self):
        layer, gradient = DynamicEmbedding(2), tf.IndexedSlices(tf.ones([1, 2]), tf.range(3))
        with self.assertRaisesRegex(ValueError, "a row for each index"):
            support.sgd().apply([gradient], layer.weights)

    def test_a_frozen_table_does_not_grow(self):
        (model, table), _, x, y = twin_models()
        table.trainable = False
        loop(model, optimizers.SGD(), x, y)
        self.assertEqual(table.size(), 0)

    def test_a_branch_that_is_not_taken_adds_no_key(self):
        layer, optimizer = DynamicEmbedding(2), DynamicEmbeddingOptimizer("sgd")

        @tf.function
        def step(flag):
            with tf.GradientTape() as tape:
                rows = tf.cond(flag, lambda: layer([5]), lambda: tf.zeros([1, 2])) + layer([7])
            optimizer.apply(tape.gradient(rows, layer.weights), layer.weights)

        for flag, keys in (False, [7]), (True, [5, 7]):
            step(tf.constant(flag))
            self.assertEqual(layer.items()[0].tolist(), keys)

    def test_gradients_survive_a_tf_function_a_penalty_and_manual_clipping(self):
        layer = DynamicEmbedding(1, initializer="zeros")
        lookup = tf.function(layer)
        with tf.GradientTape() as tape:
            loss = (
                3 * lookup(tf.constant(["a"])) + 4 * layer(["b"]) + tf.nn.l2_loss(layer.weights[0])
            )
        gradients, _ = tf.clip_by_global_norm(tape.gradient(loss, layer.weights), 1.0)
        DynamicEmbeddingOptimizer(optimizers.SGD(1.0)).apply(gradients, layer.weights)
        self.assertEqual(layer.items()[0].tolist(), [b"a", b"b"])
        self.assertAllClose(layer.items()[1], [[-0.6], [-0.8]])

    def test_a_lookup_in_a_while_loop_is_an_error(self):
        layer, optimizer = DynamicEmbedding(1), DynamicEmbeddingOptimizer("sgd")
        layer([0])

        @tf.function
        def step():
            with tf.GradientTape() as tape:
                total = tf.zeros([1])
                for i in tf.range(3):
                    total += layer(i)
            optimizer.apply(tape.gradient(total, layer.weights), layer.weights)

        with self.assertRaisesRegex(ValueError, "outside tf.while_loop"):
            step()

    @parameterized.parameters(
        (lambda: [optimizers.Lion()], "Lion cannot update single rows"),
        (lambda: [optimizers.Adam(use_ema=True)], "table_optimizer without it"),
        (lambda: ["sgd", optimizers.SGD(gradient_accumulation_steps=2)], "step together"),
        (lambda: [optimizers.SGD(gradient_accumulation_steps=2, global_clipnorm=1)], "Pass a tab"),
        (lambda: [None], "must be a plain Keras 3 optimizer"),
    )
    def test_unsupported_optimizers_are_refused(self, arguments, message):
        with self.assertRaisesRegex(ValueError, message):
            DynamicEmbeddingOptimizer(*arguments())


if __name__ == "__main__":
    absltest.main()
