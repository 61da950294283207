"""One weight of a model: its place there, its values, and which axes count its channels."""

import dataclasses
import math
import re
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

_DEPTHWISE = layers.DepthwiseConv1D, layers.DepthwiseConv2D
_TRANSPOSED = layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose


@dataclasses.dataclass(frozen=True, eq=False)
class Weight:
    """A variable, and the layers from the root down to the one that holds it."""

    key: str
    variable: keras.Variable
    ancestors: tuple[keras.Layer, ...]

    @property
    def layer(self) -> keras.Layer:
        return self.ancestors[-1]

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.variable.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def transform(self) -> Any:
        """The last of the transforms that a wrapper has put on the variable, or None."""
        return getattr(self.variable, "source", None)

    @property
    def latent(self) -> Any:
        """The TensorFlow variable that holds its own values, before any transform."""
        return self.variable.latent if self.transform else self.variable.value

    def values(self) -> np.ndarray:
        """Replica 0's latent values. On a CPU this is a read-only view, and not a copy."""
        return np.asarray(tf.convert_to_tensor(self.latent))

    @property
    def is_looked_up(self) -> bool:
        """Whether the layer reads only some of its rows in a call."""
        return isinstance(self.layer, layers.Embedding) and self.name == "embeddings"

    @property
    def is_depthwise(self) -> bool:
        return isinstance(self.layer, _DEPTHWISE) or "depthwise" in self.name

    @property
    def channel_axes(self) -> tuple[int, ...] | None:
        """The axes that count the layer's outputs, or an embedding's rows. A vector has none."""
        layer, rank = self.layer, len(self.shape)
        if rank < 2:
            return None
        if self.is_looked_up:
            return (0,)
        if isinstance(layer, layers.EinsumDense) and self.name == "kernel":
            return _einsum_output_axes(layer.equation) or (rank - 1,)
        if isinstance(layer, _TRANSPOSED) and self.name == "kernel":
            return (rank - 2,)
        if self.is_depthwise and rank > 2:
            return (rank - 2, rank - 1)
        return (rank - 1,)

    @property
    def input_axis(self) -> int:
        """The last axis that does not count channels. In a convolution, it counts the input's."""
        return max(set(range(len(self.shape))) - set(self.channel_axes or ()), default=0)


def _einsum_output_axes(equation: str) -> tuple[int, ...]:
    """The kernel's axes that reach the output: the last consecutive ones, if there are gaps."""
    _, kernel, output = re.split(",|->", equation.replace(" ", ""))
    axes: list[int] = []
    for axis, letter in enumerate(kernel):
        if letter in output:
            axes = [*axes, axis] if axis - 1 in axes else [axis]
    return tuple(axes)
