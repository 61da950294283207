"""Tuning centroids against the float model's outputs."""

from unittest import mock

import keras
import numpy as np
import tensorflow as tf

import weightbook as wb
from tests import helpers
from tests.compression import subjects
from weightbook import _model
from weightbook.compression import _running
from weightbook.compression._objective import Objective
from weightbook.compression._solve import tuning


class TuningTest(helpers.TestCase):
    def setUp(self):
        super().setUp()
        self.model = subjects.lookup_model()
        codebooks = wb.clustering.codebooks(subjects.grouped(self))
        weights = {weight.key: weight for weight in _model.weights(self.model)}
        self.contents = {weights[key]: codebook for key, codebook in codebooks.items()}
        self.batches = list(map(tf.constant, np.split(subjects.IDS, 4)))
        self.runner = _running.Runner(self.model, self.batches, holds_out=False)
        self.objective = Objective.of(self.model, self.runner.expected(0), "values")

    def tune(self):
        """Checks that the loss it reports is that of what it returns, on the batch held out."""
        contents, loss = tuning.tune(self.runner, self.contents, self.objective, 60)
        values = {weight: tf.constant(codebook.dense()) for weight, codebook in contents.items()}
        outputs = (self.runner.outputs(self.batches[-1], each) for each in ({}, values))
        self.assertAllClose(loss, self.objective.loss(*outputs), rtol=0.01, atol=0)
        return contents

    def test_it_changes_every_float_array_and_nothing_else(self):
        for weight, codebook in self.tune().items():
            for role, array in codebook.arrays.items():
                is_same = np.array_equal(array, self.contents[weight].arrays[role])
                self.assertEqual(is_same, role in ("indices", "groups"), (weight.key, role))

    def test_a_worse_result_is_dropped(self):
        with mock.patch.object(tuning, "_LEARNING_RATE", 1e3):
            self.assertIs(self.tune(), self.contents)

    def test_a_graph_holds_no_copy_of_the_values(self):
        weight = _model.weights(helpers.sequential((100,), keras.layers.Dense(100)))[0]
        tunable = tuning._Tunable(weight, weight.values())
        values = tf.function(lambda changes: tunable.values(iter([changes])))
        graph = values.get_concrete_function(tf.TensorSpec([10_000])).graph
        self.assertLess(graph.as_graph_def().ByteSize(), 10_000)

    def test_the_default_steps_follow_the_cost_and_the_data(self):
        cases = (1e6, 4), (1e6, 100), (2e9, 100), (4e9, 100)
        found = [tuning.default_steps(*case, is_long=False) for case in cases]
        self.assertEqual(found, [100, 400, 100, 0])

    def test_a_runtimes_grids_are_tuned_on_a_costlier_model(self):
        found = [tuning.default_steps(cost, 100, is_long=True) for cost in (1e10, 2e10)]
        self.assertEqual(found, [50, 0])


if __name__ == "__main__":
    tf.test.main()
