"""TensorFlow and JAX on a stand-in GPU.

A process looks for its devices only once, so each set of devices gets a new one.
"""

from absl.testing import absltest, parameterized

from tests import helpers, suites
from tests.kernels import support

support.skip_on_old_tensorflow()

from tests.kernels import stand_in  # noqa: E402

_FALL_BACK = """
import os, sys, warnings
import tensorflow as tf, weightbook as wb
{before}
with warnings.catch_warnings(record=True) as caught, tf.device("CPU:0"):
    warnings.simplefilter("always")
    for k in 2, 3:
        assert wb.kernels.nearest_centroid([0.9], tf.range(float(k))).numpy() == [1]
print(*(warning.message for warning in caught if "weightbook" in str(warning.message)), sep="\\n")
"""
_SEARCH = """
import weightbook as wb
from tests.kernels import stand_in
launches = stand_in.Launches()
indices = wb.kernels.nearest_centroid([0.9, 0.1], [0.0, 1.0]).numpy()
print(indices, [launch.name for launch in launches], launches.faults)
"""

_REDUCE = """
import tensorflow as tf, weightbook as wb
{before}
strategy = wb.distribute.init()
step = lambda: tf.distribute.get_replica_context().all_reduce("sum", [tf.ones(9), tf.ones(9)])
ops = tf.function(lambda: strategy.run(step)).get_concrete_function().graph.get_operations()
print(*(op.get_attr("communication_hint").decode() for op in ops if "Collective" in op.type))
"""
_HOROVOD = """
import os, keras, tensorflow as tf, weightbook.horovod.tensorflow as hvd
hvd.init()
gpus = tf.config.list_physical_devices("GPU")
for gpu in gpus:
    tf.config.experimental.set_memory_growth(gpu, True)
tf.config.set_visible_devices(gpus[hvd.local_rank()], "GPU")
step = tf.function(lambda: hvd.grouped_allreduce([tf.ones(9), tf.ones(3)]))
ops = [op for op in step.get_concrete_function().graph.get_operations() if "Collective" in op.type]
(model := keras.Sequential([keras.layers.ReLU()])).compile()
print(os.environ["CUDA_VISIBLE_DEVICES"], end=" ")
hints = [op.device[-5:] + op.get_attr("communication_hint").decode() for op in ops]
print(model.jit_compile, *hints)
"""
_SPLIT_A_GPU = """
halves = [tf.config.LogicalDeviceConfiguration(100)] * 2
tf.config.set_logical_device_configuration(tf.config.list_physical_devices("GPU")[0], halves)
"""


class GraphsTest(suites.Suite, tests=suites.tests_in("tests.kernels.stand_in_gpu_cases")):
    @classmethod
    def environment(cls, folder):
        return stand_in.environment(folder, devices=2)


class StandInGpuTest(parameterized.TestCase):
    @parameterized.parameters("TensorFlow", "JAX")
    def test_the_command_checks_and_times_on_a_gpu(self, framework):
        env = stand_in.environment(helpers.temp_dir(self))
        command = "tests.kernels.stand_in.command", framework.lower(), "kernels"
        output = helpers.python(
            "-m", *command, "--check", "--benchmark", "--size=64", "--search", env=env
        ).stdout
        self.assertStartsWith(output, "The kernels run in Triton on Stand-in")
        self.assertIn(f"against NumPy, on Stand-in, from {framework}", output)
        self.assertIn("All 7 checks passed.", output)
        self.assertRegex(output, "copy GB/s +Triton ms.* XLA ms.* over the least")
        self.assertRegex(output, r"\nwarps = 4 +2( +[\d.]+){3}\n")
        self.assertNotIn("batch = ", output)  # It changes neither of the two kernels.
        launched = "build_trees gather_centroids gather_packed_rows gather_rows snap sum_on_chip"
        self.assertEndsWith(output, f"Launched {launched} sum_parts\n")

    @parameterized.parameters((2, "", "nccl nccl"), (1, _SPLIT_A_GPU, "auto auto"))
    def test_init_uses_nccl_unless_replicas_share_a_gpu(self, devices, before, hints):
        env = stand_in.environment(helpers.temp_dir(self), devices)
        result = helpers.python("-c", _REDUCE.format(before=before), env=env)
        self.assertEqual(result.stdout.strip(), hints)
        self.assertEqual("Several replicas share a GPU" in result.stderr, bool(before))

    def test_horovods_ranks_pick_their_gpus_after_init_and_use_nccl(self):
        folder = helpers.temp_dir(self)
        (script := folder / "train.py").write_text(_HOROVOD)
        result = helpers.weightbook("launch", "-n2", script, env=stand_in.environment(folder, 2))
        expected = [f"[{rank}] 0,1 False CPU:0ring GPU:0nccl" for rank in range(2)]
        self.assertCountEqual(result.stdout.splitlines(), expected)

    @parameterized.named_parameters(("v100", 70), ("t4", 75))
    def test_an_older_gpu_gets_triton(self, capability):
        env = stand_in.environment(helpers.temp_dir(self), capability=capability)
        output = helpers.python("-c", _SEARCH, env=env).stdout
        self.assertEqual(
            output, f"[1 0] {2 * ['build_trees', 'snap']} []\n"
        )  # A trial comes first.

    @parameterized.parameters(
        (61, "", "Stand-in has compute capability 6.1"),
        (80, "os.environ['TRITON_CACHE_DIR'] = '/dev/null/cache'", "Triton could not compile"),
        (80, "sys.modules['triton'] = None", "Triton cannot be imported"),
    )
    def test_one_warning_says_why_xla_is_used(self, capability, before, reason):
        env = stand_in.environment(helpers.temp_dir(self), capability=capability)
        output = helpers.python("-c", _FALL_BACK.format(before=before), env=env).stdout
        self.assertLen(output.splitlines(), 1)
        self.assertIn(f"run in XLA, because {reason}", output)


if __name__ == "__main__":
    absltest.main()
