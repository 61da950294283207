"""`save_delta` and `apply_delta`."""

import warnings
import zipfile
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import weightbook as wb
from tests import helpers
from tests.embeddings import support
from weightbook.embeddings import DynamicEmbedding, apply_delta, cluster_table, save_delta
from weightbook.embeddings._storage import delta_files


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
        apply_delta(target, self.save(source, full=True))
        self.assertRaisesRegex(ValueError, "a later series", apply_delta, target, paths[0])

    def test_other_models_and_later_versions_are_refused(self):
        path, wider = self.save(support.ranker("a")), support.ranker("a")
        wider = keras.Model(wider.input, keras.layers.Dense(2)(wider.layers[-2].output))
        with mock.patch.object(delta_files, "FORMAT_VERSION", 2):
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

    def test_rows_that_drift_from_the_centroids_are_reported_or_refitted(self):
        source, keys = DynamicEmbedding(2), np.arange(1000)
        source.assign(keys, helpers.normal(1000, 2))
        self.save(source)
        target = cluster_table(source)
        source.assign(keys[:9], 9 * helpers.normal(9, 2))
        with self.assertWarnsRegex(UserWarning, "full=True"):
            apply_delta(target, self.save(source))
        source.assign(keys[:900], 9 * helpers.normal(900, 2))
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            apply_delta(target, self.save(source))
        self.assertLess(np.mean((target(keys) - source(keys)) ** 2), 0.02 * 81)
        source.assign([1], [[np.nan, 0]])
        self.assertRaisesRegex(ValueError, "NaN", apply_delta, target, self.save(source))


if __name__ == "__main__":
    absltest.main()
