"""Reads a process's rank, and where to find rank 0, from what its launcher has set."""

import contextlib
import dataclasses
import os
import re
import socket
import zlib

from weightbook.distribute._cluster.discovery.sockets import LOOPBACK

# Where rank 0 listens if no port is given. Linux numbers outgoing connections from 32768 up.
_PORTS = range(20000, 32000)
# Slurm's ids from here up are not srun's steps, but a batch script or the shell of salloc.
_SPECIAL_STEPS = 0xFFFFFFF0


@dataclasses.dataclass(frozen=True)
class _Launcher:
    """The names of the environment variables that one launcher sets.

    Attributes:
        name: The command.
        rank: Has this process's number.
        sizes: The first of these that is set has the number of processes.
        local_size: Has the number of processes on this host.
        job: These together tell one job from another.
        remedy: How to give every process MASTER_ADDR.
    """

    name: str
    rank: str
    sizes: tuple[str, ...]
    local_size: str
    job: tuple[str, ...]
    remedy: str

    @property
    def size(self) -> str:
        return next((name for name in self.sizes if os.environ.get(name)), self.sizes[-1])


_TORCHRUN = _Launcher(
    "torchrun",
    rank="RANK",
    sizes=("WORLD_SIZE",),
    local_size="LOCAL_WORLD_SIZE",
    job=("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_PORT"),
    remedy="Set it to the name of that host.",
)
_OPEN_MPI = _Launcher(
    "Open MPI's mpirun",
    rank="OMPI_COMM_WORLD_RANK",
    sizes=("OMPI_COMM_WORLD_SIZE",),
    local_size="OMPI_COMM_WORLD_LOCAL_SIZE",
    job=("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"),
    remedy="Run `mpirun -x MASTER_ADDR=<the first host> ...`.",
)
_MPICH = _Launcher(
    "MPICH's mpirun",
    rank="PMI_RANK",
    sizes=("PMI_SIZE",),
    local_size="MPI_LOCALNRANKS",
    job=("SLURM_JOB_ID", "SLURM_STEP_ID"),
    remedy="Run `mpirun -genv MASTER_ADDR <the first host> ...`.",
)
# With MPI, horovodrun runs mpirun. These are the variables that it sets with Gloo.
_HOROVODRUN = _Launcher(
    "horovodrun",
    rank="HOROVOD_RANK",
    sizes=("HOROVOD_SIZE",),
    local_size="HOROVOD_LOCAL_SIZE",
    job=("HOROVOD_GLOO_RENDEZVOUS_PORT",),
    remedy="Run `MASTER_ADDR=<the first host> horovodrun ...`.",
)
_SLURM = _Launcher(
    "srun",
    rank="SLURM_PROCID",
    sizes=("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"),
    local_size="",
    job=("SLURM_JOB_ID", "SLURM_STEP_ID"),
    remedy="Set it, or keep SLURM_STEP_NODELIST in the environment.",
)
# The innermost first: srun may start mpirun or torchrun, whose processes inherit its variables.
_LAUNCHERS = _TORCHRUN, _HOROVODRUN, _OPEN_MPI, _MPICH, _SLURM


@dataclasses.dataclass(frozen=True)
class Launch:
    """One of several processes that a launcher has started.

    Attributes:
        launcher: The launcher's name.
        rank: This process's number.
        size: The number of processes.
        host: Where rank 0 runs.
        port: Where rank 0 collects the addresses.
        job: Is the same in all these processes, and differs from that of other jobs.
    """

    launcher: str
    rank: int
    size: int
    host: str
    port: int
    job: str


def read_launch() -> Launch | None:
    """None if this process is alone. An incomplete description of a larger world is an error."""
    launcher = _launcher()
    if launcher is None or (size := _number(launcher, launcher.size)) == 1:
        return None
    if (rank := _number(launcher, launcher.rank)) >= size:
        raise ValueError(
            f"{launcher.rank} is {rank}, and {launcher.size} is {size}. Ranks count from 0. If "
            f"{launcher.name} did not start this process, unset both."
        )
    job = " ".join(os.environ.get(name, "") for name in launcher.job)
    if launcher is _MPICH and os.environ.get(launcher.local_size) == str(size):
        job += _peer_of_pmi_socket()
    return Launch(launcher.name, rank, size, _host(launcher, size), _port(launcher, job), job)


