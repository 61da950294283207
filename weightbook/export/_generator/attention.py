"""Finds each attention in a traced step, and measures what it computes.

Its place shows in the graph: two writes to the cache, and the two products that read them. What
lies between those differs from model to model. So it is run on chosen numbers, which give its
scale, cap and window, and then on random ones, which show whether those tell the whole.
"""

import collections
import dataclasses
import math
from collections.abc import Container, Iterator
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from weightbook.export._lowering import evaluator, products, stand_ins

# A cap changes so small a score by less than rounding does, and so large a one by most of it.
_SMALL, _LARGE = 2.0**-8, 2.0**20
# A score below this is masked.
_MASKED = -1e3
_TOLERANCE = 1e-3
_MOVES = "Transpose", "Reshape", "ExpandDims", "Squeeze", "Identity"


class UnusualAttention(Exception):
    """The text says what the attention does that the runtimes' does not."""


@dataclasses.dataclass(frozen=True)
class Attention:
    """Causal attention, in which consecutive heads may share their keys and values.

    Attributes:
        size: The numbers in one head's query, key or value.
        cap: If not 0, each score becomes `cap * tanh(score / cap)`.
        window: If not 0, a token sees only so many, itself included.
    """

    heads: int
    shared_heads: int
    size: int
    scale: float
    cap: float = 0
    window: int = 0

    def attend(
        self, queries: tf.Tensor, keys: tf.Tensor, values: tf.Tensor, start: int
    ) -> tf.Tensor:
        """From `[1, tokens, heads, size]`, and two caches `[1, shared_heads, length, size]`."""
        count, length, group = queries.shape[1], keys.shape[2], self.heads // self.shared_heads
        queries = tf.transpose(queries * self.scale, [0, 2, 1, 3])
        queries = tf.reshape(queries, [1, self.shared_heads, group * count, self.size])
        scores = tf.matmul(queries, keys, transpose_b=True)
        if self.cap:
            scores = tf.tanh(scores * (1 / self.cap)) * self.cap
        ages = start + tf.tile(tf.range(count), [group])[:, None] - tf.range(length)
        is_seen = (ages >= 0) & (ages < self.window) if self.window else ages >= 0
        shares = tf.nn.softmax(scores + (tf.cast(is_seen, tf.float32) - 1) * 1e30)
        results = tf.reshape(tf.matmul(shares, values), [1, self.heads, count, self.size])
        return tf.transpose(results, [0, 2, 1, 3])


class Site(NamedTuple):
    """The tensors of one attention. All but `scores` start with the axes `[1, tokens]`.

    Attributes:
        keys, values: The two caches, once the step has written to them.
        scores: What the softmax reads.
    """

    queries: tf.Tensor
    keys: tf.Tensor
    values: tf.Tensor
    scores: tf.Tensor
    result: tf.Tensor

    @property
    def written(self) -> tuple[tf.Tensor, tf.Tensor]:
        """The step's own keys and values."""
        return self.keys.op.inputs[1], self.values.op.inputs[1]


def sites(ops: list[tf.Operation]) -> list[Site]:
    """Those among the ops of one step, in order."""
    order = {op: i for i, op in enumerate(ops)}
    caches = [op.outputs[0] for op in ops if op.type == "XlaDynamicUpdateSlice"]
    if not caches or len(caches) % 2 or any(cache.shape.rank != 4 for cache in caches):
        raise UnusualAttention("its cache holds more than the keys and values of each token")
    reads = [(_next(cache, products.CONTRACTIONS), cache) for cache in caches]
    reads.sort(key=lambda read: order[read[0][0]])
    found = []
    for ((first, read), keys), ((second, _), values) in zip(reads[::2], reads[1::2], strict=True):
        count = keys.op.inputs[1].shape[1]
        queries = _by_token(_moves_before(first.inputs[first.inputs[0] is read]), count)
        result = _by_token(_moves_after(second.outputs[0]), count)
        found.append(Site(queries, keys, values, _next(first.outputs[0], ["Softmax"])[1], result))
    return found


