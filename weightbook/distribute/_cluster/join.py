"""`init`: waits for the other workers, and creates the strategy."""

import contextlib
import faulthandler
import secrets
import socket
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from weightbook._compat import tf_random
from weightbook.distribute._cluster import nccl
from weightbook.distribute._cluster.world import (
    TRAINING_JOBS,
    as_seconds,
    current_world,
    process,
    worker_addresses,
    worker_timeout,
    world_of,
)
from weightbook.distribute._collectives.transfer import broadcast

# Short, so that training starts soon after the last worker does. Each try is only a TCP connection.
_RETRY_SECONDS = 0.1
# The limit for one try, so that a host that drops packets cannot hold up the check of the deadline.
_CONNECT_SECONDS = 1.0
# Added to the timeout for creating the strategy, which takes a while even if all goes well.
_STARTUP_SECONDS = 60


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
            `weightbook launch` sets. Without either, this process is the only worker.
        timeout: How many seconds a worker waits for the others, here and in each collective.
            By default WEIGHTBOOK_TIMEOUT, or 600.

    Returns:
        A MultiWorkerMirroredStrategy, with a replica on each GPU or else one on the CPU.
        Gradients travel by NCCL if each replica has a GPU to itself.
    """
    if timeout is not None:
        process.timeout = as_seconds(timeout, "timeout")
    if process.world.strategy is None:
        options = tf.distribute.experimental.CommunicationOptions()
        process.world = world_of(_create_strategy(cluster_resolver, worker_timeout(), options))
        share_seed()
        # The workers can agree on this only once they have joined. The strategy reads the options
        # at each reduction.
        if nccl.is_usable(process.world):
            options.implementation = tf.distribute.experimental.CommunicationImplementation.NCCL
    return process.world.strategy


def share_seed() -> None:
    """Gives all workers one random seed, so that they shuffle alike, unless the chief has one."""
    if current_world().workers > 1:
        proposal = -1 if tf_random.has_global_seed() else secrets.randbits(31)
        if (seed := int(broadcast(np.int64(proposal), 0))) >= 0:
            tf.random.set_seed(seed)


def _create_strategy(
    resolver: tf.distribute.cluster_resolver.ClusterResolver | None,
    timeout: float,
    options: tf.distribute.experimental.CommunicationOptions,
) -> tf.distribute.Strategy:
    try:
        resolver = resolver or tf.distribute.cluster_resolver.TFConfigClusterResolver()
        addresses = worker_addresses(resolver)
    except (ValueError, AttributeError, TypeError) as error:
        raise ValueError(
            f"The cluster's description cannot be read: {error}. TF_CONFIG is JSON, such as "
            '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}.'
        ) from error
    try:
        with _all_workers_started(resolver, addresses, timeout):
            return tf.distribute.MultiWorkerMirroredStrategy(resolver, options)
    except (RuntimeError, tf.errors.OpError) as error:
        raise ValueError(
            f"Could not join the cluster: {error}. Call init() before any other use of TensorFlow."
        ) from error


@contextlib.contextmanager
def _all_workers_started(resolver: Any, addresses: list[str], timeout: float) -> Iterator[None]:
    """Runs the block once every worker's port answers.

    TensorFlow would wait for a missing worker for ever, and it holds the GIL meanwhile, so no other
    Python thread could end the wait.
    """
    if len(addresses) < 2 or resolver.task_type not in TRAINING_JOBS:
        yield
        return
    own = resolver.cluster_spec().task_address(resolver.task_type, resolver.task_id)
    deadline, absent = time.monotonic() + timeout, [a for a in addresses if a != own]
    # This socket answers the other workers until TensorFlow's server takes over the port.
    with _listen(own, getattr(resolver, "port", None)):
        while absent := [address for address in absent if not _answers(address)]:
            if time.monotonic() > deadline:
                raise ConnectionError(
                    f"Could not join the workers at {', '.join(absent)} within the timeout of "
                    f"{timeout:g} s. Check that each has started, and that its port is open."
                )
            time.sleep(_RETRY_SECONDS)
    # A worker may still die now. This timer needs no GIL, and ends the process with a traceback.
    faulthandler.dump_traceback_later(timeout + _STARTUP_SECONDS, exit=True, file=2)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


def _listen(address: str, port: int | None) -> socket.socket:
    host, own_port = _host_and_port(address)
    is_loopback = host in ("localhost", "127.0.0.1")
    try:
        if is_loopback or not socket.has_dualstack_ipv6():
            return socket.create_server(("127.0.0.1" if is_loopback else "", port or own_port))
        return socket.create_server(
            ("", port or own_port), family=socket.AF_INET6, dualstack_ipv6=True
        )
    except OSError as error:
        raise OSError(
            f"This worker cannot listen at {address}: {error.strerror}. Give it a free port."
        ) from error


def _answers(address: str) -> bool:
    with contextlib.suppress(OSError):
        socket.create_connection(_host_and_port(address), _CONNECT_SECONDS).close()
        return True
    return False


def _host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not port.isdecimal():
        raise ValueError(f"The worker {address!r} has no port. Write it as host:port.")
    return host.strip("[]"), int(port)
