"""Runs the original as if it lacked some channels, at its own widths."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook._model import Weight
from weightbook._transforms import shadowing
from weightbook.compression._channels import choosing
from weightbook.compression._channels.groups import Channels
from weightbook.compression._measure.calibration import Curvature
from weightbook.compression._objective import Objective
from weightbook.compression._running import Runner


def refitted(
    channels: Channels, is_kept: np.ndarray, curvatures: Mapping[Weight, Curvature]
) -> dict[Weight, np.ndarray]:
    """The new values of each kernel that reads a channel that is not kept."""
    columns = ((w, is_kept[channels.of_columns(w)].all(0)) for w in channels.readers)
    return {w: choosing.refitted(w, own, curvatures.get(w)) for w, own in columns if not own.all()}


def outputs(
    runner: Runner, channels: Channels, x: Any, is_kept: Any, values: Mapping[Weight, Any]
) -> list[tf.Tensor]:
    def norm(layer: keras.Layer) -> Callable[..., Any] | None:
        own = channels.norms.get(layer)
        return None if own is None else functools.partial(_norm, layer, tf.gather(is_kept, own))

    with shadowing.shadowed(runner.model, ("call", norm)):
        return runner.outputs(x, {w: tf.convert_to_tensor(each) for w, each in values.items()})


def losses(
    runner: Runner,
    channels: Channels,
    objective: Objective,
    curvatures: Mapping[Weight, Curvature],
    masks: Sequence[np.ndarray],
    batches: Sequence[int],
) -> Iterator[float]:
    """For each of the `masks`, measured on the batches of these numbers."""
    whole = {weight: tf.convert_to_tensor(weight.latent) for weight in curvatures}

    def run(x: Any, is_kept: tf.Tensor, values: list[tf.Tensor]) -> list[tf.Tensor]:
        return outputs(runner, channels, x, is_kept, dict(zip(whole, values, strict=True)))

    specs = list(map(tf.TensorSpec.from_tensor, whole.values()))
    masked = runner.by_batch(run, tf.TensorSpec([channels.count], tf.bool), specs)
    expected = list(map(runner.expected, batches))
    for is_kept in masks:
        values = list(map(tf.constant, (whole | refitted(channels, is_kept, curvatures)).values()))
        actual = (masked(i, is_kept, values) for i in batches)
        yield float(np.mean(list(map(objective.loss, expected, actual))))


def _norm(layer: keras.layers.LayerNormalization, is_kept: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """Its statistics are those of the channels that are kept."""
    x, shares = tf.cast(x, tf.float32), tf.cast(is_kept, tf.float32)
    shares /= tf.reduce_sum(shares)
    mean = tf.reduce_sum(x * shares, -1, True)
    variance = tf.reduce_sum(tf.square(x - mean) * shares, -1, True)
    beta, gamma = (v if v is None else tf.cast(v, tf.float32) for v in (layer.beta, layer.gamma))
    y = tf.nn.batch_normalization(x, mean, variance, beta, gamma, layer.epsilon)
    return tf.cast(y, layer.compute_dtype)
