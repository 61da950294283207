"""Sets values to zero by a mask. TensorFlow's own op is slow at that on a CPU."""

import tensorflow as tf

from weightbook.kernels import _layout
from weightbook.kernels._layout import Layout
from weightbook.kernels._xla import compilation


def masked(values: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """`values` where `mask` is true, and zero elsewhere. No gradient flows through the result."""
    return compilation.call(_masked, _layout.layout_of(values, None), values, mask)


def _masked(values: tf.Tensor, mask: tf.Tensor, layout: Layout) -> tf.Tensor:
    return tf.where(mask, values, tf.zeros([], values.dtype))
