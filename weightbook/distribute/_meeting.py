"""Brings the replicas together for one collective, once they agree on what it is.

A worker's replicas meet in `merge_call`, and then the workers meet on the wire. First they
exchange a short header. Without it, a wrong shape would fail inside TensorFlow's collective
on some workers, leave others waiting, and make every later collective fail.
"""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from weightbook.distribute import _wire
from weightbook.distribute._world import World

_TEXT_WORDS, _SHOWN_SIZES = 12, 8
_AGREED = _TEXT_WORDS + 2 + _SHOWN_SIZES


@dataclasses.dataclass(eq=False)
class Part:
    """What one replica brings.

    Attributes:
        label: The collective, with its options and types. All replicas must have the same.
        shapes: Lists or vectors of sizes, which all replicas must have the same.
        payload: Anything, for the function that combines the parts.
        counts: Up to `size` integers, which every replica learns.
    """

    label: str
    shapes: Sequence[Any]
    payload: Any
    counts: Any = ()


@dataclasses.dataclass(frozen=True)
class Meeting:
    world: World
    payloads: list[Any]  # Those of this worker's replicas.
    counts: tf.Tensor  # A row for each rank.
    workers: tf.Tensor  # Which worker is at each place in the order of the wire.


def shape_of(tensor: tf.Tensor) -> Any:
    return tensor.shape.as_list() if tensor.shape.is_fully_defined() else tf.shape(tensor, tf.int64)


def meet(world: World, part: Part, combine: Callable[[Meeting], Sequence[Any]]) -> Any:
    """Calls `combine` once on this worker. It gives a result for each of the worker's replicas."""

    def held(parts: Sequence[Part]) -> Sequence[Any]:
        with tf.device(world.devices[0] or None):
            counts, workers = _agree(world, parts)
            with tf.control_dependencies([counts]):
                return combine(Meeting(world, [part.payload for part in parts], counts, workers))

    return on_worker(world, part, held)


def on_worker(world: World, part: Any, combine: Callable[[list[Any]], Sequence[Any]]) -> Any:
    """Calls `combine` with the parts of this worker's replicas, for a result for each."""
    if len(world.devices) == 1 or not world.in_replica:
        return combine([part] * len(world.devices))[0]

    # Functions, because merge_call would take structures apart and collapse what is identical.
    def merged(strategy: tf.distribute.Strategy, parts: Any) -> Callable[[int], Any]:
        return combine([get() for get in strategy.experimental_local_results(parts)]).__getitem__

    result_of = tf.distribute.get_replica_context().merge_call(merged, (lambda: part,))
    result = result_of(world.rank - world.first_rank)
    return tf.nest.map_structure(lambda x: None if x is None else tf.identity(x), result)


def _agree(world: World, parts: Sequence[Part]) -> tuple[tf.Tensor, tf.Tensor]:
    """Checks that all replicas have one header, and gives their counts and the wire's order."""
    headers: Any = [_header(world, part) for part in parts]
    headers = (tf.stack if any(map(tf.is_tensor, headers)) else np.stack)(headers)
    workers = np.zeros(1, np.int64)
    if world.workers > 1:
        if not tf.executing_eagerly() and not tf.is_tensor(headers):
            _check(headers, world.first_rank)  # Or tracing would fail, with a poorer message.
        gathered = _wire.gather(world, tf.convert_to_tensor(headers))
        if tf.executing_eagerly():
            workers = gathered.numpy()[:, 0, -1]
            headers = gathered.numpy()[np.argsort(workers)].reshape(world.size, -1)
        else:
            workers = tf.ensure_shape(gathered[:, 0, -1], [world.workers])
            ordered = tf.gather(gathered, tf.math.invert_permutation(workers))
            headers = tf.reshape(ordered, [world.size, headers.shape[1]])

    if not tf.is_tensor(headers):
        _check(headers)
    elif world.size > 1:
        same = tf.reduce_all(headers[:, :_AGREED] == headers[:1, :_AGREED])
        checked = tf.cond(same, lambda: same, lambda: tf.numpy_function(_check, [headers], tf.bool))
        with tf.control_dependencies([checked]):
            headers = tf.identity(headers)
    return tf.convert_to_tensor(headers[:, _AGREED:-1]), tf.convert_to_tensor(workers)


def _header(world: World, part: Part) -> Any:
    """The label, a hash of it and of the sizes, the first sizes, the counts, and the worker."""
    text = np.frombuffer(part.label.encode().ljust(8 * _TEXT_WORDS)[: 8 * _TEXT_WORDS], np.int64)
    # NumPy is quicker than eager TensorFlow, and leaves a graph only a constant.
    known = not any(map(tf.is_symbolic_tensor, [*part.shapes, part.counts]))
    join: Any = np.concatenate if known else tf.concat
    as_int64: Any = functools.partial(np.array, dtype=np.int64) if known else _as_int64
    sizes = join([as_int64(shape) for shape in [*part.shapes, ()]], 0)
    weights = as_int64(np.arange(len(sizes)) if known else tf.range(tf.size(sizes))) + 2**20 + 7
    digest = (np.sum if known else tf.reduce_sum)((sizes + 1) * weights * weights)
    fields = (
        [*text, zlib.crc32(part.label.encode())],
        digest[None],
        join([sizes, as_int64([-1] * _SHOWN_SIZES)], 0)[:_SHOWN_SIZES],
        join([as_int64(part.counts), as_int64([0] * world.size)], 0)[: world.size],
        [world.worker],
    )
    header = join([as_int64(field) for field in fields], 0)
    return header if known else tf.ensure_shape(header, [_AGREED + world.size + 1])


def _as_int64(values: Any) -> tf.Tensor:
    return tf.cast(values if tf.is_tensor(values) else np.array(values, np.int64), tf.int64)


def _check(headers: np.ndarray, first_rank: int = 0) -> np.bool_:
    def describe(rank: int) -> str:
        label = headers[rank, :_TEXT_WORDS].tobytes().decode(errors="replace").strip()
        sizes = [int(size) for size in headers[rank, _TEXT_WORDS + 2 : _AGREED] if size >= 0]
        return f"rank {first_rank + rank} called {label} with the sizes {sizes}"

    for rank in range(1, len(headers)):
        if (headers[rank, :_AGREED] != headers[0, :_AGREED]).any():
            raise ValueError(
                f"Mismatched collective: {describe(0)}, and {describe(rank)}. Every replica "
                "must make the same calls in the same order, with the same shapes and types."
            )
    return np.True_
