"""`compare`: what a compressed model saves in size, and loses in its outputs and metrics."""

import dataclasses
import itertools
import os
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook import _data, _isolated, _model
from weightbook._base import files, terminal
from weightbook.compression import _labels, _objective, _outputs, _scoring
from weightbook.export._opening import InChild, InKeras, opened
from weightbook.export._packed.sizes import dense_bytes, packed_bytes


@dataclasses.dataclass(frozen=True)
class Comparison:
    """What compressing a model saved and lost. It prints as a table.

    >>> comparison = wb.compare(model, wb.cluster_weights(model, 16), x)
    >>> comparison.original_bytes == 4 * model.count_params(), 0 < comparison.error < 0.2
    (True, True)

    Attributes:
        original_bytes: The original's weights, in their own types.
        compressed_bytes: The file. For a model, the one that `save_packed` would write.
        error: The RMS change of the outputs over their RMS; of the worst output, if several.
        max_difference: The largest change of any one number.
        divergence: For logits and probabilities, the mean KL divergence in nats.
        agreement: For those too, the share of predictions that keep their top class.
        metrics: With labels, each metric of the original and of the compressed model.
        runtime: For a file, the runtime that ran it.
        latency: For a file, the seconds that one input takes there, on one thread.
        memory: For a file, the bytes that loading and running it add to a process on Linux. For
            LiteRT Micro, it is the arena.
        float_bytes, float_latency, float_memory: For a file, the same of the original's file in
            floats, in the same runtime.
        prefill_speed, decode_speed: For a generator, the tokens a second on one thread: of a prompt
            of 256 tokens, and of the 64 after it.
    """

    original_bytes: int
    compressed_bytes: int
    error: float
    max_difference: float
    divergence: float | None
    agreement: float | None
    metrics: dict[str, tuple[float, float]]
    runtime: str | None = None
    latency: float | None = None
    memory: int | None = None
    float_bytes: int | None = None
    float_latency: float | None = None
    float_memory: int | None = None
    prefill_speed: float | None = None
    decode_speed: float | None = None

    @property
    def ratio(self) -> float:
        """How many times smaller the compressed model is."""
        return self.original_bytes / self.compressed_bytes

    def __str__(self) -> str:
        sizes = self.float_bytes or self.original_bytes, self.compressed_bytes
        rows = [
            ("size", _change(*sizes, terminal.readable_size, "smaller", "larger")),
            ("output error", f"{self.error:.2%} (largest difference {self.max_difference:.3g})"),
        ]
        if self.divergence is not None:
            rows += [
                ("divergence", f"{self.divergence:.3g}"),
                ("agreement", f"{self.agreement:.2%}"),
            ]
        for name, (old, new) in self.metrics.items():
            rows.append((name, f"{old:.4g} -> {new:.4g} ({new - old:+.3g})"))
        if self.latency is not None:
            change = _change(self.float_latency, self.latency, _milliseconds, "faster", "slower")
            rows.append(("latency", f"{change} in {self.runtime}"))
        if self.decode_speed is not None:
            speeds = f"{self.prefill_speed:.0f} in a prompt, {self.decode_speed:.0f} generated"
            rows.append(("tokens a second", f"{speeds}, on one thread in {self.runtime}"))
        if self.memory is not None:
            change = _change(self.float_memory, self.memory, terminal.readable_size, "less", "more")
            rows.append(("memory", change))
        return terminal.format_table(rows)


def _change(old: float | None, new: float, show: Callable[[Any], str], down: str, up: str) -> str:
    """Both figures, and what they come to in words."""
    if not (old and new):
        return show(new)
    ratio = max(old / new, new / old)
    words = f"{ratio:.1f} times {down if new < old else up}"
    return f"{show(old)} -> {show(new)} ({words if ratio >= 1.05 else f'no {down}, no {up}'})"


def _milliseconds(seconds: float) -> str:
    return f"{1000 * seconds:.3g} ms"


def compare(
    original: keras.Model,
    compressed: keras.Model | files.Path,
    data: Any,
    labels: Any = None,
    *,
    metrics: Any = None,
    outputs: str = "auto",
    batch_size: int | None = None,
) -> Comparison:
    """Runs both models on `data`, and says what was saved and what was lost.

    >>> print(wb.compare(model, wb.cluster_weights(model, 256), x, y, outputs="logits"))
    size          848 B -> ...
    output error  0.00% (largest difference ...)
    divergence    ...
    agreement     100.00%
    accuracy      0... -> 0... (+0)

    Args:
        original: The float model.
        compressed: A clustered, stripped or loaded model. Or the path of any exported file, which
            then runs in its own runtime.
        data: Inputs in any form that `predict` takes, other than those that calibrated the
            model. A dataset may give labels too. For a generator, a text file's path or a list of
            texts, of which the first 3,072 tokens are used.
        labels: The labels, if `data` is arrays.
        metrics: As for `compile`. By default the loss and metrics that `original` is compiled
            with, or else the accuracy or the mean squared error.
        outputs: As in `compress`.
        batch_size: Inputs to run at once.
    """
    _model.check_model(original)
    if not isinstance(compressed, str | os.PathLike):
        _model.check_model(compressed)
    elif runner := _isolated.Generator.of(path := os.fspath(compressed)):
        if labels is not None or metrics is not None:
            raise ValueError("A generator is scored on its next tokens. Give no labels or metrics.")
        found = _scoring.scores(original, runner, path, data)
        return Comparison(dense_bytes(original), files.size_of(path), **found)
    batches = _data.evaluation_batches(original, data, labels, batch_size)
    return compare_batches(original, compressed, batches, metrics, outputs)


