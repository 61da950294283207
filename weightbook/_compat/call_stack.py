"""Looks at the running Python functions, for what TensorFlow and Keras do not pass as arguments."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import TypeVar

T = TypeVar("T")


def frames() -> Iterator[FrameType]:
    """The frames of this thread, from the innermost out."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def callers(cls: type[T]) -> Iterator[T]:
    """The instances of `cls` whose methods are running, from the innermost out."""
    for frame in frames():
        is_method = frame.f_code.co_varnames[:1] == ("self",)
        if is_method and isinstance(instance := frame.f_locals.get("self"), cls):
            yield instance


def keras_is_guessing_input_types() -> bool:
    """Whether Keras is calling a subclassed model on float inputs that it made from shapes alone.

    It does so to build a model from its config, and for the default signature of an export.
    """
    names = (frame.f_code.co_name for frame in frames())
    return any("serving_default" in name or "_build_by_run" in name for name in names)
