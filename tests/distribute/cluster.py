"""Joins the cluster that `weightbook launch` started, with REPLICAS replicas in each worker.

Every worker runs the same tests in the same order. Import this before anything runs.
"""

import contextlib
import os
import pathlib
from unittest import mock

import tensorflow as tf
from tensorflow.python.distribute import collective_all_reduce_strategy  # noqa: TID251

import weightbook as wb

REPLICAS = int(os.environ.get("REPLICAS", "1"))


def _join():
    tf.config.set_visible_devices([], "GPU")
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0],
        [tf.config.LogicalDeviceConfiguration()] * REPLICAS,
    )
    if "TF_CONFIG" not in os.environ:
        return tf.distribute.MirroredStrategy([f"CPU:{i}" for i in range(REPLICAS)])

    if REPLICAS == 1:
        return wb.distribute.init()

    # TensorFlow gives a worker several replicas only on GPUs.
    def devices(self, resolver, worker):
        return tuple(f"{worker}/device:CPU:{i}" for i in range(REPLICAS)), "CPU"

    extended = collective_all_reduce_strategy.CollectiveAllReduceExtended
    with mock.patch.object(extended, "_initialize_local_devices", devices):
        return wb.distribute.init()


STRATEGY = _join()
SIZE = STRATEGY.num_replicas_in_sync
WORKERS = SIZE // REPLICAS
WORKER = wb.distribute.rank() // REPLICAS
RANKS = range(WORKER * REPLICAS, (WORKER + 1) * REPLICAS)


def outside_replicas():
    """Workers know their strategy anywhere, and a MirroredStrategy needs its scope."""
    return contextlib.nullcontext() if WORKERS > 1 else STRATEGY.scope()


def shared_folder(test):
    return pathlib.Path(os.environ["SHARED"]) / test.id().rpartition(".")[2]
