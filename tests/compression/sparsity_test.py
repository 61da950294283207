"""`compress` prunes, and keeps the zeros that are there."""

import json

import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

import weightbook as wb
from tests import helpers
from tests.compression import subjects
from weightbook import _model, _wrappers
from weightbook.compression._measure.calibration import Curvature
from weightbook.compression._solve import pruning

X = subjects.correlated(256)
QUICK = {"calibration_data": X[:128], "tuning_steps": 0}


def by_magnitude(model, **options):
    pruned = wb.pruning.prune_low_magnitude(model, **options)
    pruned(X[:1], training=True)
    return pruned


def hidden(model):
    return _wrappers.strip(model).weights[0].numpy()


class SparsityTest(helpers.TestCase):
    @helpers.quick
    def test_the_values_that_are_left_are_near_the_least_squares_ones(self):
        weight = _model.weights(subjects.mlp())[0]
        hessian, values = X.T @ X / len(X) + 0.05 * np.eye(48), weight.variable.numpy()
        found, loss = pruning.prune(weight, Curvature(np.full(96, 1 / 96), [hessian]), 0.6)
        best = np.zeros_like(values)
        for channel, kept in enumerate(found.T != 0):
            target = hessian[kept] @ values[:, channel]
            best[kept, channel] = np.linalg.solve(hessian[np.ix_(kept, kept)], target)
        losses = [np.sum((w - values) * (hessian @ (w - values))) / 96 for w in (found, best)]
        self.assertEqual(np.sum(found == 0), round(0.6 * found.size))
        self.assertAllClose(loss, losses[0], rtol=1e-3)
        self.assertBetween(losses[0] / losses[1], 1, 1.1)

    @parameterized.parameters((0.5, {}), ((2, 4), {"sparsity_m_by_n": (2, 4)}))
    def test_without_data_it_is_magnitude_pruning_and_with_data_far_better(self, sparsity, same):
        model = subjects.mlp()
        expected = by_magnitude(model, **same)
        self.assertAllEqual(hidden(wb.compress(model, sparsity=sparsity)), hidden(expected))
        sparse = wb.compress(model, sparsity=sparsity, calibration_data=X[:128], tuning_steps=20)
        self.assertEqual(wb.pruning.sparsity(sparse), {"hidden/kernel": 0.5, "out/kernel": 0.5})
        if same:
            self.assertAllEqual(
                (hidden(sparse) == 0).reshape(12, 4, 96).sum(1), np.full((12, 96), 2)
            )
        errors = [subjects.error(model, each, X[128:]) for each in (sparse, expected)]
        self.assertLess(errors[0], errors[1] / 3)

    @parameterized.named_parameters(
        ("one_bit", {"bits": 1}),
        ("tensor", {"plan": {"hidden/kernel": {"bits": 3, "granularity": "tensor"}}}),
        ("channel", {"plan": {"hidden/kernel": {"bits": 2, "granularity": "channel"}}}),
        ("mixed", {"plan": {"hidden/kernel": {"bits": 2.5}}, "tuning_steps": 10}),
        ("grid", {"bits": 4, "runtime": "litert"}),
        ("coded", {"target_bytes": 7000}),
    )
    def test_every_kind_of_codebook_keeps_zeros_through_files_and_training(self, options):
        pruned, path = by_magnitude(subjects.mlp()), helpers.temp_dir(self) / "packed"
        zeros, small = hidden(pruned) == 0, wb.compress(pruned, **QUICK | options)
        self.assertLess(subjects.error(pruned, small, X[128:]), 0.3)
        wb.export.save_packed(small, path)
        self.assertLessEqual(path.stat().st_size, options.get("target_bytes", np.inf))
        for model in self.reloaded(small), wb.export.load_packed(path, clustered=True):
            self.assertAllEqual(hidden(model), hidden(small))
            helpers.train(model, X, steps=2)
            self.assertNotAllClose(hidden(model), hidden(small))
            self.assertFalse(hidden(model)[zeros].any())

    def test_with_bits_and_overrides_in_a_table_and_a_convolution(self):
        model, overrides = (
            subjects.lookup_model(),
            {"out": {"sparsity": 0}, "conv": {"sparsity": 0.75}},
        )
        options = {"calibration_data": subjects.IDS, "tuning_steps": 0, "overrides": overrides}
        found = wb.pruning.sparsity(wb.compress(model, bits=4, sparsity=0.5, **options))
        self.assertEqual(found, {"embed/embeddings": 0.5, "heads/kernel": 0.5, "conv/kernel": 0.75})

    def test_the_variables_are_numbered_in_the_order_of_the_weights(self):
        model = helpers.sequential((8,), *(layers.Dense(8, name=name) for name in "abcdefgh"))
        plan = json.loads(wb.compress(model, sparsity=0.5).get_config()["plan"])
        kernels = [key for key, _ in plan if key.endswith("kernel")]
        self.assertEqual(kernels, [f"{name}/kernel" for name in "abcdefgh"])

    @helpers.quick
    def test_bad_arguments(self):
        for options, message in [
            ({"sparsity": 50}, "at least 0 and below 1"),
            ({"sparsity": (4, 2)}, "m must be less"),
            ({"sparsity": 0.5, "runtime": "onnx"}, "Give bits or a size too"),
        ]:
            with self.assertRaisesRegex(ValueError, message):
                wb.compress(subjects.mlp(), **options)


if __name__ == "__main__":
    tf.test.main()
