"""Which replicas take part, over all workers, and how long a worker waits for the others.

A worker is a process. A replica is one copy of the model on one device, and a worker may have
several. A rank is a replica's number, counted over all workers. Worker 0 is the chief.
"""

import contextlib
import contextvars
import dataclasses
import functools
import math
import os
from collections.abc import Iterable, Iterator

import keras
import tensorflow as tf

from weightbook.distribute._cluster import steps
from weightbook.distribute._cluster.discovery import cluster as discovery
from weightbook.distribute._cluster.variables import strategy_of

_TIMEOUT_VARIABLE = "WEIGHTBOOK_TIMEOUT"
# The others wait while one worker traces a step or writes a file, which can take minutes.
_DEFAULT_TIMEOUT_SECONDS = 600.0
_STRATEGIES = tf.distribute.MirroredStrategy, tf.distribute.MultiWorkerMirroredStrategy


@dataclasses.dataclass(frozen=True)
class World:
    """The replicas of one strategy. `World()` is one replica with no strategy.

    Attributes:
        strategy: The strategy, if there is one.
        devices: The device of each of this worker's replicas. Every worker has equally many.
        workers: The number of workers.
        worker: This worker's number.
    """

    strategy: tf.distribute.Strategy | None = None
    devices: tuple[str, ...] = ("",)
    workers: int = 1
    worker: int = 0

    @property
    def size(self) -> int:
        """The number of replicas over all workers."""
        return self.workers * len(self.devices)

    @property
    def first_rank(self) -> int:
        """The rank of this worker's first replica."""
        return self.worker * len(self.devices)

    @functools.cached_property
    def host(self) -> str:
        """This worker's CPU."""
        device = tf.DeviceSpec.from_string(self.devices[0])
        return device.replace(replica=None, device_type="CPU", device_index=0).to_string()

    @property
    def in_replica(self) -> bool:
        """Whether the caller is inside `strategy.run`."""
        return tf.distribute.has_strategy() and tf.distribute.get_replica_context() is not None

    @property
    def rank(self) -> int:
        """The rank of the calling replica or, outside a replica, `first_rank`."""
        if self.size == 1 or not self.in_replica:
            return self.first_rank
        with tf.init_scope():  # For a Python number, even while a function is being traced.
            return int(tf.distribute.get_replica_context().replica_id_in_sync_group)

    @property
    def addresses(self) -> list[str]:
        """Each worker's host and port. A worker that is alone has no port."""
        return process.cluster.addresses if self.workers > 1 and process.cluster else ["localhost:"]

    @property
    def machines(self) -> list[str]:
        """Each worker's host name or IP address."""
        return [address.rpartition(":")[0] for address in self.addresses]

    @property
    def local_worker(self) -> int:
        """This worker's number among those on its machine."""
        return self.machines[: self.worker].count(self.machines[self.worker])

    @property
    def of_workers(self) -> "World":
        """The world in which each worker counts once, however many replicas it has."""
        return World(None, self.devices[:1], self.workers, self.worker)


@dataclasses.dataclass
class _Process:
    """What `init` sets. As in Horovod, it then applies anywhere in the process.

    Attributes:
        world: Who takes part in a collective. After Horovod's `init`, it has no strategy.
        ranks: Horovod's world of processes, from its `init` until its `shutdown`.
        timeout: The user's timeout, in seconds.
        cluster: The workers that TF_CONFIG, a launcher or a strategy has named.
        strategy: The strategy that started TensorFlow's server.
        uses_nccl: Whether Horovod's ranks have a GPU each, on which they combine floats.
    """

    world: World = dataclasses.field(default_factory=World)
    ranks: World | None = None
    timeout: float | None = None
    cluster: discovery.Cluster | None = None
    strategy: tf.distribute.Strategy | None = None
    uses_nccl: bool = False


process = _Process()
_entered: contextvars.ContextVar[World | None] = contextvars.ContextVar("world", default=None)


