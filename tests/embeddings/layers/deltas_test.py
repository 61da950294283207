"""`save_delta` and `apply_delta`."""

import zipfile
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import weightbook as wb
from tests import helpers
from tests.embeddings import support
from weightbook.embeddings import (
    ClusteredEmbedding,
    DynamicEmbedding,
    apply_delta,
    cluster_table,
    save_delta,
)
from weightbook.embeddings._storage import changes, checks, delta_files


def built(**options):
    (model := support.Recommender(options))(support.batch()[0])
    return model


class DeltasTest(support.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = helpers.temp_dir(self)

    def save(self, model, **options):
        save_delta(model, path := self.folder / str(len(list(self.folder.iterdir()))), **options)
        return path

    @helpers.quick
    def test_a_served_model_follows_training_with_admission_eviction_and_expiry(self):
        source, target = support.trained(1, shards=2, max_age=2, **support.LIMITS), built(shards=3)
        target.tables["user"].assign([12345], np.ones((1, 4)))
        for seed in range(1, 6):
            support.train(source, [seed])
            source.tables["user"].remove(source.tables["user"].items()[0][:1])
            apply_delta(target, self.save(source))
            self.assertSameModel(source, target, slots=())

    def test_a_delta_holds_only_what_changed(self):
        source, target, optimizer = DynamicEmbedding(16), DynamicEmbedding(16), support.sgd()
        step = tf.function(lambda ids: support.step(source, optimizer, ids), autograph=False)
        step(np.arange(200))  # It is traced before any change is logged.
        source.assign(np.arange(20_000), helpers.normal(20_000, 16))
        with support.small_chunks():
            first = self.save(source)
            step(np.arange(100, 300))
            second = self.save(source)
        self.assertLess(second.stat().st_size, 0.02 * first.stat().st_size)
        for path in first, second, self.save(source):
            apply_delta(target, path)
        self.assertSameTable(source, target)

    @parameterized.parameters(False, True)
    def test_a_wrong_delta_changes_nothing(self, clustered):
        source, target = support.trained(1), built()
        paths = [self.save(support.train(source, [seed])) for seed in range(4)]
        with self.assertRaisesRegex(ValueError, "from the full one"):
            apply_delta(target, paths[1])
        for path in paths[:2]:
            apply_delta(target, path)
        target = cluster_table(target) if clustered else target
        before, data, bad = target.get_weights(), paths[2].read_bytes(), self.folder / "bad"
        for path in paths[0], paths[1], paths[3]:
            with self.assertRaisesRegex(ValueError, "Apply delta 2 next"):
                apply_delta(target, path)
        with zipfile.ZipFile(paths[2]) as archive:  # The last byte of each member.
            ends = [member.header_offset - 1 for member in archive.infolist()[1:]]
        flipped = (data[:i] + bytes([data[i] ^ 1]) + data[i + 1 :] for i in ends)
        for damaged in b"", data[:-1], data[: len(data) // 2], *flipped:
            bad.write_bytes(damaged)
            with self.assertRaisesRegex(ValueError, "bad is cut short, damaged"):
                apply_delta(target, bad)
        for old, new in zip(before, target.get_weights(), strict=True):
            self.assertAllEqual(old, new)
        apply_delta(target, paths[2])
        source.set_weights(source.get_weights())
        apply_delta(target, self.save(source))
        self.assertRaisesRegex(ValueError, "a later series", apply_delta, target, paths[0])

    def test_other_models_and_later_versions_are_refused(self):
        path, wider = self.save(support.ranker("a")), support.ranker("a")
        wider = keras.Model(wider.input, keras.layers.Dense(2)(wider.layers[-2].output))
        with mock.patch.object(delta_files, "FORMAT_VERSION", 3):
            newer = self.save(support.ranker("a"))
        for model, file, message in (
            (wider, path, r"dense/bias of shape \(1,\)"),
            (wb.cluster_weights(support.ranker("a"), 2), path, "Strip the model"),
            (support.ranker("a"), newer, "Upgrade weightbook"),
            (helpers.sequential((1,), keras.layers.Dense(1)), path, "has no table"),
        ):
            self.assertRaisesRegex(ValueError, message, apply_delta, model, file)

    def test_a_clustered_trainer_sends_the_values_that_it_computes_with(self):
        source, target = wb.cluster_weights(support.ranker("a"), 2), support.ranker("a")
        apply_delta(target, self.save(source))
        self.assertAllClose(target(x := support.ids_for("a")), source(x))

    def test_a_failed_save_loses_no_change(self):
        source, target = DynamicEmbedding(1), DynamicEmbedding(1)
        for key in range(2):
            source.assign([key], [[1]])
            self.assertRaises(OSError, save_delta, source, self.folder)
            apply_delta(target, self.save(source))
        self.assertSameTable(source, target)

    def test_a_server_may_start_from_a_file_and_a_restored_trainer_starts_a_new_series(self):
        source, x = support.ranker("a"), support.ids_for("a")
        source.train_on_batch(x, np.ones(16))
        self.save(source)
        targets = self.reloaded(source), self.reloaded(cluster_table(source, 8))
        weights = source.get_weights()
        source.get_layer("a").remove(x[0][:3])
        paths = [self.save(source)]
        source.set_weights(weights)
        for path, expected in zip([*paths, self.save(source)], [False, True], strict=True):
            for target in targets:
                apply_delta(target, path)
                self.assertEqual(np.allclose(target(x), source(x)), expected)

    @parameterized.parameters(None, True)
    def test_a_clustered_copy_equals_a_dict_in_graphs_traced_before(self, jit_compile):
        rng, source, probes = np.random.default_rng(0), DynamicEmbedding(3), np.arange(-50, 3050)
        values = np.float32([-2, -1, 0.5, 3])  # Two bits hold these exactly.
        source.assign(np.arange(-9, 3000, 2), rng.choice(values, (1505, 3)))
        source.assign(support.EXTREMES, rng.choice(values, (8, 3)))
        self.save(source)
        target, probes = cluster_table(source, 2), np.concatenate([probes, support.EXTREMES])
        queries = helpers.normal(4, 3)
        read = tf.function(
            lambda: [target(probes), target.top_k(queries, 30)[0], target.size()],
            jit_compile=jit_compile,
        )
        for count in 0, 5, 100, 3:  # The third is large enough to be merged.
            read()
            source.assign(rng.choice(probes, count), rng.choice(values, (count, 3)))
            source.remove([*rng.choice(probes, count), *source.top_k(queries, 1)[1].numpy()[:, 0]])
            apply_delta(target, self.save(source))
            self.assertAllClose(
                read(), [source(probes), source.top_k(queries, 30)[0], source.size()]
            )
            self.assertTopK(target, queries, 30, source.items()[0])

    def test_a_clustered_copy_is_saved_with_its_deltas(self):
        source, x = support.ranker("a"), support.ids_for("a")
        with self.assertWarns(UserWarning):
            target = cluster_table(source)
        self.save(source)
        for count in 3, 9:
            source.get_layer("a").assign(x[0][:count], helpers.normal(count, 4))
            apply_delta(target, self.save(source, full=count == 3))
            self.assertAllClose(target(x), source(x))
        folder = helpers.temp_dir(self)
        target.export(folder / "keras", verbose=False)
        wb.export.save_saved_model(target, folder / "ours")
        wb.export.save_packed(target, folder / "packed.safetensors")
        loaded = [tf.saved_model.load(folder / name) for name in ("keras", "ours")]
        copies = [self.reloaded(target), wb.export.load_packed(folder / "packed.safetensors")]
        for call in *copies, wb.cluster_weights(target, 8), *(each.serve for each in loaded):
            self.assertAllClose(call(x), source(x))
        prefix = tf.train.Checkpoint(target).write(str(folder / "ckpt"))
        tf.train.Checkpoint(copies[0]).read(prefix).assert_consumed()
        with self.assertRaisesRegex(ValueError, "has taken deltas"):
            tf.train.Checkpoint(target).read(prefix).expect_partial()

    @parameterized.parameters((9, 30, 0), (9, 0.01, 0), (900, 9, 0), (100, 1, 20))
    def test_a_clustered_copy_follows_rows_that_drift(self, count, factor, offset):
        source, keys = DynamicEmbedding(8), np.arange(1000)
        source.assign(
            keys, 1 + 0.1 * helpers.normal(1000, 8) if offset else helpers.normal(1000, 8)
        )
        self.save(source)
        target = cluster_table(source)
        source.assign(keys[:count], rows := factor * helpers.normal(count, 8, seed=1) - offset)
        apply_delta(target, self.save(source))
        self.assertLess(np.mean((target(keys[:count]) - rows) ** 2), 0.02 * np.mean(rows**2))
        copy = ClusteredEmbedding.from_config(target.get_config())
        copy.set_weights(target.get_weights())
        self.assertAllEqual(copy(keys), target(keys))

    def test_a_clustered_copy_follows_strings(self):
        source, query = DynamicEmbedding(1), tf.constant([[1.0]])
        source.assign(["a", "bé", ""], [[1], [2], [3]])
        self.save(source)
        model = keras.Model(x := keras.Input((1,)), cluster_table(source).top_k(x, 3)[1])
        (traced := tf.function(model))(query)
        source.assign(["new"], [[3]])
        source.remove([""])
        apply_delta(model.layers[1], self.save(source))
        model.export(folder := helpers.temp_dir(self), verbose=False)
        loaded = tf.saved_model.load(folder)
        for call in traced, self.reloaded(model), loaded.serve:
            self.assertAllEqual(call(query), tf.constant([["new", "bé", "a"]]))

    @parameterized.product(
        place=[(changes.Sender, "chunks"), (delta_files, "write"), (changes.Sender, "commit")],
        is_first=[False, True],
    )
    def test_ctrl_c_loses_no_change_whether_or_not_the_file_was_applied(self, place, is_first):
        def interrupted(*arguments):
            if place[1] == "write":
                original(*arguments)
            raise KeyboardInterrupt

        source, targets, original = (
            DynamicEmbedding(1),
            [DynamicEmbedding(1) for _ in "ab"],
            getattr(*place),
        )
        for path in [] if is_first else [self.save(source)] * 2:
            apply_delta(targets[0], path)
            targets.reverse()
        source.assign([1, 2], [[1], [2]])
        with mock.patch.object(*place, interrupted), self.assertRaises(KeyboardInterrupt):
            save_delta(source, cut := self.folder / "cut")
        if cut.exists():
            apply_delta(targets[0], cut)
        source.remove([1])
        path = self.save(source)
        for target in targets:
            apply_delta(target, path)
            self.assertSameTable(source, target)

    def test_a_server_that_is_up_to_date_may_skip_a_full_delta(self):
        source, skipping, taking, new = (DynamicEmbedding(1) for _ in range(4))
        source.assign([1], [[1]])
        first = self.save(source)
        source.assign([2, 3], [[2], [3]])
        full = self.save(source, full=True)
        source.remove([3])
        last = self.save(source)
        for target, paths in (skipping, [first]), (taking, [first, full]), (new, [full]):
            for path in *paths, last:
                apply_delta(target, path)
            self.assertSameTable(source, target)
            self.assertRaisesRegex(ValueError, "out of order", apply_delta, target, full)

    @parameterized.parameters(0, 1)
    def test_nan_reaches_no_server(self, in_table):
        source, target, x = support.ranker("a"), support.ranker("a"), support.ids_for("a")
        apply_delta(target, self.save(source))
        table, bias, before = source.get_layer("a"), source.layers[-1].bias, target(x)
        spoil = (lambda x: bias.assign([x]), lambda x: table.assign([1], [[x] * 4]))[in_table]
        table.assign(x[0], helpers.normal(16, 4))
        spoil(np.nan)
        self.assertRaisesRegex(ValueError, "holds NaN", self.save, source)
        spoil(2.0)
        mended = self.save(source)
        expected = source(x)
        spoil(np.inf)
        with mock.patch.object(checks, "check_finite"):  # As an earlier release did.
            spoiled = self.save(source, full=True)
        self.assertRaisesRegex(ValueError, "holds NaN", apply_delta, target, spoiled)
        self.assertAllEqual(target(x), before)
        apply_delta(target, mended)
        self.assertAllEqual(target(x), expected)

    @parameterized.parameters(
        ({"vocabulary": "ba"}, "another vocabulary"),
        ({"activation": "relu"}, "another activation: 'relu'"),
        ({"initializer": "zeros"}, "another initializer"),
        ({"initializer": keras.initializers.RandomUniform(seed=2)}, "another seed"),
        ({"padding_id": 0}, "another padding_id"),
        ({"combiner": "mean"}, "another combiner"),
    )
    def test_a_model_with_other_settings_is_refused(self, change, message):
        def make(vocabulary="ab", activation=None, **options):
            ids, words = keras.Input((2,), dtype="int64"), keras.Input((), dtype="string")
            seeded = {"initializer": keras.initializers.RandomUniform(seed=1), "combiner": "sum"}
            rows = DynamicEmbedding(3, name="a", **seeded | options)(ids)
            rows += keras.layers.StringLookup(vocabulary=[*vocabulary], output_mode="one_hot")(
                words
            )
            return keras.Model([ids, words], keras.layers.Dense(1, activation)(rows))

        apply_delta(make(), self.save(make()))
        self.assertRaisesRegex(ValueError, message, apply_delta, make(), self.save(make(**change)))

    @parameterized.parameters(False, True)
    def test_a_server_takes_the_seed_of_a_table_without_a_name(self, clustered):
        source, target, x = support.ranker([None]), support.ranker([None]), support.ids_for("a")
        target = cluster_table(target) if clustered else target
        (traced := tf.function(target))(x)
        apply_delta(target, self.save(source))
        for call in target, traced, self.reloaded(target):
            self.assertAllClose(call(x), source(x))

    def test_normalization_follows_or_the_delta_is_refused(self):
        def make():
            ids, age = keras.Input((), dtype="int64"), keras.Input((1,))
            rows = DynamicEmbedding(1, name="a")(ids)
            return keras.Model([ids, age], rows + keras.layers.Normalization(name="n")(age))

        source, target, early = make(), make(), make()
        x = [np.arange(9), helpers.normal(9, 1)]
        target.predict(x, verbose=0)
        (too_early := tf.function(early))(x)
        traced, before = tf.function(target), early(x)
        for mean in 100, -5:
            source.get_layer("n").adapt(3 * x[1] + mean)
            apply_delta(target, path := self.save(source, full=True))
            for y in target(x), target.predict(x, verbose=0), traced(x), self.reloaded(target)(x):
                self.assertAllClose(y, source(x))
            self.assertRaisesRegex(ValueError, "before tracing", apply_delta, early, path)
            self.assertAllClose([early(x), too_early(x)], [before, before])
        self.assertAllClose(cluster_table(target)(x), source(x))

    def test_a_server_may_hold_some_layers_with_all_that_feed_them(self):
        def chain(*names):
            layers = [
                DynamicEmbedding(2, name="a"),
                *(keras.layers.Dense(2, name=n) for n in names),
            ]
            return helpers.sequential((), *layers, dtype="int64")

        source, x = chain("first", "second"), np.arange(3)
        apply_delta(target := chain("first"), path := self.save(source))
        self.assertAllEqual(target(x), source.layers[1](source.layers[0](x)))
        self.assertRaisesRegex(ValueError, "also needs 'first/", apply_delta, chain("second"), path)

    @parameterized.parameters(False, True)
    def test_a_server_may_hold_one_tower(self, shares_table):
        def tower(name, table=None):
            table = table or DynamicEmbedding(4, name="user" if shares_table else name)
            layers = [keras.Input((), dtype="int64"), table, *map(keras.layers.Dense, (3, 3))]
            return keras.Sequential(layers, name=name if shares_table else None)

        first, x = tower("user"), support.ids_for("ab")
        towers = first, tower("item", first.layers[0] if shares_table else None)
        inputs = [keras.Input((), dtype="int64") for _ in towers]
        score = keras.layers.Dot(1)([each(ids) for each, ids in zip(towers, inputs, strict=True)])
        source = support.compiled(keras.Model(inputs, score))
        targets = tower("user"), tower("item")
        for _ in range(2):
            source.train_on_batch(x, np.ones(16))
            path = self.save(source)
            for target, own, ids in zip(targets, towers, x, strict=True):
                apply_delta(target, path)
                self.assertAllEqual(target(ids), own(ids))
        if shares_table:
            with self.assertRaisesRegex(ValueError, "nothing that is surely the same"):
                apply_delta(tower("other"), self.save(source, full=True))


if __name__ == "__main__":
    absltest.main()
