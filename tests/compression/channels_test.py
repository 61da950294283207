"""`prune_channels`, on small models of each kind of coupling."""

import sys
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from keras import layers, ops

import weightbook as wb
from tests import helpers
from tests.cli.support import CommandTestCase
from tests.conformance import models
from tests.helpers import normal, sequential
from weightbook._wrappers import narrowing
from weightbook.compression import _mixtures
from weightbook.compression._channels import choosing, retraining

register = keras.saving.register_keras_serializable("channels")


def functional(shape, function):
    x = keras.Input(shape)
    return keras.Model(x, function(x))


def residual():
    def body(x):
        x = layers.Conv2D(16, 3, padding="same", name="stem")(x)
        y = layers.BatchNormalization()(layers.Conv2D(24, 3, padding="same", name="inner")(x))
        x = x + layers.Conv2D(16, 1, name="outer")(layers.PReLU(shared_axes=[1, 2])(y))
        return layers.Dense(3)(layers.Flatten()(layers.MaxPool2D()(x)))

    return functional((6, 6, 3), body)


def inverted():
    def body(x):
        x = layers.DepthwiseConv2D(3, depth_multiplier=2)(layers.Conv2D(16, 1, name="wide")(x))
        x = layers.Conv2D(32, 2, groups=32, activation="hard_swish")(x)
        gate = layers.Dense(8, "relu", name="squeeze")(layers.GlobalAveragePooling2D()(x))
        x = x * layers.Reshape((1, 1, 32))(layers.Dense(32, "sigmoid")(gate))
        return layers.Conv2D(2, 1)(layers.SeparableConv2D(16, 2, name="separable")(x))

    return functional((6, 6, 3), body)


def u_net():
    def body(x):
        top = layers.Conv2D(16, 3, padding="same", activation="relu", name="top")(x)
        low = layers.Conv2D(24, 3, 2, "same", activation="relu", name="low")(top)
        up = layers.Conv2DTranspose(16, 2, 2, name="up")(low)
        return layers.Conv2D(2, 3)(layers.Concatenate()([up, x, layers.UpSampling2D()(low), top]))

    return functional((6, 6, 3), body)


def transformer():
    def body(x):
        x = x + layers.MultiHeadAttention(4, 8, name="attention")(x, x, use_causal_mask=True)
        value, gate = ops.split(
            layers.Dense(64, name="both")(layers.LayerNormalization()(x)), 2, -1
        )
        return x + layers.EinsumDense("abc,cd->abd", (None, 12))(value * ops.silu(gate))

    return functional((5, 12), body)


def normalized():
    first = layers.Dense(32, name="first"), layers.LayerNormalization(), layers.ReLU()
    inner = keras.Sequential(
        [layers.Dropout(0.1), layers.Dense(16, "tanh", name="second")], name="inner"
    )
    return sequential((6,), *first, inner, layers.Dense(3))


def one_dimension():
    convolution = layers.Conv1D(16, 2, dilation_rate=2, padding="causal", name="conv")
    return sequential((7, 4), layers.Dense(16, name="first"), convolution, layers.Conv1D(2, 1))


@register
class Block(layers.Layer):
    """Its own code makes its layers, and a scale for each channel."""

    def build(self, shape):
        self.up, self.down = layers.Dense(32, "gelu"), layers.Dense(shape[-1])
        self.up.build(shape)
        self.down.build((None, 32))
        self.scale = self.add_weight((32,), "ones", name="scale")

    def call(self, x):
        return x + self.down(self.up(x) * self.scale)


