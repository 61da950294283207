"""Turns pandas DataFrames and Series into the arrays that a model takes.

pandas is optional, so it is imported only once one of its objects has turned up.
"""

import math
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook._base import numerals
from weightbook._data import inputs

# Titles of a column that counts the rows. pandas makes the last when it reads its own index back.
_ROW_NUMBERS = re.compile(r"id|idx|index|row|#|unnamed: \d+", re.IGNORECASE)
_MAX_NAMES_SHOWN = 12


def is_frame(data: Any) -> bool:
    return is_pandas(data) and data.ndim == 2


def is_pandas(data: Any) -> bool:
    return hasattr(data, "iloc") and hasattr(data, "to_numpy")


def has_columns(titles: Sequence[Any], names: list[str]) -> bool:
    return bool(names) and {_comparable(name) for name in names} <= set(map(_comparable, titles))


def as_inputs(frame: Any, structure: Any, name: str) -> Any:
    """The frame as a model's inputs, given their specs in a `structure`, or None if not known.

    Each input takes the column of its name, in any case. A model with one input may instead take
    all the columns, in their order.
    """
    frame = frame.iloc[:, [title != "" for title in frame.columns]]
    if structure is None:
        return as_array(frame, name)
    specs, wanted = keras.tree.flatten(structure), inputs.input_names(structure)
    positions = [_position(frame, key, name) for key in wanted]
    if len(specs) == 1 and (positions[0] is None or _width(specs[0]) != 1):
        groups = [_all_columns(frame, specs[0])]
    elif None in positions:
        raise ValueError(
            f"{name} has no column for the input {wanted[positions.index(None)]}. Its columns "
            f"are: {_listed(frame.columns)}."
        )
    else:
        groups = [[position] for position in positions if position is not None]
    pairs = list(zip(groups, specs, strict=True))
    columns = {
        i: spec for group, spec in pairs if _is_flat(frame, group, spec, name) for i in group
    }
    # The numbers are read together, since one column can show what a comma means in another.
    numeric = {i: spec for i, spec in columns.items() if spec.dtype != tf.string}
    are_whole = [spec.dtype.is_integer for spec in numeric.values()]
    values = dict(
        zip(numeric, as_numbers(frame.iloc[:, list(numeric)], name, are_whole), strict=True)
    )

    def one_input(group: list[int], spec: tf.TensorSpec) -> np.ndarray:
        if group[0] not in columns:
            return as_array(frame.iloc[:, group[0]], name)
        if spec.dtype == tf.string:
            matrix = np.stack([_texts(frame.iloc[:, i]) for i in group], 1)
        else:
            matrix = _cast([values[i] for i in group], spec, frame.iloc[:, group], name)
        return matrix if _width(spec) is None else matrix.reshape(len(matrix), *spec.shape[1:])

    return keras.tree.pack_sequence_as(structure, [one_input(*pair) for pair in pairs])


def as_array(data: Any, name: str) -> np.ndarray:
    """A Series as a vector or a frame as a matrix, when no spec says what type it is to have."""
    if is_frame(data):
        columns = [as_array(data.iloc[:, i], name) for i in range(data.shape[1])]
        is_text = [column.dtype == object for column in columns]
        return np.stack(as_numbers(data, name) if any(is_text) and not all(is_text) else columns, 1)
    values = np.asarray(data)
    if values.dtype != object:
        return values
    if any(isinstance(value, str | bytes) for value in values):
        return _texts(data)
    if len(values) and np.ndim(values[0]):
        return np.stack(list(values))
    return as_numbers(data.to_frame(), name)[0]


def as_numbers(frame: Any, name: str, are_whole: Sequence[bool] | None = None) -> list[np.ndarray]:
    """Each column as numbers. It may hold them as text, as one from a CSV file does."""
    arrays = [np.asarray(frame.iloc[:, i]) for i in range(frame.shape[1])]
    texts = [i for i, array in enumerate(arrays) if array.dtype.kind not in "biuf"]
    try:
        parsed = numerals.parse(
            [list(map(_spelled, frame.iloc[:, i].astype(object))) for i in texts],
            [bool(are_whole and are_whole[i]) for i in texts],
            frame.attrs.get("may_have_decimal_comma", False),
        )
    except numerals.BadCell as error:
        raise _bad_cell(frame.iloc[:, texts[error.column]], error.row, name, str(error)) from None
    found = dict(zip(texts, parsed, strict=True))
    return [found.get(i, array) for i, array in enumerate(arrays)]


def _bad_cell(column: Any, row: int, name: str, why: str) -> ValueError:
    place = "line" if column.index.name == "line" else "row"
    return ValueError(
        f"In {name}, {place} {column.index[row]} of the column {column.name!r} is "
        f"{str(column.iloc[row])[:40]!r}, {why}."
    )


def _spelled(value: Any) -> str:
    """The point of a float is a decimal point, and an exponent leaves no doubt of that."""
    return f"{value:.17e}" if isinstance(value, float) else str(value)


def _all_columns(frame: Any, spec: tf.TensorSpec) -> list[int]:
    """Their positions. One that counts the rows is left out, unless the input is as wide as all."""
    every = list(range(frame.shape[1]))
    others = [i for i in every if not _ROW_NUMBERS.fullmatch(str(frame.columns[i]))]
    return every if _width(spec) == len(every) else others or every


def _is_flat(frame: Any, group: list[int], spec: tf.TensorSpec, name: str) -> bool:
    """Whether these columns have a cell for each value of the input, and not a whole vector."""
    if len(group) == 1 and len(frame) and np.ndim(frame.iloc[0, group[0]]):
        return False
    if (width := _width(spec)) not in (None, len(group)):
        raise ValueError(
            f"The model's input {spec.name} takes {width} of the {len(group)} columns of {name}: "
            f"{_listed(frame.columns[group])}. Keep just those, in the model's order."
        )
    return True


def _cast(columns: list[np.ndarray], spec: tf.TensorSpec, frame: Any, name: str) -> np.ndarray:
    """A matrix. Each is cast by itself, since a large integer would be rounded beside a float."""
    casts, changes = zip(*(inputs.cast(column, spec.dtype) for column in columns), strict=True)
    rows, places = np.nonzero(np.stack(changes, 1))
    if len(rows) and not spec.dtype.is_floating:
        why = f"where the model takes {spec.dtype.name}. {inputs.HOW_TO_BE_WHOLE}"
        raise _bad_cell(frame.iloc[:, places[0]], rows[0], name, why)
    # Of a subclassed model the type is only a guess, and these may be ids that it takes whole.
    are_ids = len(rows) and all(column.dtype == np.int64 for column in columns)
    return np.stack(columns if are_ids else casts, 1)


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
        i for i, title in enumerate(titles) if _comparable(title) == _comparable(key)
    ]
    if len(found) > 1:
        raise ValueError(f"{name} has {len(found)} columns named {key}. Keep one.")
    return found[0] if found else None


def _comparable(title: Any) -> str:
    """A title without the differences of case, outer spaces and Unicode form."""
    return unicodedata.normalize("NFC", str(title)).strip().casefold()


def _listed(titles: Sequence[Any]) -> str:
    more = ", ..." if len(titles) > _MAX_NAMES_SHOWN else ""
    return ", ".join(map(str, titles[:_MAX_NAMES_SHOWN])) + more
