"""Policies, which limit pruning to what a runtime can make use of."""

import abc
from typing import Any

import keras
from keras import activations, layers

from weightbook import _model
from weightbook._compat import keras_layers

# What XNNPACK can run between the first convolution and the pooling, whatever its settings.
_ALWAYS_SUPPORTED = (
    *(layers.Add, layers.Subtract, layers.Multiply, layers.ZeroPadding2D, layers.Dropout),
    *(layers.ReLU, layers.LeakyReLU, layers.ELU, layers.Identity, layers.InputLayer),
)
_OPERATIONS = "Add", "Subtract", "Multiply", "Relu", "Relu6", "Sigmoid", "HardSilu"
_ACTIVATIONS = (
    *(activations.linear, activations.relu, activations.relu6, activations.leaky_relu),
    *(activations.elu, activations.sigmoid, activations.hard_silu),
)


class PruningPolicy(abc.ABC):
    """The base of a policy.

    >>> class WideOnly(wb.pruning.PruningPolicy):
    ...     def allow_pruning(self, layer):
    ...         return layer.units > 8
    ...     def ensure_model_supports_pruning(self, model):
    ...         pass
    >>> list(wb.pruning.sparsity(wb.pruning.prune_low_magnitude(model, pruning_policy=WideOnly())))
    ['hidden/kernel']
    """

    @abc.abstractmethod
    def allow_pruning(self, layer: keras.Layer) -> bool:
        """Returns whether to prune the kernels that this layer holds."""

    @abc.abstractmethod
    def ensure_model_supports_pruning(self, model: keras.Model) -> None:
        """Raises ValueError if the policy does not suit the model."""


class PruneForLatencyOnXNNPack(PruningPolicy):
    """Prunes only 1x1 convolutions, in a model that XNNPACK's sparse kernels can run.

    >>> layers = keras.layers
    >>> start = [keras.Input((16, 16, 3)), layers.ZeroPadding2D(1), layers.Conv2D(8, 3, strides=2)]
    >>> end = [layers.Conv2D(8, 1, name="pointwise"), layers.GlobalAveragePooling2D(keepdims=True)]
    >>> policy = wb.pruning.PruneForLatencyOnXNNPack()
    >>> model = keras.Sequential(start + end)
    >>> pruned = wb.pruning.prune_low_magnitude(model, pruning_policy=policy)
    >>> list(wb.pruning.sparsity(pruned))
    ['pointwise/kernel']

    Such a model starts with a padding of 1 and a 3x3 convolution of stride 2 over three channels.
    Up to a global average pooling, it then has only 1x1 and depthwise convolutions, and
    elementwise layers.
    """

    def allow_pruning(self, layer: keras.Layer) -> bool:
        """Returns whether the layer is a 1x1 convolution."""
        return isinstance(layer, layers.Conv2D) and layer.kernel_size == (1, 1)

    def ensure_model_supports_pruning(self, model: keras.Model) -> None:
        """Raises ValueError for the first layer that the sparse kernels cannot run."""
        if not (_model.is_graph(model) and model.built):
            raise ValueError(
                f"For XNNPACK, {model.name} must be a built Sequential or functional model."
            )
        # This goes back from the outputs. A branch is sparse once it has passed a pooling.
        waiting, seen = [(tensor, False) for tensor in model.outputs], set()
        while waiting:
            tensor, is_sparse = waiting.pop()
            operation, call, _ = keras_layers.source_of(tensor)
            inputs = keras_layers.inputs_of_call(operation, call)
            before = keras_layers.source_of(inputs[0])[0] if inputs else None
            if (id(tensor), is_sparse) in seen or (is_sparse and _is_start(operation, before)):
                continue
            seen.add((id(tensor), is_sparse))
            if not inputs:
                start = "a ZeroPadding2D(1) and a 3x3 Conv2D of stride 2 over 3 channels"
                missing = start if is_sparse else "a GlobalAveragePooling2D"
                raise ValueError(f"For XNNPACK, each branch of {model.name} needs {missing}.")
            if is_sparse and not _is_supported(operation, before):
                raise ValueError(
                    f"XNNPACK's sparse kernels cannot run {operation.name}. Replace it, or prune "
                    "without this policy."
                )
            parts = _model.layers(operation) if isinstance(operation, keras.Layer) else []
            is_sparse |= any(isinstance(part, layers.GlobalAveragePooling2D) for part in parts)
            waiting += [(each, is_sparse) for each in inputs]


def _is_start(operation: Any, before: Any) -> bool:
    is_conv = isinstance(operation, layers.Conv2D) and operation.kernel.shape[:3] == (3, 3, 3)
    return is_conv and operation.strides == (2, 2) and _is_padded_by(operation, before, 1)


def _is_padded_by(conv: Any, before: Any, width: int) -> bool:
    is_padding = isinstance(before, layers.ZeroPadding2D) and conv.padding == "valid"
    return is_padding and before.padding == ((width, width),) * 2


def _is_supported(operation: Any, before: Any) -> bool:
    """`before` is the operation that makes its input."""
    if not isinstance(operation, keras.Layer):
        return type(operation).__name__ in _OPERATIONS
    if _model.is_graph(operation):
        return all(map(_is_supported, operation.layers, [before, *operation.layers]))
    if getattr(operation, "activation", activations.linear) not in _ACTIVATIONS:
        return False
    if isinstance(operation, layers.DepthwiseConv2D):
        size, strides = operation.kernel_size, operation.strides
        is_padded = strides in ((1, 1), (2, 2)) and _is_padded_by(operation, before, size[0] // 2)
        is_simple = operation.depth_multiplier == 1 and operation.dilation_rate == (1, 1)
        is_same = strides == (1, 1) and operation.padding == "same"
        return is_simple and size in ((3, 3), (5, 5)) and (is_same or is_padded)
    if isinstance(operation, layers.Conv2D):
        return operation.groups == 1 and operation.kernel_size == operation.strides == (1, 1)
    if isinstance(operation, layers.GlobalAveragePooling2D):
        return operation.keepdims
    if isinstance(operation, layers.BatchNormalization):
        return operation.axis in (-1, 3)
    if isinstance(operation, layers.UpSampling2D):
        return operation.interpolation == "bilinear"
    return isinstance(operation, (layers.Activation, *_ALWAYS_SUPPORTED))
