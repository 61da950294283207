"""`compress(runtime=...)`: the grids that it fits, and what can be done with them afterwards."""

from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

import weightbook as wb
from tests import helpers
from tests.compression import subjects
from tests.compression.subjects import correlated, error
from tests.formats.formats_test import GRID_PLAN, grid_source
from tests.helpers import sequential
from weightbook.clustering import codebooks
from weightbook.compression import Choice, Plan, plan_of


def rounded(model, bits):
    """The usual quantization: each channel's largest value sets its scale."""
    copy = keras.models.clone_model(model)
    for own, source in zip(copy.weights, model.get_weights(), strict=True):
        steps = np.abs(source).max(0) / (2 ** (bits - 1) - 1)
        own.assign(np.rint(source / steps) * steps if source.ndim > 1 else source)
    return copy


class RuntimeTest(helpers.TestCase):
    @helpers.quick
    @parameterized.parameters(2, 4)
    def test_grids_beat_plain_rounding_on_new_inputs(self, bits):
        model, new = subjects.mlp(), correlated(200, seed=1)
        options = {"bits": bits, "runtime": "onnx", "tuning_steps": 0}
        options["overrides"] = {"*": {"bits": bits}}  # So that no weight gets more.
        blind = wb.compress(model, **options)
        small = wb.compress(model, calibration_data=correlated(256), **options)
        self.assertLess(error(model, blind, new), error(model, rounded(model, bits), new))
        self.assertLess(error(model, small, new), error(model, blind, new) / 2)
        for book in codebooks(small).values():
            lowest = -2 if bits == 2 else -8 if book.grid.block_size else -7
            self.assertAllEqual(book.centroids, range(lowest, 2 ** (bits - 1)))

    def test_tuning_lowers_the_error_further(self):
        model, new, errors = subjects.mlp(), correlated(200, seed=1), []
        for steps in 0, 100:
            options = {"calibration_data": correlated(512), "tuning_steps": steps}
            errors.append(
                error(model, wb.compress(model, bits=2, runtime="litert", **options), new)
            )
        self.assertLess(errors[1], 0.9 * errors[0])

    @helpers.quick
    def test_a_convolution_with_few_filters_stays_int8(self):
        stack = layers.Conv2D(32, 3, name="early"), layers.Conv2D(256, 3, name="late")
        model = sequential((8, 8, 3), *stack)
        for overrides, bits in (None, [8, 4]), ({"early": {"bits": 2}}, [2, 4]):
            small = wb.compress(model, bits=4, runtime="litert", overrides=overrides)
            self.assertEqual([book.bits for book in codebooks(small).values()], bits)

    def test_blocks_go_only_where_they_are_worth_their_time(self):
        # In both kernels one block of rows is smaller, so that blocks would lower the error.
        stack = layers.Dense(64, name="busy"), layers.GlobalMaxPooling1D(), layers.Dense(64)
        model = sequential((100, 64), *stack)
        for layer in stack[::2]:
            layer.kernel.assign(layer.kernel * np.repeat([[1], [0.1]], 32, 0))
        x = np.random.default_rng(0).normal(size=(64, 100, 64)).astype("float32")

        def block_sizes(**options):
            small = wb.compress(model, bits=4, runtime="litert", tuning_steps=0, **options)
            return [book.grid.block_size for book in codebooks(small).values()]

        self.assertEqual(block_sizes(), [32, 32])
        self.assertEqual(block_sizes(calibration_data=x), [0, 32])
        asked = {"busy": Choice(4, "block")}
        self.assertEqual(block_sizes(calibration_data=x, overrides=asked), [32, 32])

    @parameterized.parameters(("litert", wb.export.save_litert), ("onnx", wb.export.save_onnx))
    def test_target_bytes_bounds_the_runtimes_file(self, runtime, save):
        model = sequential((64,), *(layers.Dense(64, "relu") for _ in range(8)))
        small = wb.compress(model, target_bytes=33_000, runtime=runtime)
        report = save(small, helpers.temp_dir(self) / "file")
        self.assertBetween(report.file_bytes, 30_500, 33_000)
        self.assertGreater(len({book.bits for book in codebooks(small).values()}), 1)

    @parameterized.parameters(0.7, 1, 1.3)
    def test_target_bytes_is_used_up_when_the_estimates_are_wrong(self, factor):
        def file_bytes(books):
            return 3000 + int(factor * sum(book.bits * 64 * 64 / 8 for book in books))

        def measure(model, contents, *_):
            return file_bytes(contents.values())

        model = sequential((64,), *(layers.Dense(64, "relu", use_bias=False) for _ in range(8)))
        with mock.patch("weightbook.compression._measure.sizes.runtime_bytes", measure):
            small = wb.compress(model, target_bytes=25_000, runtime="onnx")
        self.assertBetween(file_bytes(codebooks(small).values()), 19_000, 25_000)

    def test_max_error(self):
        model, x = subjects.mlp(), correlated(256)
        small = wb.compress(
            model, max_error=0.05, runtime="litert", calibration_data=x, tuning_steps=0
        )
        self.assertLess(error(model, small, correlated(200, seed=1)), 0.055)
        self.assertLess(min(book.bits for book in codebooks(small).values()), 8)

    @helpers.quick
    def test_a_plan_keeps_its_runtime(self):
        small = wb.compress(subjects.lookup_model(), plan=subjects.GRID_PLAN)
        plan_of(small).save(path := helpers.temp_dir(self) / "plan.json")
        self.assertEqual(Plan.load(path).runtime, "litert")
        self.assertSameBits(wb.compress(subjects.lookup_model(), plan=path), small)

    def test_fine_tuning_stays_on_the_grid(self):
        small = wb.compress(subjects.lookup_model(), plan=subjects.GRID_PLAN)
        before = codebooks(small)
        losses = helpers.train(small, subjects.IDS, 30, keras.optimizers.Adam(0.01))
        self.assertLess(losses[-1], losses[0])
        stripped = helpers.by_key(wb.strip_clustering(small))
        for key, book in codebooks(small).items():
            self.assertAllEqual(book.grid.scales, before[key].grid.scales)
            self.assertNotAllEqual(book.indices, before[key].indices)
            self.assertAllEqual(stripped[key], book.dense())

    @helpers.quick
    def test_only_4_bits_by_channel_lack_the_lowest_integer(self):
        small = wb.compress(grid_source(), plan=Plan(GRID_PLAN, runtime="onnx"))
        lowest = [(book.bits, book.centroids[0]) for book in codebooks(small).values()]
        self.assertEqual(lowest, [(4, -7), (4, -8), (2, -2), (8, -128)])

    def test_no_training_or_file_brings_minus_8_back(self):
        def compressed():
            return wb.compress(subjects.lookup_model(), plan=subjects.GRID_PLAN)

        small, folder, x = compressed(), helpers.temp_dir(self), subjects.IDS
        helpers.train(small, x, 10, keras.optimizers.Adam(0.1))
        book = codebooks(small)["out/kernel"]
        self.assertLess((helpers.by_key(small)["out/kernel"] / book.grid.scales).numpy().min(), -8)
        small.save_weights(folder / "a.weights.h5")
        (from_weights := compressed()).load_weights(folder / "a.weights.h5")
        wb.export.save_checkpoint(small, folder / "checkpoint")
        wb.export.restore_checkpoint(restored := compressed(), folder / "checkpoint")
        wb.export.save_packed(wb.strip_clustering(small), folder / "packed")
        loaded = wb.export.load_packed(folder / "packed", clustered=True)
        for model in small, from_weights, restored, loaded, self.reloaded(small):
            found = codebooks(model)["out/kernel"]
            self.assertEqual((found.spec, found.centroids[0]), (book.spec, -7))
            self.assertAllEqual(
                helpers.by_key(wb.strip_clustering(model))["out/kernel"], book.dense()
            )
            self.assertAllClose(model(x), wb.strip_clustering(small)(x), atol=1e-5)

    def test_every_other_exporter_takes_grids(self):
        small, x = wb.compress(subjects.lookup_model(), plan=subjects.GRID_PLAN), subjects.IDS
        folder, restored = helpers.temp_dir(self), subjects.lookup_model()
        wb.export.save_checkpoint(small, folder / "checkpoint")
        wb.export.restore_checkpoint(restored, folder / "checkpoint")
        wb.export.save_saved_model(small, folder / "saved")
        wb.export.save_packed(wb.strip_clustering(small), folder / "packed", entropy_coding=True)
        loaded = [
            wb.export.load_packed(folder / "packed", clustered=each) for each in (False, True)
        ]
        served = tf.saved_model.load(str(folder / "saved"))
        for model in restored, served.serve, self.reloaded(small), *loaded:
            self.assertAllClose(model(x), small(x), atol=1e-6)
        self.assertEqual(
            [book.spec for book in codebooks(loaded[1]).values()],
            [book.spec for book in codebooks(small).values()],
        )

    @helpers.quick
    @parameterized.parameters(
        ({"bits": 4, "runtime": "coreml"}, "runtime must be one of litert, onnx, micro"),
        ({"bits": 3, "runtime": "litert"}, "take 2, 4 or 8 bits"),
        ({"bits": 4, "runtime": "onnx", "overrides": {"out": {"bits": 5}}}, "Its choices are"),
        ({"bits": 4, "overrides": {"out": Choice(4, "block")}}, "cannot have the granularity"),
        ({"target_bytes": 900, "runtime": "litert"}, "too few"),
        ({"target_bytes": 9000, "runtime": "micro"}, "needs calibration_data"),
        ({"plan": Plan({"out/kernel": Choice(4)}, runtime="onnx"), "runtime": "micro"}, "for onnx"),
    )
    def test_bad_arguments(self, options, message):
        with self.assertRaisesRegex(ValueError, message):
            wb.compress(subjects.mlp(), **options)


if __name__ == "__main__":
    tf.test.main()
