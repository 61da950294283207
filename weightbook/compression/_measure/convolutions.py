"""A convolution as a product of its kernel with patches of the image."""

import itertools
import math
from typing import NamedTuple

import tensorflow as tf

# A window's mean varies more than an image's, which it stands in for, so its weight is limited.
_MAX_SHARED_COST = 16.0


class Factors(NamedTuple):
    """Samples whose outer products add up to a weight's gradient.

    Attributes:
        by_channel: `[n, channels]`, or for a lookup the n ids.
        by_column: `[n, columns]`.
        stands_for: If these are only some of the samples, how many each one stands for.
        is_convolution: Whether they are from one.
        window_means: For each patch `[n, depth]`, the mean over its places, weighted by how much
            more an error costs if neighbouring outputs share it.
    """

    by_channel: tf.Tensor
    by_column: tf.Tensor
    stands_for: tf.Tensor | float = 1.0
    is_convolution: bool = False
    window_means: tf.Tensor | None = None


def is_understood(op: tf.Operation) -> bool:
    """A grouped convolution is not one product."""
    is_grouped = op.inputs[0].shape[_channel_axis(op)] != op.inputs[1].shape[-2]
    return not is_grouped and op.get_attr("padding") != b"EXPLICIT"


def factors(op: tf.Operation, gradient: tf.Tensor, most: int, seed: tf.Tensor) -> Factors:
    """The patches at `most` places. An image has far more of them than a Hessian needs."""
    *window, depth, filters = op.inputs[1].shape
    images, gradient = _channels_last(op, op.inputs[0]), _channels_last(op, gradient)
    strides, rates = (
        op.get_attr(name)[2:] if _channel_axis(op) == 1 else op.get_attr(name)[1:-1]
        for name in ("strides", "dilations")
    )
    out_shape = tf.shape(gradient)[:-1]
    count = tf.reduce_prod(out_shape)
    taken = tf.minimum(count, most)
    # One place is drawn from each of `taken` equal runs, so none is drawn twice.
    edges = tf.cast(tf.range(taken + 1), tf.int64) * tf.cast(count, tf.int64)
    edges = tf.cast(edges // tf.cast(tf.maximum(taken, 1), tf.int64), tf.int32)
    draws = tf.random.stateless_uniform([taken], [seed, depth], 0, 2**30, tf.int32)
    places = edges[:-1] + draws % (edges[1:] - edges[:-1])

    if op.get_attr("padding") == b"SAME":
        spans = [(size - 1) * rate + 1 for size, rate in zip(window, rates, strict=True)]
        extra = tf.maximum((out_shape[1:] - 1) * strides + spans - tf.shape(images)[1:-1], 0)
        sides = tf.stack([extra // 2, extra - extra // 2], 1)
        images = tf.pad(images, tf.pad(sides, [(1, 1), (0, 0)]))
    corners = tf.transpose(tf.unravel_index(places, out_shape)) * [1, *strides]
    offsets = tf.constant(list(itertools.product([0], *map(range, window)))) * [1, *rates]
    patches = around = tf.gather_nd(images, corners[:, None] + offsets)
    if math.prod(window) == 1:  # Its neighbours then stand in for the window.
        steps = tf.constant(list(itertools.product([0], *[(-1, 0, 1)] * len(window))))
        near = corners[:, None] + steps * [1, *strides]
        around = tf.gather_nd(images, tf.clip_by_value(near, 0, tf.shape(images)[:-1] - 1))
    return Factors(
        tf.gather(tf.reshape(gradient, [-1, filters]), places),
        tf.reshape(patches, [-1, math.prod(window) * depth]),
        tf.cast(count / tf.maximum(taken, 1), tf.float32),
        is_convolution=True,
        window_means=_window_means(around, gradient),
    )


def transposed_factors(op: tf.Operation, gradient: tf.Tensor) -> Factors:
    """An approximation: each position of the kernel is alike, and so is each output's gradient."""
    filters, depth = op.inputs[1].shape[-2:]
    inputs = tf.reshape(_channels_last(op, op.inputs[2]), [-1, depth])
    outputs = tf.cast(tf.reshape(_channels_last(op, gradient), [-1, filters]), tf.float32)
    typical = tf.sqrt(tf.reduce_mean(tf.square(outputs), 0))
    return Factors(
        tf.broadcast_to(typical, [tf.shape(inputs)[0], filters]), inputs, is_convolution=True
    )


def _window_means(patches: tf.Tensor, gradient: tf.Tensor) -> tf.Tensor:
    """The Hessian takes the gradients at different places to be independent.

    Before a pooling layer they are alike, and an error in the smooth part of an image adds up. In
    ResNet-18 their sum has about ten times the variance that independent ones would give it.
    """
    gradient = tf.cast(gradient, tf.float32)
    sums = tf.reduce_sum(gradient, list(range(1, gradient.shape.rank - 1)))
    ratio = tf.math.divide_no_nan(tf.nn.l2_loss(sums), tf.nn.l2_loss(gradient))
    extra = tf.clip_by_value(ratio - 1, 0.0, _MAX_SHARED_COST)
    return tf.reduce_mean(tf.cast(patches, tf.float32), 1) * tf.sqrt(extra)


def _channel_axis(op: tf.Operation) -> int:
    return 1 if op.get_attr("data_format").startswith(b"NC") else -1


def _channels_last(op: tf.Operation, tensor: tf.Tensor) -> tf.Tensor:
    rank = op.inputs[1].shape.rank
    return tensor if _channel_axis(op) == -1 else tf.transpose(tensor, [0, *range(2, rank), 1])
