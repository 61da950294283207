"""Runs each benchmark at its tiny size, and tests their timer. Nothing here asserts on a real time.

A benchmark starts a process for each measurement, and each would import TensorFlow. Here those
calls run in the test's own process, or in one that is kept for tfmot or for keras-hub.
"""

import contextlib
import importlib
import io
import json
import math
import os
import pathlib
import pkgutil
import re
import runpy
import subprocess
import sys
from unittest import mock

import keras
from absl.testing import absltest, parameterized

from tests import helpers
from tests.export import runtimes

BENCHMARKS = helpers.ROOT / "benchmarks"
SCRIPTS = sorted(path.stem for path in BENCHMARKS.glob("[!_]*.py"))
# keras-hub needs an older Keras, so the two are installed apart from the rest.
HUB = pathlib.Path(sys.prefix, "hub")
NEED_HUB = "compress_cost", "generating", "language", "sentences"

with mock.patch.object(sys, "path", [str(BENCHMARKS), *sys.path]):
    processes, timing = map(importlib.import_module, ("_processes", "_timing"))

_SERVE = """
import _processes, json, os, sys
replies = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)  # What a library prints must not end up among the replies.
for line in sys.stdin:
    print(json.dumps(_processes.call(line)), file=replies, flush=True)
"""


class KeptProcess:
    """Answers one call after another. `folders` go first on its PYTHONPATH."""

    def __init__(self, *folders):
        self._path = os.pathsep.join(map(str, [*folders, BENCHMARKS, helpers.python_path()]))
        self._process = None

    def call(self, function, arguments):
        self._process = self._process or subprocess.Popen(
            [sys.executable, "-c", _SERVE],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=helpers.ROOT,
            env=os.environ | {"PYTHONPATH": self._path},
            text=True,
        )
        print(processes.describe(function, arguments), file=self._process.stdin, flush=True)
        if not (reply := self._process.stdout.readline()):
            self.end()
            raise AssertionError(f"{function.__name__}{arguments} failed. See stderr.")
        return json.loads(reply)

    def end(self):
        if self._process:
            with self._process:
                self._process.kill()
            self._process = None


