"""How graphs call the tables."""

import gc
import weakref
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest

from tests import helpers
from tests.embeddings import support
from weightbook.embeddings import DynamicEmbedding, DynamicEmbeddingOptimizer
from weightbook.embeddings._layers.dynamic import table_of
from weightbook.embeddings._table import threads


def make(number):
    seeded = keras.initializers.RandomUniform(seed=number)
    return DynamicEmbedding(2, initializer=seeded, max_size=3 + number, padding_id=number)


def step(tables, optimizer, ids):
    with tf.GradientTape() as tape:
        loss = sum(tf.reduce_sum(table(ids) ** 2) for table in tables)
    variables = [table.weights[0] for table in tables]
    optimizer.apply(tape.gradient(loss, variables), variables)


def python_calls(function, *inputs):
    graph = function.get_concrete_function(*inputs).graph.as_graph_def()
    nodes = [*graph.node, *(node for each in graph.library.function for node in each.node_def)]
    return sum(node.op.startswith("PyFunc") for node in nodes)


class CallsTest(support.TestCase):
    @helpers.quick
    def test_all_tables_share_two_calls_and_each_keeps_its_own_settings(self):
        together, alone = [make(i) for i in range(5)], [make(i) for i in range(5)]
        optimizer = DynamicEmbeddingOptimizer("adam")
        function = tf.function(lambda: step(together, optimizer, np.arange(8)), autograph=False)
        with mock.patch.object(threads, "_VALUES_PER_THREAD", 2):
            function()
        self.assertEqual(python_calls(function), 2)
        for table in alone[:4]:
            step([table], DynamicEmbeddingOptimizer("adam"), np.arange(8))
        step(alone[4:], DynamicEmbeddingOptimizer("adam"), np.arange(8))
        for number, (first, second) in enumerate(zip(together, alone, strict=True)):
            self.assertSameTable(first, second, ["momentum"])
            self.assertEqual(first.size(), 3 + number)
            self.assertNotIn(number, first.items()[0])
        self.assertNotAllClose(together[0]([99]), together[1]([99]))

    @helpers.quick
    def test_lookups_and_steps_keep_the_order_of_the_program(self):
        a, b = (DynamicEmbedding(1, initializer="zeros") for _ in "ab")
        optimizer, inner = support.sgd(), tf.function(lambda: a([1]))
        b.assign([-1], [[7]])

        @tf.function(autograph=False)
        def program():
            before = a([1]), inner()
            support.step(a, optimizer, [1])
            after = inner(), a([1])
            return *before, *after, b(tf.cast(after[1][0], tf.int64)), a.size()

        self.assertEqual([float(np.ravel(x)[0]) for x in program()], [0, 0, -1, -1, 7, 1])

    @helpers.quick
    def test_a_lookup_works_in_a_branch_a_loop_and_a_dataset(self):
        (table := DynamicEmbedding(1)).assign([0, 1, 2], [[1], [2], [4]])

        @tf.function
        def total(ids):
            result = table(ids)[0] if ids[0] > 0 else tf.zeros([1])
            for i in tf.range(3):
                result += table(i)
            return result

        self.assertAllEqual([total(tf.constant([i])) for i in (0, 2)], [[7], [11]])
        self.assertAllEqual(list(tf.data.Dataset.range(3).map(table)), [[1], [2], [4]])

    def test_xla_is_refused_by_name(self):
        with self.assertRaisesRegex(ValueError, "Pass jit_compile=False"):
            tf.function(DynamicEmbedding(1), jit_compile=True)(tf.constant([1]))

    def test_a_table_is_freed_with_its_model(self):
        model = support.trained(1, eager=False)
        model.predict(support.batch()[0], verbose=0)
        table = weakref.ref(table_of(model.tables["user"]))
        del model
        gc.collect()
        self.assertIsNone(table())

    def test_many_tables_are_exported_and_differentiated_through_a_function(self):
        model, x = support.ranker("abcd"), support.ids_for("abcd")
        call = tf.function(
            lambda x: (model(x), [t.top_k(tf.ones([4]), 1) for t in model.layers[4:8]])
        )
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(call(x)[0])
        model.optimizer.apply(tape.gradient(loss, model.weights), model.weights)
        self.assertEqual(model.get_layer("d").items()[0].tolist(), sorted(set(x[3])))
        model.export(folder := helpers.temp_dir(self), verbose=False)
        loaded = tf.saved_model.load(folder)
        self.assertAllClose(loaded.serve(x), model(x))


if __name__ == "__main__":
    absltest.main()
