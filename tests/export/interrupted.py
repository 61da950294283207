"""Saves a model with each exporter, in a process that may write only so many bytes to a file.

Usage: interrupted.py DIRECTORY (full | kill) [EXPORTER...]
"""

import pathlib
import resource
import signal
import sys

from keras import layers

import weightbook as wb
from tests import helpers

EXPORTERS = {
    "packed": wb.export.save_packed,
    "checkpoint": wb.export.save_checkpoint,
    "saved": wb.export.save_saved_model,
    "litert": wb.export.save_litert,
}
LIMIT = 40_000


def model(units):
    return wb.cluster_weights(helpers.sequential((400,), layers.Dense(units)), 16, "linear")


if __name__ == "__main__":
    directory, mode, *names = sys.argv[1:]
    large = model(400)
    # Past the limit, a write either fails as on a full disk or kills the process halfway.
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL if mode == "kill" else signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (LIMIT, LIMIT))
    for name in names:
        try:
            EXPORTERS[name](large, pathlib.Path(directory) / name)
        except OSError as error:
            print(name, error)
