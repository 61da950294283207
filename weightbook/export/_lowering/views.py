"""Follows a weight through the ops that only rearrange it, or take a part of it."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from weightbook import _codebooks
from weightbook._codebooks import Codebook, Content
from weightbook.export._lowering.evaluator import Deferred, Evaluator, Rule, compute, constant
from weightbook.export._runtime import matrices
from weightbook.export._runtime.matrices import Matrix

Move = Callable[[np.ndarray], np.ndarray]


@dataclasses.dataclass(frozen=True, eq=False)
class View(Deferred):
    """A weight after some moves. They work on any array of its shape, such as its indices."""

    key: str | None
    content: Content
    shape: tuple[int, ...]
    moves: tuple[Move, ...] = ()

    is_shareable = True

    @classmethod
    def of(cls, value: Any) -> "View | None":
        """A constant is a weight too, which has no key."""
        if isinstance(value, np.ndarray) and value.dtype == np.float32 and value.size:
            return cls(None, value, value.shape)
        return value if isinstance(value, View) else None

    def constant(self) -> np.ndarray | None:
        return None if isinstance(self.content, Codebook) else self.values()

    def values(self) -> np.ndarray:
        return self._moved(_codebooks.dense(self.content))

    def matrix(self, channels: Sequence[int], columns: Sequence[int]) -> Matrix | None:
        """With these axes as rows and columns, unless that would mix the codebook's channels."""
        count = math.prod(self.shape[axis] for axis in channels)

        def arrange(array: np.ndarray) -> np.ndarray:
            return self._moved(array).transpose([*channels, *columns]).reshape(count, -1)

        content = matrices.rearranged(self.content, arrange)
        return None if content is None else Matrix(self.key, content)

    def tensor(self, evaluator: Evaluator) -> tf.Tensor:
        if (values := self.constant()) is not None:
            return evaluator.tensor(values)
        # Which of the axes now count the channels. Leading ones come first, as they need no op.
        axes = range(len(self.shape))
        for channels in (axes[i:j] for i in axes for j in range(i + 1, len(axes) + 1)):
            order = [*channels, *(axis for axis in axes if axis not in channels)]
            matrix = self.matrix(channels, order[len(channels) :])
            # As one row, a grid would need a scale for each value.
            if matrix and not (matrix.grid and matrix.grid.column_factors and matrix.shape[0] == 1):
                y = tf.reshape(evaluator.values_of(matrix), [self.shape[axis] for axis in order])
                return y if order == sorted(order) else tf.transpose(y, np.argsort(order).tolist())
        matrix = Matrix(self.key, self.values().reshape(1, -1))
        return tf.reshape(evaluator.values_of(matrix), self.shape)

    def _moved(self, array: np.ndarray) -> np.ndarray:
        return functools.reduce(lambda moved, move: move(moved), self.moves, array)


def _move(evaluator: Evaluator, op: tf.Operation, inputs: list[Any]) -> list[View] | None:
    at = int(op.type == "Split")  # It has its axis first.
    view, others = inputs[at], [constant(x) for x in inputs[:at] + inputs[at + 1 :]]
    if not isinstance(view, View) or any(x is None for x in others):
        return None

    def move(output: int, array: np.ndarray) -> np.ndarray:
        # NumPy does the usual ones without a copy.
        if op.type == "Transpose":
            return array.transpose(others[0])
        if op.type in _RESHAPES and op.outputs[0].shape.is_fully_defined():
            return array.reshape(op.outputs[0].shape)
        return compute(op, [*others[:at], array, *others[at:]])[output]  # type: ignore[list-item]

    moves = [functools.partial(move, output) for output in range(len(op.outputs))]
    probe = np.broadcast_to(np.uint8(0), view.shape)
    return [dataclasses.replace(view, shape=m(probe).shape, moves=(*view.moves, m)) for m in moves]


_RESHAPES = "Reshape", "ExpandDims", "Squeeze"
_PARTS = "StridedSlice", "Slice", "Split", "SplitV", "Unpack", "GatherV2"
RULES: dict[str, Rule] = dict.fromkeys(["Transpose", *_RESHAPES, *_PARTS], _move)
