"""Finds the inputs that a model takes, and which of a user's arrays is for which input."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook import _model

HOW_TO_BE_WHOLE = "Give whole numbers that fit it, and keep large ones out of floats"


def signature_of(model: keras.Layer, input_signature: Sequence[Any] | None) -> list[Any]:
    """One structure of `tf.TensorSpec` for each argument of the model.

    They come from `input_signature` if the user gave one, and otherwise from the model.
    """
    if input_signature is not None:
        if not isinstance(input_signature, list | tuple):
            input_signature = [input_signature]
        return keras.tree.map_structure(_as_spec, list(input_signature))
    source = _model.unwrapped(model)
    if (symbolic := _model.symbolic_inputs(source)) is not None:
        specs = [_named_spec(path, x) for path, x in keras.tree.flatten_with_path(symbolic)]
        return [keras.tree.pack_sequence_as(symbolic, specs)]
    # A subclassed model knows only the shapes that it was built with.
    config = source.get_build_config() or {}
    shapes = list(config.get("shapes_dict", config).values())
    if not shapes or None in shapes:
        raise ValueError(
            f"The inputs of {model.name} are not known. Pass input_signature, such as "
            "[tf.TensorSpec([None, 28, 28], 'float32')]."
        )
    while isinstance(source, keras.Sequential) and source.layers:  # Its own type is a guess.
        source = _model.unwrapped(source.layers[0])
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


def declared_structure(model: keras.Layer) -> Any:
    """`known_structure`, but None where the types are only a guess, as for a subclassed model."""
    is_declared = _model.symbolic_inputs(_model.unwrapped(model)) is not None
    return known_structure(model) if is_declared else None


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


def conformed(x: Any, structure: Any, name: str) -> Any:
    """Arrays in the order, ranks and types of a `structure` of specs, as Keras would take them.

    A dict goes by name, and anything else in order. What has too few or too many arrays is left for
    the model to refuse. So is the cast to floats, which would only make images larger.
    """
    specs = keras.tree.flatten(structure)
    if isinstance(x, Mapping) and not any(map(keras.tree.is_nested, x.values())):
        choices = input_names(structure), [spec.name for spec in specs]
        keys = next((keys for keys in choices if set(keys) <= set(x)), None)
        if keys is None and len(x) < len(specs):  # Some inputs may be optional.
            return x
        if keys is None and not len(x) == len(specs) == 1:
            raise ValueError(
                f"{name} must have an array for each input: {', '.join(map(str, choices[0]))}. It "
                f"has {', '.join(map(str, x))}."
            )
        x = [x[key] for key in keys or x]
    if len(arrays := keras.tree.flatten(x)) != len(specs):
        return x
    fitted = [_conformed(array, spec, name) for array, spec in zip(arrays, specs, strict=True)]
    return keras.tree.pack_sequence_as(structure, fitted)


def cast(values: np.ndarray, dtype: tf.DType) -> tuple[np.ndarray, np.ndarray]:
    """The numbers in another type, and where they are no longer the same for sure."""
    if values.dtype == object:  # Python's integers, of which some are too large for int64.
        low, high = (dtype.min, dtype.max) if dtype.is_integer else (-np.inf, np.inf)
        result = values.clip(low, high).astype(dtype.as_numpy_dtype)
        return result, result.astype(object) != values
    with np.errstate(invalid="ignore", over="ignore"):
        result = values.astype(dtype.as_numpy_dtype)
        is_changed = (result.astype(values.dtype) != values) | ((result < 0) != (values < 0))
    if values.dtype in (np.float32, np.float64):  # A large id was rounded when it became a float.
        is_changed |= np.abs(values) >= 2.0 ** (np.finfo(values.dtype).nmant + 1)
    return result, is_changed


def _conformed(array: Any, spec: tf.TypeSpec, name: str) -> Any:
    if not (isinstance(array, np.ndarray | tf.Tensor) and isinstance(spec, tf.TensorSpec)):
        return array
    array, rank = np.asarray(array), spec.shape.rank
    if rank == array.ndim + 1 and spec.shape[-1] == 1:
        array = array[..., None]
    elif rank and rank == array.ndim - 1 and array.shape[-1] == 1:
        array = array[..., 0]
    is_whole = spec.dtype.is_integer or spec.dtype.is_bool
    if is_whole and array.dtype.kind in "biuf" and array.dtype != spec.dtype.as_numpy_dtype:
        result, is_changed = cast(array, spec.dtype)
        if is_changed.any():
            raise ValueError(
                f"{name} holds {array[is_changed][0]}, where the input {spec.name} takes "
                f"{spec.dtype.name}. {HOW_TO_BE_WHOLE}."
            )
        return result
    return array


def _named_spec(path: tuple[Any, ...], symbolic: keras.KerasTensor) -> tf.TensorSpec:
    """An input that was given no name takes that of its key in a dict."""
    is_made_up = re.fullmatch(r"(keras_tensor|input_layer)(_\d+)?", symbolic.name)
    key = path[-1] if path and isinstance(path[-1], str) else ""
    name = key if is_made_up and re.fullmatch(r"[A-Za-z]\w*", key, re.ASCII) else symbolic.name
    return tf.TensorSpec(symbolic.shape, symbolic.dtype, name)


def _as_spec(value: Any) -> tf.TypeSpec:
    if isinstance(value, tf.TypeSpec):
        return value
    if not isinstance(value, keras.KerasTensor | keras.InputSpec):
        raise ValueError(f"input_signature must hold tf.TensorSpec objects; got {value!r}.")
    return tf.TensorSpec(value.shape, value.dtype or "float32", value.name)
