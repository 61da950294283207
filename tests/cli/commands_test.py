"""`weightbook compress`, `export` and `inspect`."""

import argparse
import html.parser
import json
import os
import sys
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import _weightbook_main
import weightbook as wb
from tests import helpers
from tests.cli.support import CommandTestCase
from tests.export import runtimes
from weightbook.cli import _inputs
from weightbook.compression import Choice

_CUSTOM_LAYER = """
import keras

class Doubled(keras.layers.Dense):
    def call(self, x):
        return 2 * super().call(x)
"""


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attrs}

    def handle_data(self, data):
        self.text += data


class CommandsTest(CommandTestCase):
    @helpers.quick
    def test_compress(self):
        printed = self.run_command("compress model.keras --bits 3 -o model.safetensors")
        self.assertIn("Clustering weight 2/2", printed)
        expected = wb.strip_clustering(wb.compress(self.model, bits=3))
        self.assertSameBits(wb.export.load_packed("model.safetensors"), expected)

    def test_compress_prunes_and_inspect_shows_it(self):
        self.run_command("compress model.keras --bits 4 --sparsity 3:4 -o model.safetensors")
        kernel = wb.read_packed("model.safetensors")["hidden/kernel"]
        self.assertEqual((kernel == 0).reshape(10, 4, 50).sum(1).min(), 3)
        self.assertRegex(self.run_command("inspect model.safetensors"), r"hidden/kernel .* 75.0%")

    def test_a_few_zeros_are_kept_on_request(self):
        kernel = self.model.get_layer("hidden").kernel
        kernel.assign(kernel * (is_kept := np.arange(2000).reshape(40, 50) % 100 > 0))
        self.model.save("model.keras")
        np.save("x.npy", self.x)
        for i, more in enumerate(["", "--calibration x.npy", "--per-channel --calibration x.npy"]):
            self.run_command(f"compress model.keras --preserve-sparsity {more} -o {i}.safetensors")
            self.assertAllEqual(wb.read_packed(f"{i}.safetensors")["hidden/kernel"] != 0, is_kept)

    def test_compress_with_options(self):
        self.run_command(
            "compress model.keras --bits 2 --per-channel --preserve-sparsity --skip out "
            "--codebook-dtype float16 --entropy-coding -o model.safetensors"
        )
        report = wb.clustering.report(wb.export.load_packed("model.safetensors", clustered=True))
        expected = "4 clusters (2-bit) in each of 50 channels, zeros kept"
        self.assertEqual(report.clustered, {"hidden/kernel": expected})
        self.assertIn(b'"F16"', (self.directory / "model.safetensors").read_bytes())

    @parameterized.parameters(
        ("--bits 3", {"hidden/kernel": Choice(3, "tensor"), "out/kernel": Choice(3, "tensor")}),
        ("--bits 2 --per-channel --skip hidden", {"out/kernel": Choice(2, "channel")}),
    )
    @helpers.quick
    def test_saving_a_plan_does_not_change_the_model(self, flags, expected):
        self.run_command(f"compress model.keras {flags} -o a.safetensors")
        self.run_command(f"compress model.keras {flags} --save-plan plan.json -o b.safetensors")
        first, second = ((self.directory / f"{name}.safetensors").read_bytes() for name in "ab")
        self.assertEqual(first, second)
        self.assertEqual(wb.compression.Plan.load("plan.json"), expected)

        self.run_command("compress model.keras --plan plan.json -o c.safetensors")
        plain, planned = (wb.export.load_packed(f"{n}.safetensors", clustered=True) for n in "ac")
        self.assertEqual(*(wb.clustering.report(model).clustered for model in (plain, planned)))

    @parameterized.parameters("--bits 3", "--target-size 12kB", "--plan plan.json")
    def test_small_weights_are_left_alone_on_request(self, goal):
        wb.compression.Plan({"hidden/kernel": Choice(3), "out/kernel": Choice(3)}).save("plan.json")
        self.run_command(f"compress model.keras {goal} --min-size 1501 -o a.safetensors")
        loaded = wb.export.load_packed("a.safetensors", clustered=True)
        self.assertCountEqual(wb.clustering.codebooks(loaded), ["hidden/kernel"])

    def test_compress_to_a_size_and_again_by_its_plan(self):
        np.savez("x.npz", anything=self.x.astype("float64"))
        printed = self.run_command(
            "compress model.keras --target-size 5kB --calibration x.npz --save-plan plan.json "
            "--html page.html -o a.safetensors"
        )
        self.assertIn("Calibrating on batch", printed)
        self.assertBetween(os.path.getsize("a.safetensors"), 4500, 5000)
        self.run_command(
            "compress model.keras --plan plan.json --calibration x.npz -o b.safetensors"
        )
        first, second = ((self.directory / f"{name}.safetensors").read_bytes() for name in "ab")
        self.assertEqual(first, second)

        summary = json.loads(self.run_command("inspect a.safetensors --json --html again.html"))
        sizes, errors = zip(*summary["curve"]["points"], strict=True)
        self.assertEqual((sorted(sizes), sorted(errors)[::-1]), (list(sizes), list(errors)))
        hidden = summary["weights"][0]
        self.assertBetween(hidden["sensitivity"], 0.01, 0.2)
        for name in "page.html", "again.html":
            page = Page((self.directory / name).read_text())
            self.assertIn(f"hidden/kernel{hidden['bits']:g}{hidden['sensitivity']:.2g}", page.text)
            self.assertContainsSubset(["polyline", "circle"], page.tags)

    def test_calibration_arrays_go_to_their_inputs(self):
        inputs = [keras.Input((40,), name=name) for name in ("z", "a")]
        model, x = keras.Model(inputs, inputs[0] - inputs[1]), self.x
        np.savez("named.npz", a=-x, z=x, labels=x[:, 0])
        np.savez("unnamed.npz", x, -x)
        np.savez("wrong.npz", z=x, b=-x)

        for name in "named.npz", "unnamed.npz":
            self.assertAllEqual(_inputs.read(name, model)[0], [x, -x])
        with self.assertRaisesRegex(ValueError, "each input: z, a. It has z, b"):
            _inputs.read("wrong.npz", model)

    def test_sizes(self):
        for text, size in ("40MB", 40e6), ("1.1 gb", 1.1e9), ("2KiB", 2048), ("900", 900):
            self.assertEqual(_weightbook_main._size(text), size)
        for text in "0", "1,5MB", "MB", "-3":
            with self.assertRaisesRegex(argparse.ArgumentTypeError, "such as 40MB"):
                _weightbook_main._size(text)

    def test_an_output_is_replaced_only_on_request(self):
        for line in "compress model.keras -o taken.safetensors", "inspect model.keras --html taken":
            path = self.directory / line.split()[-1]
            path.write_text("mine")
            self.assertIn("exists. Pass --force", self.run_command(line, 1))
            self.assertEqual(path.read_text(), "mine")
            self.run_command(f"{line} --force")
            self.assertGreater(path.stat().st_size, 1000)

    def test_export_to_each_format(self):
        clustered = wb.cluster_weights(self.model, 4)
        clustered.save("clustered.keras")
        np.save("x.npy", self.x)
        self.run_command("export clustered.keras -o model.safetensors")
        for arguments in [
            "packed.tflite",
            "dense.tflite --format litert-dense",
            "int8.tflite --format litert-int8 --calibration x.npy",
            "saved --format saved-model",
            "checkpoint --format checkpoint",
            "stripped.keras",
        ]:
            self.assertIn("Wrote", self.run_command(f"export model.safetensors -o {arguments}"))
        expected, served = clustered(self.x), tf.saved_model.load("saved")
        wb.export.restore_checkpoint(self.model, "checkpoint")
        for model in self.model, served.serve, keras.saving.load_model("stripped.keras"):
            self.assertAllClose(model(self.x), expected, atol=1e-5)
        for name, tolerance in ("packed", 1e-5), ("dense", 1e-5), ("int8", 0.1):
            outputs = runtimes.run_litert(f"{name}.tflite", self.x)[0]
            self.assertAllClose(outputs, expected, atol=tolerance)

    @helpers.quick
    def test_inspect(self):
        clustered = wb.cluster_weights(self.model, 16)
        clustered.save("clustered.keras")
        wb.export.save_packed(clustered, "model.safetensors")
        kernel = self.model.weights[0].numpy()
        rounded = wb.clustering.codebooks(clustered)["hidden/kernel"].dense()
        error = np.linalg.norm(kernel - rounded) / np.linalg.norm(kernel)
        for name in "model.safetensors", "clustered.keras":
            summary = json.loads(self.run_command(f"inspect {name} --json"))
            first, second = summary["weights"][:2]
            self.assertAllClose(first["error"], error, rtol=1e-3)
            self.assertEqual((first["bits"], first["bytes"]), (4, 40 * 50 // 2 + 16 * 4))
            self.assertEqual((second["bits"], second["bytes"], second["error"]), (32, 200, None))
            self.assertEqual(summary["dense_bytes"], 4 * self.model.count_params())
            self.assertEqual(summary["file_bytes"], os.path.getsize(name))
            row = rf"hidden/kernel +40x50 +16 +4 +1,064 +{error:.1%}\n"
            self.assertRegex(self.run_command(f"inspect {name}"), row)

    def test_names_stay_text_on_the_page_and_the_terminal(self):
        name = '"><img src=x onerror=alert(1)>\x1b[2J'
        self.model.get_layer("out").name = name
        wb.export.save_packed(wb.cluster_weights(self.model, 4), "<b>.safetensors")
        self.assertNotIn("\x1b", self.run_command("inspect <b>.safetensors --html page.html"))
        page = Page((self.directory / "page.html").read_text())
        self.assertIn(f"{name}/kernel", page.text)
        self.assertIn("<b>.safetensors", page.text)
        self.assertEqual(page.tags.count("svg"), 2)
        self.assertNoCommonElements(page.tags, ["img", "script", "link"])
        self.assertNoCommonElements(page.attributes, ["src", "href", "onerror"])

    def test_custom_layers(self):
        (self.directory / "my_layers.py").write_text(_CUSTOM_LAYER)
        scope = {"__name__": "__main__"}
        exec(_CUSTOM_LAYER, scope)
        helpers.sequential((40,), scope["Doubled"](30)).save("custom.keras")
        error = self.run_command("compress custom.keras -o custom.safetensors", 1)
        self.assertIn("Doubled is unknown. Pass --import", error)
        with mock.patch("sys.path", list(sys.path)):
            self.run_command("compress custom.keras --import my_layers.py -o custom.safetensors")
            self.assertIn("--import", self.run_command("export custom.safetensors -o a.tflite", 1))
            self.run_command("export custom.safetensors --import my_layers -o a.tflite")

    def test_a_keras_2_file_in_a_process_of_its_own(self):
        script = (
            "import tf_keras as k; m = k.Sequential([k.layers.Dense(30, input_shape=(40,))]);"
            "m.compile('adam', 'mse'); m.save('old.h5')"
        )
        helpers.python("-c", script, cwd=self.directory)
        result = helpers.weightbook("compress", "old.h5", "-o", "a.safetensors", cwd=self.directory)
        self.assertEqual(result.stderr, "")
        self.assertLen(np.unique(wb.export.load_packed("a.safetensors").weights[0]), 16)

    def test_a_warning_reaches_the_user(self):
        printed = self.run_command("export model.keras -o model.safetensors")
        self.assertRegex(printed, "warning: .* has no clustered weight")

    @parameterized.parameters(
        ("compress missing.keras -o a.tflite", "missing.keras does not exist"),
        ("compress junk.keras -o a.tflite", "Keras cannot open junk.keras"),
        ("compress model.keras -o a.bin", "a.bin does not tell the format"),
        ("compress model.keras -o a.tflite --skip head", "'head' matches no weight"),
        ("compress model.keras -o a.tflite --entropy-coding", "only to a packed file"),
        ("compress model.keras -o a.tflite --import absent", "--import absent failed"),
        ("compress model.keras -o a.safetensors --target-size 1kB", "smallest size possible"),
        ("compress model.keras -o a.tflite --target-size 9kB", "size of a packed file"),
        ("compress model.keras -o a.tflite --max-error 2%", "need --calibration"),
        ("compress model.keras -o a.tflite --plan junk.keras", "cannot be read as a plan"),
        ("compress model.keras -o a.tflite --calibration junk.keras", "not a .npy"),
        ("compress model.keras -o a.tflite --plan p --per-channel", "goes with --bits"),
        ("compress model.keras -o a.tflite --bits 9", "use cluster_weights"),
        ("compress model.keras -o a.tflite --html model.keras --force", "replace the model"),
        ("export model.keras -o a.safetensors --calibration x.npy", "only to LiteRT and ONNX"),
        ("export model.keras -o a --format litert-int8", "--calibration"),
        ("export model.keras -o a --format litert-int8 --calibration junk.keras", "not a .npy"),
        ("inspect model.keras --html model.keras --force", "would replace the model"),
        ("inspect unknown://a/b.safetensors", "Give a local path"),
        ("inspect .", "is a folder"),
        # The outputs are checked before the model is opened.
        ("compress missing.keras -o junk.keras/a.tflite", "junk.keras is a file"),
        ("compress missing.keras -o a.tflite --save-plan . --force", "is a folder"),
        ("export missing.keras -o junk.keras --format saved-model --force", "name of a folder"),
    )
    @helpers.quick
    def test_errors_take_one_line(self, line, message):
        (self.directory / "junk.keras").write_text("junk")
        error = self.run_command(line, 1)
        self.assertIn(message, error)
        self.assertLen(error.splitlines(), 1)
        self.assertCountEqual(os.listdir(), ["model.keras", "junk.keras"])


if __name__ == "__main__":
    tf.test.main()
