"""What a replica knows while it runs a step of a prepared model."""

import contextlib
import dataclasses
import enum
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

# The name scope of what a `LoneReplica` would have received from the others.
RECEIVED = "weightbook_received"


class Combination(enum.IntEnum):
    """How a value for the global batch follows from the values that the replicas compute."""

    MEAN = enum.auto()  # Their mean, weighted by their numbers of examples.
    DIVIDED_MEAN = enum.auto()  # The same, but each has already divided by the number of replicas.
    SUM = enum.auto()
    NONE = enum.auto()  # It does not follow: examples affect each other.


@dataclasses.dataclass
class ReplicaStep:
    """The state of one replica during a training or test step.

    Attributes:
        count: How many examples the replica has. A filler is not counted.
        fraction: Their part of the global batch.
        weight: The factor for the replica's gradients, which are then summed. It usually corrects
            the 1 / replicas that Keras gives every replica's loss, for the size of the share.
        gradients_are_weighted: Whether `weight` has already been applied, by way of the loss.
        added_losses: How many terms from `add_loss` and regularizers the step has summed so far.
    """

    count: tf.Tensor
    fraction: tf.Tensor
    weight: Any = 1.0
    gradients_are_weighted: bool = False
    added_losses: int = 0

    def factor(self, combination: Combination) -> tf.Tensor:
        """What makes this replica's value its term in a sum over the replicas."""
        if combination is Combination.MEAN:
            return self.fraction
        if combination is Combination.DIVIDED_MEAN:
            return self.fraction * tf.distribute.get_strategy().num_replicas_in_sync
        return tf.cast(self.count > 0, tf.float32)


class LoneReplica(tf.distribute.ReplicaContext):
    """Lets a step run as on one of this worker's replicas, while the others take no part."""

    @property
    def replica_id_in_sync_group(self) -> tf.Tensor:
        """The first, on every worker, since its share is all that `all_gather` returns."""
        with tf.init_scope():
            return tf.constant(0)

    def all_reduce(self, reduce_op: Any, value: Any, options: Any = None) -> Any:
        return as_received(value)

    def all_gather(self, value: Any, axis: Any, options: Any = None) -> Any:
        return as_received(value)


def as_received(result: Any) -> Any:
    """Marks a collective's result in the graph of a `LoneReplica`."""
    if not isinstance(tf.distribute.get_replica_context(), LoneReplica):
        return result
    with tf.name_scope(RECEIVED):
        return tf.nest.map_structure(lambda x: tf.identity(x) if tf.is_tensor(x) else x, result)


@contextlib.contextmanager
def counting_replicas(strategy: tf.distribute.Strategy, count: Callable[[], int]) -> Iterator[None]:
    """Makes one strategy report `count()` replicas. Keras divides its losses by that number."""
    cls = type(strategy)
    members = {"num_replicas_in_sync": property(lambda _: count())}
    strategy.__class__ = type(cls.__name__, (cls,), members)
    try:
        yield
    finally:
        strategy.__class__ = cls


_running: dict[tf.distribute.ReplicaContext, ReplicaStep] = {}


@contextlib.contextmanager
def running(step: ReplicaStep) -> Iterator[None]:
    _running[replica := tf.distribute.get_replica_context()] = step
    try:
        yield
    finally:
        del _running[replica]


def is_running() -> bool:
    return tf.distribute.get_replica_context() in _running


def current() -> ReplicaStep:
    return _running[tf.distribute.get_replica_context()]


def exact_in_a_step(backward: Callable[..., Any], correction: float = 1) -> Callable[..., Any]:
    """Wraps the gradient of a collective, so that a prepared model gets one device's.

    Args:
        backward: Gives Horovod's gradient, which the collective has anywhere else.
        correction: The true gradient over Horovod's.
    """
    if not is_running():
        return backward
    step = current()

    def exact(*gradients: Any) -> Any:
        # The gradients must have their replicas' weights before they are mixed.
        weight = 1.0 if step.gradients_are_weighted else step.weight
        results = backward(*(scaled(gradient, weight) for gradient in gradients))
        factor = tf.math.divide_no_nan(float(correction), weight)
        return tf.nest.map_structure(lambda gradient: scaled(gradient, factor), results)

    return exact


def scaled(gradient: Any, factor: Any) -> Any:
    if isinstance(gradient, tf.IndexedSlices):
        values = scaled(gradient.values, factor)
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
    return None if gradient is None else gradient * tf.cast(factor, gradient.dtype)