@register
class Custom(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.first, self.block, self.last = layers.Dense(16), Block(), layers.Dense(3)

    def call(self, x):
        return self.last(self.block(self.first(x)))


@register
class FixedWidth(layers.Layer):
    def call(self, x):
        return ops.reshape(ops.tanh(x), (-1, 16))


@register
class ByWidth(layers.Layer):
    """With fewer channels it still runs, and gives other values."""

    def call(self, x):
        return x / x.shape[-1]


def subclassed():
    (model := Custom())(normal(1, 6))
    return model


# With each, the layers that must get narrower.
CASES = {
    residual: ("stem", "inner", "outer"),
    inverted: ("wide", "squeeze", "separable"),
    u_net: ("top", "low", "up"),
    transformer: ("attention/query_dense", "both"),
    normalized: ("first", "inner/second"),
    one_dimension: ("first", "conv"),
    subclassed: ("first", "block/up"),
}


def built(builder):
    keras.utils.set_random_seed(0)
    model = builder()
    for i, variable in enumerate(model.trainable_weights):
        variable.assign_add(normal(*variable.shape, seed=i) / 20)
    return model, normal(64, *(model.inputs[0].shape[1:] if hasattr(model, "inputs") else (6,)))


def multiplications(model, x):
    """By TensorFlow's own profiler."""
    graph = tf.function(model).get_concrete_function(x[:1]).graph
    profiler = tf.compat.v1.profiler
    options = profiler.ProfileOptionBuilder.float_operation() | {"output": "none"}
    options["account_type_regexes"] = [".*MatMul.*", ".*Conv.*"]
    return profiler.profile(graph, options=options).total_float_ops


def least_flops(model, x):
    try:
        wb.prune_channels(model, flops=1e-6, calibration_data=x)
    except ValueError as error:
        return float(str(error).split("least possible is ")[1].split(". ")[0].rstrip("."))
    raise AssertionError("The budget was met.")


class CouplingTest(helpers.TestCase):
    @parameterized.named_parameters((builder.__name__, builder) for builder in CASES)
    def test_it_narrows_and_then_saves_loads_and_trains(self, builder):
        model, x = built(builder)
        before, flops = model(x), least_flops(model, x)
        slim = wb.prune_channels(model, flops=flops, calibration_data=x, tuning_steps=0)
        self.assertAllEqual(model(x), before)
        for key in CASES[builder]:
            self.assertLess(
                slim.channel_report.layers[key].after, slim.channel_report.layers[key].before
            )
        slim.save(path := helpers.temp_dir(self) / "slim.keras")
        loaded = keras.saving.load_model(path)
        self.assertAllEqual(loaded(x), slim(x))
        self.assertEqual(isinstance(loaded, narrowing.Narrowed), builder is subclassed)
        loaded.compile("adam", "mse", jit_compile=False)
        self.assertLess(loaded.evaluate(x, before, verbose=0), np.inf)
        losses = loaded.fit(x, before, epochs=3, verbose=0).history["loss"]
        self.assertLess(losses[-1], losses[0])

    @parameterized.parameters(0.3, 0.7)
    def test_the_budget_is_met_closely(self, flops):
        model, x = built(residual)
        slim = wb.prune_channels(model, flops=flops, calibration_data=x, tuning_steps=0)
        share = multiplications(slim, x) / multiplications(model, x)
        self.assertBetween(share, flops - 0.15, flops)
        self.assertAlmostEqual(slim.channel_report.flops, share)

    @parameterized.parameters(
        (FixedWidth, "does not run with fewer"),
        (ByWidth, "differs from its masked self"),
        (layers.Softmax, "mixes or cuts them"),
        (layers.UnitNormalization, "mixes or cuts them"),
        (lambda: layers.Lambda(lambda x: x * np.arange(16.0, dtype="f4")), "fixed width"),
        (lambda: layers.Lambda(lambda x: tf.cumsum(x, 1)), "has the op Cumsum"),
    )
    def test_what_cannot_be_narrowed_stays_whole(self, layer, why):
        stack = layers.Dense(16, name="a"), layer(), layers.Dense(64, name="b"), layers.Dense(3)
        model, x = built(lambda: sequential((6,), *stack))
        slim = wb.prune_channels(model, flops=0.5, calibration_data=x, tuning_steps=0)
        self.assertEqual([slim.get_layer(name).units for name in "ab"], [16, 24])
        self.assertIn(why, slim.channel_report.layers["a"].note)
        self.assertRegex(str(slim.channel_report), rf"\na +16 +16 .*{why}")
        with self.assertRaisesRegex(ValueError, rf"least possible is 0.19.* a stays .*{why}"):
            wb.prune_channels(model, flops=0.1, calibration_data=x)

    @parameterized.named_parameters((case.name, case) for case in models.CASES)
    def test_any_model_gives_a_right_result_or_the_least_possible(self, case):
        model, x = case.build()
        slim = wb.prune_channels(
            model, flops=least_flops(model, x), calibration_data=x, tuning_steps=0
        )
        shapes = (keras.tree.map_structure(np.shape, each(x)) for each in (slim, model))
        self.assertEqual(*shapes)


class QualityTest(helpers.TestCase):
    @helpers.quick
    def test_copies_and_unused_neurons_go_and_nothing_is_lost(self):
        stack = layers.Dense(32, "relu", name="hidden"), layers.Dense(3)
        model, x = built(lambda: sequential((6,), *stack))
        kernel, bias, last, offset = model.get_weights()
        # By magnitude, the copies would stay, and so would those that are never active.
        kernel[:, 16:24], bias[16:24], bias[24:] = 9 * kernel[:, :8], 9 * bias[:8], -100
        model.set_weights([kernel, bias, last, offset])
        slim = wb.prune_channels(model, flops=0.5, calibration_data=normal(2048, 6), tuning_steps=0)
        self.assertEqual(slim.get_layer("hidden").units, 16)
        self.assertLess(wb.compare(model, slim, x).error, 0.03)

    @helpers.quick
    def test_the_losses_of_removal_are_those_of_least_squares(self):
        for seed in range(5):
            x = normal(99, 12, seed=seed) @ normal(12, 12, seed=seed + 9)
            values, owners = normal(12, 3), np.array([0, 1, 2, 3, -1, 0] * 2)

            def loss(*channels, x=x, values=values, owners=owners):
                return np.linalg.lstsq(x[:, ~np.isin(owners, channels)], x @ values)[1].sum()

            block = choosing._Block(values, x.T @ x, owners)
            self.assertAllClose(block.losses(4), list(map(loss, range(4))), rtol=2e-2)
            total = block.remove(np.array([1])) + block.remove(np.array([0, 3]))
            self.assertAllClose(total, loss(0, 1, 3), rtol=2e-2)

    def test_tuning_and_distilling_each_come_closer(self):
        model, x = built(normalized)
        data = normal(1024, 6, seed=5)
        plain, slim = (
            wb.prune_channels(model, flops=0.4, calibration_data=data, tuning_steps=steps)
            for steps in (0, 200)
        )
        errors = [wb.compare(model, each, x).error for each in (plain, slim)]
        wb.distill(model, slim, data, epochs=5, learning_rate=3e-4, verbose=0)
        self.assertLess(wb.compare(model, slim, x).error, errors[1])
        self.assertLess(errors[1], 0.9 * errors[0])


class TuningTest(helpers.TestCase):
    def test_the_hints_are_the_values_between_blocks(self):
        def body(x):
            x = layers.LayerNormalization()(x)
            for i in range(2):
                y = layers.Dense(8)(layers.Dense(32, "relu")(layers.LayerNormalization()(x)))
                x = layers.Add(name=f"sum_{i}")([x, y])
            return layers.GlobalAveragePooling1D()(x)

        model, x = built(lambda: functional((5, 8), body))
        with mock.patch.object(retraining, "retrain", wraps=retraining.retrain) as retrain:
            tuned, plain = (
                wb.prune_channels(model, flops=0.25, calibration_data=x, tuning_steps=steps)
                for steps in (99, 0)
            )
        self.assertEqual(retrain.call_args.args[2], ["sum_0", "sum_1"])
        errors = [
            wb.compare(model, each, normal(99, 5, 8, seed=1)).error for each in (tuned, plain)
        ]
        self.assertLess(*errors)

    def test_too_many_weights_are_not_tuned_by_default(self):
        model, x = built(normalized)
        for limit, count in (100, 0), (10_000, 1):
            with mock.patch.multiple(retraining, _MAX_WEIGHTS=limit, retrain=mock.Mock()):
                wb.prune_channels(model, flops=0.5, calibration_data=x)
                self.assertEqual(retraining.retrain.call_count, count)

    @helpers.quick
    def test_amounts_are_blended_and_ids_are_exchanged_in_their_places(self):
        ids = np.arange(1, 7, dtype="f4") * (np.arange(6) < np.arange(32)[:, None] % 7)
        own = {"ids": ids, "x": np.full((32, 3), 0.5), "text": ["a"] * 32}
        other = {"ids": 10 * ids, "x": np.full((32, 3), 1.5), "text": ["b"] * 32}
        found = _mixtures.mixed(
            *({k: tf.constant(v) for k, v in x.items()} for x in (own, other)), 0.5, 0
        )
        self.assertAllEqual((found["ids"] == ids) | (found["ids"] == 10 * ids), ids >= 0)
        self.assertNotAllEqual(found["ids"], ids)
        self.assertAllInRange(found["x"], 0.5, 1)
        self.assertGreater(np.ptp(found["x"]), 0.3)
        self.assertAllEqual(found["text"], [b"a"] * 32)


class CommandTest(CommandTestCase):
    def test_flops(self):
        np.save("x.npy", normal(64, 40))
        line = "compress model.keras --flops 0.5 --calibration x.npy"
        self.assertRegex(self.run_command(f"{line} --no-tuning -o a.keras"), r"hidden +50 +24\n")
        self.assertEqual(keras.saving.load_model("a.keras").get_layer("hidden").units, 24)
        for wrong, message in [
            (f"{line} --max-error 2%", "would not count"),
            (f"{line} --flops 50", "share of the multiplications"),
            (f"{line} --flops 0.01", "least possible is 0.16"),
            ("compress model.keras --flops 0.5", "needs --calibration"),
        ]:
            self.assertIn(message, self.run_command(f"{wrong} -o b.keras", status=1))


class ResultTest(helpers.TestCase):
    def test_a_stock_model_opens_without_weightbook(self):
        model, x = built(inverted)
        path = helpers.temp_dir(self) / "slim.keras"
        wb.prune_channels(model, flops=0.5, calibration_data=x, tuning_steps=0).save(path)
        code = "import sys; sys.modules['weightbook'] = None; import keras; "
        helpers.run(sys.executable, "-c", f"{code}keras.saving.load_model({str(path)!r})")

    def test_a_custom_model_is_pruned_twice_compressed_and_packed(self):
        model, x = built(subclassed)
        for _ in range(2):
            model = wb.prune_channels(model, flops=0.7, calibration_data=x, tuning_steps=0)
        self.assertIsInstance(model, Custom)
        small, folder = wb.compress(model, bits=4), helpers.temp_dir(self)
        wb.export.save_packed(small, folder / "small.safetensors")
        small.save(folder / "small.keras")
        for loaded in (
            wb.export.load_packed(folder / "small.safetensors"),
            wb.load_model(folder / "small.keras"),
        ):
            self.assertAllClose(loaded(x), small(x))

    def test_it_registers_no_class_that_could_be_taken_for_the_originals(self):
        model, x = built(subclassed)
        wb.prune_channels(model, flops=0.7, calibration_data=x, tuning_steps=0)
        registered = keras.saving.get_custom_objects().values()
        self.assertEqual([c for c in registered if Custom in getattr(c, "__mro__", ())], [Custom])

    def test_a_config_that_is_newer_or_changes_more_than_sizes_is_refused(self):
        model, x = built(subclassed)
        config = wb.prune_channels(
            model, flops=0.7, calibration_data=x, tuning_steps=0
        ).get_config()
        for changes, message in [
            ({"version": 2}, "Upgrade"),
            ({"configs": {"first": {"vocabulary": "file"}}}, "damaged"),
        ]:
            with self.assertRaisesRegex(ValueError, message):
                narrowing.Narrowed.from_config(config | changes)

    def test_the_result_belongs_to_the_models_strategy(self):
        with (strategy := tf.distribute.MirroredStrategy(["CPU:0"])).scope():
            model, x = built(normalized)
        slim = wb.prune_channels(model, flops=0.5, calibration_data=x, tuning_steps=2)
        self.assertTrue(
            all(strategy.extended.variable_created_in_scope(v.value) for v in slim.weights)
        )

    def test_a_wrong_result_is_never_returned(self):
        model, x = built(residual)
        refitted = choosing.refitted

        def unmasked(weight, is_kept, curvature):
            return weight.values() if curvature else refitted(weight, is_kept, curvature)

        wrong = self.assertRaisesRegex(ValueError, "differs from its masked self")
        with mock.patch.object(choosing, "refitted", unmasked), wrong:
            wb.prune_channels(model, flops=0.5, calibration_data=x)

    @helpers.quick
    def test_bad_arguments(self):
        model, x = built(normalized)
        for given, options, message in [
            (model, {"flops": 0}, "flops"),
            (model, {"flops": 2}, "up to 1"),
            (model, {"calibration_data": None}, "needs calibration_data"),
            (model, {"tuning_steps": -1}, "tuning_steps"),
            (wb.cluster_weights(model, 4), {}, "channels first"),
        ]:
            with self.assertRaisesRegex(ValueError, message):
                wb.prune_channels(given, **{"flops": 0.5, "calibration_data": x} | options)


if __name__ == "__main__":
    absltest.main()
