"""Learns the range of each site's tensor, and rounds the tensor to 256 values in that range."""

import contextlib
import contextvars
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook import _transforms
from weightbook._base import flags
from weightbook._transforms import substitution
from weightbook.distribute._cluster.variables import replica_local_variable
from weightbook.quantization._activations.sites import Site

# A range is the mean of the batches' extremes so far, and later a moving mean of about this many.
_BATCHES_AVERAGED = 100

_range_factor = contextvars.ContextVar("range_factor", default=1.0)


@contextlib.contextmanager
def ranges_times(factor: float) -> Iterator[None]:
    """For an exporter: scales each range."""
    token = _range_factor.set(factor * _range_factor.get())
    try:
        yield
    finally:
        _range_factor.reset(token)


def largest_of_replicas(values: tf.Tensor) -> tf.Tensor:
    replica = tf.distribute.get_replica_context()
    if replica is None or replica.num_replicas_in_sync == 1:
        return values
    return tf.reduce_max(replica.all_gather(tf.stop_gradient(values)[None], 0), 0)


class _Call(threading.local):
    """The training call that this thread is in, if any.

    Attributes:
        graph: Its graph. The tensors of another, such as a loop's body, cannot be observed.
        extremes: For each site, what `Ranges.extents` would be for each tensor seen there.
    """

    graph: tf.Graph | None = None
    extremes: list[list[tf.Tensor]] | None = None


class Ranges:
    """The ranges of one model's sites. Each replica has a copy, and all copies are equal.

    Attributes:
        extents: For each site, how far its range reaches below zero and above it. While both are
            zero the site rounds nothing.
        updates: For each site, the batches that it has seen.
    """

    def __init__(self, sites: Sequence[Site]) -> None:
        self.sites, self._call = list(sites), _Call()
        zeros, count = keras.initializers.Zeros(), len(sites)
        self.extents, self.updates = (
            replica_local_variable(_transforms.OwnVariable, zeros, shape, "float32", name)
            for name, shape in [("range_extents", (count, 2)), ("range_updates", (count, 1))]
        )

    @property
    def is_learning(self) -> bool:
        return self._call.extremes is not None

    def round(self, position: int, tensor: tf.Tensor) -> tf.Tensor:
        """The gradient passes straight through. Too few values are clipped for that to matter."""
        values = tf.cast(tf.stop_gradient(tensor), tf.float32)
        if flags.portable.is_set():  # A converter needs each range as a constant.
            with tf.init_scope():
                below, above = np.asarray(self.extents)[position] * _range_factor.get()
            if not below + above:
                return tensor
            return tf.cast(_rounded(values, below, above), tensor.dtype)
        if self._call.extremes is not None and self._call.graph is substitution.current_graph():
            fixed = self.sites[position].extents
            extremes = fixed or [-tf.reduce_min(values), tf.reduce_max(values)]
            self._call.extremes[position].append(tf.convert_to_tensor(extremes, tf.float32))
        rounded = _rounded_if_known(values, tf.gather(_read(self.extents), position))
        rounded = tf.cast(tf.ensure_shape(rounded, tensor.shape), tensor.dtype)
        return _transforms.straight_through(tensor, rounded)

    @contextlib.contextmanager
    def learning(self, training: Any) -> Iterator[None]:
        """Observes one call, and then moves all the ranges at once, with one message."""
        call = self._call
        call.graph, call.extremes = substitution.current_graph(), [[] for _ in self.sites]
        try:
            yield
            seen = call.extremes
        finally:
            call.graph = call.extremes = None
        if any(seen):
            unseen = tf.fill([2], -np.inf)
            of_sites = [functools.reduce(tf.maximum, each) if each else unseen for each in seen]
            self._update(largest_of_replicas(tf.stack(of_sites)), training)

    def _update(self, extremes: tf.Tensor, training: Any) -> None:
        # An empty batch gives infinities, and so does an overflow in half floats.
        is_finite = tf.reduce_all(tf.math.is_finite(extremes), 1, keepdims=True)
        counts = is_finite & tf.cast(training, bool)
        extents, updates = _read(self.extents), _read(self.updates) + tf.cast(counts, tf.float32)
        step = (tf.maximum(extremes, 0) - extents) / tf.minimum(updates, _BATCHES_AVERAGED)
        self.extents.assign(tf.where(counts, extents + step, extents))
        self.updates.assign(updates)


def _read(variable: keras.Variable) -> tf.Tensor:
    return tf.convert_to_tensor(variable.value)


def _rounded(values: tf.Tensor, below: Any, above: Any) -> tf.Tensor:
    return tf.quantization.fake_quant_with_min_max_vars(values, -below, above)


@tf.function(input_signature=[tf.TensorSpec(None), tf.TensorSpec([2])], autograph=False)
def _rounded_if_known(values: tf.Tensor, extents: tf.Tensor) -> tf.Tensor:
    below, above = tf.unstack(extents)
    return tf.cond(below + above > 0, lambda: _rounded(values, below, above), lambda: values)
