"""Decides whether the replicas' gradients can travel by NCCL, NVIDIA's library of collectives."""

import ctypes
import hashlib
import socket
import warnings

import numpy as np
import tensorflow as tf

from weightbook.distribute._cluster.world import World
from weightbook.distribute._collectives import collective_ops


def is_usable(world: World) -> bool:
    """Whether each replica has a GPU to itself, as NCCL requires. All workers must call this."""
    names = own_gpus()[: len(world.devices)] if tf.test.is_built_with_cuda() else []
    # A collective sends only numbers, so each name travels as its hash. Zero stands for no GPU.
    ids = np.zeros(len(world.devices), np.int64)
    for i, name in enumerate(names):
        ids[i] = np.frombuffer(hashlib.sha256(name.encode()).digest(), np.int64)[0]
    if world.workers > 1:
        with tf.device(world.host):
            ids = collective_ops.gather(world, tf.constant(ids)).numpy()
    if not ids.all():
        return False
    if len(np.unique(ids)) < ids.size:
        warnings.warn(
            "Several replicas share a GPU, so gradients are summed without NCCL, which is slower. "
            "Give each worker its own, with CUDA_VISIBLE_DEVICES or set_visible_devices.",
            stacklevel=3,
        )
        return False
    return True


def own_gpus() -> list[str]:
    """The host and the slot of the card under each of this worker's replicas."""
    visible, names = tf.config.get_visible_devices("GPU"), []
    for i, gpu in enumerate(tf.config.list_physical_devices("GPU")):
        if gpu in visible:
            name = f"{socket.gethostname()} {_pci_address(i)}"
            names += [name] * len(tf.config.get_logical_device_configuration(gpu) or [gpu])
    return names


def _pci_address(number: int) -> str:
    """A card's number would not do: under `srun --gpus-per-task=1`, each task's is 0."""
    driver, device = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    address = ctypes.create_string_buffer(32)
    driver.cuDeviceGet(ctypes.byref(device), number)
    driver.cuDeviceGetPCIBusId(address, len(address), device)
    return address.value.decode()
