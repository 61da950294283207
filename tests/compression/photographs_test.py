"""Models of photographs: variations of a few inputs, depthwise layers, and sensitive weights."""

import contextlib
import io
import re
from unittest import mock

import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

import weightbook as wb
from tests import helpers
from tests.compression.subjects import error
from tests.helpers import normal, sequential
from weightbook.compression import _photographs, plan_of
from weightbook.compression._measure import calibration
from weightbook.compression._running import Runner
from weightbook.compression._solve import tuning


@helpers.quick
class VariationsTest(helpers.TestCase):
    @parameterized.product(dtype=("uint8", "float32"), width=(64, 80))
    def test_they_keep_the_shape_type_and_range(self, dtype, width):
        pixels = np.random.default_rng(0).integers(20, 200, (5, 64, width, 3)).astype(dtype)
        batch = {"images": tf.constant(pixels)}
        self.assertTrue(_photographs.are_in(batch))
        first, again, other = (_photographs.varied(batch, seed)["images"] for seed in (1, 1, 2))
        self.assertEqual((first.shape, first.dtype), (pixels.shape, dtype))
        self.assertAllInRange(first, 20, 199)
        self.assertAllEqual(first, again)
        self.assertNotAllClose(first, other)

    def test_other_inputs_are_not_varied(self):
        images = tf.zeros([2, 64, 64, 3])
        for batch in images[..., :1], images[:, :32], images[0], [images, images]:
            self.assertFalse(_photographs.are_in(batch))


class CompressTest(helpers.TestCase):
    @parameterized.parameters((1, 1, 1), (2, 2, 1), (1, 1, 2))
    def test_a_group_for_each_channel_runs_as_a_depthwise_op(self, multiplier, stride, dilation):
        options = {"groups": 4, "dilation_rate": dilation}
        model = sequential((9, 9, 4), layers.Conv2D(4 * multiplier, 3, stride, "same", **options))
        runner = Runner(model, [x := tf.constant(normal(2, 9, 9, 4))], holds_out=False)
        self.assertAllClose(runner.expected(0)[0], model(x), atol=1e-5)
        graph = tf.function(lambda: runner.outputs(x, {})).get_concrete_function().graph
        self.assertIn("DepthwiseConv2dNative", {op.type for op in graph.get_operations()})
        self.assertNotIn("convolution_op", vars(model.layers[0]))

    def test_a_small_sensitive_weight_gets_8_bits_within_a_fifth_more_bytes(self):
        stack = layers.Dense(16, name="small"), layers.Dense(256), layers.Dense(256, name="large")
        model, x = sequential((64,), *stack), normal(512, 64)
        options = {"bits": 4, "runtime": "litert", "calibration_data": x[:256], "tuning_steps": 0}
        small = wb.compress(model, **options)
        exact = wb.compress(model, overrides={"*": {"bits": 4}}, **options)
        self.assertEqual([plan_of(small)[f"{k}/kernel"].bits for k in ("small", "large")], [8, 4])
        self.assertEqual({choice.bits for choice in plan_of(exact).values()}, {4})
        self.assertLess(error(model, small, x[256:]), 0.8 * error(model, exact, x[256:]))
        folder = helpers.temp_dir(self)
        ours, theirs = (wb.export.save_litert(m, folder / "m").file_bytes for m in (small, exact))
        self.assertLess(ours, 1.2 * theirs)

    def test_the_progress_counts_every_pass(self):
        model = sequential((64, 64, 3), layers.Conv2D(4, 1), layers.GlobalAveragePooling2D())
        with (
            mock.patch.object(calibration.Sums, "add") as add,
            contextlib.redirect_stdout(io.StringIO()) as output,
        ):
            x = normal(8, 64, 64, 3)
            wb.compress(model, bits=4, calibration_data=x, tuning_steps=0, verbose=True)
        *_, last = re.findall(r"Calibrating on batch (\d+)/(\d+)", output.getvalue())
        self.assertGreater(add.call_count, 8)
        self.assertEqual(last, (str(add.call_count - 1),) * 2)  # The first tells how many to make.

    def test_a_long_run_says_early_how_long_it_will_take(self):
        model, x = sequential((8,), layers.Dense(8)), normal(16, 8)
        clock = mock.Mock(monotonic=mock.Mock(side_effect=[0, 60]))  # A minute for one batch.
        with (
            mock.patch.object(calibration, "time", clock),
            contextlib.redirect_stdout(io.StringIO()) as output,
        ):
            wb.compress(model, bits=2, calibration_data=x, tuning_steps=10, verbose=True)
        # Two of the 32 batches are done.
        before, forecast, _ = output.getvalue().partition("takes about 30 min to 40 min")
        self.assertTrue(forecast, before)
        self.assertNotIn("31/31", before)

    def test_tuning_that_gains_nothing_stops_early_unless_its_steps_are_given(self):
        model, x, counts = sequential((8,), layers.Dense(8)), normal(16, 8), []
        original = tuning._optimizer

        def useless(variable, steps, rate):
            counts.append((optimizer := original(variable, steps, rate), steps))
            optimizer.update_step = lambda *_: None
            return optimizer

        with mock.patch.object(tuning, "_optimizer", useless):
            for steps in None, 12:
                wb.compress(model, bits=2, calibration_data=x, tuning_steps=steps)
        shares = [(int(optimizer.iterations) - 1) / steps for optimizer, steps in counts]
        self.assertEqual(shares, [0.25, 1])


if __name__ == "__main__":
    tf.test.main()
