"""`weightbook demo`, and the command around it."""

import gzip
import re
import shutil

import keras
import numpy as np
from absl.testing import absltest, parameterized

from tests import helpers
from weightbook.cli import _fashion


class DemoTest(parameterized.TestCase):
    def test_the_demo(self):
        directory = helpers.temp_dir(self)
        (directory / "weightbook-demo").mkdir()
        result = helpers.weightbook("demo", cwd=directory)
        self.assertEqual(result.stderr, "")
        self.assertIn("Fine-tuning on 2 replicas", result.stdout)
        self.assertCountEqual(
            [path.name for path in directory.iterdir()], ["weightbook-demo", "weightbook-demo-2"]
        )

        stripped = keras.saving.load_model(directory / "weightbook-demo-2" / "stripped.keras")
        _, (x, y) = _fashion.load()
        accuracy = np.mean(stripped.predict(x, verbose=0).argmax(-1) == y)
        for name in "stripped.keras", "packed.safetensors", "packed.tflite":
            printed = re.search(rf"{name} +([\d.]+)% +(\d+) kB", result.stdout)
            size = (directory / "weightbook-demo-2" / name).stat().st_size
            self.assertAlmostEqual(float(printed[1]), 100 * accuracy, delta=0.11)
            self.assertEqual(int(printed[2]), round(size / 1e3))
        self.assertLess(size, 4 * stripped.count_params() / 7)
        self.assertGreater(accuracy, 0.8)
        floats, fast = (
            re.search(rf"{name}.tflite +([\d.]+)% +(\d+) kB .* \d+ us +LiteRT", result.stdout)
            for name in ("float", "fast")
        )
        self.assertAlmostEqual(float(fast[1]), float(floats[1]), delta=1)
        self.assertLess(int(fast[2]), int(floats[2]) / 6)
        self.assertLen(np.unique(stripped.get_layer("hidden").kernel), 8)

    def test_an_output_in_use_is_left_alone(self):
        directory = helpers.temp_dir(self)
        (directory / "notes.txt").write_text("mine")
        result = helpers.weightbook("demo", "-o", directory, check=False)
        self.assertEqual(result.returncode, 1)
        self.assertRegex(result.stderr, r"\Aweightbook demo: .* is in use.*\n\Z")
        self.assertEqual([path.name for path in directory.iterdir()], ["notes.txt"])

    def test_help_does_not_load_tensorflow(self):
        result = helpers.python("-X", "importtime", "-m", "_weightbook_main", "demo", "--help")
        self.assertIn("--data", result.stdout)
        self.assertIn("argparse", result.stderr)
        self.assertNotIn("tensorflow", result.stderr)


class DataTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.directory = shutil.copytree(_fashion.SAMPLE, helpers.temp_dir(self) / "data")
        self.labels = self.directory / "t10k-labels-idx1-ubyte.gz"

    def test_the_sample_is_small(self):
        self.assertLess(sum(path.stat().st_size for path in self.directory.iterdir()), 3e6)

    @parameterized.parameters("t10k-labels-idx1-ubyte", "t10k-labels-idx1-ubyte.gz")
    def test_unpacked_files(self, name):
        data = gzip.decompress(self.labels.read_bytes())
        self.labels.unlink()
        (self.directory / name).write_bytes(data)
        self.assertEqual(_fashion.load(self.directory)[1][1][:5].tolist(), [9, 2, 1, 1, 6])

    @parameterized.named_parameters(
        ("empty", lambda data: b""),
        ("cut", lambda data: data[:100]),
        ("short", lambda data: gzip.decompress(data)[:-1]),
        ("a_web_page", lambda data: b"<!DOCTYPE html><title>Not found</title>"),
    )
    def test_a_damaged_file(self, damage):
        self.labels.write_bytes(damage(self.labels.read_bytes()))
        with self.assertRaisesRegex(ValueError, "t10k-labels.* is damaged"):
            _fashion.load(self.directory)

    def test_a_missing_file(self):
        self.labels.unlink()
        with self.assertRaisesRegex(OSError, "t10k-labels.* is missing"):
            _fashion.load(self.directory)


if __name__ == "__main__":
    absltest.main()
