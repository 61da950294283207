"""What sort of weight a variable is, and so whether it is changed by default."""

import enum
import re
from collections.abc import Callable

import tensorflow as tf
from keras import layers

from weightbook._compat import keras_layers
from weightbook._model.weight import Weight
from weightbook.distribute._cluster.external_state import StandIn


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
    if isinstance(variable, StandIn):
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
    if weight.is_depthwise:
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


def _named_as_kernel(words: set[str]) -> bool:
    return bool(words & {"kernel", "embedding", "embeddings"})
