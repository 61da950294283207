"""Training on ranks that each have a part of the batch, against one process with all of it."""

import os
import warnings

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import weightbook as wb
from tests import helpers
from tests.horovod.programs.common import RANK, SIZE, hvd, own

layers, callbacks = keras.layers, hvd.keras.callbacks
X, Y = helpers.normal(12 * SIZE, 6), helpers.normal(12 * SIZE, 2, seed=1)
IDS = np.random.default_rng(0).integers(20, size=(12 * SIZE, 3))


def mlp(normalization=layers.Identity):
    return helpers.sequential((6,), layers.Dense(5, "tanh"), normalization(), layers.Dense(2))


def embedded():
    stack = layers.Embedding(20, 3), layers.Flatten(), layers.Dense(2)
    return helpers.sequential((3,), *stack, dtype="int64")


def with_table(dtype, **options):
    table = wb.embeddings.DynamicEmbedding(3, name="table", **options)
    return helpers.sequential((3,), table, layers.Flatten(), layers.Dense(2), dtype=dtype)


def built(build, optimizer, seed=0):
    keras.utils.set_random_seed(seed)
    model = build()
    model.compile(optimizer, "mse")
    return model


def fit(model, x, y, batch_size, *more, epochs=2):
    batches = tf.data.Dataset.from_tensor_slices((x, y)).batch(batch_size)
    return model.fit(batches, epochs=epochs, shuffle=False, verbose=0, callbacks=list(more)).history


def fit_on_ranks(model, x, *more, batch_size=4, epochs=2):
    first = callbacks.BroadcastGlobalVariablesCallback(0), callbacks.MetricAverageCallback()
    return fit(model, own(x), own(Y), batch_size, *first, *more, epochs=epochs)


def clipped_adam():
    return keras.optimizers.Adam(0.05, global_clipnorm=0.3)


def sgd(**options):
    return keras.optimizers.SGD(0.1, **options)


