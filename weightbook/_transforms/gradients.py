"""The gradient of a transform that rounds."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf


def straight_through(
    latent: tf.Tensor, values: tf.Tensor, on_backward: Callable[[], None] = lambda: None
) -> tf.Tensor:
    """Returns `values`. Rounding has no useful gradient, so `latent` gets theirs unchanged."""

    @tf.custom_gradient
    def rounded(latent: tf.Tensor, values: tf.Tensor) -> Any:
        def backward(gradient: Any) -> tuple[tf.Tensor, tf.Tensor]:
            on_backward()
            gradient = tf.convert_to_tensor(gradient)
            gradient.set_shape(values.shape)  # A graph may not know it, as after an einsum.
            return gradient, gradient

        return values, backward

    return rounded(latent, values)
