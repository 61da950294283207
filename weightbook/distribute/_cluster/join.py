"""`init`: waits for the other workers, and creates the strategy."""

import faulthandler
import functools
import random
import secrets
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from weightbook._compat import tf_collectives, tf_random
from weightbook.distribute._cluster import nccl
from weightbook.distribute._cluster.discovery import cluster as discovery
from weightbook.distribute._cluster.discovery.cluster import Cluster
from weightbook.distribute._cluster.world import (
    as_seconds,
    current_world,
    process,
    worker_timeout,
    world_of,
)
from weightbook.distribute._collectives.transfer import broadcast, from_chief

# Added to the timeout for creating the strategy, which takes a while even if all goes well.
_STARTUP_SECONDS = 60
_REMEDY = "Call init() before any other use of TensorFlow."

_options = tf.distribute.experimental.CommunicationOptions()


def init(
    cluster_resolver: tf.distribute.cluster_resolver.ClusterResolver | None = None,
    timeout: float | None = None,
) -> tf.distribute.Strategy:
    """Joins the other workers, if there are any. Call it before TensorFlow has run anything.

    In a script that `weightbook launch -n 2` has started:

    >>> strategy = wb.distribute.init()  # doctest: +SKIP
    >>> strategy.num_replicas_in_sync  # doctest: +SKIP
    2

    A worker always has a time limit:

    >>> wb.distribute.init(timeout=0)
    Traceback (most recent call last):
    ValueError: timeout must be a number of seconds above 0; got 0.

    After this call the collectives use the strategy even outside its scope. A second call returns
    the same strategy.

    Args:
        cluster_resolver: Describes the cluster. By default `TF_CONFIG` does, which
            `weightbook launch` sets, or else `mpirun`, `srun`, `torchrun` or `horovodrun`.
            Without any of these, this process is the only worker.
        timeout: How many seconds a worker waits for the others, here and in each collective.
            By default WEIGHTBOOK_TIMEOUT, or 600.

    Returns:
        A MultiWorkerMirroredStrategy, with a replica on each GPU or else one on the CPU.
        Gradients travel by NCCL if each replica has a GPU to itself.
    """
    if timeout is not None:
        process.timeout = as_seconds(timeout, "timeout")
    if process.world.strategy is None:
        cluster = find_cluster(cluster_resolver)
        if process.strategy is None:  # Horovod's modules may have started it.
            wait_for_workers(cluster)
            start_tensorflow(cluster)
        assert process.strategy is not None
        process.world = world_of(process.strategy)
        vars(process.strategy)["reduce"] = functools.partial(_reduce, process.strategy.reduce)
        share_seed()
        # The workers can agree on this only once they have joined. The strategy reads the options
        # at each reduction.
        if nccl.is_usable(process.world):
            _options.implementation = tf.distribute.experimental.CommunicationImplementation.NCCL
    return process.world.strategy


def _reduce(reduce: Callable[..., Any], reduce_op: Any, value: Any, axis: Any) -> Any:
    """Keras's own loops fail here on workers, with an error that does not say what to do."""
    try:
        return reduce(reduce_op, value, axis)
    except ValueError as error:
        if not tf.nest.is_nested(value):
            raise
        raise ValueError(
            "strategy.reduce takes one tensor across workers. If fit or evaluate has called it, "
            "the model was not prepared for them. Call weightbook.distribute.prepare(model) first."
        ) from error


def share_seed() -> None:
    """Gives all workers one random seed, so that they shuffle alike, unless the chief has one."""
    if current_world().workers > 1:
        proposal = -1 if tf_random.has_global_seed() else secrets.randbits(31)
        if (seed := int(broadcast(np.int64(proposal), 0))) >= 0:
            tf.random.set_seed(seed)


def share_random_states() -> None:
    """Has Python and NumPy draw the chief's numbers, as for the order of a `PyDataset`."""
    of_python, of_numpy = from_chief((random.getstate(), np.random.get_state()))
    random.setstate(of_python)
    np.random.set_state(of_numpy)


def find_cluster(resolver: tf.distribute.cluster_resolver.ClusterResolver | None = None) -> Cluster:
    """This process's cluster. A launcher's processes exchange their addresses only once."""
    if resolver is not None:
        return discovery.described_by(resolver).by_loopback()
    if process.cluster is None or not process.cluster.has_other_workers:
        process.cluster = discovery.find(worker_timeout())
    return process.cluster


def wait_for_workers(cluster: Cluster) -> None:
    """TensorFlow would wait for a missing worker for ever, and it holds the GIL meanwhile."""
    if cluster.has_other_workers:
        check_not_started()
        cluster.wait_for_workers(worker_timeout())


def start_tensorflow(cluster: Cluster) -> None:
    """Creates the strategy, which starts TensorFlow as one of the cluster's workers."""
    if cluster.has_other_workers:
        # A worker may still die now. This timer needs no GIL, and ends the process.
        faulthandler.dump_traceback_later(worker_timeout() + _STARTUP_SECONDS, exit=True, file=2)
    try:
        with cluster.starting_server():
            process.strategy = tf.distribute.MultiWorkerMirroredStrategy(cluster.resolver, _options)
    except (RuntimeError, tf.errors.OpError) as error:
        raise ValueError(f"Could not join the cluster: {error}. {_REMEDY}") from error
    finally:
        if cluster.has_other_workers:
            faulthandler.cancel_dump_traceback_later()


def check_not_started() -> None:
    if tf_collectives.started_alone():
        raise ValueError(f"Could not join the cluster: TensorFlow has already started. {_REMEDY}")
