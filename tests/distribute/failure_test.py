"""Workers that die, stall or never start."""

import json
import os
import subprocess
import sys

import tensorflow as tf
from absl.testing import parameterized

import _weightbook_launch
from tests import helpers
from tests.distribute.programs import restarted

_SURVIVOR = """
import os, time, keras, numpy as np, weightbook as wb
try:
    with wb.distribute.init().scope():
        source = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        model = wb.distribute.prepare(source)
        model.compile("sgd", "mse")
    wb.distribute.barrier()
    if wb.distribute.rank() == 1:
        while not os.path.exists({mark!r}):  # The other may still be inside the barrier.
            time.sleep(0.01)
        {fate}
    os.mkdir({mark!r})
    wb.distribute.init(timeout={timeout})
    {call}
except ConnectionError as error:
    print(error)
"""
_ALONE = """
import tensorflow as tf, weightbook as wb, weightbook.horovod.tensorflow as hvd
hvd.init()
# After a failure, TensorFlow must not start as a world of one.
for join in lambda: tf.ones(1), lambda: hvd.allreduce(1.0), wb.distribute.init:
    try:
        join()
    except ConnectionError as error:
        print(error)
"""
_LAST_WRITE = """
import os, time, keras, weightbook as wb
with wb.distribute.init().scope():
    model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(64)])
wb.distribute.barrier()
if wb.distribute.rank() == 1:
    while not os.path.exists({path!r}):
        time.sleep(0.01)
    time.sleep(3)  # The chief would have ended by now.
    try:
        {late_call}
    except ConnectionError:
        print("lost")
    print("ended")
else:
    wb.export.save_packed(model, {path!r})
"""
_FIT = "model.fit(np.ones((4, 1)), np.ones(4), verbose=0)"


class FailureTest(helpers.TestCase):
    def start(self, program, started, timeout):
        """Starts workers as a cluster's scheduler does, with no launcher to stop them."""
        workers = []
        for env in _weightbook_launch._environments(2, timeout, False)[:started]:
            command, env["PYTHONPATH"] = (sys.executable, "-c", program), helpers.python_path()
            workers.append(
                subprocess.Popen(
                    command, cwd=helpers.ROOT, env=env, stdout=subprocess.PIPE, text=True
                )
            )
            self.addCleanup(workers[-1].communicate)
            self.addCleanup(workers[-1].kill)
        return workers

    @parameterized.named_parameters(
        ("dead_in_fit", "os.kill(os.getpid(), 9)", _FIT, 60),
        ("stalled_in_fit", "time.sleep(1000)", _FIT, 2),
        ("stalled_in_a_collective", "time.sleep(1000)", "wb.distribute.keras.allreduce(1.0)", 2),
    )
    def test_a_lost_peer_is_an_error(self, fate, call, timeout):
        mark = str(helpers.temp_dir(self) / "past the barrier")
        program = _SURVIVOR.format(fate=fate, call=call, timeout=timeout, mark=mark)
        output = self.start(program, 2, 80)[0].communicate(timeout=120)[0]
        self.assertIn("Worker 0 has lost the others: one has died", output)
        self.assertIn(f"within the timeout of {timeout} s", output)

    @parameterized.named_parameters(
        ("that_writes_late", "wb.export.save_packed(model, {path!r})", "ended\n"),
        ("that_does_not_write", "pass", "ended\n"),
        ("that_waits_in_a_collective", "wb.distribute.barrier()", "lost\nended\n"),
    )
    def test_a_chief_that_ends_with_a_write_and_a_worker(self, late_call, expected):
        path = str(helpers.temp_dir(self) / "model.safetensors")
        program = _LAST_WRITE.format(path=path, late_call=late_call.format(path=path))
        chief, worker = self.start(program, 2, 600)  # Neither may wait for this timeout.
        self.assertEqual(worker.communicate(timeout=120)[0], expected)
        self.assertEqual((chief.wait(30), worker.returncode), (0, 0))

    def test_a_peer_that_never_starts_is_an_error(self):
        output = self.start(_ALONE, 1, 1)[0].communicate(timeout=120)[0]
        self.assertEqual(output.count("Could not join the workers"), 3)

    def test_a_restart_with_another_number_of_workers_goes_on_from_the_backup(self):
        folder = helpers.temp_dir(self)
        expected = restarted.train(str(helpers.temp_dir(self)))
        script = restarted.__file__
        killed = helpers.weightbook("launch", "-n3", script, folder, 8, check=False)
        self.assertIn("worker 1 was killed by signal 9", killed.stderr)
        # As if the kill had come between the backup's two files.
        (folder / "backup" / "training_metadata.json").write_text('{"epoch": 1, "batch": 0}')
        lines = helpers.weightbook("launch", "-n2", script, folder).stdout.splitlines()
        self.assertLen(lines, 2)
        for result in (json.loads(line[4:]) for line in lines):
            self.assertEqual(result["epochs"], [2, 3])
            self.assertAllClose(result["y"], expected["y"], atol=1e-5)
            self.assertAllClose(result["mae"], expected["mae"][2:], atol=1e-5)
        self.assertEqual(os.listdir(folder), ["eval"])


if __name__ == "__main__":
    tf.test.main()
