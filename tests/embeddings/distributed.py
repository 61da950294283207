"""Tables on replicas and on workers, against one device. `cluster_test.py` runs this."""

import contextlib
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

import weightbook as wb
from tests import helpers
from tests.distribute import cluster
from tests.embeddings import support
from tests.embeddings.storage import tfra_test
from weightbook.distribute._collectives import collective_ops
from weightbook.distribute._collectives.exchange import Exchange
from weightbook.embeddings import DynamicEmbedding, DynamicEmbeddingOptimizer
from weightbook.embeddings._layers.dynamic import table_of
from weightbook.embeddings._table.partition import Partition

LIMITS = {"admit_after": 2, "max_size": 10}


def pair(make_optimizer, **options):
    """A distributed model, and its twin on one device."""
    x, _ = support.batch()
    alone = support.recommender(make_optimizer(), **options)
    alone(x)
    with cluster.STRATEGY.scope():
        model = support.recommender(make_optimizer(), eager=False, shards=5, **options)
        model(x)
    model.set_weights(alone.get_weights())
    return wb.distribute.prepare(model), alone


class TablesTest(support.TestCase):
    def folders(self):
        """The chief's folder, and the one that this worker saves to."""
        folder = cluster.shared_folder(self)
        return folder / "0", folder / str(cluster.WORKER)

    def test_fit_equals_one_device_and_everything_saves(self):
        model, alone = pair(lambda: keras.optimizers.Adam(0.05, global_clipnorm=0.1), **LIMITS)
        x, y = support.batch(37)  # The last batch has fewer examples than there are replicas.
        chiefs, own = self.folders()
        for each in model, alone:
            each.fit(x, y, batch_size=12, epochs=2, shuffle=False, verbose=0)
        self.assertSameModel(model, alone, tolerance=1e-4)
        self.assertAllClose(model.predict(x, verbose=0), alone(x), atol=1e-4)
        if cluster.WORKERS > 1:
            table = table_of(model.tables["user"])
            self.assertLess(table.rows.size, 10)
            with self.assertRaisesRegex(tf.errors.InvalidArgumentError, "inside strategy.run"):
                tf.function(model.tables["user"])(x["user"])

        tf.train.Checkpoint(model=model).write(str(own / "ckpt"))
        model.save(chiefs / "model.keras")
        wb.export.save_saved_model(
            wb.cluster_weights(model, 256), chiefs / "served", input_signature=support.SIGNATURE
        )
        self.assertLen(list(chiefs.glob("ckpt.data-*")), 11)
        restored = support.recommender(**LIMITS)
        tf.train.Checkpoint(model=restored).read(str(chiefs / "ckpt")).expect_partial()
        for other in restored, keras.saving.load_model(chiefs / "model.keras"):
            self.assertSameModel(model, other)
        loaded = tf.saved_model.load(chiefs / "served")
        self.assertAllClose(loaded.serve(x), model(x))
        self.assertAllClose(wb.embeddings.cluster_table(model)(x), model(x))

    def test_accumulated_gradients_equal_those_of_one_device(self):
        model, alone = pair(lambda: keras.optimizers.Adam(0.05, gradient_accumulation_steps=2))
        for each in model, alone:
            each.fit(*support.batch(48), batch_size=12, shuffle=False, verbose=0)
        self.assertSameModel(model, alone, tolerance=1e-4)

    def test_a_custom_loop_resumes_from_one_device(self):
        def make():
            inner = keras.optimizers.Adagrad(0.5, clipnorm=0.05)
            optimizer = keras.optimizers.LossScaleOptimizer(DynamicEmbeddingOptimizer(inner))
            table, dense = DynamicEmbedding(2, shards=4), keras.layers.Dense(1)
            return tf.train.Checkpoint(table=table, dense=dense, optimizer=optimizer)

        def step(state, ids, factors):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(state.dense(state.table(ids))[:, 0] * factors)
                loss = state.optimizer.scale_loss(loss)
            variables = state.table.weights + state.dense.weights
            state.optimizer.apply(tape.gradient(loss, variables), variables)

        @tf.function(autograph=False)
        def on_replicas(ids, factors):
            def replica():
                rank = wb.distribute.rank()
                for _ in range(2):  # The second lookup must see the first step.
                    step(state, ids[rank], factors[rank])

            cluster.STRATEGY.run(tf.autograph.experimental.do_not_convert(replica))

        rng, alone = np.random.default_rng(0), make()
        step(alone, support.EXTREMES, 1.0)
        prefix = alone.write(str(self.folders()[1] / "ckpt"))
        with cluster.STRATEGY.scope():
            state = make()
            state.read(prefix)
            state.dense.build((None, 2))
        for overflows in False, True, False:
            ids = rng.choice([*support.EXTREMES[:3], 5, 6, 7], (cluster.SIZE, 3))
            factors = rng.normal(size=ids.shape).astype("float32")
            factors[-1, 0] = np.inf if overflows else 1  # On the last replica alone.
            on_replicas(ids, factors)
            for _ in range(2):
                step(alone, ids.ravel(), factors.ravel())
        for ours, theirs in zip(state.optimizer.variables, alone.optimizer.variables, strict=True):
            for copy in cluster.STRATEGY.experimental_local_results(ours.value):
                self.assertAllClose(copy, theirs, msg=ours.path)
        self.assertSameTable(state.table, alone.table, ["accumulator"], 1e-5)
        self.assertAllClose(state.dense.kernel, alone.dense.kernel)
        self.assertEqual(state.optimizer.iterations.numpy(), 5)

    def test_all_may_save_to_one_folder_and_one_bad_shard_stops_all(self):
        for _ in range(cluster.WORKER):
            DynamicEmbedding(1)  # So that the workers' made-up names differ.
        with cluster.STRATEGY.scope():
            layer = DynamicEmbedding(4, shards=cluster.WORKERS)
        (copy := DynamicEmbedding(4)).set_weights(layer.get_weights())
        self.assertAllEqual(
            layer(np.arange(9) + cluster.WORKER), copy(np.arange(9) + cluster.WORKER)
        )
        wb.embeddings.import_tfra(layer, tfra_test.SAMPLE / "TFRADynamicEmbedding")
        checkpoint, chiefs = tf.train.Checkpoint(table=layer), self.folders()[0]
        manager = tf.train.CheckpointManager(checkpoint, chiefs, max_to_keep=1)
        for _ in range(3):
            checkpoint.restore(manager.save()).assert_consumed()
        tf.function(lambda: checkpoint.write(str(chiefs / "traced")))()
        checkpoint.read(str(chiefs / "traced"))
        self.assertLen(list(chiefs.glob("ckpt-*")), cluster.WORKERS + 2)
        wb.distribute.barrier()

        file = chiefs / f"ckpt-3.data-{cluster.WORKERS - 1:05}-of-{cluster.WORKERS + 1:05}"
        if cluster.WORKER == 0:
            file.unlink()
        wb.distribute.barrier()
        with self.assertRaisesRegex(OSError, f"{file} is missing"):
            checkpoint.restore(tf.train.latest_checkpoint(chiefs)).expect_partial()
        tfra_test.check_imported(self, layer)

    def test_all_tables_share_their_exchanges(self):
        class Chained(keras.Model):
            """Has tables of several kinds, and a last lookup that needs the rows of the first."""

            def __init__(self, count):
                super().__init__()
                self.tables = [
                    DynamicEmbedding(
                        1 + i % 3,
                        max_size=9 + i,
                        dtype=f"float{32 << i % 2}",
                        name=f"t{i}",
                    )
                    for i in range(count)
                ]
                self.mean = keras.metrics.Mean()

            def call(self, x):
                sums = []
                for i, table in enumerate(self.tables):
                    ids = tf.as_string(x) if i == 2 else x + i
                    sums.append(tf.cast(tf.reduce_sum(table(ids), 1, True), "float32"))
                    self.mean.update_state(sums[-1])  # It writes a variable between the lookups.
                later = self.tables[0](tf.cast(sums[0][:, 0] > 0, tf.int64))
                return tf.add_n(sums) + later

        def collectives(model):
            x, y = np.arange(24) % 19, np.arange(24.0)
            # Not all eager collectives, since the check of the workers' copies goes by the clock.
            own = (Exchange, "_swap"), (Partition, "total"), (Partition, "all_gather")
            with contextlib.ExitStack() as stack:
                run, *eager = (
                    stack.enter_context(
                        mock.patch.object(*each, autospec=True, side_effect=getattr(*each))
                    )
                    for each in ((collective_ops, "_run"), *own)
                )
                for _ in range(2):
                    model.train_on_batch(x, y)
            traced = sum(tf.is_symbolic_tensor(c.kwargs.get("input")) for c in run.call_args_list)
            return traced, [each.call_count for each in eager]

        def make(count, eager=False):
            (model := Chained(count))(np.arange(2))
            model.compile(support.sgd(), "mse", run_eagerly=eager)
            return model

        with cluster.STRATEGY.scope():
            few, many = (wb.distribute.prepare(make(count)) for count in (1, 5))
        self.assertEqual(collectives(few), collectives(many))
        collectives(alone := make(5, eager=True))
        for table, expected in zip(many.tables, alone.tables, strict=True):
            self.assertSameTable(table, expected, tolerance=1e-4)

    def test_deltas_and_top_k(self):
        with cluster.STRATEGY.scope():
            source, target = DynamicEmbedding(2, shards=5), DynamicEmbedding(2)
        alone, folder, keys = DynamicEmbedding(2), self.folders()[0], np.arange(40)
        source.assign(keys, helpers.normal(40, 2))
        for number in range(2):
            source.remove([number])
            source.assign([7], [[number, 0]])
            with self.assertRaisesRegex(OSError, "is a folder"):
                wb.embeddings.save_delta(source, folder.parent.parent)
            wb.embeddings.save_delta(source, folder / str(number))
            for layer in target, alone:
                wb.embeddings.apply_delta(layer, folder / str(number))
                self.assertSameTable(layer, source)
        queries = helpers.normal(1 + cluster.WORKER, 2, seed=cluster.WORKER)
        for k in 3, 50:
            self.assertAllClose(source.top_k(queries, k), alone.top_k(queries, k))

        in_replica = tf.autograph.experimental.do_not_convert(
            lambda: (source.top_k(queries, 3)[1], source.size())
        )
        results = tf.function(lambda: cluster.STRATEGY.run(in_replica), autograph=False)()
        for result in cluster.STRATEGY.experimental_local_results(results):
            self.assertAllClose(result, (alone.top_k(queries, 3)[1], 38))
