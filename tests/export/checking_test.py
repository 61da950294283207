"""No file for a runtime is silently wrong."""

import dataclasses
import math
import warnings
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

import weightbook as wb
from tests import helpers
from tests.export import runtimes
from tests.helpers import normal, sequential
from weightbook.export import save_litert, save_onnx
from weightbook.export._litert import flatbuffer
from weightbook.export._lowering import program
from weightbook.export._runtime import errors, faults, samples
from weightbook.export._runtime.exported_model import ExportedModel
from weightbook.export._runtime.files import RunningFile

SEEN_BY_A_CONVERTER = False
BOTH = ("litert", save_litert), ("onnx", save_onnx)


@keras.saving.register_keras_serializable("tests")
class Miscompiled(keras.Layer):
    """Stands for an op that a converter gets wrong: it is another function in the file."""

    def call(self, x):
        return tf.sin(x) if SEEN_BY_A_CONVERTER else tf.cos(x)


@keras.saving.register_keras_serializable("tests")
class Unconvertible(keras.Layer):
    def call(self, x):
        return tf.math.special.spence(x) + tf.math.special.dawsn(x)


def run(save, path, x):
    if save is save_onnx:
        return list(runtimes.run_onnx(path, x).values())
    return runtimes.run_litert(path, x)


class ExportersTest(helpers.TestCase):
    def setUp(self):
        super().setUp()
        self.path = helpers.temp_dir(self) / "model"
        self.path.write_bytes(b"the old file")
        self.enter_context(helpers.packing_everything())

    def assertCompressed(self, model, integer=()):
        runtimes.assert_compressed(self, self.path, wb.clustering.codebooks(model), integer)

    def assertUntouched(self):
        self.assertEqual(self.path.read_bytes(), b"the old file")
        self.assertEqual(list(self.path.parent.iterdir()), [self.path])

    @parameterized.named_parameters(*BOTH)
    def test_a_wrong_file_is_refused_with_the_name_of_the_layer(self, save):
        x = keras.Input((6,))
        first = layers.Dense(8, "relu")(x)
        wrong = layers.Dense(8, "tanh")(Miscompiled(name="culprit")(first))
        model = keras.Model(x, layers.Dense(4)(wrong + layers.Dense(8, "relu")(first)))
        clustered = wb.compress(model, bits=8, runtime="litert")
        lower = program.lower

        def miscompiling(*arguments):
            with mock.patch(f"{__name__}.SEEN_BY_A_CONVERTER", True):
                return lower(*arguments)

        self.enter_context(mock.patch.object(program, "lower", miscompiling))
        with self.assertRaisesRegex(ValueError, r"differs .* from \S*culprit\S* \(Cos\).*check=F"):
            save(clustered, self.path)
        self.assertUntouched()
        self.assertIsNone(save(clustered, self.path, check=False).error)
        self.assertGreater(self.path.stat().st_size, 500)

    @parameterized.named_parameters(*BOTH)
    def test_each_op_that_the_runtime_lacks_is_named(self, save):
        clustered = wb.cluster_weights(
            sequential((6,), layers.Dense(6), Unconvertible(name="head")), 4
        )
        with self.assertRaisesRegex(ValueError, r"no Dawsn \(in head\) or Spence \(in head\). Le"):
            save(clustered, self.path)
        self.assertUntouched()

    def test_a_product_that_the_interpreter_cannot_run_falls_back_to_floats(self):
        small = wb.compress(
            sequential((64,), layers.Dense(8, name="dense")),
            plan={"dense/kernel": {"bits": 4, "granularity": "block"}},
            runtime="litert",
        )
        write = flatbuffer.write

        def without_scales(graphs, *arguments):
            for x in graphs[0].tensors():
                if x.rounding:
                    x.rounding = dataclasses.replace(x.rounding, scales=x.rounding.scales[:0])
            write(graphs, *arguments)

        with (
            mock.patch.object(flatbuffer, "write", without_scales),
            self.assertWarnsRegex(UserWarning, "does not run: .*floats.*: dense.$"),
        ):
            report = save_litert(small, self.path)
        self.assertEqual(list(report.slow), ["dense/kernel"])
        x = normal(2, 64)
        self.assertAllClose(runtimes.run_litert(self.path, x)[0], small(x), atol=1e-5)

    @parameterized.named_parameters(*BOTH)
    def test_only_the_product_that_8_bit_inputs_would_ruin_keeps_floats(self, save):
        stack = [layers.Dense(32, name=name) for name in ("first", "second", "third")]
        model, x = sequential((32,), *stack), normal(40, 32)
        x[:, 0] = 1000  # One huge feature, which the model ignores.
        stack[0].kernel.assign(stack[0].kernel * (np.arange(32) > 0)[:, None])
        small = wb.compress(model, bits=8, runtime="litert")
        with self.assertWarnsRegex(UserWarning, "in floats, which is slower: first.$"):
            report = save(small, self.path, calibration_data=x)
        self.assertEqual((list(report.slow), report.float_layers), (["first/kernel"], ["first"]))
        self.assertCompressed(small, integer=["second/kernel", "third/kernel"])
        self.assertLess(runtimes.error(run(save, self.path, x)[0], small(x)), 0.03)

    @parameterized.parameters((save_litert, "int8"), (save_litert, "micro"), (save_onnx, "int8"))
    def test_a_detector_keeps_its_scores_beside_boxes_in_pixels(self, save, encoding):
        if encoding == "micro":
            runtimes.skip_without_micro(self)
        pixels, x = keras.Input((8, 8, 3)), normal(64, 8, 8, 3)
        hidden = layers.Conv2D(16, 3, activation="relu")(pixels)
        boxes = layers.Rescaling(320.0)(layers.Conv2D(4, 1, activation="sigmoid")(hidden))
        parts = [boxes, layers.Conv2D(3, 1, activation="sigmoid")(hidden)]
        model = wb.cluster_weights(keras.Model(pixels, layers.Concatenate(name="join")(parts)), 16)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            report = save(model, self.path, encoding=encoding, calibration_data=x)
        self.assertCompressed(model, integer=wb.clustering.codebooks(model))
        is_micro = encoding == "micro"
        y = runtimes.run_micro(self.path, x) if is_micro else run(save, self.path, x)[0]
        self.assertAllClose(y[..., 4:], model(x)[..., 4:], atol=0.03)
        self.assertEqual((report.float_layers, report.slow), (["join"] * (save is save_litert), {}))

    def test_the_built_in_kernels_are_checked_too(self):
        small, run_file = wb.cluster_weights(sequential((6,), layers.Dense(6)), 4), RunningFile.run

        def wrong_without_xnnpack(file, batch):
            factor = 2 if "without" in file.runner.NAME else 1
            return {name: factor * y for name, y in run_file(file, batch).items()}

        self.enter_context(mock.patch.object(RunningFile, "run", wrong_without_xnnpack))
        with self.assertRaisesRegex(ValueError, "In LiteRT without XNNPACK, .* by 100.0%"):
            save_litert(small, self.path)
        self.assertUntouched()

    @parameterized.named_parameters(*BOTH)
    def test_mixed_precision_and_integer_lookups(self, save):
        known = np.random.default_rng(0).permutation(np.arange(-50, 4000, 37))
        model = sequential(
            (4,),
            layers.IntegerLookup(vocabulary=known, num_oov_indices=2),
            layers.Embedding(len(known) + 2, 8, dtype="mixed_bfloat16"),
            layers.Dense(16, "gelu", dtype="mixed_float16"),
            layers.Dense(4, dtype="float16"),
            dtype="int64",
        )
        clustered = wb.cluster_weights(model, 16)
        x = np.resize([*known, -(2**40), -51, 8, 9, 2**40], (29, 4))
        self.assertLess(save(clustered, self.path).error, 1e-5)
        self.assertCompressed(clustered)
        expected = np.asarray(clustered(x), "float32")
        self.assertLess(runtimes.error(run(save, self.path, x)[0], expected), 0.02)
        self.assertEqual(clustered.layers[2].compute_dtype, "float16")

    def test_the_names_and_an_open_batch_are_kept(self):
        left, right = keras.Input((3,), name="Left eye"), keras.Input((3,), name="a.right")
        unused = keras.Input((2,), name="unused")
        outputs = [layers.Dense(4, name="zeta")(left), layers.Dense(2, name="alpha")(right - left)]
        clustered = wb.cluster_weights(keras.Model([left, right, unused], outputs), 4)
        save_onnx(clustered, self.path)
        self.assertCompressed(clustered)
        for size in 1, 5:
            x = {
                "Left eye": normal(size, 3),
                "a.right": normal(size, 3, seed=1),
                "unused": normal(size, 2),
            }
            found = runtimes.run_onnx(self.path, x)
            self.assertEqual(list(found), ["zeta", "alpha"])
            self.assertAllClose(list(found.values()), clustered(list(x.values())), atol=1e-6)
        save_litert(clustered, self.path)
        self.assertCompressed(clustered)
        self.assertAllClose(run(save_litert, self.path, x), list(found.values()), atol=1e-6)

    def test_onnx_divides_negative_numbers_as_tensorflow_does(self):
        def divide(x):
            whole = tf.cast(9 * x, "int32")
            return [x // 0.3, x % -0.3, whole // 4, whole % 4, whole // -4, whole % -4]

        x = keras.Input((8,))
        clustered = wb.cluster_weights(
            keras.Model(x, [layers.Dense(2)(x), *layers.Lambda(divide)(x)]), 4
        )
        save_onnx(clustered, self.path, check=False)
        self.assertCompressed(clustered)
        self.assertAllClose(run(save_onnx, self.path, normal(5, 8))[1:], divide(normal(5, 8)))

    def test_a_stateful_model_keeps_its_state(self):
        rnn = layers.SimpleRNN(4, stateful=True, unroll=True)
        model = keras.Sequential([keras.Input((3, 2), batch_size=2), rnn])
        clustered = wb.cluster_weights(model, 4, in_place=True)
        clustered(normal(2, 3, 2))
        before = rnn.states[0].numpy()
        self.assertLess(save_litert(clustered, self.path).error, 1e-5)
        self.assertCompressed(clustered)
        self.assertAllEqual(rnn.states[0], before)

    def test_a_file_that_cannot_be_checked_is_not_written(self):
        root = layers.Lambda(lambda x: tf.sqrt(x - 9))
        clustered = wb.cluster_weights(sequential((6,), root, layers.Dense(6)), 4)
        with self.assertRaisesRegex(ValueError, "cannot be checked.* Pass calibration_data"):
            save_onnx(clustered, self.path)
        self.assertUntouched()
        report = save_onnx(clustered, self.path, calibration_data=normal(9, 6) + 20)
        self.assertLess(report.error, 1e-4)
        self.assertCompressed(clustered)

    def test_random_outputs_are_run_but_not_compared(self):
        noise = layers.Lambda(lambda x: x + tf.random.normal(tf.shape(x)))
        clustered = wb.cluster_weights(sequential((6,), layers.Dense(6), noise), 4)
        with self.assertWarnsRegex(UserWarning, "draws random numbers"):
            self.assertIsNone(save_onnx(clustered, self.path).error)
        self.assertCompressed(clustered)

    @helpers.quick
    def test_more_than_2_gb_is_refused_before_converting(self):
        clustered = wb.cluster_weights(sequential((60,), layers.Dense(60)), 4)
        with mock.patch("weightbook.export._runtime.exporting._MAX_FILE_BYTES", 1000):
            for _, save in BOTH:
                with self.assertRaisesRegex(ValueError, "limit is 2 GB"):
                    save(clustered, self.path)
        self.assertUntouched()


@helpers.quick
class MadeUpInputsTest(helpers.TestCase):
    def made_up(self, model):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # It is not clustered.
            exported = ExportedModel.of(model, "")
        batches = samples.made_up(exported, *exported.endpoints.values())
        return batches and {name: np.concatenate([b[name] for b in batches]) for name in batches[0]}

    def test_ids_cover_their_own_table(self):
        inputs = {name: keras.Input((None,), dtype="int32", name=name) for name in ("word", "part")}
        rows = layers.Embedding(500, 2)(inputs["word"]) + layers.Embedding(3, 2)(inputs["part"])
        x = self.made_up(keras.Model(inputs, rows))
        self.assertEqual((x["word"].max(), set(x["part"].flat)), (499, {0, 1, 2}))

    def test_an_image_is_as_large_as_the_model_needs(self):
        (x,) = self.made_up(sequential((None, None, 1), layers.Conv2D(1, 40))).values()
        self.assertEqual(x.shape[1:], (224, 224, 1))

    def test_floats_stay_where_the_model_is_defined(self):
        (x,) = self.made_up(sequential((5,), layers.Lambda(tf.math.log))).values()
        self.assertGreater(x.min(), 0)
        self.assertEmpty(self.made_up(sequential((5,), layers.Lambda(lambda x: tf.sqrt(x - 9)))))


@helpers.quick
class ErrorTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("plain", [[3.0, -3.0]], [[3.3, -3.3]], 0.1),
        ("under_an_offset", [[-12.0, -8.0]], [[-11.0, -9.0]], 0.5),
        ("an_offset", [[1.0, -1.0]], [[2.0, 0.0]], 1),
        ("masked", [[-1e9, 3.0, -3.0]], [[-1e9, 3.3, -3.3]], 0.1),
        ("the_same_infinities", [[-np.inf, np.nan, 1.0]], [[-np.inf, np.nan, 1.0]], 0),
        ("a_new_nan", [[1.0, 2.0]], [[1.0, np.nan]], math.inf),
        ("a_lost_mask", [[-np.inf, 2.0]], [[0.0, 2.0]], math.inf),
        ("another_shape", [[1.0, 2.0]], [[1.0], [2.0]], math.inf),
        ("classes", [1, 2, 3, 4], [1, 2, 3, 5], 0.25),
    )
    def test_relative_error(self, expected, actual, error):
        found = errors.worst("y", [np.array(expected)], [np.array(actual)])
        self.assertAlmostEqual(found.share, error)

    @parameterized.parameters(
        (np.s_[..., 4:], "y[:, :, 4:7]"),
        (np.s_[..., ::3], "y[:, :, 0 and 3 and 6]"),
        (np.s_[:, 5:], "y[:, 5:9]"),
    )
    def test_a_lost_part_is_named_however_small_it_is(self, part, name):
        expected = 300 * normal(20, 9, 7)
        expected[part] /= 300
        actual = expected.copy()
        actual[part] = 0
        found = errors.worst("y", [expected], [actual])
        self.assertEqual((found.where, round(found.share, 3)), (name, 1))

    @parameterized.parameters((1, 10), (1, 30_000), (3, 1000), (8, 64))
    def test_values_that_are_small_by_chance_are_no_parts(self, *shape):
        for seed in range(20):
            y, noise = normal(*shape, seed=seed), 0.01 * normal(*shape, seed=100 + seed)
            self.assertLess(errors.worst("y", [y], [y + noise]).share, 0.05)

    def test_rare_classes_and_idle_units_are_no_parts(self):
        logits, noise = normal(50, 10) - 2 * np.arange(10), 0.002 * normal(50, 10, seed=1)
        for y in tf.nn.softmax(logits), tf.sigmoid(logits), tf.nn.relu(logits + 3):
            self.assertLess(errors.worst("y", [y.numpy()], [y.numpy() + noise]).share, 0.02)

    def test_the_search_finds_exactly_the_weights_at_fault(self):
        rng, keys = np.random.default_rng(0), list("abcdefghijklm")
        for count in 1, 1, 2, 3, 13:
            faulty = set(rng.choice(keys, count, replace=False).tolist())
            self.assertEqual(faults.at_fault(keys, faulty.issubset), faulty)
            self.assertEqual(faults.at_fault(keys, faulty.issubset, 2) is None, count > 2)


if __name__ == "__main__":
    tf.test.main()
