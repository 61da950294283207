"""`weightbook launch`, with scripts that do not need TensorFlow."""

import json
import os
import pathlib
import signal
import subprocess
import sys
import time

from absl.testing import absltest, parameterized

from tests import helpers

_START = """
import json, os, signal, sys, time
config = json.loads(os.environ["TF_CONFIG"])
index = config["task"]["index"]
"""
_LINGER = """
signal.signal(signal.SIGTERM, signal.SIG_IGN if index == 2 else signal.SIG_DFL)
with open(f"{index}.new", "w") as file:
    file.write(str(os.getpid()))
os.rename(f"{index}.new", f"{index}.pid")
"""


def is_running(pid):
    try:
        return pathlib.Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


class LaunchTest(parameterized.TestCase):
    def launch(self, body, *arguments, workers=3, **env):
        self.folder = helpers.temp_dir(self)
        (self.folder / "train.py").write_text(_START + body)
        command = "launch", "-n", workers, "train.py", *arguments
        env = {"CUDA_VISIBLE_DEVICES": ""} | env
        return helpers.weightbook(*command, cwd=self.folder, check=False, env=env)

    def pids(self):
        return [int(path.read_text()) for path in self.folder.glob("*.pid")]

    @helpers.quick
    def test_output_is_labelled_and_arguments_pass_through(self):
        body = "print(json.dumps([config, sys.argv[1:]])); sys.stderr.write('1\\r2\\nend')"
        result = self.launch(body, "-n", "a b; $x", "--verbose")
        self.assertEqual(result.returncode, 0)
        lines = sorted(result.stdout.splitlines())
        self.assertEqual([line[:4] for line in lines], ["[0] ", "[1] ", "[2] "])
        for index, (config, arguments) in enumerate(json.loads(line[4:]) for line in lines):
            self.assertEqual(arguments, ["-n", "a b; $x", "--verbose"])
            self.assertEqual(config["task"], {"type": "worker", "index": index})
            self.assertLen({*config["cluster"]["worker"]}, 3)
            self.assertStartsWith(config["cluster"]["worker"][index], "127.0.0.1:")
        expected = [f"[{i}] {text}" for i in range(3) for text in ("2", "end")]
        self.assertCountEqual(result.stderr.splitlines(), expected)

    @parameterized.parameters(
        ("sys.exit(7)", 7, "exited with status 7", 3),
        ("os.kill(os.getpid(), 9)", 137, "was killed by signal 9", 2),
    )
    def test_one_death_stops_all(self, death, status, words, workers):
        body = f"""
while index == 1 and len([n for n in os.listdir() if n.endswith(".pid")]) < {workers}:
    time.sleep(0.01)
{death} if index == 1 else time.sleep(1000)"""
        result = self.launch(_LINGER + body, workers=workers)
        self.assertEqual(result.returncode, status)
        self.assertIn(f"worker 1 {words}, so all were stopped", result.stderr)
        self.assertEqual(list(map(is_running, self.pids())), [False] * workers)

    @parameterized.parameters(signal.SIGTERM, signal.SIGKILL)
    def test_no_worker_outlives_the_launcher(self, number):
        self.folder = helpers.temp_dir(self)
        (self.folder / "train.py").write_text(_START + _LINGER + "time.sleep(1000)")
        command = sys.executable, helpers.ROOT / "_weightbook_main.py", "launch", "-n2", "train.py"
        launcher = subprocess.Popen(
            command, cwd=self.folder, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        )
        self.addCleanup(launcher.kill)
        while len(self.pids()) < 2 and launcher.poll() is None:
            time.sleep(0.02)
        launcher.send_signal(number)
        self.assertIn(launcher.wait(), (128 + number, -number))
        deadline = time.monotonic() + 30
        while any(map(is_running, self.pids())) and time.monotonic() < deadline:
            time.sleep(0.02)
        self.assertEqual(list(map(is_running, self.pids())), [False, False])

    @helpers.quick
    def test_the_gpus_are_divided_among_the_workers(self):
        body = "print(os.environ['CUDA_VISIBLE_DEVICES'])"
        result = self.launch(body, workers=2, CUDA_VISIBLE_DEVICES="4,5,6,7,8")
        self.assertCountEqual(result.stdout.splitlines(), ["[0] 4,5", "[1] 6,7"])
        result = self.launch(body, workers=2, CUDA_VISIBLE_DEVICES="0")
        self.assertEqual((result.returncode, result.stdout), (1, ""))
        self.assertIn("2 workers cannot share 1 GPUs", result.stderr)

    def test_bad_arguments(self):
        self.assertIn(
            "is not a file", helpers.weightbook("launch", "-n2", "no.py", check=False).stderr
        )
        self.assertEqual(self.launch("", workers=0).returncode, 2)


if __name__ == "__main__":
    absltest.main()