@functools.cache
def world_of(strategy: tf.distribute.Strategy | None) -> World:
    """The world of a mirrored strategy. Any other strategy, or None, gives a world of one."""
    if not isinstance(strategy, _STRATEGIES):
        return World()
    if strategy is not process.strategy and strategy.cluster_resolver:  # It is not from `init`.
        discovery.described_by(strategy.cluster_resolver).confine_server()
    devices = tuple(strategy.extended.worker_devices)
    workers = strategy.num_replicas_in_sync // len(devices)
    if workers == 1:
        return World(strategy, devices)
    # A strategy has no public attribute for the worker's number, but it tells the replicas' ranks.
    contexts: list[tf.distribute.experimental.ValueContext] = []
    strategy.experimental_distribute_values_from_function(contexts.append)
    worker = contexts[0].replica_id_in_sync_group // len(devices)
    # A process belongs to one cluster at most, so a strategy made without `init` counts as well.
    process.world = World(strategy, devices, workers, worker)
    process.cluster = discovery.described_by(strategy.cluster_resolver)
    return process.world


def world_of_variables(variables: Iterable[keras.Variable]) -> World:
    """The world in whose scope these variables were created."""
    return world_of(strategy_of(variables))


def known_world() -> World:
    """The world of the calling replica, else of `entered`, else of the scope, else of `init`."""
    if _acts_alone():
        return World()
    if tf.distribute.has_strategy() and (_entered.get() is None or World().in_replica):
        return world_of(tf.distribute.get_strategy())
    return _entered.get() or process.world


def _acts_alone() -> bool:
    """Whether the caller is a replica that rehearses a step, or computes a whole batch."""
    replica = tf.distribute.get_replica_context()
    is_lone = isinstance(replica, steps.LoneReplica)
    return steps.is_running() and (is_lone or replica.num_replicas_in_sync == 1)


@tf.autograph.experimental.do_not_convert
def current_world() -> World:
    """`known_world`, but raises where a collective would silently act on one replica alone."""
    world, strategy = known_world(), tf.distribute.get_strategy()
    if strategy.num_replicas_in_sync > 1 and not isinstance(strategy, _STRATEGIES):
        raise ValueError(
            f"The collectives do not run under {type(strategy).__name__}. Use MirroredStrategy "
            "or MultiWorkerMirroredStrategy."
        )
    has_not_joined = world == World() and _entered.get() is None and not _acts_alone()
    if has_not_joined and (source := discovery.source_of_other_workers()):
        raise ValueError(
            f"{source} makes this process one of several workers, and it has not joined them. "
            "Call weightbook.distribute.init() first, or enter your strategy's scope."
        )
    return world


@contextlib.contextmanager
def entered(world: World) -> Iterator[None]:
    """Makes `rank`, `size` and the collectives use `world`, for example in a user's callback.

    They take no world as an argument. Entering the strategy's scope would also tell them, but it
    would distribute every variable that is created meanwhile.
    """
    token = _entered.set(world)
    try:
        yield
    finally:
        _entered.reset(token)


def has_other_workers() -> bool:
    """Whether this process has joined a cluster."""
    return process.world.workers > 1


def worker_timeout() -> float:
    """How many seconds a worker waits for the others."""
    setting = os.environ.get(_TIMEOUT_VARIABLE) or _DEFAULT_TIMEOUT_SECONDS
    return process.timeout or as_seconds(setting, _TIMEOUT_VARIABLE)


def lost_worker_message() -> str:
    """The text of the ConnectionError for a worker that died or timed out."""
    return (
        f"Worker {process.world.worker} has lost the others: one has died, or did not make the "
        f"same call within the timeout of {worker_timeout():g} s. See that worker's output, and "
        f"start them all again. {_TIMEOUT_VARIABLE} sets the timeout."
    )


def as_seconds(value: float | str, name: str) -> float:
    with contextlib.suppress(TypeError, ValueError):
        if 0 < float(value) < math.inf:
            return float(value)
    raise ValueError(f"{name} must be a number of seconds above 0; got {value!r}.")


def size() -> int:
    """The number of replicas, over all workers. With no strategy it is 1.

    >>> 32 * wb.distribute.size()  # A global batch that gives each replica 32 examples.
    32
    """
    if _acts_alone():
        return tf.distribute.get_strategy().num_replicas_in_sync
    return current_world().size


def rank() -> int:
    """This replica's number, from 0 to `size() - 1`.

    >>> if wb.distribute.rank() == 0:
    ...     print("Only the chief prints this.")
    Only the chief prints this.

    Outside `strategy.run`, it is the number of this worker's first replica.
    """
    return current_world().rank


def local_rank() -> int:
    """Like `rank`, but counts only the replicas on this host.

    >>> wb.distribute.local_rank()
    0
    """
    world = current_world()
    return world.local_worker * len(world.devices) + world.rank - world.first_rank