class ScriptsTest(parameterized.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.with_tfmot, cls.with_hub = KeptProcess(), KeptProcess(HUB)
        cls.addClassCleanup(cls.with_tfmot.end)
        cls.addClassCleanup(cls.with_hub.end)

    def run_script(self, name):
        def in_process(function, *arguments):
            if name in NEED_HUB:
                return self.with_hub.call(function, arguments)
            if "tfmot" in arguments:  # Importing it changes `tf.keras` for good.
                return self.with_tfmot.call(function, arguments)
            with contextlib.redirect_stdout(sys.stderr):
                return json.loads(json.dumps(function(*json.loads(json.dumps(arguments)))))

        script, folder = str(BENCHMARKS / f"{name}.py"), helpers.temp_dir(self)
        self.addCleanup(os.chdir, os.getcwd())
        os.chdir(folder)
        with (
            mock.patch.dict(os.environ, PYTHONPATH=helpers.python_path()),
            mock.patch.multiple(sys, argv=[script, "--tiny"], path=[str(BENCHMARKS), *sys.path]),
            mock.patch.object(processes, "in_process", in_process),
            contextlib.redirect_stdout(io.StringIO()) as output,
        ):
            runpy.run_path(script, run_name="__main__")
        self.assertEmpty(list(folder.iterdir()))
        return output.getvalue()

    @parameterized.named_parameters((name, name) for name in SCRIPTS)
    def test_tiny(self, name):
        if name in NEED_HUB and not HUB.is_dir():
            self.skipTest("It needs `make install-hub`.")
        if name == "micro":
            runtimes.skip_without_micro(self)
        output = self.run_script(name)
        print(output)  # For whoever reads a failure.
        tables = re.findall(r"(?m)^(\|.*)\n(?:\|---)+\|\n((?:\|.*\n)*)", output)
        self.assertNotEmpty(tables)
        for header, rows in tables:
            self.assertNotEmpty(rows, header)
            for row in rows.splitlines():
                self.assertEqual(row.count("|"), header.count("|"), row)
                self.assertNotIn("None", row)
                # A row's first cell is its name.
                numbers = re.findall(r"\b(?:\d+(?:\.\d+)?|nan|inf)(?=x?\b)", row.split("|", 2)[2])
                self.assertNotEmpty(numbers, row)
                self.assertTrue(all(math.isfinite(float(number)) for number in numbers), row)

    def test_what_few_bits_leaves_out_exists(self):
        # These are private names of the package, and the tiny run patches none of them.
        with mock.patch.object(sys, "path", [str(BENCHMARKS), *sys.path]):
            patches = runpy.run_path(str(BENCHMARKS / "few_bits.py"))["WITHOUT"]
        self.assertNotEmpty(patches)
        for target, value in patches.values():
            self.assertNotEqual(pkgutil.resolve_name(target), value)

    def test_a_full_run_needs_its_data(self):
        result = helpers.python(BENCHMARKS / "accuracy.py", check=False)
        self.assertEqual(result.returncode, 2)
        self.assertIn("required: data", result.stderr)


@helpers.quick
class ProcessesTest(absltest.TestCase):
    def test_a_result_comes_back(self):
        self.assertEqual(processes.in_process(timing.spread, [3, 1, 2], "d"), "2 (1 to 3)")

    def test_a_failure_ends_the_benchmark_with_its_error(self):
        with self.assertRaisesRegex(SystemExit, "(?s)ratio.* failed.*ZeroDivisionError"):
            processes.in_process(timing.ratio, [1], [0])

    def test_a_kept_result_is_not_measured_again(self):
        path, results = helpers.temp_dir(self) / "result.json", iter([5, 6])
        self.assertEqual([processes.once(path, next, results) for _ in range(2)], [5, 5])


@helpers.quick
class TimingTest(absltest.TestCase):
    def setUp(self):
        super().setUp()
        self.now = 100
        self.enter_context(mock.patch.object(timing, "clock", lambda: self.now))

    def spend(self, seconds):
        self.now += seconds

    def contender(self, *durations):
        remaining = iter(durations)
        return lambda: timing.seconds(self.spend, next(remaining))

    def test_contenders_take_turns_in_both_orders(self):
        order = []
        timing.take_turns({name: lambda name=name: order.append(name) for name in "abc"}, 3)
        self.assertEqual("".join(order), "abccbaabc")

    def test_a_ratio_is_the_median_of_the_rounds_ratios(self):
        contenders = {"ours": self.contender(2, 30, 9), "theirs": self.contender(1, 10, 18)}
        times = timing.take_turns(contenders, 3)
        self.assertEqual(times, {"ours": [2, 30, 9], "theirs": [1, 10, 18]})
        self.assertEqual(timing.spread(times["ours"], "d"), "9 (2 to 30)")
        # The quotient of the medians would be 0.9.
        self.assertEqual(timing.ratio(times["ours"], times["theirs"]), "2.00 (0.50 to 3.00)")

    def test_one_round_has_no_spread(self):
        self.assertEqual(timing.ratio([3], [2]), "1.50")

    def test_a_ratio_needs_the_same_rounds(self):
        with self.assertRaises(ValueError):
            timing.ratio([1, 2], [1])

    def test_several_measures_get_a_list_each(self):
        load, run = self.contender(1, 2), self.contender(3, 4)
        results = timing.repeat(lambda: {"load": load(), "run": run()}, 2)
        self.assertEqual(results, {"load": [1, 2], "run": [3, 4]})

    def test_stopwatch(self):
        with mock.patch.object(timing, "processor_clock", lambda: 2 * self.now):
            watch = timing.Stopwatch()
            for seconds in 1, 4:
                self.spend(seconds)
                watch.lap()
            self.spend(2)
            self.assertEqual(watch.processor_seconds(), 14)
        self.assertEqual((watch.laps, watch.seconds()), ([1, 4], 7))

    def test_the_first_step_counts_from_the_call_of_fit(self):
        model, x = helpers.sequential((1,), keras.layers.Dense(1)), helpers.normal(3, 1)
        model.compile("sgd", "mse")
        work = keras.callbacks.LambdaCallback(
            on_train_begin=lambda logs: self.spend(10),
            on_train_batch_begin=lambda batch, logs: self.spend(1 + batch),
        )
        self.assertEqual(timing.step_seconds(keras, model, x, x, 1, callbacks=[work]), [11, 2, 3])


if __name__ == "__main__":
    absltest.main()
