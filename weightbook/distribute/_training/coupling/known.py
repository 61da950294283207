"""Recognizes the parts of Keras and weightbook that treat each example by itself."""

import functools
import inspect
from typing import Any

import keras

from weightbook._compat import keras_training

# Parts of the names of Keras's losses and metrics that can look across a batch.
_ACROSS_THE_BATCH = "circle", "dice", "tversky", "cosine", "correlation"


def is_plain(model: keras.Model, step: str) -> bool:
    """Whether the method `step` only averages over examples, so that it needs no rehearsal."""
    layers = keras_training.layers_in(model)
    if step == "predict_step":
        parts = [model.predict_step]
    else:
        parts = [getattr(model, step), model.compute_loss, model.compute_metrics]
        parts += [*keras_training.compiled_losses(model), *keras_training.compiled_metrics(model)]
        # Older versions of Keras sum this over the batch.
        if any(layer.activity_regularizer for layer in layers):
            return False
    # A functional model can also hold bare ops, such as a product of two batches.
    operations = [op for layer in layers for op in getattr(layer, "operations", [])]
    has_only_layers = all(isinstance(op, keras.Layer) for op in operations)
    return has_only_layers and all(map(is_stock, [*parts, *layers]))


def is_stock(part: Any) -> bool:
    """Whether a function, or an object with the functions that it holds, is a known one."""
    if inspect.isroutine(part) or isinstance(part, functools.partial):
        return _is_known(part)
    held = [x for x in vars(part).values() if callable(x)]
    if isinstance(part, keras.Metric) and any(isinstance(x, keras.Loss) for x in held):
        return False  # A loss divides by the number of replicas.
    axes = vars(part).get("axis")  # Axis 0 is that of the examples.
    return all(map(_is_known, [part, *held])) and 0 not in keras.tree.flatten(axes)


def _is_known(part: Any) -> bool:
    while isinstance(part, functools.partial):
        part = part.func
    code = part if inspect.isroutine(part) else type(part)
    package = (getattr(code, "__module__", None) or "").partition(".")[0]
    name = code.__name__.lower()
    return package in ("keras", "weightbook") and not any(x in name for x in _ACROSS_THE_BATCH)
