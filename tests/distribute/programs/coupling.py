"""Steps that are not a mean over examples, and models without `prepare`, against one device."""

import functools
import warnings

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import weightbook as wb
from tests import helpers
from tests.distribute import cluster
from tests.distribute.cluster import SIZE, STRATEGY, WORKER, WORKERS
from tests.distribute.programs.training import QUIET, X, Y, both

layers = keras.layers


def in_batch_softmax(queries, candidates, first=0):
    logits = tf.matmul(queries, candidates, transpose_b=True)
    labels = first + tf.range(tf.shape(queries)[0])
    return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)


def in_batch_accuracy(y, outputs):
    best = tf.argmax(tf.matmul(y, outputs, transpose_b=True), 1, tf.int32)
    return tf.cast(best == tf.range(tf.shape(y)[0]), tf.float32)


def over_positive_labels(y, outputs):
    """The first batch has no other labels, so there this is a plain mean."""
    kept = tf.cast(y > 0, tf.float32)
    return tf.math.divide_no_nan(tf.reduce_sum(kept * (y - outputs) ** 2), tf.reduce_sum(kept))


def with_gathered_candidates(y, outputs):
    lengths = wb.distribute.allgather(tf.shape(y)[:1])
    first = tf.reduce_sum(lengths[: wb.distribute.rank()])
    return in_batch_softmax(y, wb.distribute.allgather(outputs), first)


class Adding(layers.Layer):
    def __init__(self, *terms):
        super().__init__()
        self.terms = terms

    def call(self, x, training=False):
        for term in self.terms if training else ():
            self.add_loss(term(x))
        return x


class OwnLoss(keras.Model):
    def __init__(self, function):
        super().__init__()
        self.function, self.dense = function, layers.Dense(2)
        self.dense.build((None, 6))
        self.calls = tf.Variable(0, trainable=False)

    def call(self, x):
        self.calls.assign_add(1)
        return self.dense(x)

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        return self.function(y, y_pred)


class OwnStep(OwnLoss):
    """As Keras's guides write one."""

    def __init__(self, function):
        super().__init__(function)
        self.tracker = keras.metrics.Mean("tracked")

    @property
    def metrics(self):
        return [self.tracker]

    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = self.function(data[1], self(data[0]))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        self.tracker.update_state(loss)
        return {"error": self.tracker.result(), "last": loss}


def dense(*more):
    return lambda: helpers.sequential((6,), layers.Dense(2), *(make() for make in more))


def squared(y, outputs):
    return tf.reduce_sum((y - outputs) ** 2, 1)


