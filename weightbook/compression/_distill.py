"""`distill`: fine-tunes a clustered model, with the float model as its teacher."""

import itertools
import warnings
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook import _data, _model, _wrappers
from weightbook._base import arguments
from weightbook.compression import _objective, _outputs
from weightbook.distribute._cluster.external_state import StandIn
from weightbook.distribute._cluster.variables import scope_of
from weightbook.distribute._training.trainer import prepare_if_distributed

# The loss is measured on this many batches before and after, which is cheap beside an epoch.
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

    >>> clustered = wb.cluster_weights(model, 4)
    >>> history = wb.distill(model, clustered, x, epochs=5, learning_rate=1e-3, verbose=0)
    >>> history.history["loss"][-1] < history.history["loss"][0]
    True

    Args:
        original: The float model, which is not changed.
        clustered: What `compress`, `cluster_weights` or `prune_channels` made of it.
        data: Inputs, in any form that `predict` takes.
        epochs: Passes over `data`.
        learning_rate: For the Adam optimizer.
        outputs: As in `compress`.
        batch_size: For arrays. By default, from the size of the activations.
        callbacks: As for `fit`.
        verbose: As for `fit`.

    Returns:
        What `fit` returns. Its loss is the KL divergence, or the relative squared error.
    """
    for model in original, clustered:
        _model.check_model(model)
    is_slim = not _wrappers.wrappers(original) and (
        clustered.count_params() < original.count_params()
    )
    if not (_wrappers.wrappers(clustered) or is_slim):
        raise ValueError(f"{clustered.name} is not clustered. Pass the float model first, then it.")
    if {*map(id, original.trainable_weights)} & {*map(id, clustered.trainable_weights)}:
        raise ValueError("The two models share weights. Cluster a copy, with in_place=False.")
    _objective.check_kind(outputs)
    epochs = arguments.integer("epochs", epochs, 1)
    learning_rate = arguments.positive("learning_rate", learning_rate)

    fit_arguments, batches = _data.fit_arguments(original, data, batch_size)
    checked = list(itertools.islice(batches, _CHECKED_BATCHES))
    teacher, own = (_data.State(model, checked[0], "data") for model in (original, clustered))
    objective = _objective.Objective.of(original, _outputs.floats(teacher.first_outputs), outputs)
    if any(getattr(layer, "stateful", False) for layer in _model.layers(original)):
        fit_arguments["shuffle"] = False  # Each batch goes on from the one before it.
    with scope_of(clustered.weights):
        student = _Student(original, clustered, objective)
        student.compile(keras.optimizers.Adam(learning_rate), jit_compile=False)
    measure = _data.trace_for_batches(lambda x: student.distance(x, student(x)), checked)

    def from_one_state(function: Callable[[], Any]) -> Any:
        """Both models start from the same state and seeds, and get their own back afterwards."""
        return teacher.in_sequence(own.in_sequence(function, teacher.start_for(own)))()

    def mean_loss() -> float:
        return from_one_state(lambda: np.mean([measure(x) for x in checked]))

    before, weights = mean_loss(), clustered.get_weights()
    fit_arguments |= {"epochs": epochs, "callbacks": callbacks, "verbose": verbose}
    history = from_one_state(lambda: student.fit(**fit_arguments))
    after = mean_loss()
    if not after <= before:  # Also true of NaN.
        clustered.set_weights(weights)
        warnings.warn(
            f"Distilling took the loss from {before:.3g} to {after:.3g}, so the weights were put "
            "back. Try a lower learning_rate, or more data.",
            stacklevel=2,
        )
    return history


class _Student(keras.Model):
    """The clustered model, with a loss that compares its outputs with those of the original."""

    def __init__(
        self, original: keras.Model, clustered: keras.Model, objective: _objective.Objective
    ) -> None:
        super().__init__(name="distillation", autocast=False, dtype=clustered.dtype_policy)
        self.clustered, self.built = clustered, True
        # In a function, so that Keras does not take the original's weights for ours.
        self._original = lambda: original
        self._objective = objective
        prepare_if_distributed(self)

    @property
    def trainable_weights(self) -> list[keras.Variable]:
        """All but the dynamic tables, which are not clustered, and would grow."""
        return [v for v in super().trainable_weights if not isinstance(v, StandIn)]

    def call(self, x: Any) -> Any:
        return self.clustered(x, training=False)

    def compute_loss(
        self, x: Any = None, y: Any = None, y_pred: Any = None, *_: Any, **__: Any
    ) -> Any:
        return self.distance(x, y_pred)

    def distance(self, x: Any, predictions: Any) -> tf.Tensor:
        expected = _outputs.floats(self._original()(x, training=False))
        targets = [tf.stop_gradient(y) for y in expected]
        return self._objective.loss(targets, _outputs.floats(predictions))
