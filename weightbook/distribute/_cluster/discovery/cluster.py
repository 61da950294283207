"""The workers' addresses, from TF_CONFIG or from a launcher. Nothing here starts TensorFlow."""

import contextlib
import dataclasses
import socket
import time
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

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
    def hosts(self) -> list[str]:
        return [address.rpartition(":")[0] for address in self.addresses]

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
        host, port = sockets.host_and_port(self.own_address)
        if self.reservation:
            self.reservation.close()
        try:
            return sockets.listen(host, getattr(self.resolver, "port", None) or port)
        except OSError as error:
            raise OSError(
                f"This worker cannot listen at {self.own_address}: {error.strerror}. Give it a "
                "free port."
            ) from error


def described_by(resolver: Any = None) -> Cluster:
    """The cluster of a resolver, or by default of TF_CONFIG. It may have no workers."""
    with _reporting_bad_description():
        resolver = resolver or tf.distribute.cluster_resolver.TFConfigClusterResolver()
        jobs = resolver.cluster_spec().as_dict()
        cluster = Cluster(resolver, [a for job in _TRAINING_JOBS for a in jobs.get(job, [])])
        if len(cluster.addresses) > 1 and resolver.task_type is None:
            raise ValueError("it does not say which task this process is")
        if cluster.has_other_workers and cluster.addresses.count(cluster.own_address) > 1:
            raise ValueError(f"several workers have the address {cluster.own_address}")
    return cluster


def find(timeout: float) -> Cluster:
    """The cluster of TF_CONFIG or else of a launcher, all of whose processes must call this."""
    cluster = described_by()
    if cluster.addresses or (launch := launchers.read_launch()) is None:
        return cluster
    reservation = socket.socket()  # It does not listen, so nobody takes this worker for ready.
    try:
        reservation.bind((sockets.LOOPBACK if launch.host == sockets.LOOPBACK else "", 0))
        addresses = address_exchange.exchange(launch, reservation.getsockname()[1], timeout)
    except OSError:
        reservation.close()
        raise
    return Cluster(_Resolver(addresses, launch.rank), addresses, reservation)


def source_of_other_workers() -> str | None:
    """Who says that this process is one of several workers, if anyone does."""
    if (cluster := described_by()).addresses:
        return "TF_CONFIG" if cluster.has_other_workers else None
    launch = launchers.read_launch()
    return launch.launcher if launch else None


class _Resolver(tf.distribute.cluster_resolver.TFConfigClusterResolver):
    """Only with this class of resolver does a strategy count the worker's GPUs by itself."""

    def __init__(self, addresses: list[str], rank: int) -> None:
        super().__init__(task_type="worker", task_id=rank)
        self._addresses = addresses

    def cluster_spec(self) -> tf.train.ClusterSpec:
        return tf.train.ClusterSpec({"worker": self._addresses})


@contextlib.contextmanager
def _reporting_bad_description() -> Iterator[None]:
    try:
        yield
    except (ValueError, AttributeError, TypeError) as error:
        raise ValueError(
            f"The cluster's description cannot be read: {error}. TF_CONFIG is JSON, such as "
            '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}.'
        ) from error