class CouplingTest(helpers.TestCase):
    def assertAlike(self, pair, x=X, y=Y, whole=False, **options):
        """`whole` is whether the replicas must give up sharing the batch."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            options |= QUIET | {"epochs": 2, "shuffle": False}
            histories = [model.fit(x, y, **options).history for model in pair]
        self.assertAllClose(histories[1], histories[0], atol=1e-5, rtol=1e-5)
        self.assertAllClose(pair[1].get_weights(), pair[0].get_weights(), atol=1e-5)
        self.assertEqual(any("the whole batch" in str(w.message) for w in caught), whole)

    def test_compiled_losses_and_metrics_see_the_global_batch(self):
        def build():
            x = keras.Input((6,))
            return keras.Model(x, [layers.Dense(2)(x) for _ in range(3)])

        pair = both(
            build,
            loss=lambda: [in_batch_softmax, over_positive_labels, keras.losses.Dice()],
            metrics=lambda: [[tf.function(in_batch_accuracy), "mae"], [], []],
        )
        y = [Y, np.concatenate([abs(Y[:5]), Y[5:]]), abs(Y)]
        data = tf.data.Dataset.from_tensor_slices((X, tuple(y))).batch(5)
        results = [model.fit(data, verbose=0, shuffle=False).history for model in pair]
        self.assertAllClose(pair[1].get_weights(), pair[0].get_weights(), atol=1e-5)
        # Keras on one device logs each output's loss as a mean over batches.
        single, replicas = ([r[k] for k in sorted(r) if "_loss" not in k] for r in results)
        self.assertLen(single, 3)
        self.assertAllClose(replicas, single, atol=1e-5)

    def test_only_a_loss_that_needs_the_other_examples_gets_them(self):
        def per_token(y, outputs):
            lengths.append(outputs.shape[0])
            return keras.losses.sparse_categorical_crossentropy(y, outputs, from_logits=True)

        lengths, ids = [], np.tri(2 * SIZE, 4, dtype=int)
        build = lambda: helpers.sequential((4,), layers.Embedding(2, 3, mask_zero=True))  # noqa: E731
        pair = both(build, loss=lambda: per_token, run_eagerly=lambda: True)
        self.assertAllClose(*(model.test_on_batch(ids, ids) for model in pair))
        self.assertEqual(lengths[-1], 2)

    def test_a_loss_for_one_size_of_batch_gets_that_size(self):
        def loss(y, outputs):
            return tf.nn.softmax_cross_entropy_with_logits(tf.eye(10), y @ tf.transpose(outputs))

        pair = both(dense(), loss=lambda: loss)
        self.assertAllClose(*(model.test_on_batch(X[:10], Y[:10]) for model in pair))

    def test_a_loss_that_gathers_gets_the_true_gradient(self):
        pair = both(dense(), loss=lambda: with_gathered_candidates)
        pair[0].compile("sgd", in_batch_softmax)
        self.assertAlike(pair)

    def test_the_other_collectives_have_their_true_gradients(self):
        def loss(y, outputs):
            total = tf.reduce_sum(outputs, 0, keepdims=True)
            copies = tf.tile(total, [wb.distribute.size(), 1])
            own = wb.distribute.reducescatter(copies, op=wb.distribute.Sum)
            return squared(y, wb.distribute.broadcast(own, 0))

        pair = both(lambda: OwnStep(lambda y, p: tf.reduce_mean(loss(y, p)) / wb.distribute.size()))
        pair[0].function = lambda y, p: tf.reduce_mean(squared(y, tf.reduce_sum(p, 0)))
        for model in pair:
            model.train_on_batch(X[:7], Y[:7])
        self.assertAllClose(pair[1].get_weights(), pair[0].get_weights(), atol=1e-5)

    def test_added_sums_and_keras_losses_keep_their_size(self):
        terms = tf.square, lambda x: keras.losses.Huber()(0 * x, x), tf.reduce_mean
        # For this reduction the replicas meet between the model's call and the sum of its terms.
        summed = lambda: keras.losses.MeanSquaredError(reduction="sum")  # noqa: E731
        self.assertAlike(both(dense(lambda: Adding(*terms)), loss=summed))

    def test_keras_losses_inside_a_loss_and_as_a_metric(self):
        loss = lambda y, outputs: 2 * keras.losses.Huber()(y, outputs)  # noqa: E731
        self.assertAlike(both(dense(), loss=lambda: loss, metrics=lambda: [keras.losses.Huber()]))

    def test_a_model_that_couples_examples_gets_whole_batches(self):
        def build():
            term = lambda x: tf.reduce_mean(in_batch_softmax(x, x[:, ::-1]))  # noqa: E731
            return wb.cluster_weights(dense(lambda: Adding(term))(), 4)

        self.assertAlike(both(build, metrics=lambda: ["mae"]), whole=True)

    def test_tables_are_rehearsed_without_a_trace(self):
        def build():
            table = wb.embeddings.DynamicEmbedding(2, admit_after=2, name="table")
            return helpers.sequential((), table, dtype="int64")

        optimizer = lambda: wb.embeddings.DynamicEmbeddingOptimizer("adagrad")  # noqa: E731
        options = {"loss": lambda: in_batch_softmax, "metrics": lambda: [in_batch_accuracy]}
        pair = both(build, optimizer=optimizer, **options)
        runs = [model.fit(np.arange(11) % 7, Y, shuffle=False, **QUIET) for model in pair]
        self.assertAllClose(runs[1].history, runs[0].history)
        single, (keys, rows) = (model.get_layer("table").items() for model in pair)
        self.assertAllEqual(keys, range(4))
        self.assertAllClose(rows, single[1])

    def test_whole_batches_are_joined_from_each_workers_own(self):
        def build():
            text, x = keras.Input((), dtype="string"), keras.Input((6,))
            lengths = layers.Lambda(
                lambda t: tf.cast(tf.strings.length(t), "float32")[:, None], (1,)
            )
            return keras.Model([text, x], lengths(text) * (x - keras.ops.mean(x, 0)))

        single, distributed = both(build)
        text = np.array(["é" * i for i in range(2 * SIZE)], object)
        rows = tf.data.Dataset.from_tensor_slices(((text, X[: 2 * SIZE]),))
        count = 2 * SIZE // WORKERS
        own = rows.skip(WORKER * count).take(count).batch(2)
        with self.assertWarnsRegex(UserWarning, "an output makes the examples"):
            outputs = distributed.predict(
                STRATEGY.distribute_datasets_from_function(lambda _: own), verbose=0
            )
        self.assertAllClose(outputs, single.predict(rows.batch(2 * SIZE), verbose=0), atol=1e-5)

    @parameterized.named_parameters(
        ("mean", OwnLoss, lambda y, p: tf.reduce_mean(squared(y, p)), False),
        ("sum", OwnLoss, lambda y, p: tf.nn.compute_average_loss(squared(y, p), None, 5), False),
        ("step", OwnStep, lambda y, p: tf.reduce_mean(squared(y, p)), False),
        ("coupled", OwnStep, lambda y, p: keras.losses.Huber()(y, p - p[::-1]), True),
    )
    def test_own_losses_and_steps(self, cls, function, whole):
        pair = both(lambda: cls(function))
        self.assertAlike(pair, whole=whole)
        self.assertEqual(pair[1].calls.numpy(), 6)  # The rehearsal leaves no trace.

    def test_a_rehearsal_may_build_the_model(self):
        class Unbuilt(keras.Model):
            def __init__(self):
                super().__init__()
                self.dense = layers.Dense(2)

            def call(self, x):
                return self.dense(x)

        model = both(Unbuilt)[1]
        outputs = model.predict(X, **QUIET)
        self.assertIs(model.dense.kernel.value.distribute_strategy, STRATEGY)
        self.assertAllClose(outputs, X @ model.get_weights()[0], atol=1e-5)

    def test_a_loss_that_may_be_divided_already_is_refused(self):
        for function in (
            lambda y, p: tf.reduce_mean(squared(y, p)) / SIZE,
            lambda y, p: tf.reduce_mean(squared(y, p) / SIZE),
            lambda y, p: tf.reduce_mean(tf.reduce_sum(tf.square(y - p) * (1 / SIZE), 1)),
            lambda y, p: tf.reduce_sum(with_gathered_candidates(y, p)),
        ):
            model = both(functools.partial(OwnLoss, function))[1]
            self.assertRaisesRegex(ValueError, r"distribute.size\(\)", model.fit, X, Y, **QUIET)

    def test_random_layers_and_batch_norm_do_not_count_as_coupling(self):
        more = (
            lambda: layers.Dropout(0.5),
            layers.BatchNormalization,
            lambda: Adding(tf.reduce_mean),
        )
        model = both(lambda: wb.quantization.quantize_model(dense(*more)()))[1]
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*whole batch")
            model.fit(X, Y, **QUIET)

    def test_evaluation_uses_the_statistics_that_a_file_would_get(self):
        single, distributed = both(dense(lambda: layers.BatchNormalization(momentum=0.5)))
        history = distributed.fit(X, Y, validation_data=(X, Y), **QUIET).history
        with cluster.outside_replicas():
            single.set_weights([wb.distribute.broadcast(w, 0) for w in distributed.get_weights()])
        self.assertAllClose(history["val_loss"], [single.evaluate(X, Y, **QUIET)], atol=1e-5)

    def test_gradients_are_accumulated(self):
        def optimizer():
            options = {"global_clipnorm": 0.5, "weight_decay": 0.1, "use_ema": True}
            return keras.optimizers.Adam(0.1, gradient_accumulation_steps=2, **options)

        pair = both(lambda: wb.cluster_weights(dense()(), 4), optimizer=optimizer)
        self.assertAlike(pair)
        for expected, variable in zip(*(model.optimizer.variables for model in pair), strict=True):
            for copy in STRATEGY.experimental_local_results(variable.value):
                self.assertAllClose(copy, expected.numpy(), atol=1e-5)

    def test_a_model_with_our_layers_must_be_prepared(self):
        for make, method, eager in (
            (lambda: wb.cluster_weights(layers.Dense(2), 4), "fit", False),
            (lambda: wb.pruning.prune_low_magnitude(layers.Dense(2)), "evaluate", True),
            (lambda: wb.quantization.quantize_model(dense()()), "evaluate", False),
            (lambda: wb.embeddings.DynamicEmbedding(2, combiner="sum"), "evaluate", False),
        ):
            with STRATEGY.scope():
                layer = make()
                dtype = "int64" if isinstance(layer, wb.embeddings.DynamicEmbedding) else "float32"
                model = helpers.sequential((6,), layer, dtype=dtype)
                model.compile("sgd", "mse", run_eagerly=eager)
            x = X.astype(dtype)
            STRATEGY.run(model, [x])  # A loop of one's own needs no such call.
            with self.assertRaisesRegex(ValueError, "not prepared .*distribute.prepare"):
                getattr(model, method)(x, Y, batch_size=SIZE, verbose=0)
