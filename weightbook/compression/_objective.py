"""What it means for outputs to be close: a loss, its curvature, and the error that users see."""

import dataclasses
import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook import _model, clustering

KINDS = "values", "logits", "probabilities"
_TINY = 1e-12


def check_kind(outputs: Any) -> None:
    if not isinstance(outputs, str) or outputs not in ("auto", *KINDS):
        raise ValueError(f"outputs must be one of auto, {', '.join(KINDS)}; got {outputs!r}.")


def floats(outputs: Any) -> list[tf.Tensor]:
    """The floating-point outputs, as float32."""
    tensors = [y.flat_values if isinstance(y, tf.RaggedTensor) else y for y in _flat(outputs)]
    found = [tf.cast(y, tf.float32) for y in tensors if y.dtype.is_floating]
    if not found:
        raise ValueError(
            "The model has no floating-point output to measure. Use the part of it that gives "
            "the scores."
        )
    return found


def _flat(outputs: Any) -> list[Any]:
    return [y for y in keras.tree.flatten(outputs) if tf.is_tensor(y)]


@dataclasses.dataclass(frozen=True)
class Objective:
    """The mean KL divergence for classes; else the squared error, relative to `energies`."""

    kind: str
    energies: tuple[float, ...]

    @classmethod
    def of(cls, model: keras.Model, outputs: list[tf.Tensor], kind: str) -> "Objective":
        """Takes the float model's outputs for one batch."""
        arrays = [y.numpy() for y in outputs]
        if not all(np.isfinite(y).all() for y in arrays):
            raise ValueError(
                f"{model.name} gives NaN or infinite outputs. Check the inputs' range."
            )
        in_range = all(y.min() >= 0 and y.max() <= 1 for y in arrays)
        if kind == "probabilities" and not in_range:
            raise ValueError("outputs='probabilities', but some are not from 0 to 1. Try 'logits'.")
        if kind == "auto":
            has_classes = all(y.ndim > 1 and y.shape[-1] > 1 for y in arrays)
            if has_classes and in_range and all(_sums_to_one(y) for y in arrays):
                kind = "probabilities"
            else:
                kind = "logits" if has_classes and _gives_logits(model, arrays) else "values"
        elif kind != "values" and not all(y.ndim > 1 and y.shape[-1] > 1 for y in arrays):
            raise ValueError(f"outputs={kind!r} needs a last axis of classes. Try 'values'.")
        return cls(kind, tuple(float(np.mean(np.square(y), dtype="f8")) or 1.0 for y in arrays))

    def loss(self, expected: list[tf.Tensor], actual: list[tf.Tensor]) -> tf.Tensor:
        terms = []
        for a, b, energy in zip(expected, actual, self.energies, strict=True):
            if self.kind == "values":
                terms.append(tf.reduce_mean(tf.square(a - b)) / energy)
            else:
                a, b = self._logarithms(a), self._logarithms(b)
                terms.append(tf.reduce_mean(tf.reduce_sum(tf.exp(a) * (a - b), -1)))
        return tf.add_n(terms) / len(terms)

    def probes(self, outputs: list[tf.Tensor], seed: tf.Tensor) -> list[tf.Tensor]:
        """Random gradients v, for which the mean of `sum(v * change)^2` is about the loss."""
        probes = []
        for i, (y, energy) in enumerate(zip(outputs, self.energies, strict=True)):
            signs = tf.sign(tf.random.stateless_uniform(tf.shape(y), [seed, i], -1.0, 1.0))
            count = tf.cast(tf.size(y), tf.float32) * len(outputs)
            if self.kind == "values":
                probes.append(signs / tf.sqrt(count * energy))
                continue
            signs /= tf.sqrt(2 * count / tf.cast(tf.shape(y)[-1], tf.float32))
            if self.kind == "probabilities":
                probes.append(signs / tf.sqrt(y + _TINY))
            else:
                chances = tf.nn.softmax(y)
                scaled = signs * tf.sqrt(chances)
                probes.append(scaled - chances * tf.reduce_sum(scaled, -1, keepdims=True))
        return probes

    def _logarithms(self, y: tf.Tensor) -> tf.Tensor:
        return tf.nn.log_softmax(y) if self.kind == "logits" else tf.math.log(y + _TINY)


def shown(kind: str | None, loss: float) -> float:
    """A loss in the unit of reports: a divergence, or a relative RMS error."""
    loss = min(max(loss, 0.0), 1e6) if math.isfinite(loss) else 1e6
    return float(f"{math.sqrt(loss) if kind in (None, 'values') else loss:.4g}")


class RelativeError:
    """The RMS of the outputs' change over the RMS of the outputs: of the worst, if several."""

    def __init__(self) -> None:
        self._sums: Any = 0.0

    def add(self, expected: list[tf.Tensor], actual: list[tf.Tensor]) -> None:
        pairs = ((a - b, a) for a, b in zip(expected, actual, strict=True))
        self._sums += np.array([[np.square(y).sum(dtype="f8") for y in pair] for pair in pairs])

    def result(self) -> float:
        changes, energies = self._sums.T
        worst = math.sqrt((changes / np.maximum(energies, 1e-300)).max())
        return math.inf if math.isnan(worst) else worst


def _sums_to_one(y: np.ndarray) -> bool:
    return np.allclose(y.sum(-1), 1, atol=0.02)


def _gives_logits(model: keras.Model, outputs: list[np.ndarray]) -> bool:
    """Whether it is compiled for logits, or scores each row of one of its embedding tables."""
    losses = keras.tree.flatten(getattr(model, "loss", None))
    classes = keras.losses.CategoricalCrossentropy, keras.losses.SparseCategoricalCrossentropy
    if losses and all(
        isinstance(loss, classes) and loss.get_config()["from_logits"] for loss in losses
    ):
        return True
    tables = [w.variable.shape for w in _model.weights(model) if clustering.is_looked_up(w)]
    widths = {width for _, width in tables}
    vocabularies = {rows for rows, width in tables if rows > 2 * width} - widths
    return all(y.shape[-1] in vocabularies for y in outputs)
