"""`weightbook compress --runtime` and `weightbook compare`."""

import json
import math
import re
import shutil
import subprocess
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import weightbook as wb
from tests.cli.support import CommandTestCase
from tests.export import runtimes
from weightbook import compression

_PRINT_THE_ARRAY = """
#include <stdio.h>
extern const unsigned char g_my_model[];
extern const unsigned int g_my_model_len;
int main(void) { return fwrite(g_my_model, 1, g_my_model_len, stdout) != g_my_model_len; }
"""


def printed_error(text):
    return float(re.search(r"output error +([\d.]+)%", text)[1]) / 100


class RuntimesTest(CommandTestCase):
    def setUp(self):
        super().setUp()
        np.save("x.npy", self.x)

    def test_compress_for_onnx_ends_with_the_comparison(self):
        printed = self.run_command(
            "compress model.keras --runtime onnx --calibration x.npy -o model.onnx"
        )
        self.assertEqual(runtimes.onnx_ops("model.onnx")["MatMulNBits"], 2)
        (outputs,) = runtimes.run_onnx("model.onnx", self.x).values()
        self.assertNear(printed_error(printed), runtimes.error(outputs, self.model(self.x)), 1e-4)
        self.assertRegex(
            printed, r"ms -> .* ms \(.*(faster|slower)\) in ONNX Runtime\nmemory .*\n\Z"
        )

    def test_a_quantized_model_becomes_int8_with_no_data(self):
        aware = wb.quantization.quantize_model(self.model)
        aware(self.x, training=True)
        wb.export.save_packed(aware, "aware.safetensors")
        self.run_command("export aware.safetensors --format litert-int8 --no-check -o a.tflite")
        (outputs,) = runtimes.run_litert("a.tflite", self.x)
        self.assertLess(runtimes.error(outputs, aware(self.x)), 0.004)

    def test_a_plan_brings_its_runtime_and_the_check_can_be_left_out(self):
        self.run_command("compress model.keras --runtime litert --save-plan plan -o a.safetensors")
        printed = self.run_command("compress model.keras --plan plan --no-check -o a.tflite")
        self.assertRegex(printed, r"check in LiteRT +none\n\Z")
        self.assertEqual(runtimes.litert_ops("a.tflite")[0], {"FULLY_CONNECTED": 2})
        grids = wb.export.load_packed("a.safetensors")
        (outputs,) = runtimes.run_litert("a.tflite", self.x)
        self.assertLess(runtimes.error(outputs, grids(self.x)), 0.03)

    @parameterized.parameters("cc", "c++")
    def test_the_c_array_compiles_to_the_file(self, compiler):
        if not shutil.which(compiler):
            self.skipTest(f"It needs {compiler}.")
        source = "my-model.c" if compiler == "cc" else "my-model.cc"
        printed = self.run_command(
            "compress model.keras --runtime micro --bits 3 --calibration x.npy -o model.tflite "
            f"--c-array {source}"
        )
        self.assertRegex(printed, r"(?s)arena +[\d,]+ bytes.*ms .* in LiteRT Micro")
        (self.directory / f"main-{source}").write_text(_PRINT_THE_ARRAY)
        subprocess.run([compiler, "-Wall", "-Werror", source, f"main-{source}"], check=True)
        data = subprocess.run("./a.out", capture_output=True, check=True).stdout
        self.assertEqual(data, (self.directory / "model.tflite").read_bytes())

    def test_compare_with_labels_and_with_made_up_inputs(self):
        clustered, labels = wb.cluster_weights(self.model, 4), np.argmax(self.model(self.x), 1)
        wb.export.save_litert(clustered, "model.tflite", check=False)
        np.save("y.npy", labels)
        printed = self.run_command(
            "compare model.keras model.tflite --data x.npy --labels y.npy --outputs logits"
        )
        outputs = np.asarray(clustered(self.x))
        error = runtimes.error(outputs, self.model(self.x))
        self.assertNear(printed_error(printed), error, 1e-4)
        self.assertIn(f"1 -> {np.mean(outputs.argmax(1) == labels):.4g} ", printed)
        printed = self.run_command("compare model.keras model.tflite")
        self.assertIn("on made-up inputs", printed)
        self.assertNear(printed_error(printed), error, 0.1)

    @parameterized.parameters("tflite", "onnx")
    def test_inspect_reads_a_runtimes_file(self, suffix):
        self.run_command(f"compress model.keras --runtime litert --no-check -o a.{suffix}")
        found = json.loads(self.run_command(f"inspect a.{suffix} --json"))
        kernels = [w for w in self.model.weights if w.name == "kernel"]
        sizes = [math.prod(row["shape"]) for row in found["weights"]]
        self.assertEqual(sizes, [math.prod(w.shape) for w in kernels])
        self.assertBetween(found["weights"][0]["bits"], 4, 6.5)
        printed = self.run_command(f"inspect a.{suffix}")
        self.assertIn(found["weights"][0]["key"], [f"{x.name}/kernel" for x in self.model.layers])
        self.assertRegex(printed, r"It runs in (LiteRT|ONNX Runtime) [\d.]+ and later")
        path = self.directory / f"a.{suffix}"
        path.write_bytes(path.read_bytes()[:300])
        self.assertIn("damaged", self.run_command(f"inspect a.{suffix}", status=1))

    def test_activations_reach_both_the_compression_and_the_file(self):
        self.run_command(
            "compress model.keras --runtime litert --activations int8 --calibration x.npy "
            "--no-check -o a.tflite"
        )
        self.assertEqual(runtimes.litert_products("a.tflite"), {("int8", "int4"): 2})

    def test_an_op_that_the_runtime_lacks_is_found_before_calibration(self):
        ids = keras.Input((4,), dtype="int64")
        rows = keras.layers.Embedding(64, 32)(keras.layers.Hashing(64, name="hash")(ids))
        keras.Model(ids, rows).save("model.keras")
        np.save("x.npy", np.arange(64).reshape(16, 4))
        self.enter_context(mock.patch.object(compression, "compress", side_effect=AssertionError))
        line = "compress model.keras --runtime litert --calibration x.npy -o a.tflite"
        self.assertIn("(in hash)", self.run_command(line, status=1))

    def test_the_compressed_model_is_kept_if_the_export_fails(self):
        with mock.patch(
            "weightbook.cli._output.save_for_target", side_effect=OSError("Disk full.")
        ):
            printed = self.run_command(
                "compress model.keras --runtime litert -o a.tflite", status=1
            )
        self.assertRegex(printed, "Disk full. .*`weightbook export a.kept.safetensors`")
        self.run_command("export a.kept.safetensors --no-check -o a.tflite")
        self.assertEqual(runtimes.litert_products("a.tflite"), {("float32", "int4"): 2})

    @parameterized.parameters(
        ("compress model.keras --runtime litert -o x.npy/a.tflite", "x.npy"),
        ("compress model.keras --runtime onnx --activations int16 -o a.onnx", "must be one of"),
        ("compress model.keras --runtime litert --bits 3 -o a.tflite", "take 2, 4 or 8 bits"),
        ("compress model.keras --runtime micro -o a.tflite", "needs --calibration"),
        ("compress model.keras --per-channel --target-size 9kB -o a.keras", "goes with --bits"),
        ("compress model.keras --runtime onnx --target-size 9kB -o a.tflite", "that runtime's"),
        ("export model.keras -o a.onnx --c-array a.c", "only to a LiteRT file"),
        ("export model.keras -o a.tflite --c-array model.keras", "model.keras"),
        ("compare model.keras a.tflite --labels x.npy", "go with --data"),
        ("compare model.keras a.tflite", "a.tflite"),
    )
    def test_bad_arguments(self, line, message):
        self.assertIn(message, self.run_command(line, status=1))
        self.assertCountEqual([p.name for p in self.directory.iterdir()], ["model.keras", "x.npy"])


if __name__ == "__main__":
    tf.test.main()
