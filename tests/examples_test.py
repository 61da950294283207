"""Runs each example as a user would, and checks the figures that it prints."""

import re
from concurrent import futures

from absl.testing import absltest, parameterized

from tests import helpers

EXAMPLES = helpers.ROOT / "examples"


class ExamplesTest(parameterized.TestCase):
    def run_example(self, name, *arguments, workers=1, env=None):
        self.folder = helpers.temp_dir(self)
        launch = ["-m", "_weightbook_main", "launch", f"-n{workers}"] if workers > 1 else []
        command = *launch, EXAMPLES / f"{name}.py", *arguments
        self.output = helpers.python(*command, cwd=self.folder, env=env).stdout

    def printed(self, pattern):
        """The numbers that the example printed where the regular expression has a `#`."""
        found = re.search(pattern.replace("#", r"(\d[\d,]*(?:\.\d+)?)"), self.output)
        self.assertIsNotNone(found, f"{pattern!r} is not in:\n{self.output}")
        return [float(number.replace(",", "")) for number in found.groups()]

    def test_every_example_has_a_test(self):
        for path in EXAMPLES.glob("[!_]*.py"):
            self.assertTrue(any(name.startswith(f"test_{path.stem}") for name in dir(self)), path)

    def test_chain(self):
        self.run_example("chain")
        self.assertEqual(self.printed("has #% zeros, and # values"), [80, 8])
        original, quantized = self.printed(r"(?s)float +#%.*quantized +#%")
        self.assertGreater(quantized, max(original - 3, 80))
        _, in_file = self.printed(r"accuracy\D+#\D+#")
        self.assertAlmostEqual(100 * in_file, quantized, delta=0.3)

    def test_compress(self):
        self.run_example("compress")
        (size,) = self.printed("The packed file takes # bytes")
        self.assertEqual(size, (self.folder / "model.safetensors").stat().st_size)
        self.assertBetween(size, 10_000, 12_000)
        # These are measured on data that neither trained nor calibrated the model.
        before, after = self.printed(r"accuracy\D+#\D+#")
        self.assertGreater(before, 0.8)
        self.assertAlmostEqual(after, before, delta=0.03)

    def test_export(self):
        # The example itself fails if a file's outputs differ from the model's.
        self.run_example("export")
        self.assertIn("The SavedModel agrees", self.output)
        (dense,) = self.printed("In float32 the weights take # bytes")
        for file in "The packed file", "LiteRT":
            (size,) = self.printed(f"{file} agrees, in # bytes")
            self.assertBetween(dense / size, 7, 8)  # 4 bits in place of 32, and some overhead.

    def test_fine_tune(self):
        self.run_example("fine_tune")
        original, clustered, tuned = self.printed(r"float +#\s+clustered +#\s+fine-tuned +#")
        self.assertLess(original, 0.1)  # Predicting zero would give a loss of about 0.86.
        self.assertLess(original, clustered)
        self.assertLess(tuned, 0.8 * clustered)
        self.printed(r"The values of hidden/kernel: \[ ?-?# +-?# +-?# +-?# *\]")

    def test_mirrored(self):
        self.run_example("mirrored")
        first, last = self.printed(r"(?s)loss: #.*loss: #")
        self.assertBetween(last, 0.01, 0.8 * first)
        # 20 x 64 indices of 4 bits, and 16 float32 centroids.
        self.assertEqual(self.printed("dense/kernel: # bits a weight, # bytes"), [4, 640 + 64])

    def test_workers(self):
        self.run_example("workers", workers=2)
        before, after, size = self.printed("On 2 replicas: accuracy # in float32, and # in the #")
        self.assertGreater(before, 0.72)  # It is about 0.8, and the example sets no seed.
        self.assertGreater(after, before - 0.05)
        self.assertEqual(size, (self.folder / "workers-run/model.safetensors").stat().st_size)
        self.assertLess(size, 65_000)  # The float32 weights take 435,000 bytes.

    def test_online_ranker(self):
        deltas = f"--deltas={helpers.temp_dir(self)}"
        with futures.ThreadPoolExecutor(1) as pool:
            server = pool.submit(helpers.python, EXAMPLES / "online_ranker.py", "serve", deltas)
            self.run_example("online_ranker", "train", deltas, workers=2)
            self.output = server.result().stdout
        before, after, items = self.printed("Day 2: accuracy # before, # after, # items")
        self.assertLess(before, 0.9)  # Half of the items are new.
        self.assertGreater(after, 0.97)
        self.assertEqual(items, 200)  # The others have expired.
        for item in self.printed("user 0: # # # # #"):
            self.assertEqual(item % 3, 0)

    @parameterized.parameters(1, 2)
    def test_movielens_fit(self, workers):
        self.check_movielens("movielens_fit", workers)

    @parameterized.parameters(1, 2)
    def test_movielens_loop(self, workers):
        self.check_movielens("movielens_loop", workers)

    def check_movielens(self, name, workers):
        self.run_example(name, "--epochs=2", workers=workers, env={"TESTS_IMPORT": "pandas"})
        dynamic, clustered = self.printed(f"On {workers} replicas: test RMSE #, and # with")
        # An untrained model has about 1.06. One epoch gives about 0.93, which is what a run that
        # failed to resume from its checkpoint would print.
        self.assertBetween(dynamic, 0.88, 0.92)
        self.assertAlmostEqual(clustered, dynamic, delta=0.01)


if __name__ == "__main__":
    absltest.main()
