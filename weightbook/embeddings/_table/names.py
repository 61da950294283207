"""Tells the names that users give from those that Keras makes up, which vary from run to run."""

import re
import zlib
from collections.abc import Sequence
from typing import Any

import keras


class TableLayer:
    """Marks the classes of layer that hold a table."""


def as_given(name: str) -> str:
    """Drops the counters that Keras adds to a class's name, but not a user's own numbers.

    `dense_3/kernel` becomes `dense/kernel`, and `ranker_1_users` becomes `ranker_users` if there is
    a class of layer called `Ranker`. `feature_3` stays as it is.
    """
    classes = _names_of_subclasses(keras.Layer) if re.search(r"_\d", name) else set()

    def without_counter(match: re.Match[str]) -> str:
        return match[1] if match[1].replace("_", "") in classes else match[0]

    return re.sub(r"(?<![^/])([a-z0-9_]+?)_\d+(?![a-z0-9])", without_counter, name)


def is_made_up(name: str) -> bool:
    """Whether this is what Keras calls a table that was given no name."""
    return re.sub(r"_\d+$", "", name).replace("_", "") in _names_of_subclasses(TableLayer)


def description(tables: Sequence[Any]) -> list[int]:
    """Numbers that workers compare, to know that they mean the same tables."""
    text = repr([(t.given_name, t.options.dtype) for t in tables])
    return [*(t.options.width for t in tables), zlib.crc32(text.encode())]


def _names_of_subclasses(base: type) -> set[str]:
    found, unvisited = set(), [base]
    while unvisited:
        found.add((cls := unvisited.pop()).__name__.replace("_", "").lower())
        unvisited += type.__subclasses__(cls)
    return found
