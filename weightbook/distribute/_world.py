"""Who takes part: the replicas of one strategy, over all its workers."""

import contextlib
import contextvars
import dataclasses
import functools
import math
import os
from collections.abc import Iterator

import tensorflow as tf

TIMEOUT_VARIABLE = "WEIGHTBOOK_TIMEOUT"
_DEFAULT_TIMEOUT = 600.0
JOBS = "chief", "worker"
_STRATEGIES = tf.distribute.MirroredStrategy, tf.distribute.MultiWorkerMirroredStrategy


@dataclasses.dataclass(frozen=True)
class World:
    strategy: tf.distribute.Strategy | None = None
    devices: tuple[str, ...] = ("",)  # Of this worker's replicas.
    workers: int = 1
    worker: int = 0

    @property
    def size(self) -> int:
        return self.workers * len(self.devices)

    @property
    def first_rank(self) -> int:
        return self.worker * len(self.devices)

    @property
    def of_workers(self) -> "World":
        """The world in which each worker counts once, however many replicas it has."""
        return World(None, self.devices[:1], self.workers, self.worker)

    @property
    def in_replica(self) -> bool:
        return tf.distribute.has_strategy() and tf.distribute.get_replica_context() is not None

    @property
    def rank(self) -> int:
        """That of the calling replica, or else of this worker's first."""
        if not self.in_replica:
            return self.first_rank
        with tf.init_scope():
            return int(tf.distribute.get_replica_context().replica_id_in_sync_group)


@dataclasses.dataclass
class _Process:
    """What holds outside any scope."""

    world: World = dataclasses.field(default_factory=World)
    timeout: float | None = None


process = _Process()
_entered: contextvars.ContextVar[World | None] = contextvars.ContextVar("world", default=None)


@functools.cache
def of(strategy: tf.distribute.Strategy | None) -> World:
    if not isinstance(strategy, _STRATEGIES):
        return World()
    devices = tuple(strategy.extended.worker_devices)
    workers = strategy.num_replicas_in_sync // len(devices)
    if workers == 1:
        return World(strategy, devices)
    contexts: list[tf.distribute.experimental.ValueContext] = []
    strategy.experimental_distribute_values_from_function(contexts.append)
    worker = contexts[0].replica_id_in_sync_group // len(devices)
    # A process belongs to one cluster at most.
    process.world = World(strategy, devices, workers, worker)
    return process.world


def known() -> World:
    """The world of the scope, of the running `fit`, or of the process."""
    if tf.distribute.has_strategy() and (_entered.get() is None or World().in_replica):
        return of(tf.distribute.get_strategy())
    return _entered.get() or process.world


def current() -> World:
    """`known`, unless a worker of a cluster would wrongly act alone."""
    world, strategy = known(), tf.distribute.get_strategy()
    if strategy.num_replicas_in_sync > 1 and not isinstance(strategy, _STRATEGIES):
        raise ValueError(
            f"The collectives do not run under {type(strategy).__name__}. Use MirroredStrategy "
            "or MultiWorkerMirroredStrategy."
        )
    if world.strategy is None and _entered.get() is None and "TF_CONFIG" in os.environ:
        resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
        if len(addresses(resolver)) > 1 and resolver.task_type in JOBS:
            raise ValueError(
                "TF_CONFIG makes this process one of several workers, and it has not joined "
                "them. Call weightbook.distribute.init() first, or enter your strategy's scope."
            )
    return world


@contextlib.contextmanager
def entered(world: World) -> Iterator[None]:
    """Makes `world` current without its scope, in which every new variable is distributed."""
    token = _entered.set(world)
    try:
        yield
    finally:
        _entered.reset(token)


def addresses(resolver: tf.distribute.cluster_resolver.ClusterResolver) -> list[str]:
    """Each worker's host and port, in the order of their ranks."""
    cluster = resolver.cluster_spec().as_dict()
    return [address for job in JOBS for address in cluster.get(job, [])]


def timeout() -> float:
    """How many seconds a worker waits for the others."""
    setting = os.environ.get(TIMEOUT_VARIABLE) or _DEFAULT_TIMEOUT
    return process.timeout or as_seconds(setting, TIMEOUT_VARIABLE)


def lost_message() -> str:
    return (
        f"Worker {process.world.worker} has lost the others: one has died, or did not make the "
        f"same call within the timeout of {timeout():g} s. See that worker's output, and start "
        f"them all again. {TIMEOUT_VARIABLE} sets the timeout."
    )


def as_seconds(value: float | str, name: str) -> float:
    with contextlib.suppress(TypeError, ValueError):
        if 0 < float(value) < math.inf:
            return float(value)
    raise ValueError(f"{name} must be a number of seconds above 0; got {value!r}.")


def size() -> int:
    """The number of replicas, over all workers."""
    return current().size


def rank() -> int:
    """This replica's number, from 0 to `size() - 1`. Outside one, that of the worker's first."""
    return current().rank


def local_rank() -> int:
    """As `rank`, among the replicas on this host."""
    world, earlier = current(), 0
    if world.strategy is not None and world.workers > 1:
        hosts = [a.rpartition(":")[0] for a in addresses(world.strategy.cluster_resolver)]
        earlier = hosts[: world.worker].count(hosts[world.worker])
    return earlier * len(world.devices) + world.rank - world.first_rank
