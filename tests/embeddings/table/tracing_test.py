"""Tables that are alike share their graphs."""

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest

from tests import helpers
from tests.embeddings import support
from weightbook.embeddings import DynamicEmbedding, DynamicEmbeddingOptimizer


def make(number):
    seeded = keras.initializers.RandomUniform(seed=number)
    return DynamicEmbedding(2, initializer=seeded, max_size=3 + number, padding_id=number)


def step(tables, optimizer, ids):
    with tf.GradientTape() as tape:
        loss = sum(tf.reduce_sum(table(ids) ** 2) for table in tables)
    variables = [table.weights[0] for table in tables]
    optimizer.apply(tape.gradient(loss, variables), variables)


class TracingTest(support.TestCase):
    def test_more_tables_add_no_function_and_each_keeps_its_own_settings(self):
        def traced(tables):
            optimizer = DynamicEmbeddingOptimizer("adam")
            function = tf.function(lambda: step(tables, optimizer, np.arange(8)), autograph=False)
            function()
            return len(function.get_concrete_function().graph.as_graph_def().library.function)

        together, alone = [make(i) for i in range(5)], [make(i) for i in range(5)]
        self.assertEqual(traced(together), traced(alone[:4]))
        step(alone[4:], DynamicEmbeddingOptimizer("adam"), np.arange(8))
        for number, (first, second) in enumerate(zip(together, alone, strict=True)):
            self.assertSameTable(first, second, ["momentum"])
            self.assertEqual(first.size(), 3 + number)
            self.assertNotIn(number, first.items()[0])
        self.assertNotAllClose(together[0]([99]), together[1]([99]))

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
