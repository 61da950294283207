"""Brings all replicas together for one collective, and checks that they made the same call.

A worker's own replicas come together in `merge_call`. The workers then exchange a short header that
describes each replica's call. Without that check, a wrong shape would fail inside TensorFlow's op
on some workers, leave the others waiting, and make every later collective fail.
"""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from weightbook.distribute._cluster import steps
from weightbook.distribute._cluster.world import World
from weightbook.distribute._collectives import collective_ops

# A header is a vector of int64. Its length may not depend on the call, so it holds:
#   the start of the label | a hash of the label | a hash of all sizes | the first sizes |
#   one count for each rank | the worker's number
# The hashes find any mismatch. The start of the label and the first sizes are for the message.
_LABEL_WORDS, _SHOWN_SIZES = 12, 8
_SIZES_START = _LABEL_WORDS + 2
_COUNTS_START = _SIZES_START + _SHOWN_SIZES
# Each size is hashed with the factor (its position + this)², so that [2, 3] differs from [3, 2].
_HASH_OFFSET = 2**20 + 7


class _MismatchError(tf.errors.FailedPreconditionError, ValueError):
    """The replicas did not make the same call. Code written for Horovod catches the first type."""


@dataclasses.dataclass(eq=False)
class Request:
    """One replica's call of a collective.

    Attributes:
        label: Names the collective, its options and its types. It must be equal on all replicas.
        shapes: Lists or vectors of sizes, which must be equal on all replicas.
        payload: Anything. It is handed to the function that carries out the collective.
        counts: Up to `world.size` integers that may differ, and that every replica is told.
    """

    label: str
    shapes: Sequence[Any]
    payload: Any
    counts: Any = ()


@dataclasses.dataclass(frozen=True)
class Rendezvous:
    """What a worker knows once all replicas have made the same call.

    Attributes:
        payloads: The payload of each of this worker's replicas.
        counts: A row for each rank, with its request's counts and then zeros.
        workers: The workers' numbers, in the order in which TensorFlow's ops stack their tensors.
    """

    payloads: list[Any]
    counts: tf.Tensor
    workers: tf.Tensor

    def slots(self) -> tf.Tensor:
        """For each worker, the index of its tensor in what TensorFlow's ops stack."""
        return tf.math.invert_permutation(self.workers)


def shape_of(tensor: tf.Tensor) -> Any:
    """A list if the shape is known while tracing, and otherwise a tensor."""
    return tensor.shape.as_list() if tensor.shape.is_fully_defined() else tf.shape(tensor, tf.int64)


def run(world: World, request: Request, carry_out: Callable[[Rendezvous], Sequence[Any]]) -> Any:
    """Checks that all replicas made this request, and then calls `carry_out` once on each worker.

    `carry_out` returns a result for each of the worker's replicas, and each gets its own.
    """

    def checked(requests: Sequence[Request]) -> Sequence[Any]:
        with tf.device(world.host):  # A GPU would have to wait for the host's check.
            counts, workers = _exchange_headers(world, requests)
        with tf.device(world.devices[0] or None), tf.control_dependencies([counts]):
            return carry_out(Rendezvous([each.payload for each in requests], counts, workers))

    result = on_worker(world, request, checked)
    return steps.as_received(result) if world.size == 1 else result


def on_worker(world: World, value: Any, function: Callable[[list[Any]], Sequence[Any]]) -> Any:
    """Calls `function` once, with the `value` of each of this worker's replicas.

    It returns a result for each of them, and each gets its own. Outside `strategy.run`, the one
    value stands for every replica of the worker.
    """
    if len(world.devices) == 1 or not world.in_replica:
        return function([value] * len(world.devices))[0]

    # The values and results are hidden in functions, because merge_call would take nested
    # structures apart, and merge the parts that are identical on all replicas.
    def merged(strategy: tf.distribute.Strategy, getters: Any) -> Callable[[int], Any]:
        return function([get() for get in strategy.experimental_local_results(getters)]).__getitem__

    result_of = tf.distribute.get_replica_context().merge_call(merged, (lambda: value,))
    result = result_of(world.rank - world.first_rank)
    return tf.nest.map_structure(lambda x: None if x is None else tf.identity(x), result)


