"""`distill`."""

import itertools
import math
import numbers
import warnings
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook import _model, clustering, distribute
from weightbook._base import arguments
from weightbook.compression import _objective

_CHECKED_BATCHES = 8


def distill(
    original: keras.Model,
    clustered: keras.Model,
    data: Any,
    *,
    epochs: int = 1,
    learning_rate: float = 1e-4,
    outputs: str = "auto",
    batch_size: int | None = None,
    callbacks: list[keras.callbacks.Callback] | None = None,
    verbose: int | str = "auto",
) -> keras.callbacks.History:
    """Fine-tunes `clustered`, in place, to give the outputs of `original`. It needs no labels.

    Both run as at inference, so dropout is off and moving averages stay. The size stays too. If
    the outputs for the first batches end up further apart, it warns and puts the weights back.

    Args:
        original: The float model, which is not changed.
        clustered: What `compress` or `cluster_weights` made of it.
        data: Inputs, in any form that `predict` takes.
        epochs: Passes over `data`.
        learning_rate: Adam's.
        outputs: As in `compress`.
        batch_size: For arrays. By default, from the size of the activations.
        callbacks: As for `fit`.
        verbose: As for `fit`.

    Returns:
        What `fit` returns. Its loss is the divergence, or the relative squared error.
    """
    for model in original, clustered:
        _model.check_model(model)
    if not clustering.wrappers(clustered):
        raise ValueError(f"{clustered.name} is not clustered. Pass the float model first, then it.")
    if {*map(id, original.trainable_weights)} & {*map(id, clustered.trainable_weights)}:
        raise ValueError("The two models share weights. Cluster a copy, with in_place=False.")
    _objective.check_kind(outputs)
    epochs = arguments.integer("epochs", epochs, 1)
    if not isinstance(learning_rate, numbers.Real) or not 0 < learning_rate < math.inf:
        raise ValueError(f"learning_rate must be a number above 0; got {learning_rate!r}.")
    _model.check_finite_length(data, "data")

    fit_options, checked = _fit_arguments(original, data, batch_size)
    with _model.refusing(original, "data"):
        first = original(checked[0], training=False)
    objective = _objective.Objective.of(original, _objective.floats(first), outputs)
    with distribute.scope_of(clustered.weights):
        pair = _Pair(original, clustered, objective)
        pair.compile(keras.optimizers.Adam(learning_rate), jit_compile=False)
    measure = _model.traced(lambda x: pair.distance(x, pair(x)), checked)

    before, weights = np.mean([measure(x) for x in checked]), clustered.get_weights()
    history = pair.fit(**fit_options, epochs=epochs, callbacks=callbacks, verbose=verbose)
    if not (after := np.mean([measure(x) for x in checked])) <= before:
        clustered.set_weights(weights)
        warnings.warn(
            f"Distilling took the loss from {before:.3g} to {after:.3g}, so the weights were put "
            "back. Try a lower learning_rate, or more data.",
            stacklevel=2,
        )
    return history


def _fit_arguments(
    model: keras.Model, data: Any, batch_size: int | None
) -> tuple[dict[str, Any], list[Any]]:
    """The data as `fit` takes it, and its first batches."""
    if isinstance(data, Iterator):  # It can be read only once.
        data = _Listed(list(data))
    inputs = (x for x, _, _ in _model.chunks(model, data, "data"))
    if _model.is_stream(data):
        checked = [_model.to_tensors(x) for x in itertools.islice(inputs, _CHECKED_BATCHES)]
        return {"x": data, "shuffle": not isinstance(data, tf.data.Dataset)}, checked
    (x,) = inputs
    batching = _model.Batching.of(model, x, "data", batch_size, most=32)
    if not (checked := list(itertools.islice(batching.split(x), _CHECKED_BATCHES))):
        raise batching.unfilled("data")
    if batching.is_fixed:
        x = _model.sliced(x, 0, _model.length(x) // batching.size * batching.size)
    return {"x": x, "batch_size": batching.size}, checked


class _Listed(keras.utils.PyDataset):
    def __init__(self, batches: list[Any]) -> None:
        super().__init__()
        self._batches = batches

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, index: int) -> Any:
        return self._batches[index]


class _Pair(keras.Model):
    """The clustered model, with a loss that asks the original."""

    def __init__(
        self, original: keras.Model, clustered: keras.Model, objective: _objective.Objective
    ) -> None:
        super().__init__(name="distillation", autocast=False, dtype=clustered.dtype_policy)
        self.clustered, self.built = clustered, True
        self._original, self._objective = lambda: original, objective  # Hidden from tracking.
        distribute.prepare_if_distributed(self)

    @property
    def trainable_weights(self) -> list[keras.Variable]:
        """Not the dynamic tables, which are not clustered, and would grow."""
        return [v for v in super().trainable_weights if not isinstance(v, distribute.StandIn)]

    def call(self, x: Any) -> Any:
        return self.clustered(x, training=False)

    def compute_loss(
        self, x: Any = None, y: Any = None, y_pred: Any = None, *_: Any, **__: Any
    ) -> Any:
        return self.distance(x, y_pred)

    def distance(self, x: Any, predictions: Any) -> tf.Tensor:
        expected = _objective.floats(self._original()(x, training=False))
        targets = [tf.stop_gradient(y) for y in expected]
        return self._objective.loss(targets, _objective.floats(predictions))
