"""Finds the inputs that a model takes, and which of a user's arrays is for which input."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook._model.structure import walking


def signature_of(model: keras.Layer, input_signature: Sequence[Any] | None) -> list[Any]:
    """One structure of `tf.TensorSpec` for each argument of the model.

    They come from `input_signature` if the user gave one, and otherwise from the model.
    """
    if input_signature is not None:
        if not isinstance(input_signature, list | tuple):
            input_signature = [input_signature]
        return keras.tree.map_structure(_as_spec, list(input_signature))
    source = walking.unwrapped(model)
    if (symbolic := walking.symbolic_inputs(source)) is not None:
        return [keras.tree.map_structure(_as_spec, symbolic)]
    # A subclassed model knows only the shapes that it was built with.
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


def known_specs(model: keras.Layer) -> list[Any]:
    """The spec of each input in a flat list, which is empty if the model does not tell."""
    try:
        return keras.tree.flatten(signature_of(model, None))
    except ValueError:
        return []


def known_structure(model: keras.Layer) -> Any:
    """The specs of the model's one argument, or None for a subclassed model that does not tell."""
    try:
        (structure,) = signature_of(model, None)
    except ValueError:
        return None
    return structure


def input_names(structure: Any) -> list[str]:
    """The name of each spec in a structure: its key in a dict, or else its own."""
    return [
        path[-1] if path and isinstance(path[-1], str) else spec.name
        for path, spec in keras.tree.flatten_with_path(structure)
    ]


def arrange_inputs(model: keras.Layer, arrays: Mapping[str, np.ndarray], name: str) -> Any:
    """Puts the arrays of a .npz file into the structure that the model takes.

    They are matched by name or, if `numpy.savez` had to name them itself, by position.
    """
    if (structure := known_structure(model)) is None:
        return next(iter(arrays.values())) if len(arrays) == 1 else arrays
    wanted = input_names(structure)
    if not set(wanted) <= set(arrays):
        is_only_input = len(arrays) == len(wanted) == 1
        are_unnamed = list(arrays) == [f"arr_{i}" for i in range(len(wanted))]
        # The keys of a dict have no order that unnamed arrays could follow.
        if not (is_only_input or (are_unnamed and not isinstance(structure, dict))):
            raise ValueError(
                f"{name} must have an array for each input: {', '.join(map(str, wanted))}. It has "
                f"{', '.join(arrays) or 'none'}. Write it with numpy.savez, and those names."
            )
        wanted = list(arrays)
    return keras.tree.pack_sequence_as(structure, [arrays[key] for key in wanted])


def match_specs(
    data: Any, specs: list[tf.TensorSpec], min_length: int, name: str
) -> list[np.ndarray]:
    """An array for each spec, by name or else in order. Their shapes must fit the specs."""
    if isinstance(data, dict) and set(data) == {spec.name for spec in specs}:
        data = [data[spec.name] for spec in specs]
    arrays = [np.asarray(array) for array in keras.tree.flatten(data)]
    fits = len(arrays) == len(specs) and all(
        array.ndim
        and len(array) == len(arrays[0]) >= min_length
        and spec.shape[1:].is_compatible_with(array.shape[1:])
        for array, spec in zip(arrays, specs, strict=True)
    )
    if not fits:
        wanted = ", ".join(f"{spec.name} {spec.shape}" for spec in specs)
        raise ValueError(
            f"{name} must be a batch for each input ({wanted}); got "
            f"{[array.shape for array in arrays[:5]]}."
        )
    return arrays


def _as_spec(value: Any) -> tf.TypeSpec:
    if isinstance(value, tf.TypeSpec):
        return value
    if not isinstance(value, keras.KerasTensor | keras.InputSpec):
        raise ValueError(f"input_signature must hold tf.TensorSpec objects; got {value!r}.")
    return tf.TensorSpec(value.shape, value.dtype or "float32", value.name)