def _launcher() -> _Launcher | None:
    possible = list(_LAUNCHERS)
    if _is_in_slurms_shell():
        possible.remove(_SLURM)
        if _MPICH.local_size not in os.environ:  # srun can set MPICH's other variables.
            possible.remove(_MPICH)
    ranked = [each for each in possible if os.environ.get(each.rank)]
    sized = [each for each in possible if each is not _SLURM and os.environ.get(each.size)]
    complete = [each for each in ranked if os.environ.get(each.size)]
    # RANK alone is too common a name to mean a launcher, unless it is above 0.
    past_first = [each for each in ranked if os.environ[each.rank] != "0"]
    return next(iter(complete + sized + past_first), None)


def _is_in_slurms_shell() -> bool:
    """sbatch, salloc and `srun --pty bash` set the number of tasks, but run this script once."""
    if os.environ.get(_SLURM.rank) != "0":
        return False
    if not any(name.startswith("SLURM_STEP") for name in os.environ):
        return "SLURM_JOB_ID" in os.environ and _MPICH.size not in os.environ
    step = os.environ.get("SLURM_STEP_ID") or os.environ.get("SLURM_STEPID", "0")
    if not step.isdecimal() or int(step) >= _SPECIAL_STEPS:
        return True
    task = os.environ.get("SLURM_TASK_PID")
    if "SLURM_PTY_PORT" not in os.environ or task == str(os.getpid()):
        return False
    # The tasks of an srun that was typed into such a shell inherit the port, but have no terminal.
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/{task}/fd/0").startswith("/dev/pts/")
    return True


def _number(launcher: _Launcher, name: str) -> int:
    text = os.environ.get(name, "").strip()
    if not text.isdecimal():
        problem = f"is {text!r}, which is not a number" if text else "is not set"
        raise ValueError(
            f"This process seems to be one of several from {launcher.name}, but {name} {problem}. "
            f"Set it or, to run alone, unset {launcher.rank} and {launcher.size}."
        )
    return int(text)


def _host(launcher: _Launcher, size: int) -> str:
    # Only if srun itself started these processes are the hosts of its step theirs.
    is_step = os.environ.get(_SLURM.size) == str(size) and "SLURM_STEP_NODELIST" in os.environ
    nodes = os.environ.get("SLURM_STEP_NODELIST" if is_step else "SLURM_JOB_NODELIST")
    on_one_host = os.environ.get(launcher.local_size) == str(size)
    if on_one_host or (is_step and os.environ.get("SLURM_STEP_NUM_NODES") == "1"):
        return LOOPBACK
    if host := os.environ.get("MASTER_ADDR"):
        return host
    if nodes:
        return _first_host(nodes)
    raise ValueError(
        f"{launcher.name} started {size} processes, which need not be on one host, and MASTER_ADDR "
        f"does not say where rank 0 runs. {launcher.remedy}"
    )


def _first_host(nodes: str) -> str:
    """The first of a Slurm list of hosts: "gpu07" for "gpu[07-09,12],cpu1"."""
    return re.sub(r"\[(\w+)[^]]*]", r"\1", nodes).partition(",")[0]


def _port(launcher: _Launcher, job: str) -> int:
    # torchrun's agent usually listens on MASTER_PORT itself.
    is_taken = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if is_taken or not os.environ.get("MASTER_PORT"):
        return _PORTS[zlib.crc32(job.encode()) % len(_PORTS)]
    if not 0 < (port := _number(launcher, "MASTER_PORT")) < 2**16:
        raise ValueError(f"MASTER_PORT must be from 1 to 65535; got {port}.")
    return port


def _peer_of_pmi_socket() -> str:
    """MPICH gives a job no name, but all ranks of a host have a socket to the same process."""
    with (
        contextlib.suppress(AttributeError, KeyError, OSError, ValueError),  # Only Linux tells.
        socket.fromfd(int(os.environ["PMI_FD"]), socket.AF_UNIX, socket.SOCK_STREAM) as pmi,
    ):
        return str(pmi.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED))
    return ""
