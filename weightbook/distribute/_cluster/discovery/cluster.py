"""The workers' addresses, from TF_CONFIG or from a launcher. Nothing here starts TensorFlow."""

import contextlib
import dataclasses
import os
import socket
import time
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from weightbook._base import ports
from weightbook.distribute._cluster.discovery import address_exchange, launchers, sockets

# The jobs of a cluster that train, in the order of their ranks.
_TRAINING_JOBS = "chief", "worker"


@dataclasses.dataclass(frozen=True)
class Cluster:
    """The workers that train together.

    Attributes:
        resolver: Describes them to TensorFlow.
        addresses: Each one's host and port, in the order of their ranks.
        reservation: Keeps other programs off this worker's port until it is needed.
    """

    resolver: Any
    addresses: list[str]
    reservation: socket.socket | None = None

    @property
    def has_other_workers(self) -> bool:
        return len(self.addresses) > 1 and self.resolver.task_type in _TRAINING_JOBS

    @property
    def own_address(self) -> str:
        resolver = self.resolver
        return resolver.cluster_spec().task_address(resolver.task_type, resolver.task_id)

    @property
    def _all_hosts(self) -> list[str]:
        """Those of all jobs, also of jobs that do not train."""
        jobs = self.resolver.cluster_spec().as_dict().values()
        return list(dict.fromkeys(a.rpartition(":")[0].strip("[]") for job in jobs for a in job))

    @property
    def _port(self) -> int:
        return getattr(self.resolver, "port", None) or sockets.host_and_port(self.own_address)[1]

    def _is_on_one_machine(self) -> bool:
        trains = bool(self.addresses) and self.resolver.task_type in _TRAINING_JOBS
        return trains and all(map(sockets.is_this_machine, self._all_hosts))

    def by_loopback(self) -> "Cluster":
        """The same cluster. If it is all on this machine, its addresses are loopback's."""
        if all(map(sockets.is_loopback, self._all_hosts)) or not self._is_on_one_machine():
            return self
        jobs = {
            name: [sockets.as_address(sockets.LOOPBACK, sockets.host_and_port(a)[1]) for a in job]
            for name, job in self.resolver.cluster_spec().as_dict().items()
        }
        return described_by(_Resolver(jobs, self.resolver.task_type, self.resolver.task_id))

    @contextlib.contextmanager
    def starting_server(self) -> Iterator[None]:
        """For the block in which TensorFlow starts. It guards the port, and bypasses any proxy."""
        with contextlib.ExitStack() as stack:
            if self.addresses:
                os.environ.update(ports.without_proxy(self._all_hosts, os.environ))
            if self._is_on_one_machine():
                os.environ.update(ports.SHARE_PORT)
                ports.block(self._port, stack)
                stack.callback(self.confine_server)
            yield

    def confine_server(self) -> None:
        """If all workers are on this machine, closes this one's server to the other machines."""
        if self._is_on_one_machine():
            ports.confine(self._port, all(map(sockets.is_loopback, self._all_hosts)))

    def wait_for_workers(self, timeout: float) -> None:
        """Returns once every worker's port answers."""
        deadline = time.monotonic() + timeout
        absent = [address for address in self.addresses if address != self.own_address]
        # This socket answers the other workers until TensorFlow's server takes over the port.
        with self._listen():
            while absent := [address for address in absent if not sockets.answers(address)]:
                if time.monotonic() > deadline:
                    raise ConnectionError(
                        f"Could not join the workers at {', '.join(absent)} within the timeout of "
                        f"{timeout:g} s. Check that each has started, and that its port is open."
                    )
                time.sleep(sockets.RETRY_SECONDS)

    def _listen(self) -> socket.socket:
        host = sockets.host_and_port(self.own_address)[0]
        ports.unblock(self._port)
        if self.reservation:
            self.reservation.close()
        return sockets.listen(host, self._port, "Give it a free port.")


def described_by(resolver: Any = None) -> Cluster:
    """The cluster of a resolver, or by default of TF_CONFIG. It may have no workers."""
    try:
        resolver = resolver or tf.distribute.cluster_resolver.TFConfigClusterResolver()
        jobs = resolver.cluster_spec().as_dict()
        cluster = Cluster(resolver, [a for job in _TRAINING_JOBS for a in jobs.get(job, [])])
        if len(cluster.addresses) > 1 and resolver.task_type is None:
            raise ValueError("it does not say which task this process is")
        if cluster.has_other_workers and cluster.addresses.count(cluster.own_address) > 1:
            raise ValueError(f"several workers have the address {cluster.own_address}")
    except (ValueError, AttributeError, TypeError) as error:
        raise ValueError(
            f"The cluster's description cannot be read: {error}. TF_CONFIG is JSON, such as "
            '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}.'
        ) from error
    return cluster


def find(timeout: float) -> Cluster:
    """The cluster of TF_CONFIG or else of a launcher, all of whose processes must call this."""
    cluster = described_by()
    if cluster.addresses or (launch := launchers.read_launch()) is None:
        return cluster.by_loopback()
    reservation = socket.socket()  # It does not listen, so nobody takes this worker for ready.
    try:
        reservation.bind((sockets.LOOPBACK if launch.host == sockets.LOOPBACK else "", 0))
        addresses = address_exchange.exchange(launch, reservation.getsockname()[1], timeout)
    except OSError:
        reservation.close()
        raise
    return Cluster(_Resolver({"worker": addresses}, "worker", launch.rank), addresses, reservation)


def source_of_other_workers() -> str | None:
    """Who says that this process is one of several workers, if anyone does."""
    if (cluster := described_by()).addresses:
        return "TF_CONFIG" if cluster.has_other_workers else None
    launch = launchers.read_launch()
    return launch.launcher if launch else None


class _Resolver(tf.distribute.cluster_resolver.TFConfigClusterResolver):
    """Only with this class of resolver does a strategy count the worker's GPUs by itself."""

    def __init__(self, jobs: dict[str, list[str]], task_type: str, task_id: int) -> None:
        super().__init__(task_type=task_type, task_id=task_id)
        self._jobs = jobs

    def cluster_spec(self) -> tf.train.ClusterSpec:
        return tf.train.ClusterSpec(self._jobs)
