"""Finding the other workers under mpirun, srun and torchrun."""

import dataclasses
import json
import os
import socket
import subprocess
import sys
from concurrent import futures
from unittest import mock

from absl.testing import absltest, parameterized

import _weightbook_launch
import weightbook as wb
from tests import helpers
from tests.distribute import mpi
from weightbook.distribute._cluster.discovery import address_exchange, cluster, launchers

OPEN_MPI = {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "4"}
MPICH = {"PMI_RANK": "2", "PMI_SIZE": "4"}
TORCHRUN = {"RANK": "3", "WORLD_SIZE": "4", "MASTER_ADDR": "head", "MASTER_PORT": "29500"}
SBATCH = {"SLURM_PROCID": "0", "SLURM_NTASKS": "4", "ENVIRONMENT": "BATCH", "SLURM_JOB_ID": "9"}
SBATCH |= {"SLURM_JOB_NODELIST": "gpu[07-09,12],cpu1"}
SRUN = SBATCH | {"SLURM_PROCID": "1", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2"}
SRUN |= {"SLURM_STEP_NODELIST": "r[2-3]n[08-09]"}
PTY = SRUN | {"SLURM_PROCID": "0", "SLURM_PTY_PORT": "40001"}
HOROVODRUN = {"HOROVOD_RANK": "1", "HOROVOD_SIZE": "4", "HOROVOD_LOCAL_SIZE": "2"}

_SUM_OF_RANKS = """
import weightbook as wb
wb.distribute.init()
rank = wb.distribute.rank()
assert (wb.distribute.size(), wb.distribute.local_rank()) == (2, rank)
print(f"<{rank} of {wb.distribute.keras.allreduce(rank + 1, op=wb.distribute.Sum)}>")
"""


def environment(variables):
    return mock.patch.dict(os.environ, variables, clear=True)


@helpers.quick
class LaunchersTest(parameterized.TestCase):
    def read(self, variables):
        with environment(variables):
            return launchers.read_launch()

    @parameterized.parameters(
        (OPEN_MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": "4", "MASTER_ADDR": "a"}, 1, 4, "127.0.0.1"),
        (OPEN_MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": "2", "MASTER_ADDR": "a"}, 1, 4, "a"),
        (MPICH | {"MPI_LOCALNRANKS": "4", "WORLD_SIZE": "8"}, 2, 4, "127.0.0.1"),
        (SRUN, 1, 2, "r2n08"),
        (SRUN | {"SLURM_STEP_NUM_NODES": "1"}, 1, 2, "127.0.0.1"),
        (SRUN | {"PMI_RANK": "1", "PMI_SIZE": "2"}, 1, 2, "r2n08"),
        (SRUN | OPEN_MPI, 1, 4, "gpu07"),
        (SRUN | TORCHRUN, 3, 4, "head"),
        (SRUN | HOROVODRUN | {"HOROVOD_LOCAL_SIZE": "4"}, 1, 4, "127.0.0.1"),
        (HOROVODRUN | {"MASTER_ADDR": "a"}, 1, 4, "a"),
        (PTY | MPICH | {"MPI_LOCALNRANKS": "4"}, 2, 4, "127.0.0.1"),
    )
    def test_the_innermost_launcher_counts(self, variables, rank, size, host):
        launch = self.read(variables)
        self.assertEqual((launch.rank, launch.size, launch.host), (rank, size, host))

    @parameterized.parameters(
        ({},),
        (SBATCH,),
        ({"SLURM_NTASKS": "4"},),
        ({"RANK": "0"},),
        (PTY,),
        (PTY | {"PMI_RANK": "0", "PMI_SIZE": "2"},),
        (SRUN | {"SLURM_PROCID": "0", "SLURM_STEP_ID": "4294967290"},),  # The shell of salloc.
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "4", "SLURM_JOB_ID": "9"},),
        (SRUN | {"RANK": "0", "WORLD_SIZE": "1"},),
    )
    def test_alone(self, variables):
        self.assertIsNone(self.read(variables))

    @parameterized.parameters(
        (OPEN_MPI, "mpirun -x MASTER_ADDR"),
        (MPICH, "mpirun -genv MASTER_ADDR"),
        (HOROVODRUN, "MASTER_ADDR=<the first host> horovodrun"),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "2"}, "SLURM_STEP_NODELIST"),
        ({"RANK": "0", "WORLD_SIZE": "2"}, "MASTER_ADDR does not say"),
        ({"WORLD_SIZE": "2"}, "RANK is not set"),
        ({"PMI_RANK": "1"}, "PMI_SIZE is not set"),
        (TORCHRUN | {"RANK": "4"}, "RANK is 4, and WORLD_SIZE is 4"),
        (TORCHRUN | {"WORLD_SIZE": "two"}, "'two', which is not a number"),
        (TORCHRUN | {"MASTER_PORT": "70000"}, "MASTER_PORT must be"),
    )
    def test_an_incomplete_world_says_what_is_missing(self, variables, words):
        with environment(variables), self.assertRaisesRegex(ValueError, words):
            cluster.find(timeout=1)

    @absltest.skipUnless(sys.platform == "linux", "Slurm runs on Linux.")
    def test_an_srun_from_an_interactive_shell_is_a_cluster(self):
        self.assertEqual(self.read(PTY | {"SLURM_TASK_PID": str(os.getpid())}).size, 2)
        keyboard, terminal = os.openpty()
        for end in keyboard, terminal:
            self.addCleanup(os.close, end)
        for stdin, is_alone in (subprocess.PIPE, False), (terminal, True):
            with subprocess.Popen(["sleep", "60"], stdin=stdin) as task:
                launch = self.read(PTY | {"SLURM_TASK_PID": str(task.pid)})
                task.kill()
            self.assertEqual(launch is None, is_alone)

    def test_each_job_has_its_own_port(self):
        self.assertEqual(self.read(TORCHRUN).port, 29500)
        self.assertNotEqual(
            self.read(TORCHRUN | {"TORCHELASTIC_USE_AGENT_STORE": "True"}).port, 29500
        )
        self.assertEqual(self.read(SRUN).port, self.read(SRUN | {"SLURM_PROCID": "0"}).port)
        self.assertNotEqual(self.read(SRUN).port, self.read(SRUN | {"SLURM_STEP_ID": "1"}).port)

    def test_tf_config_comes_first_and_must_name_the_task(self):
        self.enter_context(mock.patch.object(socket, "getaddrinfo", side_effect=socket.gaierror))
        config = {"cluster": {"worker": ["a:1", "b:1"], "chief": ["c:1"]}}
        task = {"task": {"type": "worker", "index": 0}}
        with environment(OPEN_MPI | {"TF_CONFIG": json.dumps(config | task)}):
            self.assertEqual(cluster.find(timeout=1).addresses, ["c:1", "a:1", "b:1"])
        with environment({"TF_CONFIG": json.dumps(config)}):
            self.assertRaisesRegex(ValueError, "which task", cluster.find, timeout=1)

    def test_two_workers_cannot_share_an_address(self):
        config = {"cluster": {"worker": ["a:1", "a:1"]}, "task": {"type": "worker", "index": 1}}
        with environment({"TF_CONFIG": json.dumps(config)}):
            self.assertRaisesRegex(ValueError, "several .* address a:1", cluster.find, timeout=1)

    def test_a_process_that_has_not_joined_is_not_taken_for_rank_0(self):
        with environment(TORCHRUN), self.assertRaisesRegex(ValueError, "torchrun .* not joined"):
            wb.distribute.rank()


