"""Stops ids from changing on their way into a functional or Sequential model.

Such a model casts each input to the type of its `keras.Input`, and `fit` has made all floats
float32 before that. So a table would be given valid integers, but not the user's.
"""

import functools
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook import _model
from weightbook._compat import keras_layers, tf_functions
from weightbook.embeddings._layers import inputs
from weightbook.embeddings._table.names import TableLayer


def protect(model: keras.Model) -> None:
    """Has a model that was just made check the inputs that lead to a table, if it has any."""
    if not getattr(model, "outputs", None) or not (id_inputs := _id_inputs(model)):
        return
    if isinstance(model, keras.Sequential):
        model.autocast = False  # This leaves the cast to the functional model inside it.
    else:
        specs = {i: spec for i, spec in enumerate(model.inputs) if id(spec) in id_inputs}
        keras_layers.before_casting_inputs(model, functools.partial(_checked, specs))


def _checked(specs: dict[int, keras.KerasTensor], batch: list[Any]) -> list[Any]:
    return [
        _exact(x, specs[i]) if i in specs and _may_change(x, specs[i]) else x
        for i, x in enumerate(batch)
    ]


def _may_change(x: Any, spec: keras.KerasTensor) -> bool:
    if not (tf.is_tensor(x) or (isinstance(x, np.ndarray) and x.dtype.kind in "fiu")):
        return False
    given, wanted = tf.as_dtype(x.dtype), tf.as_dtype(spec.dtype)
    return wanted.is_integer and (
        given.is_floating or (given.is_integer and given.size > wanted.size)
    )


def _id_inputs(model: keras.Model) -> set[int]:
    """The ids of the symbolic tensors from which integers flow into a table."""
    seen, unvisited = set(), [(output, False) for output in model.outputs]
    while unvisited:
        tensor, has_ids = unvisited.pop()
        has_ids = has_ids and not tf.as_dtype(tensor.dtype).is_floating
        if (id(tensor), has_ids) not in seen:
            seen.add((id(tensor), has_ids))
            operation, call, _ = keras_layers.source_of(tensor)
            layers = _model.layers(operation) if isinstance(operation, keras.Layer) else []
            has_ids = has_ids or any(isinstance(layer, TableLayer) for layer in layers)
            unvisited += [(x, has_ids) for x in keras_layers.inputs_of_call(operation, call)]
    return {key for key, has_ids in seen if has_ids}


def _exact(batch: Any, spec: keras.KerasTensor) -> Any:
    """`batch`, once it is known that casting it to the input's type gives the user's ids."""
    batch = batch if tf.is_tensor(batch) else tf.constant(batch)
    given = inputs.values_of(batch)
    is_same = tf.cast(tf.cast(given, spec.dtype), given.dtype) == given
    is_exact = tf.reduce_all(
        is_same & inputs.is_exact(given) if given.dtype.is_floating else is_same
    )
    problem = (
        f"The ids for the {spec.dtype} input {spec.name} came as {given.dtype.name}, and may have "
        "been rounded or cut. Pass them as int64, to an input of that type. Keras turns all floats "
        "into float32 first."
    )
    cannot_tell = given.dtype.is_floating and tf_functions.is_compiled()  # XLA skips assertions.
    if cannot_tell or (tf.executing_eagerly() and not is_exact):
        raise ValueError(problem)
    with tf.control_dependencies([tf.debugging.Assert(is_exact, [problem])]):
        return tf.identity(batch)
