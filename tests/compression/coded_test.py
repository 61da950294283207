"""`compress` with entropy coding, and what can be done with its result."""

import functools

import keras
import tensorflow as tf

import weightbook as wb
from tests import helpers
from tests.compression import subjects
from weightbook.compression import plan_of

X, UNSEEN = subjects.correlated(256), subjects.correlated(500, seed=1)
BYTES = 4500


@functools.cache
def compressed(entropy_coding=None):
    options = {"calibration_data": X, "tuning_steps": 0, "entropy_coding": entropy_coding}
    return wb.compress(subjects.mlp(), target_bytes=BYTES, **options)


class CodedTest(helpers.TestCase):
    def setUp(self):
        super().setUp()
        self.directory, self.model = helpers.temp_dir(self), self.reloaded(compressed())

    def packed(self, model):
        wb.export.save_packed(model, path := self.directory / "model.safetensors")
        return path

    def test_target_bytes_picks_it_and_it_beats_fixed_widths(self):
        self.assertEqual({choice.granularity for choice in plan_of(self.model).values()}, {"coded"})
        errors = []
        for model in self.model, compressed(entropy_coding=False):
            self.assertBetween((path := self.packed(model)).stat().st_size, 0.9 * BYTES, BYTES)
            errors.append(subjects.error(subjects.mlp(), wb.export.load_packed(path), UNSEEN))
        self.assertLess(errors[0], 0.7 * errors[1])

    @helpers.quick
    def test_every_way_of_saving_keeps_the_bits(self):
        expected, path = wb.strip_clustering(compressed()), self.packed(self.model)
        wb.export.save_checkpoint(self.model, self.directory / "checkpoint")
        wb.export.restore_checkpoint(restored := subjects.mlp(), self.directory / "checkpoint")
        again, stored = wb.export.load_packed(path, clustered=True), path.read_bytes()
        for model in restored, wb.export.load_packed(path), wb.strip_clustering(again):
            self.assertSameBits(model, expected)
        self.assertEqual(self.packed(again).read_bytes(), stored)

    def test_runtimes_take_it(self):
        wb.export.save_onnx(self.model, self.directory / "model.onnx")
        wb.export.save_litert(self.model, self.directory / "model.tflite")
        for name in "model.onnx", "model.tflite":
            self.assertLess(wb.compare(self.model, self.directory / name, UNSEEN[:20]).error, 0.03)

    def test_a_little_training_does_not_grow_the_file(self):
        helpers.train(self.model, X, 3, keras.optimizers.Adam(1e-3))
        path = self.packed(self.model)
        self.assertLessEqual(path.stat().st_size, BYTES)
        self.assertAllClose(wb.export.load_packed(path)(X), self.model(X))

    def test_training_that_spreads_the_integers_is_not_undone_to_fit(self):
        helpers.train(self.model, X, 20, keras.optimizers.Adam(0.1))
        trained = self.model(X)
        with self.assertWarnsRegex(UserWarning, "Training grew .*larger by as much"):
            path = self.packed(self.model)
        self.assertAllEqual(self.model(X), trained)
        self.assertAllClose(wb.export.load_packed(path)(X), trained)

    def test_a_roomy_budget_gets_fixed_widths(self):
        plan = plan_of(wb.compress(subjects.mlp(), target_bytes=11_000))
        self.assertNotEqual(plan["hidden/kernel"].granularity, "coded")

    @helpers.quick
    def test_it_is_refused_for_a_runtime(self):
        with self.assertRaisesRegex(ValueError, "entropy_coding is for the packed file"):
            wb.compress(subjects.mlp(), bits=4, runtime="onnx", entropy_coding=True)


if __name__ == "__main__":
    tf.test.main()
