"""Sends random gradients back through a model, and gives what `calibration` sums for a batch."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from weightbook import _codebooks
from weightbook._model import Weight
from weightbook.compression._measure import uses
from weightbook.compression._measure.outer_products import MAX_BLOCK_SIZE
from weightbook.compression._objective import Objective
from weightbook.compression._running import Runner

# Over all batches, a convolution gives this many patches for each column of its kernel, or at
# least this many. More of them would change its Hessian by less than the damping does.
_SAMPLES_PER_COLUMN, _MIN_SAMPLES = 16, 2**14

Terms = dict[str, tf.Tensor]


def measure_batch(
    runner: Runner, weights: list[Weight], objective: Objective, x: Any, seed: tf.Tensor
) -> dict[str, list[Terms]]:
    """For each use of each weight that has a gradient, the arguments of `Sums.add`."""
    # Each weight becomes one tensor in the graph, whose consumers can then be followed.
    values = {weight: tf.identity(weight.latent) for weight in weights}
    outputs = runner.outputs(x, values)
    sources: list[tuple[Weight, uses.Use | None]] = []
    for weight, tensor in values.items():
        axis = weight.channel_axes
        found = uses.uses_of(tensor, axis) if axis else None
        sources += [(weight, use) for use in found] if found else [(weight, None)]
    tensors = [values[weight] if use is None else use.output for weight, use in sources]
    gradients = _gradients(outputs, tensors, objective.random_gradients(outputs, seed))

    # No gradient passes an argmax, or non-max suppression. What comes before such a step is
    # measured by the results of its last products.
    missing = [i for i, gradient in enumerate(gradients) if gradient is None]
    last = _last_of([tensors[i] for i in missing if sources[i][1]])
    directions = [_random_direction(y, [seed, -1 - i], len(last)) for i, y in enumerate(last)]
    found_gradients = _gradients(last, [tensors[i] for i in missing], directions)
    for i, gradient in zip(missing, found_gradients, strict=True):
        gradients[i] = gradient

    results: dict[str, list[Terms]] = {}
    for (weight, use), gradient in zip(sources, gradients, strict=True):
        if gradient is None:
            continue
        gradient = tf.convert_to_tensor(gradient)
        if use is None:
            terms = _own_gradient_terms(weight, gradient)
        else:
            wanted = max(_SAMPLES_PER_COLUMN * matrix_shape(weight)[1], _MIN_SAMPLES)
            terms = _use_terms(
                use.factors(gradient, math.ceil(wanted / len(runner.calibrated)), seed)
            )
        results.setdefault(weight.key, []).append(terms)
    return results


def matrix_shape(weight: Weight) -> tuple[int, int]:
    """How many channels and columns the weight has. A vector is one channel."""
    shape = weight.variable.shape
    channels = math.prod(shape[a] for a in weight.channel_axes or ())
    return channels, math.prod(shape) // channels


def _gradients(ys: list[tf.Tensor], xs: list[tf.Tensor], directions: list[tf.Tensor]) -> list[Any]:
    """As `tf.gradients`, but with None for each if an operation on the way has no gradient."""
    if ys and xs:
        with contextlib.suppress(LookupError):
            return tf.gradients(ys, xs, directions)
    return [None] * len(xs)


def _last_of(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Those from which none of the others is computed."""
    earlier, waiting = set(), [x.op for tensor in tensors for x in tensor.op.inputs]
    while waiting:
        if (op := waiting.pop()) not in earlier:
            earlier.add(op)
            waiting += [x.op for x in op.inputs]
    return [tensor for tensor in tensors if tensor.op not in earlier]


def _random_direction(y: tf.Tensor, seed: list[Any], count: int) -> tf.Tensor:
    """As `Objective.random_gradients`, for the relative squared error of `count` tensors."""
    signs = tf.sign(tf.random.stateless_uniform(tf.shape(y), seed, -1.0, 1.0))
    size = tf.sqrt(count * tf.reduce_sum(tf.square(tf.cast(y, tf.float32))))
    return tf.cast(tf.math.divide_no_nan(signs, size), y.dtype)


def _use_terms(factors: uses.Factors) -> Terms:
    samples = tf.cast(factors.by_column, tf.float32)
    if factors.by_channel.dtype.is_integer:
        return {"ids": factors.by_channel, "samples": samples}
    by_channel = tf.cast(factors.by_channel, tf.float32)
    squares = tf.square(by_channel) * factors.stands_for
    sizes = tf.reduce_sum(tf.square(samples), 1, True)
    terms = {
        "importance": tf.reduce_sum(squares * sizes, 0),
        "samples": samples,
        "effects": tf.reduce_sum(squares, 1),
        "products": tf.cast(tf.shape(samples)[0], tf.float32) * factors.stands_for,
    }
    if factors.window_means is not None:
        terms["window_means"] = factors.window_means
    # The gradients at a convolution's channels were too weakly correlated to be of use.
    if not factors.is_convolution and (by_channel.shape[1] or 0) <= MAX_BLOCK_SIZE:
        terms["channel_samples"] = by_channel * tf.sqrt(sizes)
    return terms


def _own_gradient_terms(weight: Weight, gradient: tf.Tensor) -> Terms:
    """For a weight whose inputs cannot be read from the graph, as in an RNN's loop.

    Each channel's gradient is a sum of those inputs, times random numbers. So on average its
    outer product is the Hessian of that channel, and it can serve as a sample.
    """
    layout = _codebooks.layout(weight.shape, weight.channel_axes)
    by_channel = tf.transpose(tf.reshape(tf.cast(gradient, tf.float32), layout), [1, 0, 2])
    samples = tf.reshape(by_channel, matrix_shape(weight))
    squares = tf.square(samples)
    if weight.channel_axes is None:  # One sample from each batch is too few for a matrix.
        return {"importance": tf.reduce_sum(squares, 1), "diagonal": squares[0]}
    return {"importance": tf.reduce_sum(squares, 1), "samples": samples}
