"""Tells whether a user's inputs have yet to go through a keras-hub task's preprocessor."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

# Pixels go up to 255, and what a preprocessor scales them to stays far below this.
_MAX_SCALED_PIXEL = 16
# Resizing can overshoot black and white, by at most this share of the way between them.
_OVERSHOOT = 0.25


def has_preprocessor(model: keras.Layer) -> bool:
    """A keras-hub task runs its preprocessor in `predict`, and not when it is called."""
    return getattr(model, "preprocessor", None) is not None and hasattr(model, "preprocess_samples")


def is_text(array: Any) -> bool:
    return isinstance(array, np.ndarray) and array.dtype.kind in "OSU"


def is_raw(model: keras.Layer, x: Any) -> bool:
    """They have, unless they can only be what it returns. A second pass would ruin those."""
    if not has_preprocessor(model):
        return False
    preprocessor, arrays = model.preprocessor, keras.tree.flatten(x)
    lookups = keras.layers.TextVectorization, keras.layers.StringLookup
    if getattr(preprocessor, "tokenizer", None) is not None or isinstance(preprocessor, lookups):
        return any(is_text(array) or tf.as_dtype(array.dtype) == tf.string for array in arrays)
    is_dense = len(arrays) == 1 and isinstance(arrays[0], np.ndarray | tf.Tensor)
    if is_dense and (images := np.asarray(arrays[0])).ndim == 4 and images.dtype.kind == "f":
        return not _are_scaled(model, images)
    return True


def _are_scaled(model: keras.Layer, images: np.ndarray) -> bool:
    """Whether the values are no pixels, but lie between those that black and white become."""
    ends = np.zeros((2, *images.shape[1:]), np.float32)
    ends[1] = 255
    scaled = keras.utils.unpack_x_y_sample_weight(model.preprocess_samples(tf.constant(ends)))[0]
    if not isinstance(scaled, np.ndarray | tf.Tensor):
        return False
    black, white, lowest = float(np.min(scaled)), float(np.max(scaled)), images.min()
    slack = _OVERSHOOT * (white - black)
    if not black - slack <= lowest <= images.max() <= white + slack:
        return False
    return bool(lowest < 0 if black < 0 else white < _MAX_SCALED_PIXEL and (images % 1).any())