class TrainingTest(helpers.TestCase):
    def assertSameOnAllRanks(self, values):
        self.assertAllClose(values, hvd.broadcast_object(values), rtol=0, atol=0)

    def assertTrainAlike(self, single, model, x, atol=1e-5):
        expected, history = fit(single, x, Y, 4 * SIZE), fit_on_ranks(model, x)
        self.assertAllClose(history["loss"], expected["loss"], atol=atol)
        self.assertAllClose(model(x), single(x), atol=atol)
        self.assertSameOnAllRanks(model(x).numpy())

    def test_fit_starts_from_rank_0_and_resumes_from_its_file(self):
        single = built(lambda: mlp(layers.BatchNormalization), clipped_adam())
        optimizer = hvd.DistributedOptimizer(clipped_adam())
        model = built(lambda: mlp(hvd.SyncBatchNormalization), optimizer, seed=RANK)
        self.assertTrainAlike(single, model, X)

        path = os.path.join(os.environ["SHARED"], "resumed.keras")
        if RANK == 0:
            model.save(path)
            model = hvd.keras.load_model(path)
        else:
            optimizer = hvd.DistributedOptimizer(clipped_adam())
            model = built(lambda: mlp(hvd.SyncBatchNormalization), optimizer, seed=7)
        self.assertTrainAlike(single, model, X)

    def test_a_model_that_only_its_first_batch_builds(self):
        optimizer = hvd.DistributedOptimizer(sgd(momentum=0.9))
        stack = lambda: keras.Sequential([layers.Dropout(0.5), layers.Dense(2)])  # noqa: E731
        model = built(stack, optimizer, seed=RANK)
        fit_on_ranks(model, X)
        self.assertSameOnAllRanks(model.get_weights() + [v.numpy() for v in optimizer.variables])
        masks = hvd.allgather(model.layers[0](np.ones((1, 64)), training=True))
        self.assertNotAllEqual(masks[0], masks[1])

    def test_a_pruned_and_clustered_model(self):
        def build():
            schedule = wb.pruning.PolynomialDecay(0.2, 0.6, 0, 4, frequency=1)
            return wb.cluster_weights(wb.pruning.prune_low_magnitude(mlp(), schedule), 4)

        single = built(build, clipped_adam())
        model = built(build, hvd.DistributedOptimizer(clipped_adam()), seed=RANK)
        self.assertTrainAlike(single, model, X, atol=1e-4)
        self.assertIn(0.6, wb.pruning.sparsity(model).values())
        path = os.path.join(os.environ["SHARED"], f"of-rank-{RANK}.safetensors")
        wb.export.save_packed(model, path)
        self.assertNotEmpty(wb.read_packed(path))

    @parameterized.named_parameters(
        ("integers", "int64", lambda inner: hvd.DistributedOptimizer(_for_tables(inner))),
        ("strings", "string", lambda inner: _for_tables(hvd.DistributedOptimizer(inner))),
    )
    def test_each_rank_has_the_whole_dynamic_table(self, dtype, distribute):
        ids = tf.constant(IDS) if dtype == "int64" else tf.strings.as_string(IDS)
        build = lambda: with_table(dtype, max_size=16)  # noqa: E731
        single = built(build, _for_tables(clipped_adam()))
        model = built(build, distribute(clipped_adam()), seed=RANK)
        for each, rank in (single, 0), (model, RANK):
            each.layers[0].assign(ids[rank, :1], [[1.0, 2.0, 3.0 + rank]])
        self.assertTrainAlike(single, model, ids)
        for slot in None, "momentum":
            (keys, rows), expected = (each.layers[0].items(slot) for each in (model, single))
            self.assertAllEqual(keys, expected[0])
            self.assertAllClose(rows, expected[1], atol=1e-5)

    def test_a_loop_that_broadcasts_inside_its_first_step(self):
        model = built(lambda: with_table("int64"), optimizer := _for_tables(clipped_adam()), RANK)
        model.layers[0].assign([100 + RANK], [[1.0, 2.0, 3.0]])

        @tf.function
        def step(is_first):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((model(own(IDS)) - own(Y)) ** 2)
            tape = hvd.DistributedGradientTape(tape, sparse_as_dense=True)
            optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
            if is_first:
                hvd.broadcast_variables([*model.variables, *optimizer.variables], 0)
            return model(IDS)

        for is_first in True, False:
            self.assertSameOnAllRanks(step(is_first).numpy())
        self.assertAllEqual(model.layers[0].items()[0], [*np.unique(IDS), 100])

    @parameterized.parameters(
        ({"gradient_predivide_factor": 4.0}, 1, 1e-6),
        ({"op": hvd.Sum, "sparse_as_dense": True}, SIZE, 1e-6),
        ({"compression": hvd.Compression.fp16}, 1, 1e-3),
    )
    def test_the_tape_with_sparse_none_and_local_gradients(self, options, factor, atol):
        model, unused, local = built(embedded, None), tf.Variable(1.0), tf.Variable(1.0)
        sources = {"model": model.trainable_weights, "unused": unused, "local": local}

        def gradients(tape, x, y):
            with tape:
                loss = tf.reduce_mean((model(x) - y) ** 2) + local * RANK
            return tape.gradient(loss, sources)

        expected = gradients(tf.GradientTape(), IDS, Y)["model"]
        tape = hvd.DistributedGradientTape(tf.GradientTape(), **options)
        tape.register_local_source(local)
        found = gradients(tape, own(IDS), own(Y))
        self.assertIsNone(found["unused"])
        self.assertAllClose(found["local"], RANK / SIZE)
        is_sparse = isinstance(found["model"][0], tf.IndexedSlices)
        self.assertEqual(is_sparse, "sparse_as_dense" not in options)
        for pair in zip(found["model"], expected, strict=True):
            ours, theirs = map(tf.convert_to_tensor, pair)
            self.assertAllClose(ours, theirs * factor, atol=atol)

    def test_the_number_of_collectives_does_not_grow_with_the_variables(self):
        def collectives(count):
            variables = [tf.Variable(tf.ones([4, i + 1])) for i in range(2 * count)]

            def gradients():
                with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
                    loss = [*variables[:count], *(tf.gather(v, [0]) for v in variables[count:])]
                    loss = sum(map(tf.reduce_sum, loss))
                return tape.gradient(loss, variables)

            ops = tf.function(gradients).get_concrete_function().graph.get_operations()
            # One that may be empty is in a branch.
            return sum("Collective" in op.type or op.type == "If" for op in ops)

        self.assertEqual(collectives(2), collectives(9))

    @parameterized.parameters(True, False)
    def test_backward_passes_per_step(self, average):
        single = built(embedded, keras.optimizers.SGD(0.1 if average else 0.3, 0.5))
        options = {"backward_passes_per_step": 3, "average_aggregated_gradients": average}
        model = built(embedded, hvd.DistributedOptimizer(sgd(momentum=0.5), **options))
        fit(single, IDS, Y, 6 * SIZE)
        fit_on_ranks(model, IDS, batch_size=2)
        self.assertAllClose(model.get_weights(), single.get_weights(), atol=1e-5)
        self.assertEqual(model.optimizer.iterations.numpy(), 12)

    def test_all_ranks_skip_a_step_that_overflows_on_one(self):
        variable = keras.Variable([1.0])
        inner = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0))
        # `compile` adds loss scaling in this way, after the optimizer has been distributed.
        optimizer = keras.optimizers.LossScaleOptimizer(inner, initial_scale=4.0)
        step = tf.function(lambda gradient: optimizer.apply([gradient], [variable]))
        step(tf.constant([np.inf if RANK == 1 else 4.0]))
        step(tf.constant([2.0 * RANK]))
        self.assertAllClose(variable, [1 - (SIZE - 1) / 2])

    def test_warmup_with_momentum_correction(self):
        model = built(lambda: helpers.sequential((6,), layers.Dense(2, use_bias=False)), None)
        model.compile(hvd.DistributedOptimizer(sgd(momentum=0.9)), "mse")
        kernel, velocity = model.get_weights()[0].astype("f8"), 0
        for step in range(9):
            x, y = (a[step % 3 * 4 * SIZE :][: 4 * SIZE] for a in (X, Y))
            # Goyal et al., equation 9: the rate is outside the momentum.
            velocity = 0.9 * velocity + 2 * x.T @ (x @ kernel - y) / y.size
            kernel -= 0.05 / SIZE * (1 + (SIZE - 1) * min((step + 1) / 6, 1)) * velocity
        history = fit_on_ranks(model, X, callbacks.LearningRateWarmupCallback(0.05, 2), epochs=3)
        self.assertAllClose(model.get_weights()[0], kernel, atol=1e-5)
        self.assertAllClose(history["lr"], [0.05 / SIZE * (1 + SIZE) / 2, 0.05, 0.05])

    def test_batch_norm_weighs_uneven_and_masked_batches(self):
        x, mask = 1000 + helpers.normal(2 * SIZE + 1, 4, 3), helpers.normal(2 * SIZE + 1, 4) > -1
        outputs = hvd.SyncBatchNormalization()(own(x), mask=tf.constant(own(mask)), training=True)
        kept = x[mask].astype("f8")
        expected = (own(x) - kept.mean(0)) / np.sqrt(kept.var(0) + 1e-3)
        self.assertAllClose(outputs, expected, atol=1e-3)

    def test_local_layers_and_their_slots_stay_on_their_rank(self):
        model = built(mlp, None, seed=RANK)
        local = model.layers[0]
        optimizer = hvd.keras.PartialDistributedOptimizer(sgd(momentum=0.9), local_layers=local)
        model.compile(optimizer, "mse")
        callback = callbacks.BroadcastGlobalVariablesCallback(0, local_variables=local.weights)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Gradients do not exist")
            fit(model, own(X), own(Y), 12, callback, epochs=1)
        for variable in local.kernel, optimizer.momentums[0]:
            self.assertNotAllClose(*hvd.allgather_object(variable)[:2])
        self.assertSameOnAllRanks([model.get_weights()[2], optimizer.momentums[2].numpy()])


def _for_tables(optimizer):
    return wb.embeddings.DynamicEmbeddingOptimizer(optimizer)
