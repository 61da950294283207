"""Finds the rotary embedding before an attention, and measures it, so that one op can do it."""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from weightbook.export._generator.attention import UnusualAttention, computed
from weightbook.export._lowering import products

_TOLERANCE = 2e-3


class Rotation(NamedTuple):
    """Value i of each half of a head is a pair, which turns by `position * frequencies[i]`."""

    frequencies: tuple[float, ...]
    factor: float


def before(
    y: tf.Tensor, sources: "Sources", length: int, size: int
) -> tuple[tf.Tensor, Rotation | None]:
    """The tensor that is rotated into `y`, which has heads of `size`; or else `y` and None."""
    x, start = sources.of(y), sources.start
    if x is None or size % 2 or x.shape.as_list()[:2] != y.shape.as_list()[:2]:
        return y, None
    count = y.shape[1] or 2

    def run(pairs: np.ndarray, position: int) -> np.ndarray:
        """On `[count, heads, size / 2]` complex numbers."""
        values = np.concatenate([pairs.real, pairs.imag], -1, dtype=np.float32)
        known: dict[str, Any] = {
            x.name: values.reshape(1, count, *x.shape[2:]),
            start.name: np.int32(position),
        }
        real, imaginary = np.split(computed(y, known, count).reshape(values.shape), 2, -1)
        return real.astype(np.float64) + 1j * imaginary

    last, shape = length - count, (count, y.shape[2:].num_elements() // size, size // 2)
    try:
        near, far = (run(np.ones(shape), position)[0, 0] for position in (1, last))
        # A late position gives the angle more precisely, but for its whole turns.
        rough, factor = np.angle(near), float(np.abs(near).mean())
        frequencies = rough + np.angle(far * np.exp(-1j * rough * last)) / last
        pairs = np.random.default_rng(0).standard_normal((*shape, 2)) @ [1, 1j]
        for position in 0, last // 3, last:
            angles = np.multiply.outer(position + np.arange(count), frequencies)[:, None]
            error = np.abs(run(pairs, position) - factor * pairs * np.exp(1j * angles))
            if not error.mean() < _TOLERANCE * factor:
                return y, None
    except (UnusualAttention, ValueError):
        return y, None
    return x, Rotation(tuple(frequencies.astype(np.float32).tolist()), factor)


class Sources:
    """Tells what the tensors among a step's `ops` are computed from."""

    def __init__(self, ops: list[tf.Operation], start: tf.Tensor) -> None:
        self.start, self._order = start, {op: i for i, op in enumerate(ops)}
        self._kinds = {start.name: {"position"}}
        for op in ops:
            is_fixed = op.type in ("Const", "Shape")
            kinds = set() if is_fixed else set().union(*map(self._kind, op.inputs))
            if op.inputs or is_fixed:
                self._kinds |= dict.fromkeys((y.name for y in op.outputs), kinds)

    def of(self, y: tf.Tensor) -> tf.Tensor | None:
        """The nearest tensor that gives `y`, with only constants and the position."""
        frontier, has_position = {y.name: y}, False
        while frontier and not (has_position and len(frontier) == 1):
            op = max((x.op for x in frontier.values()), key=lambda op: self._order.get(op, -1))
            if op.type in products.CONTRACTIONS:
                return None
            frontier = {name: x for name, x in frontier.items() if x.op is not op}
            frontier |= {x.name: x for x in op.inputs if "data" in self._kind(x)}
            has_position |= any(self._kind(x) == {"position"} for x in op.inputs)
        return next(iter(frontier.values()), None)

    def _kind(self, x: tf.Tensor) -> set[str]:
        return self._kinds.get(x.name, {"data"})
