"""Makes more calibration inputs from a few photographs, by cropping, turning and tinting them."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

# A smaller image is a thumbnail, which a crop would only blur.
_MIN_SIDE = 64
# A crop keeps at least about this share of each side.
_LEAST_SHARE = 0.35
_GREY_SHARE = 0.25


def are_in(batch: Any) -> bool:
    """Whether a batch is one tensor of colour images. Another input might describe their parts."""
    first, *others = keras.tree.flatten(batch)
    if others or not isinstance(first, tf.Tensor) or first.shape.rank != 4:
        return False
    is_pixels = first.dtype.is_floating or first.dtype == tf.uint8
    return is_pixels and first.shape[3] == 3 and min(first.shape[1:3]) >= _MIN_SIDE


def varied(batch: Any, seed: int) -> Any:
    """Other images of the same size and type, whose pixels stay within the range of these."""
    (images,), rng = keras.tree.flatten(batch), np.random.default_rng(seed)
    pixels = np.asarray(images, np.float32)
    changed = _tinted(_turned(_cropped(pixels, rng), rng), rng)
    changed = changed.clip(pixels.min((0, 1, 2)), pixels.max((0, 1, 2)))
    return keras.tree.pack_sequence_as(batch, [tf.cast(changed, images.dtype)])


def _cropped(images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Half of them are mirrored too."""
    count = len(images)
    sides = rng.uniform(_LEAST_SHARE, 1, (count, 1)) * rng.uniform(0.8, 1, (count, 2))
    corners = rng.uniform(0, 1 - sides)
    boxes = np.hstack([corners, corners + sides], dtype=np.float32)
    boxes = np.where(rng.random((count, 1)) < 0.5, boxes, boxes[:, [0, 3, 2, 1]])
    return tf.image.crop_and_resize(images, boxes, tf.range(count), images.shape[1:3]).numpy()


def _turned(images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    step = 1 if images.shape[1] == images.shape[2] else 2
    return np.stack([np.rot90(image, step * int(rng.integers(4))) for image in images])


def _tinted(images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """With another contrast, mix of colours and brightness, or else in grey."""
    count, means = len(images), images.mean((1, 2), keepdims=True)
    mixing = np.eye(3) * rng.uniform(0.4, 1.5, (count, 1, 1, 1))
    mixing = (mixing + rng.normal(0, 0.35, mixing.shape)).astype(np.float32)
    shifts = rng.standard_normal(means.shape, np.float32) * (0.4 * images.std((0, 1, 2)))
    is_grey = rng.random((count, 1, 1, 1)) < _GREY_SHARE
    return np.where(
        is_grey, images.mean(3, keepdims=True), (images - means) @ mixing + means + shifts
    )
