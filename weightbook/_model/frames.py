"""Turns pandas DataFrames and Series into the arrays that a model takes.

pandas is optional, so it is imported only once one of its objects has turned up.
"""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook._model import inputs

_TRUTH_VALUES = {"true": "1", "false": "0"}
_MAX_NAMES_SHOWN = 12


def is_frame(data: Any) -> bool:
    return is_pandas(data) and data.ndim == 2


def is_pandas(data: Any) -> bool:
    return hasattr(data, "iloc") and hasattr(data, "to_numpy")


def has_columns(frame: Any, names: list[str]) -> bool:
    return bool(names) and all(_position(frame, key, "The data") is not None for key in names)


def as_inputs(frame: Any, structure: Any, name: str) -> Any:
    """The frame as a model's inputs, given their specs in a `structure`, or None if not known.

    Each input takes the column of its name, in any case. A model with one input may instead take
    all the columns, in their order.
    """
    if structure is None:
        return as_array(frame, name)
    specs, wanted = keras.tree.flatten(structure), inputs.input_names(structure)
    positions = [_position(frame, key, name) for key in wanted]
    if len(specs) == 1 and (positions[0] is None or _width(specs[0]) != 1):
        arrays = [_all_columns(frame, specs[0], name)]
    elif None in positions:
        raise ValueError(
            f"{name} has no column for the input {wanted[positions.index(None)]}. Its columns "
            f"are: {_listed(frame.columns)}."
        )
    else:
        columns = (frame.iloc[:, [position]] for position in positions)
        arrays = [_all_columns(c, spec, name) for c, spec in zip(columns, specs, strict=True)]
    return keras.tree.pack_sequence_as(structure, arrays)


def as_array(data: Any, name: str) -> np.ndarray:
    """A Series as a vector or a frame as a matrix, when no spec says what type it is to have."""
    if is_frame(data):
        columns = [as_array(data.iloc[:, i], name) for i in range(data.shape[1])]
        is_text = [column.dtype == object for column in columns]
        if any(is_text) and not all(is_text):
            columns = [numbers(data.iloc[:, i], name) for i in range(data.shape[1])]
        return np.stack(columns, 1)
    values = np.asarray(data)
    if values.dtype != object:
        return values
    if any(isinstance(value, str | bytes) for value in values):
        return _texts(data)
    return np.stack(list(values)) if len(values) and np.ndim(values[0]) else numbers(data, name)


def numbers(column: Any, name: str) -> np.ndarray:
    """A column as numbers. It may hold them as text, as one from a CSV file does."""
    import pandas as pd

    if (values := np.asarray(column)).dtype.kind in "biuf":
        return values
    texts = column.astype(object).map(str).str.strip()
    found = pd.to_numeric(texts.str.lower().replace(_TRUTH_VALUES), errors="coerce")
    if (is_bad := np.asarray(found.isna())).any():
        row = int(is_bad.argmax())
        raise ValueError(
            f"In {name}, row {column.index[row]} of the column {column.name!r} is "
            f"{texts.iloc[row][:40]!r}, where the model takes a number. Correct it, as in 1234.5, "
            "or leave that row or column out."
        )
    return np.asarray(found)


def _all_columns(frame: Any, spec: tf.TensorSpec, name: str) -> np.ndarray:
    """The whole frame as one input."""
    width, count = _width(spec), frame.shape[1]
    columns = [frame.iloc[:, i] for i in range(count)]
    if count == 1 and len(frame) and np.ndim(frame.iloc[0, 0]):  # Each cell holds a vector.
        return as_array(columns[0], name)
    if width not in (None, count):
        raise ValueError(
            f"The model's input {spec.name} takes {width} of the {count} columns of {name}: "
            f"{_listed(frame.columns)}. Keep just those, in the model's order."
        )
    if spec.dtype == tf.string:
        matrix = np.stack(list(map(_texts, columns)), 1)
    else:
        # Each is cast by itself, since a large integer would be rounded beside a float.
        matrix = np.stack([_cast(numbers(c, name), spec, c.name, name) for c in columns], 1)
    return matrix if width is None else matrix.reshape(len(matrix), *spec.shape[1:])


def _cast(values: np.ndarray, spec: tf.TensorSpec, column: Any, name: str) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        cast = values.astype(spec.dtype.as_numpy_dtype)
    if not spec.dtype.is_floating and (cast != values).any():
        raise ValueError(
            f"In {name}, the column {column!r} holds {values[cast != values][0]}, where the model "
            f"takes {spec.dtype.name}. Correct it, or leave that row out."
        )
    return cast


def _texts(column: Any) -> np.ndarray:
    """A missing text is an empty one."""
    values = column.astype(object).where(column.notna(), "")
    return np.array([v if isinstance(v, bytes) else str(v) for v in values], object)


def _width(spec: tf.TensorSpec) -> int | None:
    sizes = list(spec.shape[1:])
    return None if None in sizes else math.prod(sizes)


def _position(frame: Any, key: str, name: str) -> int | None:
    """Of the column with this name or, failing that, with this name in another case."""
    titles = list(map(str, frame.columns))
    found = [i for i, title in enumerate(titles) if title == key] or [
        i for i, title in enumerate(titles) if title.strip().casefold() == str(key).casefold()
    ]
    if len(found) > 1:
        raise ValueError(f"{name} has {len(found)} columns named {key}. Keep one.")
    return found[0] if found else None


def _listed(titles: Sequence[Any]) -> str:
    more = ", ..." if len(titles) > _MAX_NAMES_SHOWN else ""
    return ", ".join(map(str, titles[:_MAX_NAMES_SHOWN])) + more
