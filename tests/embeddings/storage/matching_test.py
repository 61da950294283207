"""Every way of restoring matches tables by name."""

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

from tests import helpers
from tests.embeddings import support
from weightbook.embeddings import DynamicEmbedding, apply_delta, save_delta, warm_start

_WAYS = "checkpoint", "m.weights.h5", "m.weights.json", "m.keras", "list", "delta"


def tables_of(model):
    return [layer for layer in model.layers if isinstance(layer, DynamicEmbedding)]


def filled(model):
    for key, table in enumerate(tables_of(model)):
        table.assign([key], np.ones((1, table.output_dim)))
    return model


def keys_of(model):
    return [table.items()[0].tolist() for table in tables_of(model)]


class Late(keras.Model):
    """Creates its tables only when it is built."""

    def __init__(self, names):
        super().__init__()
        self.names = names

    def build(self, shape):
        self.tables = [DynamicEmbedding(2, name=name.format(self.name)) for name in self.names]

    def call(self, x):
        return sum(table(x) for table in self.tables)


class MatchingTest(support.TestCase):
    def checkpoint(self, **objects):
        return tf.train.Checkpoint(**objects).save(helpers.temp_dir(self) / "ckpt")

    def transfer(self, way, source, target):
        path = helpers.temp_dir(self) / way
        if way == "checkpoint":
            tf.train.Checkpoint(model=target).restore(
                self.checkpoint(model=source)
            ).expect_partial()
        elif way == "list":
            target.set_weights(source.get_weights())
        elif way == "delta":
            save_delta(source, path, full=True)
            apply_delta(target, path)
        else:
            options = {"max_shard_size": 1e-6} if "json" in way else {}
            source.save(path) if way == "m.keras" else source.save_weights(path, **options)
            target.load_weights(path)
        return target

    @parameterized.parameters(*_WAYS)
    @helpers.quick
    def test_named_tables_go_by_name_and_the_others_by_place(self, way):
        source = filled(support.ranker(["embedding_1", None, "embedding_2", None]))
        target = support.ranker(["embedding_2", None, "embedding_1", None])
        self.assertEqual(keys_of(self.transfer(way, source, target)), [[2], [1], [0], [3]])

    @parameterized.parameters(*_WAYS)
    def test_a_table_that_does_not_match_is_named_and_nothing_changes(self, way):
        source = filled(support.ranker(["t_1", "t_2"]))
        for names, message in (
            (["t_1"], "it has 't_2', which the model lacks"),
            (["t_1", "t_2", "t_3"], "the model has 't_3', which it lacks"),
            (["t_1", "t_3"], "has 't_3'.*has 't_2'"),
        ):
            if way == "delta" and names == ["t_1"]:
                message = "also needs 't_2'"  # A server may hold a part, but not this one.
            target = support.ranker(names)
            kernel = target.layers[-1].kernel.numpy()
            with self.subTest(message), self.assertRaisesRegex(ValueError, message):
                self.transfer(way, source, target)
            self.assertEqual(keys_of(target), [[]] * len(names))
            self.assertAllEqual(target.layers[-1].kernel, kernel)
        narrow = helpers.sequential((), DynamicEmbedding(1, name="user"), dtype="int64")
        wide = helpers.sequential((), DynamicEmbedding(2, name="user"), dtype="int64")
        with self.assertRaisesRegex(ValueError, "width 1, and user has 2"):
            self.transfer(way, narrow, wide)

    def test_a_load_that_sees_one_layer_at_a_time_refuses_a_swap(self):
        filled(support.ranker("ab")).save_weights(path := helpers.temp_dir(self) / "m.weights.h5")
        with self.assertRaisesRegex(ValueError, "is the table 'a', and not 'b'"):
            keras.saving.load_weights(support.ranker("ba"), path)

    def test_tables_that_are_created_after_the_restore_are_matched_too(self):
        source, x = Late(["a", "b", "{}_own"]), np.arange(2)
        source(x)
        prefix = self.checkpoint(model=filled(source))
        tf.train.Checkpoint(model=(target := Late(["b", "a", "{}_own"]))).restore(prefix)
        target(x)
        self.assertEqual(keys_of(target), [[1], [0], [2]])
        for names, message in (["a", "{}_own"], "it has 'b'"), ([*"abc", "{}_own"], "has 'c'"):
            tf.train.Checkpoint(model=(target := Late(names))).restore(prefix).expect_partial()
            for _ in range(2):
                with self.assertRaisesRegex(ValueError, message):
                    target(x)

    def test_of_two_restores_before_the_build_the_later_counts(self):
        sources, target, x = [Late("ab"), Late("ba")], Late("ab"), np.arange(2)
        for source in sources:
            source(x)
            tf.train.Checkpoint(model=target).restore(self.checkpoint(model=filled(source)))
        target(x)
        self.assertEqual(keys_of(target), [[1], [0]])

    def test_models_with_the_same_names_keep_their_own_tables(self):
        first, second = filled(support.ranker("ab")), filled(support.ranker("ba"))
        prefix, targets = self.checkpoint(x=first, y=second), [support.ranker("ab") for _ in "12"]
        tf.train.Checkpoint(y=targets[0]).restore(prefix).expect_partial()
        self.assertEqual(keys_of(targets[0]), [[1], [0]])
        tf.train.Checkpoint(x=targets[0], y=support.ranker("ba")).restore(prefix).expect_partial()
        self.assertEqual(keys_of(targets[0]), [[0], [1]])
        with self.assertRaisesRegex(ValueError, "2 tables called 'a'"):
            warm_start(targets[1], prefix)

    def test_a_checkpoint_without_tables_is_refused(self):
        with self.assertRaisesRegex(ValueError, "the model has 'a'"):
            tf.train.Checkpoint(m=support.ranker("a")).restore(self.checkpoint(m=tf.Variable(1)))

    def test_warm_start_takes_the_tables_that_match_and_nothing_else(self):
        source, target = support.trained(shards=3), filled(support.ranker(["new", "user"]))
        prefix, kernel = self.checkpoint(model=source), target.layers[-1].kernel.numpy()
        self.assertEqual(warm_start(target, prefix.rpartition("/")[0]), ["user"])
        self.assertSameTable(target.get_layer("user"), source.tables["user"])
        self.assertEqual(keys_of(target)[0], [0])
        self.assertAllEqual(target.layers[-1].kernel, kernel)
        self.assertRaisesRegex(ValueError, "no slot", target.get_layer("user").items, "momentum")
        for model, message in (
            (support.ranker(["other"]), "the same name"),
            (support.ranker(["user"], width=5), "user has 5"),
        ):
            self.assertRaisesRegex(ValueError, message, warm_start, model, prefix)


if __name__ == "__main__":
    absltest.main()
