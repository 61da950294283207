"""The patches of an image, laid out so that a convolution becomes a product with a matrix."""

import itertools
from typing import Any, NamedTuple

import tensorflow as tf


class Window(NamedTuple):
    """How a convolution goes over an image. Each pair is for the height and the width."""

    size: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    padding: str

    @property
    def reaches(self) -> list[int]:
        """From the first pixel that it reads to the last."""
        return [(n - 1) * step for n, step in zip(self.size, self.dilations, strict=True)]

    def attributes(self) -> dict[str, Any]:
        """For TensorFlow's ops."""
        steps = {"strides": [1, *self.strides, 1], "dilations": [1, *self.dilations, 1]}
        return {**steps, "padding": self.padding}


def extract(image: tf.Tensor, window: Window) -> tf.Tensor:
    """`[batch, height, width, values in a patch]`."""
    if window.padding == "SAME" and any(window.reaches):
        amounts = []
        for axis, stride, reach in zip((1, 2), window.strides, window.reaches, strict=True):
            size = 1 if stride == 1 else image.shape[axis] or tf.shape(image)[axis]
            total = (tf.maximum if tf.is_tensor(size) else max)(reach - (size - 1) % stride, 0)
            amounts.append([total // 2, total - total // 2])
        channels, image = image.shape[-1], tf.pad(image, [[0, 0], *amounts, [0, 0]])
        image.set_shape([None, None, None, channels])
    if {*window.size, *window.strides} == {1}:
        return image

    # One slice for each place in the window. Its end counts from the back, so any image will do.
    rows, columns = (
        [slice(start, start - reach or None, stride) for start in range(0, reach + 1, dilation)]
        for reach, stride, dilation in zip(
            window.reaches, window.strides, window.dilations, strict=True
        )
    )
    return tf.concat([image[:, r, c, :] for r, c in itertools.product(rows, columns)], 3)