def compare_batches(
    original: keras.Model,
    compressed: keras.Model | files.Path,
    batches: Iterator[_data.Batch],
    metrics: Any,
    outputs: str,
    float_path: str | None = None,
) -> Comparison:
    """`compare`, for data that is in batches and has been through any preprocessor.

    `float_path` is the original's file for the same runtime, if there is one already.
    """
    _objective.check_kind(outputs)
    if not isinstance(compressed, str | os.PathLike):
        model = InKeras(compressed, packed_bytes(compressed))
        return _compare(original, model, batches, metrics, outputs)
    with opened(files.as_path(compressed, "compressed"), original) as file:
        first = next(batches)
        own, *others = file.costs(first[0], original, float_path)
        found = _compare(original, file, itertools.chain([first], batches), metrics, outputs)
    found = dataclasses.replace(found, runtime=file.runtime, latency=own.latency, memory=own.memory)
    for size, latency, memory in others:
        found = dataclasses.replace(
            found, float_bytes=size, float_latency=latency, float_memory=memory
        )
    return found


def _compare(
    original: keras.Model,
    compressed: InChild | InKeras,
    batches: Iterator[_data.Batch],
    metrics: Any,
    outputs: str,
) -> Comparison:
    error, objective, scores = _objective.RelativeError(), None, None
    largest, divergence, agreeing, count = 0.0, 0.0, 0, 0
    first = next(batches)
    run_original, run_compressed = _from_one_state(original, compressed, first[0])
    for x, y, weights in itertools.chain([first], batches):
        with _data.explaining_bad_data(original, "data"):
            predictions = run_original(x)
        changed = run_compressed(x, predictions)
        expected, actual = _outputs.floats(predictions), _outputs.floats(changed)
        _outputs.check_shapes(original, x, expected, actual)
        objective = objective or _objective.Objective.of(original, expected, outputs)
        error.add(expected, actual)
        differences = (tf.reduce_max(tf.abs(a - b)) for a, b in _outputs.pairs(expected, actual))
        largest = np.max([largest, *differences])
        if objective.kind != "values":
            pairs = _outputs.pairs(expected, actual, objective.kind == "logits")
            same = np.concatenate(
                [np.ravel(np.argmax(a, -1) == np.argmax(b, -1)) for a, b in pairs]
            )
            divergence += same.size * float(objective.loss(expected, actual))
            agreeing += int(same.sum())
            count += same.size
        if y is not None:
            if metrics is None and not getattr(original, "loss", None):
                metrics = _labels.default_metrics(original, y, predictions, objective.kind)
            judges = original.loss if metrics is None else metrics
            scores = scores or _Scores(original, metrics)
            y = _labels.fitted(original, judges, y, weights, predictions)
            scores.add(x, y, weights, predictions, changed)
    if metrics is not None and scores is None:
        raise ValueError("metrics need labels. Pass labels, or a dataset of (inputs, labels).")
    return Comparison(
        dense_bytes(original),
        compressed.nbytes,
        error.result(),
        float(largest),
        divergence / count if count else None,
        agreeing / count if count else None,
        scores.results() if scores else {},
    )


def _from_one_state(
    original: keras.Model, compressed: InChild | InKeras, x: Any
) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Functions that run the two models from the same state and seeds, and change neither."""
    state = _data.State(original, x, "data")
    # Not in a graph, as `compute_loss` will read the losses that this call adds.
    run_original = state.in_sequence(lambda x: original(x, training=False))
    if not isinstance(compressed, InKeras):
        return run_original, compressed.predict
    other = _data.State(compressed.model, x, "data")
    run = compressed.predict_eagerly if other.has_own_noise else compressed.predict
    return run_original, other.in_sequence(run, state.start_for(other))


class _Scores:
    """Scores the predictions of both models against the labels.

    Keras offers no way to copy compiled metrics. So one compiled model scores both, and the state
    of its metrics is swapped between them.
    """

    def __init__(self, original: keras.Model, metrics: Any) -> None:
        self._has_loss = metrics is None
        self._scorer = original
        if not self._has_loss:
            self._scorer = keras.Model(name="scorer")
            if _model.is_functional(original):
                self._scorer.output_names = original.output_names
            metrics = metrics if keras.tree.is_nested(metrics) else [metrics]
            self._scorer.compile(None, metrics=metrics)
        self._states: list[list[Any] | None] = [None, None]
        self._losses, self._count = np.zeros(2), 0

    def add(self, x: Any, y: Any, weights: Any, *predictions: Any) -> None:
        count = _data.batch_length(x)
        self._count += count
        for which, predicted in enumerate(predictions):
            self._restore(which)
            try:
                if self._has_loss:
                    loss = self._scorer.compute_loss(x, y, predicted, weights, training=False)
                    self._losses[which] += count * float(loss)
                self._scorer.compute_metrics(x, y, predicted, weights)
            except (ValueError, TypeError, tf.errors.InvalidArgumentError) as error:
                raise ValueError(
                    f"The labels or metrics do not fit the outputs: {error}"
                ) from error
            self._states[which] = [v.numpy() for v in self._scorer.metrics_variables]

    def results(self) -> dict[str, tuple[float, float]]:
        both = []
        for which, loss in enumerate(self._losses / self._count):
            self._restore(which)
            found = self._scorer.get_metrics_result() | {"loss": loss}
            both.append({name: float(v) for name, v in found.items() if not np.ndim(v)})
        self._scorer.reset_metrics()
        names = (name for name in both[0] if self._has_loss or name != "loss")
        return {name: (both[0][name], both[1][name]) for name in names}

    def _restore(self, which: int) -> None:
        self._scorer.reset_metrics()
        for variable, value in zip(
            self._scorer.metrics_variables, self._states[which] or (), strict=False
        ):
            variable.assign(value)
