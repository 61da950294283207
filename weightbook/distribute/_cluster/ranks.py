"""Joins the workers as Horovod does: a rank is a process, and no strategy is in sight.

TensorFlow can join a cluster only while it starts its devices. A Horovod script chooses its GPU
after `init()`, and may run TensorFlow before it. So the workers join whenever TensorFlow starts.
"""

import functools
import os
from concurrent import futures

from weightbook._compat import tf_collectives
from weightbook.distribute._cluster import join, nccl
from weightbook.distribute._cluster.discovery import cluster as discovery
from weightbook.distribute._cluster.world import World, process

# `weightbook launch` gives each worker a share of the GPUs, and lists all of them in this variable.
_ALL_GPUS = "WEIGHTBOOK_GPUS"
# A rank's own children, such as data loaders, inherit its rank. This tells them not to join.
_RANK_IS_TAKEN = "WEIGHTBOOK_RANK_IS_TAKEN"


@functools.cache
def join_when_tensorflow_starts() -> None:
    """Arranges for this process to join any other workers. It neither waits nor raises."""
    if gpus := os.environ.pop(_ALL_GPUS, None):  # The script picks one by its local rank.
        os.environ["CUDA_VISIBLE_DEVICES"] = gpus
    tf_collectives.before_starting_alone(_join)


def init_ranks() -> World:
    """Finds the other workers. Returns the world of processes."""
    if process.world.strategy is not None and process.world.workers > 1:
        return process.world.of_workers
    cluster = _find_cluster()
    if not cluster.has_other_workers:
        return World()
    join.check_not_started()
    join_when_tensorflow_starts()
    process.world = _world_of_processes(cluster)
    return process.world


def _find_cluster() -> discovery.Cluster:
    if (cluster := join.find_cluster()).has_other_workers:
        os.environ[_RANK_IS_TAKEN] = "1"
    return cluster


def _world_of_processes(cluster: discovery.Cluster) -> World:
    # With no type of device, TensorFlow takes the GPU if this process turns out to have one.
    device = f"/job:{cluster.resolver.task_type}/replica:0/task:{cluster.resolver.task_id}"
    worker = cluster.addresses.index(cluster.own_address)
    return World(None, (device,), len(cluster.addresses), worker)


def _join() -> None:
    is_child = process.cluster is None and _RANK_IS_TAKEN in os.environ
    if is_child or not (cluster := _find_cluster()).has_other_workers:
        return
    join.wait_for_workers(cluster)

    def start() -> None:
        join.start_tensorflow(cluster)
        process.uses_nccl = nccl.is_usable(_world_of_processes(cluster))

    # The caller may be tracing a graph, or be in a device's scope. Another thread is in neither.
    with futures.ThreadPoolExecutor(1) as thread:
        thread.submit(start).result()
