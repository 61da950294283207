"""The hash tables of layers such as StringLookup and IntegerLookup."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook import _model
from weightbook._base import searching


def resources(model: keras.Layer) -> list[Any]:
    """The tables and other resources that a model's layers hold, also in lists and dicts."""
    found, seen = [], set()
    unvisited = [member for layer in _model.layers(model) for member in vars(layer).values()]
    while unvisited:
        if id(member := unvisited.pop()) in seen:
            continue
        seen.add(id(member))
        if isinstance(member, tf.saved_model.experimental.TrackableResource):
            if "lookup" not in vars(member):  # Or a search has taken its place.
                found.append(member)
        elif isinstance(member, Mapping | tf.Module):
            unvisited += (member if isinstance(member, Mapping) else vars(member)).values()
        elif isinstance(member, list | tuple):
            unvisited += member
    return found


def static_tables(model: keras.Layer) -> list[tf.lookup.StaticHashTable]:
    return [each for each in resources(model) if isinstance(each, tf.lookup.StaticHashTable)]


@contextlib.contextmanager
def searching_integer_tables(model: keras.Layer) -> Iterator[None]:
    """Turns each table of numbers, which LiteRT and ONNX lack, into a binary search."""
    tables = [
        table
        for table in static_tables(model)
        if table.key_dtype.is_integer and table.value_dtype != tf.string
    ]
    try:
        for table in tables:
            keys, values = map(np.asarray, table.export())
            order, default = np.argsort(keys), np.asarray(table.default_value)
            vars(table)["lookup"] = functools.partial(_search, keys[order], values[order], default)
        yield
    finally:
        for table in tables:
            vars(table).pop("lookup", None)


def _search(
    known: np.ndarray, values: np.ndarray, default: np.ndarray, keys: tf.Tensor, name: Any = None
) -> tf.Tensor:
    """`StaticHashTable.lookup`, for sorted keys."""
    if not len(known):
        return tf.fill(tf.shape(keys), default)
    table = tf.constant(known)
    place = searching.last_not_above(table, len(known), keys)
    place = tf.where(tf.gather(table, place) == keys, place, len(known))
    return tf.gather(np.append(values, default), place)
