"""`compare`."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook import _model, export
from weightbook._base.terminal import readable_size
from weightbook.compression import _objective


@dataclasses.dataclass(frozen=True)
class Comparison:
    """What compressing a model saved and lost. It prints as a table.

    Attributes:
        original_bytes: The original's weights, in their own types.
        compressed_bytes: The file that `save_packed` writes for the compressed model.
        error: The RMS change of the outputs over their RMS; of the worst output, if several.
        max_difference: The largest change of any one number.
        divergence: For logits and probabilities, the mean KL divergence in nats.
        agreement: For those too, the share of predictions that keep their top class.
        metrics: With labels, each metric of the original and of the compressed model.
    """

    original_bytes: int
    compressed_bytes: int
    error: float
    max_difference: float
    divergence: float | None
    agreement: float | None
    metrics: dict[str, tuple[float, float]]

    @property
    def ratio(self) -> float:
        """How many times smaller the compressed model is."""
        return self.original_bytes / self.compressed_bytes

    def __str__(self) -> str:
        before, after = map(readable_size, (self.original_bytes, self.compressed_bytes))
        rows = [
            ("size", f"{before} -> {after} ({self.ratio:.1f} times smaller)"),
            ("output error", f"{self.error:.2%} (largest difference {self.max_difference:.3g})"),
        ]
        if self.divergence is not None:
            rows += [
                ("divergence", f"{self.divergence:.3g}"),
                ("agreement", f"{self.agreement:.2%}"),
            ]
        for name, (old, new) in self.metrics.items():
            rows.append((name, f"{old:.4g} -> {new:.4g} ({new - old:+.3g})"))
        width = max(len(name) for name, _ in rows)
        return "\n".join(f"{name:<{width}}  {text}" for name, text in rows)


def compare(
    original: keras.Model,
    compressed: keras.Model,
    data: Any,
    labels: Any = None,
    *,
    metrics: Any = None,
    outputs: str = "auto",
    batch_size: int | None = None,
) -> Comparison:
    """Runs both models on `data`, and says what was saved and what was lost.

    Args:
        original: The float model.
        compressed: A clustered, stripped or loaded model.
        data: Inputs in any form that `predict` takes, best not those that calibrated the model.
            A dataset may give labels too.
        labels: The labels, if `data` is arrays.
        metrics: As for `compile`. By default the loss and metrics that `original` is compiled
            with, or else the accuracy or the mean squared error.
        outputs: As in `compress`.
        batch_size: Inputs to run at once.
    """
    for model in original, compressed:
        _model.check_model(model)
    _objective.check_kind(outputs)

    error, objective, scores = _objective.RelativeError(), None, None
    largest, sums = 0.0, np.zeros(3)  # Of the predictions, their divergence and their agreement.
    call = tf.function(
        lambda x: compressed(x, training=False), autograph=False, reduce_retracing=True
    )
    for x, y, weights in _batches(original, data, labels, batch_size):
        with _model.refusing(original, "data"):
            predictions = original(x, training=False)  # Eagerly, for the sake of its `losses`.
        with _model.refusing(compressed, "data"):
            changed = call(x)
        expected, actual = _objective.floats(predictions), _objective.floats(changed)
        if (shapes := [tuple(a.shape) for a in expected]) != [tuple(b.shape) for b in actual]:
            raise ValueError(f"compressed is another model: its outputs are not of shape {shapes}.")
        objective = objective or _objective.Objective.of(original, expected, outputs)
        error.add(expected, actual)
        pairs = list(zip(expected, actual, strict=True))
        largest = np.max([largest, *(tf.reduce_max(tf.abs(a - b)) for a, b in pairs)])
        if objective.kind != "values":
            same = np.concatenate(
                [np.ravel(np.argmax(a, -1) == np.argmax(b, -1)) for a, b in pairs]
            )
            sums += same.size, same.size * float(objective.loss(expected, actual)), same.sum()
        if y is not None:
            scores = scores or _Scores(original, metrics, y, predictions, objective.kind)
            scores.add(x, y, weights, predictions, changed)
    if metrics is not None and scores is None:
        raise ValueError("metrics need labels. Pass labels, or a dataset of (inputs, labels).")
    divergence, agreement = (sums[1:] / sums[0]).tolist() if sums[0] else (None, None)
    return Comparison(
        export.dense_bytes(original),
        export.packed_bytes(compressed),
        error.result(),
        float(largest),
        divergence,
        agreement,
        scores.results() if scores else {},
    )


def _batches(
    model: keras.Model, data: Any, labels: Any, size: int | None
) -> Iterator[tuple[Any, Any, Any]]:
    _model.check_finite_length(data, "data")
    if labels is not None:
        if _model.is_stream(data):
            raise ValueError("labels go with arrays. Make the dataset give (inputs, labels).")
        data = iter([(data, labels)])
    batching, found = None, False
    for x, y, weights in _model.chunks(model, data, "data"):
        if y is not None and _model.length(x) != _model.length(y):
            raise ValueError(f"There are {_model.length(x)} inputs, and {_model.length(y)} labels.")
        batching = batching or _model.Batching.of(model, x, "data", size, most=256)
        for batch in batching.split((x, y, weights)):
            found = True
            yield batch
    if batching and not found:
        raise batching.unfilled("data")


class _Scores:
    """Two sets of predictions, scored by one compiled model whose metrics take turns."""

    def __init__(self, original: keras.Model, metrics: Any, y: Any, first: Any, kind: str) -> None:
        self._has_loss = metrics is None and bool(getattr(original, "loss", None))
        self._judge = original
        if not self._has_loss:
            if metrics is None:
                pairs = zip(keras.tree.flatten(y), keras.tree.flatten(first), strict=False)
                usual = [_usual_metric(labels, scores, kind) for labels, scores in pairs]
                metrics = keras.tree.pack_sequence_as(first, usual)
            self._judge = keras.Model(name="judge")
            if _model.is_functional(original):
                self._judge.output_names = original.output_names
            is_bare = not keras.tree.is_nested(metrics)
            self._judge.compile(None, metrics=[metrics] if is_bare else metrics)
        self._states: list[list[Any] | None] = [None, None]
        self._losses, self._count = np.zeros(2), 0

    def add(self, x: Any, y: Any, weights: Any, *predictions: Any) -> None:
        count = _model.length(x)
        self._count += count
        for turn, predicted in enumerate(predictions):
            self._restore(turn)
            try:
                if self._has_loss:
                    loss = self._judge.compute_loss(x, y, predicted, weights, training=False)
                    self._losses[turn] += count * float(loss)
                self._judge.compute_metrics(x, y, predicted, weights)
            except (ValueError, TypeError, tf.errors.InvalidArgumentError) as error:
                raise ValueError(
                    f"The labels or metrics do not fit the outputs: {error}"
                ) from error
            self._states[turn] = [v.numpy() for v in self._judge.metrics_variables]

    def results(self) -> dict[str, tuple[float, float]]:
        both = []
        for turn, loss in enumerate(self._losses / self._count):
            self._restore(turn)
            found = self._judge.get_metrics_result() | {"loss": loss}
            both.append({name: float(v) for name, v in found.items() if not np.ndim(v)})
        self._judge.reset_metrics()
        names = (name for name in both[0] if self._has_loss or name != "loss")
        return {name: (both[0][name], both[1][name]) for name in names}

    def _restore(self, turn: int) -> None:
        self._judge.reset_metrics()
        for variable, value in zip(
            self._judge.metrics_variables, self._states[turn] or (), strict=False
        ):
            variable.assign(value)


def _usual_metric(labels: tf.Tensor, scores: tf.Tensor, kind: str) -> str:
    """The labels may tell of classes where the outputs did not."""
    numbered = labels.shape.num_elements() < scores.shape.num_elements()
    binary = np.isin(labels, (0, 1)).all() and 0 <= np.min(scores) <= np.max(scores) <= 1
    if binary and not numbered and kind == "values":
        return "binary_accuracy"
    return "accuracy" if numbered or kind != "values" else "mean_squared_error"
