"""The inputs that a model takes."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from weightbook._model.structure import walking


def signature_of(model: keras.Layer, input_signature: Sequence[Any] | None) -> list[Any]:
    """One structure of `tf.TensorSpec` for each argument of the model."""
    if input_signature is not None:
        if not isinstance(input_signature, list | tuple):
            input_signature = [input_signature]
        return keras.tree.map_structure(_as_spec, list(input_signature))
    source = model.layer if isinstance(model, walking.Transparent) else model
    if walking.is_functional(source):
        return [keras.tree.map_structure(_as_spec, source.input)]
    if walking.is_graph(source) and getattr(source, "inputs", None):
        return [_as_spec(source.inputs[0])]
    config = source.get_build_config() or {}
    shapes = list(config.get("shapes_dict", config).values())
    if not shapes or None in shapes:
        raise ValueError(
            f"The inputs of {model.name} are not known. Pass input_signature, such as "
            "[tf.TensorSpec([None, 28, 28], 'float32')]."
        )
    return [
        keras.tree.map_shape_structure(
            lambda shape: tf.TensorSpec([None, *shape[1:]], source.input_dtype), structure
        )
        for structure in shapes
    ]


def _as_spec(value: Any) -> tf.TypeSpec:
    if isinstance(value, tf.TypeSpec):
        return value
    if not isinstance(value, keras.KerasTensor | keras.InputSpec):
        raise ValueError(f"input_signature must hold tf.TensorSpec objects; got {value!r}.")
    return tf.TensorSpec(value.shape, value.dtype or "float32", value.name)