@helpers.quick
class AddressExchangeTest(absltest.TestCase):
    def setUp(self):
        super().setUp()
        (port,) = _weightbook_launch._free_ports(1)
        self.launch = launchers.Launch("srun", 0, 3, "127.0.0.1", port, "job")
        self.threads = self.enter_context(futures.ThreadPoolExecutor(4))

    def start(self, rank, timeout=30, **changes):
        launch = dataclasses.replace(self.launch, rank=rank, **changes)
        return self.threads.submit(address_exchange.exchange, launch, 1000 + rank, timeout)

    def test_all_get_the_addresses_and_others_are_turned_away(self):
        twins, first = [self.start(2), self.start(2)], self.start(0)
        (refused,), (last,) = futures.wait(twins, return_when=futures.FIRST_COMPLETED)
        self.assertRaisesRegex(ConnectionError, "already rank 2", refused.result)
        self.assertRaisesRegex(ConnectionError, "another job", self.start(1, job="other").result)
        with socket.create_connection(("127.0.0.1", self.launch.port)) as connection:
            connection.sendall(b"GET / HTTP/1.0\n")
        expected = [f"127.0.0.1:{1000 + rank}" for rank in range(3)]
        self.assertEqual([x.result() for x in (self.start(1), first, last)], [expected] * 3)

    def test_a_rank_that_never_starts_is_named_on_the_others(self):
        for started in self.start(2), self.start(0, timeout=1):
            self.assertRaisesRegex(ConnectionError, "did not join .* 1 s: 1\\.", started.result)
        self.assertRaisesRegex(ConnectionError, "could not join rank 0", self.start(1, 0.1).result)

    def test_a_port_in_use_is_named(self):
        with socket.create_server(("127.0.0.1", self.launch.port)):
            self.assertRaisesRegex(OSError, "another MASTER_PORT", self.start(0).result)

    def test_neighbours_of_rank_0_get_the_address_that_other_hosts_reach(self):
        ends = [("127.0.1.1", "127.0.0.1"), ("192.0.2.1", "192.0.2.2"), ("192.0.2.1", "192.0.2.1")]
        hosts = address_exchange.hosts_of_ranks(ends)
        self.assertEqual(hosts, ["192.0.2.1", "192.0.2.1", "192.0.2.2", "192.0.2.1"])


class MpirunTest(parameterized.TestCase):
    @parameterized.parameters("mpich", "open_mpi")
    def test_init_joins_the_ranks(self, name):
        if (launcher := getattr(mpi, name)(2)) is None:
            self.skipTest(f"{name} is not installed.")
        output = helpers.run(*launcher, "-c", _SUM_OF_RANKS, env={"WEIGHTBOOK_TIMEOUT": "120"})
        self.assertIn("<0 of 3>", output.stdout)
        self.assertIn("<1 of 3>", output.stdout)


if __name__ == "__main__":
    absltest.main()
