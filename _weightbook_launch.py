"""`weightbook launch`: runs a script as several workers on this machine.

Each worker is a process whose TF_CONFIG describes a cluster on loopback. If one fails, all are
stopped. This module is outside the package so that the launcher does not load TensorFlow.
"""

import contextlib
import ctypes
import importlib.util
import json
import os
import queue
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from typing import IO, Any

# How long a worker gets to end after SIGTERM, before SIGKILL. It is time enough to close files,
# and short enough that Ctrl-C does not seem to hang.
_GRACE_SECONDS = 5.0
_STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
# From <linux/prctl.h>: sets the signal that a process gets when its parent dies.
_PR_SET_PDEATHSIG = 1
# Keeps the lines of different workers from being mixed.
_output_lock = threading.Lock()


def _load_ports() -> Any:
    """An import would run the package's `__init__.py`, which loads TensorFlow."""
    path = os.path.join(os.path.dirname(__file__), "weightbook", "_base", "ports.py")
    spec = importlib.util.spec_from_file_location("ports", path)
    assert spec and spec.loader
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


ports = _load_ports()


def run(workers: int, timeout: int | None, script: str, arguments: list[str], verbose: bool) -> int:
    """Runs the workers until all have ended or one has failed, and returns the exit status."""
    if not os.path.isfile(script):
        raise FileNotFoundError(f"{script} is not a file. Give the path of a Python script.")
    environments = _environments(workers, timeout, verbose)
    # An event is a worker and its exit status, or None and the negated signal that we received.
    events: queue.SimpleQueue[tuple[int | None, int]] = queue.SimpleQueue()
    for number in _STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:  # nohup ignores SIGHUP, and that must stay.
            signal.signal(number, lambda number, frame: events.put((None, -number)))

    processes: list[subprocess.Popen[bytes]] = []
    forwarders = []
    try:
        processes.extend(_start([script, *arguments], env) for env in environments)
        for worker, process in enumerate(processes):
            _in_background(lambda w, p: events.put((w, p.wait())), worker, process)
            forwarders.append(_in_background(_forward, worker, process.stdout, sys.stdout.buffer))
            forwarders.append(_in_background(_forward, worker, process.stderr, sys.stderr.buffer))
        outcomes = (events.get() for _ in processes)
        failed, status = next(((w, status) for w, status in outcomes if status), (None, 0))
    finally:
        _stop(processes)
        for forwarder in forwarders:
            forwarder.join(_GRACE_SECONDS)
    if failed is not None:
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        print(f"weightbook launch: worker {failed} {how}, so all were stopped.", file=sys.stderr)
    return 128 - status if status < 0 else status  # A shell reports the signal N as 128 + N.


def _environments(workers: int, timeout: int | None, verbose: bool) -> list[dict[str, str]]:
    """The environment of each worker. The workers divide the cores and the GPUs equally."""
    cluster = {"worker": [f"127.0.0.1:{port}" for port in _free_ports(workers)]}
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    shared = {"TF_NUM_INTRAOP_THREADS": str(max(1, cores // workers)), "PYTHONUNBUFFERED": "1"}
    if not verbose:
        shared["TF_CPP_MIN_LOG_LEVEL"] = "2"
    shared |= os.environ  # The user's own settings take precedence over those above.
    shared |= ports.SHARE_PORT | ports.without_proxy(["127.0.0.1"], shared)
    if timeout:
        shared["WEIGHTBOOK_TIMEOUT"] = str(timeout)

    gpus = _gpus()
    if 0 < len(gpus) < workers:
        raise ValueError(
            f"{workers} workers cannot share {len(gpus)} GPUs. Start fewer, or run them on the "
            "CPU with CUDA_VISIBLE_DEVICES set to nothing."
        )
    if gpus:  # Horovod's scripts choose among all of them.
        shared["WEIGHTBOOK_GPUS"] = ",".join(gpus)
    environments, gpus_each = [], len(gpus) // workers
    for index in range(workers):
        task = {"type": "worker", "index": index}
        own = {"TF_CONFIG": json.dumps({"cluster": cluster, "task": task})}
        if gpus:
            own["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[index * gpus_each :][:gpus_each])
        environments.append(shared | own)
    return environments


def _free_ports(count: int) -> list[int]:
    # All the sockets are open at once, so that the system gives each a different port.
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in held]


def _gpus() -> list[str]:
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [gpu for gpu in visible.replace(" ", "").split(",") if gpu not in ("", "-1")]
    if not shutil.which("nvidia-smi"):
        return []
    query = "nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"
    result = subprocess.run(query, capture_output=True, text=True)
    return [] if result.returncode else result.stdout.split()


def _start(arguments: Sequence[str], environment: dict[str, str]) -> subprocess.Popen[bytes]:
    def die_with_parent() -> None:
        """Leaves no worker behind even if the launcher gets SIGKILL, which it cannot handle."""
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    config = json.loads(environment["TF_CONFIG"])
    port = int(config["cluster"]["worker"][config["task"]["index"]].rpartition(":")[2])
    with contextlib.ExitStack() as stack:
        return subprocess.Popen(
            [sys.executable, "--", *arguments],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            # The script may create a strategy by itself, which would be open to other machines.
            pass_fds=[blocker.fileno() for blocker in ports.block(port, stack)],
            start_new_session=True,  # So that its own children can be stopped with it.
            preexec_fn=die_with_parent if sys.platform == "linux" else None,
        )


def _stop(processes: Sequence[subprocess.Popen[bytes]]) -> None:
    for number in signal.SIGTERM, signal.SIGKILL:
        for process in processes:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, number)
        deadline = time.monotonic() + _GRACE_SECONDS
        for process in processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(0.0, deadline - time.monotonic()))


def _in_background(function: Any, *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def _forward(worker: int, source: IO[bytes], target: IO[bytes]) -> None:
    """Copies a worker's output to ours, with the worker's number in front of each line."""
    for line in source:
        # A progress bar redraws its line after each carriage return. Only its last state is kept.
        text = line.rstrip(b"\r\n").rpartition(b"\r")[2]
        # If our reader has gone, as `head` does, keep reading so that the worker is not blocked.
        with _output_lock, contextlib.suppress(BrokenPipeError):
            target.write(b"[%d] %s\n" % (worker, text))
            target.flush()
