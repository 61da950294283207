"""Finds what a model takes for black and white, from the first thing that it computes."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook import _data

_BYTES = 0.0, 255.0
# These move or round pixels, and leave their range as it is.
_KEEPING_OPS = {
    *("Identity", "Cast", "EnsureShape", "Reshape", "ExpandDims", "Squeeze", "Transpose"),
    *("Slice", "StridedSlice", "Pad", "PadV2", "MirrorPad"),
    *("ReverseV2", "ConcatV2", "Pack", "Tile"),
    *("ResizeBilinear", "ResizeBicubic", "ResizeNearestNeighbor", "ScaleAndTranslate"),
    *("FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxArgs"),
}
_SHAPE_OPS = "Shape", "ShapeN", "Size", "Rank"
# Dividing by one of these brings bytes to between 0 and 1, or to a range that is twice as wide.
_DIVISORS = 127, 127.5, 128, 255, 256
# Subtracting a mean in this range centres bytes, and nothing smaller.
_MEANS = 30, 225


def of(model: keras.Model, spec: tf.TensorSpec) -> tuple[float, float] | None:
    """None if the model does not show it. `spec` is that of a batch of images."""
    if spec.dtype == tf.uint8:
        return _BYTES
    if getattr(getattr(model, "preprocessor", None), "image_converter", None) is not None:
        return _BYTES  # As all of keras-hub's do.

    def call(x: tf.Tensor) -> Any:
        if _data.has_preprocessor(model):
            x = keras.utils.unpack_x_y_sample_weight(model.preprocess_samples(x))[0]
        return model(x, training=False)

    # The graph has no cases for nested models, subclasses, or `x / 255` in place of a layer.
    with _data.explaining_bad_data(model, "images"):
        graph = tf.function(call, autograph=False).get_concrete_function(spec).graph
    verdicts = [_scales_bytes(op) for op in _first_ops(graph.inputs[0])]
    return _BYTES if verdicts and all(verdicts) else None


def _first_ops(pixels: tf.Tensor) -> Iterator[tf.Operation]:
    """Those that are the first to compute with the pixels."""
    waiting, seen = list(pixels.consumers()), set()
    while waiting:
        if (op := waiting.pop()) in seen or op.type in _SHAPE_OPS:
            continue
        seen.add(op)
        if op.type in _KEEPING_OPS:
            waiting += op.outputs[0].consumers()
        else:
            yield op


def _scales_bytes(op: tf.Operation) -> bool:
    constants = [value for value in map(tf.get_static_value, op.inputs) if value is not None]
    if len(constants) != 1 or op.type not in ("Mul", "RealDiv", "Sub", "AddV2", "BiasAdd"):
        return False
    values = np.ravel(constants[0]).astype(np.float64)
    if op.type in ("Mul", "RealDiv"):
        with np.errstate(divide="ignore"):
            divisors = 1 / values if op.type == "Mul" else values
        return bool(np.isclose(divisors[:, None], _DIVISORS, rtol=0.01).any(1).all())
    mean = values.mean() if op.type == "Sub" else -values.mean()
    return bool(_MEANS[0] <= mean <= _MEANS[1])