def _exchange_headers(world: World, requests: Sequence[Request]) -> tuple[tf.Tensor, tf.Tensor]:
    """Checks the headers of all replicas, and returns `counts` and `workers` for a `Rendezvous`."""
    headers: Any = [_header(world, request) for request in requests]
    headers = (tf.stack if any(map(tf.is_tensor, headers)) else np.stack)(headers)
    workers = np.zeros(1, np.int64)
    if world.workers > 1:
        if not tf.executing_eagerly() and not tf.is_tensor(headers):
            # A mismatch within this worker would otherwise break tracing, with a poorer message.
            _check_equal(headers, world.first_rank)
        gathered = collective_ops.gather(world, tf.convert_to_tensor(headers))
        if tf.executing_eagerly():
            workers = gathered.numpy()[:, 0, -1]
            headers = gathered.numpy()[np.argsort(workers)].reshape(world.size, -1)
        else:
            workers = tf.ensure_shape(gathered[:, 0, -1], [world.workers])
            by_rank = tf.gather(gathered, tf.math.invert_permutation(workers))
            headers = tf.reshape(by_rank, [world.size, headers.shape[1]])

    if not tf.is_tensor(headers):
        _check_equal(headers)
    elif world.size > 1:
        # The graph calls into Python only to raise the error.
        same = tf.reduce_all(headers[:, :_COUNTS_START] == headers[:1, :_COUNTS_START])
        checked = tf.cond(
            same, lambda: same, lambda: tf.numpy_function(_check_equal, [headers], tf.bool)
        )
        with tf.control_dependencies([checked]):
            headers = tf.identity(headers)
    return tf.convert_to_tensor(headers[:, _COUNTS_START:-1]), tf.convert_to_tensor(workers)


def _header(world: World, request: Request) -> Any:
    """A NumPy array if all sizes and counts are known now, and otherwise a tensor."""
    # NumPy is quicker than eager TensorFlow, and adds only one constant to a graph.
    known = not any(map(tf.is_symbolic_tensor, [*request.shapes, request.counts]))
    join: Any = np.concatenate if known else tf.concat
    as_int64: Any = functools.partial(np.array, dtype=np.int64) if known else _as_int64_tensor

    label = request.label.encode()
    sizes = join([as_int64(shape) for shape in [*request.shapes, ()]], 0)
    factors = as_int64(np.arange(len(sizes)) if known else tf.range(tf.size(sizes))) + _HASH_OFFSET
    sizes_hash = (np.sum if known else tf.reduce_sum)((sizes + 1) * factors * factors)
    fields = (
        [*np.frombuffer(label.ljust(8 * _LABEL_WORDS), np.int64, _LABEL_WORDS), zlib.crc32(label)],
        sizes_hash[None],
        join([sizes, as_int64([-1] * _SHOWN_SIZES)], 0)[:_SHOWN_SIZES],
        join([as_int64(request.counts), as_int64([0] * world.size)], 0)[: world.size],
        [world.worker],
    )
    header = join([as_int64(field) for field in fields], 0)
    return header if known else tf.ensure_shape(header, [_COUNTS_START + world.size + 1])


def _as_int64_tensor(values: Any) -> tf.Tensor:
    return tf.cast(values if tf.is_tensor(values) else np.array(values, np.int64), tf.int64)


def _check_equal(headers: np.ndarray, first_rank: int = 0) -> np.bool_:
    def describe(row: int) -> str:
        label = headers[row, :_LABEL_WORDS].tobytes().decode(errors="replace").strip()
        sizes = [int(size) for size in headers[row, _SIZES_START:_COUNTS_START] if size >= 0]
        return f"rank {first_rank + row} called {label} with the sizes {sizes}"

    for row in range(1, len(headers)):
        if (headers[row, :_COUNTS_START] != headers[0, :_COUNTS_START]).any():
            problem = (
                f"Mismatched collective: {describe(0)}, and {describe(row)}. Every replica "
                "must make the same calls in the same order, with the same shapes and types."
            )
            raise _MismatchError(None, None, problem)
    return np.True_  # tf.numpy_function needs a result.
