"""Checks a user's arguments, and says what was expected."""

import difflib
import enum
import importlib.util
import math
import numbers
import os
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import numpy as np


def reject_unknown(names: Iterable[str], known: Iterable[str]) -> None:
    """Raises for the first name that is not known, with the one that was probably meant."""
    known = sorted(known)
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(str(name), known, n=1)
            hint = f"Did you mean {close[0]}?" if close else f"Choose from {', '.join(known)}."
            raise ValueError(f"Unknown option {name!r}. {hint}")


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False; got {value!r}.")
    return bool(value)


def one_of(name: str, value: Any, known: Sequence[str | None]) -> Any:
    if not isinstance(value, str | None) or value not in known:
        raise ValueError(f"{name} must be one of {', '.join(map(str, known))}; got {value!r}.")
    return value


_Enum = TypeVar("_Enum", bound=enum.Enum)


def member(kind: type[_Enum], name: str, value: Any) -> _Enum:
    """Accepts a member, its value, or its name in any case."""
    if isinstance(value, str):
        short = value.removeprefix(f"{kind.__name__}.").upper()
        if short in kind.__members__:
            return kind[short]
    raise ValueError(f"{name} must be one of {', '.join(kind.__members__)}; got {value!r}.")


def share(name: str, value: Any) -> float:
    """A number from 0 up to 1, but not 1 itself."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) < 1:
        raise ValueError(f"{name} must be at least 0 and below 1, such as 0.5; got {value!r}.")
    return float(value)


def positive(name: str, value: Any) -> float:
    """A finite number above zero."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a number above 0; got {value!r}.")
    return float(value)


def pair(name: str, value: Any) -> tuple[int, int]:
    """Two integers above zero."""
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise ValueError(f"{name} must be two integers, such as (2, 4); got {value!r}.")
    return integer(name, value[0], 1), integer(name, value[1], 1)


def m_by_n(name: str, value: Any) -> tuple[int, int]:
    zeros, length = pair(name, value)
    if zeros >= length:
        raise ValueError(f"{name} is m zeros in each n values, so m must be less; got {value!r}.")
    return zeros, length


def log_dir(value: Any) -> str:
    """A folder for summaries. It also checks that TensorBoard, which they need, is installed."""
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ValueError(f"log_dir must be the path of a directory; got {value!r}.")
    if importlib.util.find_spec("tensorboard") is None:
        raise ImportError("Writing summaries needs TensorBoard: pip install tensorboard")
    return os.fspath(value)


def integer(name: str, value: Any, low: int, high: int | None = None) -> int:
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not whole or value < low or (high is not None and value > high):
        limits = f"of at least {low}" if high is None else f"from {low} to {high}"
        raise ValueError(f"{name} must be an integer {limits}; got {value!r}.")
    return int(value)
