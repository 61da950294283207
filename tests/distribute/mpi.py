"""Commands that start a script as several processes on loopback, or None if not installed."""

import os
import shutil
import subprocess
import sys


def open_mpi(ranks):
    options = ["--oversubscribe", "--bind-to", "none", "--mca", "oob_tcp_if_include", "lo"]
    options += ["--allow-run-as-root"] if os.geteuid() == 0 else []
    return _command("mpirun.openmpi", ("Open MPI", "OpenRTE"), options, ranks)


def mpich(ranks):
    return _command("mpirun.mpich", ("HYDRA",), ["-launcher", "fork", "-iface", "lo"], ranks)


def weightbook_launch(ranks):
    return [sys.executable, "-m", "_weightbook_main", "launch", "-n", ranks]


def _command(debian_name, words, options, ranks):
    for path in filter(None, map(shutil.which, (debian_name, "mpirun"))):
        version = subprocess.run([path, "--version"], capture_output=True, text=True).stdout
        if any(word in version for word in words):
            return [path, *options, "-n", ranks, sys.executable]
    return None
