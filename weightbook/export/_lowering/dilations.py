"""Puts a dilated convolution back together.

TensorFlow writes it as a plain one between two ops that shuffle the image. A converter recognizes
that only for some sizes of image, and neither a bias nor an integer kernel reaches across it.
"""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from weightbook.export._lowering import convolutions
from weightbook.export._lowering.evaluator import Deferred, Evaluator, Rule, constant

# A convolution of one dimension has these around it.
_RESHAPES = "ExpandDims", "Squeeze"


@dataclasses.dataclass(frozen=True, eq=False)
class _Shuffled(Deferred):
    """The ops since a SpaceToBatchND, each with its inputs. Each reads the one before it."""

    steps: tuple[tuple[tf.Operation, list[Any]], ...]

    def tensor(self, evaluator: Evaluator) -> tf.Tensor:
        y = self.steps[0][1][0]
        for op, inputs in self.steps:
            (y,) = evaluator.emit(op, [y, *inputs[1:]])
            y.set_shape(op.outputs[0].shape)
        return y


def _follow(evaluator: Evaluator, op: tf.Operation, inputs: list[Any]) -> list[Any] | None:
    if op.type == "SpaceToBatchND":
        return [_Shuffled(((op, inputs),))]
    if isinstance(inputs[0], _Shuffled):
        return [_Shuffled((*inputs[0].steps, (op, inputs)))]
    return None


def _rejoin(evaluator: Evaluator, op: tf.Operation, inputs: list[Any]) -> list[Any] | None:
    if not isinstance(shuffled := inputs[0], _Shuffled):
        return None
    (_, (image, block, padded)), *steps = shuffled.steps
    is_line = [each.type for each, _ in steps[::2]] == list(_RESHAPES) and len(steps) == 3
    if not (is_line or len(steps) == 1) or steps[is_line][0].type not in convolutions.TYPES:
        return None
    conv, (_, weight) = steps[is_line]
    window, block, last = convolutions.window_of(conv), constant(block), constant(inputs[1])
    if not window or block is None or last is None or not np.array_equal(block, last):
        return None
    if len(block) != 2 - is_line or window[1:] != ((1, 1), (1, 1), "VALID"):
        return None
    if is_line and constant(steps[0][1][1]) not in (1, -3):
        return None
    window = window._replace(dilations=(*[1] * is_line, *block.tolist()))
    if not (padding := _padding(_known(padded), _known(inputs[2]), window.reaches[is_line:])):
        return None
    image = evaluator.tensor(image)[:, None] if is_line else image
    window = window._replace(padding=padding)
    product = convolutions.convolve(evaluator, conv, image, weight, window)
    if product and is_line:
        product = dataclasses.replace(product, reshapes=(lambda y: tf.squeeze(y, 1),))
    return [product] if product else None


def _padding(
    padded: np.ndarray | None, cropped: np.ndarray | None, reaches: list[int]
) -> str | None:
    """Both ops also pad and crop at the ends, by amounts that may depend on the image's size."""
    if padded is None or cropped is None or None in (*padded[:, 0], *cropped[:, 0]):
        return None
    halves = [[reach // 2, reach - reach // 2] for reach in reaches]
    if None not in (*padded.flat, *cropped.flat):
        amounts = (padded - cropped).tolist()
        return "SAME" if amounts == halves else None if np.any(amounts) else "VALID"
    starts = (padded[:, 0] - cropped[:, 0]).tolist()
    if max(reaches) == 1:  # Both paddings start with none.
        return None
    return "SAME" if starts == [half for half, _ in halves] else None if any(starts) else "VALID"


def _known(amounts: Any) -> np.ndarray | None:
    """`[axes, 2]`, with None for each that is known only when the file runs."""
    found = tf.get_static_value(amounts, partial=True)
    return found if found is not None and found.ndim == 2 else None


RULES: dict[str, Rule] = {
    **dict.fromkeys(["SpaceToBatchND", *_RESHAPES, *convolutions.TYPES], _follow),
    "BatchToSpaceND": _rejoin,
}
