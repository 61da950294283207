"""What it means for outputs to be close: the loss that we minimise, and the error we report."""

import dataclasses
import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook import _model
from weightbook._base import arguments
from weightbook.compression import _outputs

KINDS = "values", "logits", "probabilities"
# Added to a probability, so that zero has a logarithm and a reciprocal.
_EPSILON = 1e-12
# How far probabilities may be from adding up to 1. bfloat16 has fewer than three digits.
_SUM_TOLERANCE = 0.02
# A reported error has four digits and at most this value, so its length in a file is bounded.
_MAX_REPORTED_ERROR = 1e6


def check_kind(outputs: Any) -> None:
    arguments.one_of("outputs", outputs, ("auto", *KINDS))


@dataclasses.dataclass(frozen=True)
class Objective:
    """A loss between two sets of outputs: KL divergence for classes, and else squared error.

    Attributes:
        kind: One of `KINDS`.
        mean_squares: Of each output. Its squared error is divided by this, so that outputs of
            different sizes count equally.
        is_normalized: False for probabilities that do not add up to 1, such as a sigmoid's.
    """

    kind: str
    mean_squares: tuple[float, ...]
    is_normalized: bool

    @classmethod
    def of(cls, model: keras.Model, outputs: list[tf.Tensor], kind: str) -> "Objective":
        """Checks or guesses the kind, from the float model's outputs for one batch."""
        arrays = [_outputs.unmasked(y).numpy() for y in outputs]
        if not arrays:  # Calibration will measure the last products, as values.
            return cls("values", (), True)
        if not all(np.isfinite(y).all() for y in arrays):
            raise ValueError(
                f"{model.name} gives NaN or infinite outputs. Check the inputs' range."
            )
        in_range = all(((y >= 0) & (y <= 1)).all() for y in arrays)
        has_classes = all(y.ndim > 1 and y.shape[-1] > 1 for y in arrays)
        sums_to_one = has_classes and all(
            np.allclose(y.sum(-1), 1, atol=_SUM_TOLERANCE) for y in arrays
        )
        if kind == "probabilities" and not in_range:
            raise ValueError("outputs='probabilities', but some are not from 0 to 1. Try 'logits'.")
        if kind in ("logits", "probabilities") and not has_classes:
            raise ValueError(f"outputs={kind!r} needs a last axis of classes. Try 'values'.")
        if kind == "auto" and in_range and sums_to_one:
            kind = "probabilities"
        elif kind == "auto":
            kind = "logits" if has_classes and _gives_logits(model, arrays) else "values"
        mean_squares = (float(np.square(y).sum(dtype="f8")) / (y.size or 1) or 1.0 for y in arrays)
        return cls(kind, tuple(mean_squares), kind != "probabilities" or sums_to_one)

    def loss(self, expected: list[tf.Tensor], actual: list[tf.Tensor]) -> tf.Tensor:
        pairs = _outputs.pairs(expected, actual, self.kind == "logits")
        terms = [
            _mean(tf.square(a - b)) / mean_square
            if self.kind == "values"
            else self._divergence(a, b)
            for (a, b), mean_square in zip(pairs, self.mean_squares, strict=True)
        ]
        return tf.add_n(terms) / len(terms)

    def random_gradients(self, outputs: list[tf.Tensor], seed: tf.Tensor) -> list[tf.Tensor]:
        """A random v for each output, such that `sum(v * change)^2` averages to about the loss.

        In other words, the covariance of v is half the Hessian of the loss. Each is made from
        random signs, times a square root of that matrix.
        """
        gradients = []
        for i, (y, mean_square) in enumerate(zip(outputs, self.mean_squares, strict=True)):
            signs = tf.sign(tf.random.stateless_uniform(tf.shape(y), [seed, i], -1.0, 1.0))
            count = tf.cast(tf.size(y), tf.float32) * len(outputs)
            if self.kind == "values":
                gradients.append(
                    tf.where(_outputs.is_masked(y), 0.0, signs) / tf.sqrt(count * mean_square)
                )
                continue
            # The divergence is a sum over the classes, and a mean over the other axes.
            signs /= tf.sqrt(2 * count / tf.cast(tf.shape(y)[-1], tf.float32))
            if self.kind == "probabilities":  # The Hessian is diag(1 / p).
                gradients.append(signs / tf.sqrt(y + _EPSILON))
            else:  # The Hessian is diag(p) - p p^T.
                p = tf.nn.softmax(_outputs.unmasked(y, are_logits=True))
                scaled = signs * tf.sqrt(p)
                gradients.append(scaled - p * tf.reduce_sum(scaled, -1, keepdims=True))
        return gradients

    def _divergence(self, expected: tf.Tensor, actual: tf.Tensor) -> tf.Tensor:
        log_p, log_q = (
            tf.nn.log_softmax(y) if self.kind == "logits" else tf.math.log(y + _EPSILON)
            for y in (expected, actual)
        )
        terms = tf.exp(log_p) * (log_p - log_q)
        if not self.is_normalized:
            # The generalised divergence. Without this, raising every output would lower the loss.
            terms += actual - expected
        return _mean(tf.reduce_sum(terms, -1))


def _mean(values: tf.Tensor) -> tf.Tensor:
    """It is zero if there are none, as for an image without detections."""
    return tf.reduce_sum(values) / tf.cast(tf.maximum(tf.size(values, tf.int64), 1), values.dtype)


def reported_error(kind: str | None, loss: float) -> float:
    """A loss in the unit that users see: a divergence, or a relative RMS error.

    `kind` is None if there was no calibration data, and the loss is the weights' squared error.
    """
    loss = min(max(loss, 0.0), _MAX_REPORTED_ERROR) if math.isfinite(loss) else _MAX_REPORTED_ERROR
    return float(f"{math.sqrt(loss) if kind in (None, 'values') else loss:.4g}")


class RelativeError:
    """The RMS change of an output over its RMS, across batches. With several, it is the worst."""

    def __init__(self) -> None:
        self._sums: Any = 0.0  # For each output, the sums of squared changes and squared values.

    def add(self, expected: list[tf.Tensor], actual: list[tf.Tensor]) -> None:
        pairs = ((a - b, a) for a, b in _outputs.pairs(expected, actual))
        self._sums += np.array([[np.square(y).sum(dtype="f8") for y in pair] for pair in pairs])

    def result(self) -> float:
        changes, values = self._sums.T
        worst = math.sqrt((changes / np.maximum(values, 1e-300)).max())
        return math.inf if math.isnan(worst) else worst


def _gives_logits(model: keras.Model, outputs: list[np.ndarray]) -> bool:
    """Whether the model is compiled for logits, or looks like a language model."""
    losses = keras.tree.flatten(getattr(model, "loss", None))
    classes = keras.losses.CategoricalCrossentropy, keras.losses.SparseCategoricalCrossentropy
    if losses and all(
        isinstance(loss, classes) and loss.get_config()["from_logits"] for loss in losses
    ):
        return True
    # A language model has an output for each row of an embedding table. A table with few rows, or
    # with as many as some table has columns, may match the size of a hidden state by chance.
    tables = [w.variable.shape for w in _model.weights(model) if w.is_looked_up]
    widths = {width for _, width in tables}
    vocabularies = {rows for rows, width in tables if rows > 2 * width} - widths
    return all(y.shape[-1] in vocabularies for y in outputs)
