"""What sort of weight a variable is, and which of its axes counts the channels."""

import enum
import re
from collections.abc import Callable

import tensorflow as tf
from keras import layers

from weightbook import distribute
from weightbook._compat import keras_layers
from weightbook._model.structure.walking import Weight

_DEPTHWISE = layers.DepthwiseConv1D, layers.DepthwiseConv2D
_TRANSPOSED = layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose


class Tier(enum.IntEnum):
    """How suitable a weight is for compression. Only kernels are selected by default."""

    KERNEL = 0
    SENSITIVE = 1  # A matrix with few values that matter much, such as a depthwise kernel.
    VECTOR = 2  # A bias, or the like.
    STATE = 3  # Not trained by gradients, such as a moving average.
    IMPOSSIBLE = 4  # Cannot be transformed, even on request.


# Gives a weight's tier and, unless it is a kernel, why it is left alone.
Classify = Callable[[Weight], tuple[Tier, str]]


def classify(weight: Weight) -> tuple[Tier, str]:
    """The weight's tier and, unless it is a kernel, why it is left alone by default."""
    variable, layer = weight.variable, weight.layer
    words = set(re.split(r"[\W_\d]+", weight.name.lower()))
    if layer.quantization_mode is not None:
        return Tier.IMPOSSIBLE, f"quantized by Keras ({layer.quantization_mode})"
    if not tf.as_dtype(variable.dtype).is_floating:
        return Tier.IMPOSSIBLE, "not floating-point"
    if isinstance(variable, distribute.StandIn):
        return Tier.IMPOSSIBLE, "a dynamic table: see cluster_table"
    if 0 in variable.shape:
        return Tier.IMPOSSIBLE, "empty"
    if isinstance(layer, layers.TFSMLayer):
        return Tier.IMPOSSIBLE, "read by a saved TensorFlow graph"
    for ancestor in weight.ancestors:
        if isinstance(ancestor, layers.SpectralNormalization) and variable is ancestor.kernel:
            return Tier.IMPOSSIBLE, "rewritten by SpectralNormalization"

    if keras_layers.is_state(layer, variable) and not _named_as_kernel(words):
        return Tier.STATE, "not a trained weight"
    if "norm" in type(layer).__name__.lower() and not _named_as_kernel(words):
        return Tier.VECTOR, "normalization"
    if words & {"bias", "biases"} and not _named_as_kernel(words):
        return Tier.VECTOR, "bias"
    is_vector = words & {"gamma", "beta", "alpha"} or sum(n > 1 for n in variable.shape) < 2
    # A kernel with one input or one output is still a kernel.
    if is_vector and not (_named_as_kernel(words) and len(variable.shape) > 1):
        return Tier.VECTOR, "not a kernel"
    if "lora" in words:
        return Tier.SENSITIVE, "LoRA adapter"
    if _is_depthwise(weight):
        return Tier.SENSITIVE, "depthwise kernel"
    if _may_derive_weights(layer):
        return Tier.SENSITIVE, "its layer may compute it from another when it is loaded"
    return Tier.KERNEL, ""


def _may_derive_weights(layer: layers.Layer) -> bool:
    """Whether loading may compute one matrix from another, and so undo a change to it.

    keras-hub's DINOv2 does that: it resizes its table of positions whenever it is loaded.
    """
    is_stock = type(layer).load_own_variables.__module__.startswith("keras.")
    shapes = (variable.shape for variable in keras_layers.own_variables(layer))
    return not is_stock and sum(sum(n > 1 for n in shape) > 1 for shape in shapes) > 1


def classify_listed(
    weight: Weight, is_listed: bool, has_list: bool, method: str
) -> tuple[Tier, str]:
    """`classify`, for a technique that lets a layer list its own kernels with `method`."""
    tier, reason = classify(weight)
    if tier is not Tier.IMPOSSIBLE and is_listed:
        return Tier.KERNEL, ""
    if tier is Tier.KERNEL and has_list:
        return Tier.SENSITIVE, f"not in {method}()"
    return tier, reason


def channel_axes(weight: Weight) -> tuple[int, ...] | None:
    """The axes that count the layer's outputs, or an embedding's rows. A vector has none."""
    layer, rank = weight.layer, len(weight.variable.shape)
    if rank < 2:
        return None
    if is_looked_up(weight):
        return (0,)
    if isinstance(layer, layers.EinsumDense) and weight.name == "kernel":
        return _einsum_output_axes(layer.equation) or (rank - 1,)
    if isinstance(layer, _TRANSPOSED) and weight.name == "kernel":
        return (rank - 2,)
    if _is_depthwise(weight) and rank > 2:
        return (rank - 2, rank - 1)
    return (rank - 1,)


def input_axis(weight: Weight) -> int:
    """The last axis that does not count channels. In a convolution, it counts the input's."""
    others = set(range(len(weight.variable.shape))) - set(channel_axes(weight) or ())
    return max(others, default=0)


def is_looked_up(weight: Weight) -> bool:
    """Whether the layer reads only some rows of this weight in a call."""
    return isinstance(weight.layer, layers.Embedding) and weight.name == "embeddings"


def _named_as_kernel(words: set[str]) -> bool:
    return bool(words & {"kernel", "embedding", "embeddings"})


def _is_depthwise(weight: Weight) -> bool:
    return isinstance(weight.layer, _DEPTHWISE) or "depthwise" in weight.name


def _einsum_output_axes(equation: str) -> tuple[int, ...]:
    """The kernel's axes that reach the output: the last consecutive ones, if there are gaps."""
    _, kernel, output = re.split(",|->", equation.replace(" ", ""))
    axes: list[int] = []
    for axis, letter in enumerate(kernel):
        if letter in output:
            axes = [*axes, axis] if axis - 1 in axes else [axis]
    return tuple(axes)