def measure(site: Site, start: tf.Tensor) -> Attention:
    """`start` is the position of the step's first token."""
    _, length, shared_heads, size = site.keys.shape
    count, tail = site.queries.shape[1] or 2, site.queries.shape[2:]
    if site.values.shape != site.keys.shape or math.prod(tail) % (shared_heads * size):
        raise UnusualAttention("its queries, keys and values differ in size")

    def run(wanted: tf.Tensor, position: int, *arrays: np.ndarray) -> np.ndarray:
        given = {x.name: array for x, array in zip(site, arrays, strict=False)}
        return computed(wanted, given | {start.name: np.array(position, np.int32)}, count)

    def last_scores(key: float) -> np.ndarray:
        queries = np.zeros([1, count, *tail], np.float32)
        queries.flat[::size] = 1
        keys = np.full(site.keys.shape, key, np.float32)
        return run(site.scores, length - count, queries, keys).reshape(-1, length)[-1]

    small, large = last_scores(_SMALL), float(last_scores(_LARGE)[-1])
    scale, seen = float(small[-1]) / _SMALL, int((small > _MASKED).sum())
    cap = large if large < scale * _LARGE / 2 else 0
    heads = math.prod(tail) // size
    attention = Attention(heads, shared_heads, size, scale, cap, seen if seen < length else 0)

    random = np.random.default_rng(0)
    for position in (length - count) // 3, length - count:
        queries, *caches = (
            random.standard_normal(shape, np.float32)
            for shape in ([1, count, *tail], site.keys.shape, site.values.shape)
        )
        actual = run(site.result, position, queries, *caches)
        with tf.init_scope(), tf.device("CPU:0"):
            queries = queries.reshape(1, count, heads, size)
            keys, values = (tf.constant(cache.swapaxes(1, 2)) for cache in caches)
            expected = attention.attend(tf.constant(queries), keys, values, position).numpy()
        if not np.allclose(actual.ravel(), expected.ravel(), atol=_TOLERANCE):
            raise UnusualAttention("its attention has a bias or a mask of its own")
    return attention


def _moves_before(x: tf.Tensor) -> list[tf.Tensor]:
    """The tensor, and those that hold the same values in another shape or order."""
    return [x, *(_moves_before(x.op.inputs[0]) if x.op.type in _MOVES else ())]


def _moves_after(x: tf.Tensor) -> list[tf.Tensor]:
    readers = [op for op in x.consumers() if op.type != "Shape"]
    is_moved = len(readers) == 1 and readers[0].type in _MOVES
    return [x, *(_moves_after(readers[0].outputs[0]) if is_moved else ())]


def _by_token(tensors: list[tf.Tensor], count: int | None) -> tf.Tensor:
    """The last of the shape `[1, count, ...]`. A product has its own order of the axes."""
    for x in reversed(tensors):
        if x.shape.rank and x.shape.as_list()[:2] == [1, count] and x.shape[2:].is_fully_defined():
            return x
    raise UnusualAttention("its attention does not keep the tokens on the second axis")


def _next(tensor: tf.Tensor, types: Container[str]) -> tuple[tf.Operation, tf.Tensor]:
    """The nearest op of these types that the values reach, and its input that has them."""
    for op, x in _readers(tensor):
        if op.type in types:
            return op, x
    raise UnusualAttention("its cache is not read by attention with a softmax")


def _readers(tensor: tf.Tensor) -> Iterator[tuple[tf.Operation, tf.Tensor]]:
    waiting, seen = collections.deque([tensor]), set()
    while waiting:
        for op in (x := waiting.popleft()).consumers():
            if op not in seen and op.type != "Shape":
                seen.add(op)
                waiting.extend(op.outputs)
                yield op, x


def computed(tensor: tf.Tensor, known: dict[str, np.ndarray], count: int) -> np.ndarray:
    """Runs the ops that lead from the `known` tensors to this one. `count` is any open size."""
    if tensor.name not in known:
        op = tensor.op
        if op.type == "Const":
            results = [tf.make_ndarray(op.get_attr("value"))]
        elif op.type == "Shape" and op.inputs[0].shape.as_list().count(None) <= 1:
            results = [np.array([n or count for n in op.inputs[0].shape], tensor.dtype.name)]
        elif not op.inputs or op.op_def.is_stateful or stand_ins.number_in_trace(op) is not None:
            raise UnusualAttention("its attention reads more than queries, keys and values")
        else:
            results = evaluator.compute(op, [computed(x, known, count) for x in op.inputs])
        known.update(zip((y.name for y in op.outputs), results, strict=True))
    return known[tensor.name]
