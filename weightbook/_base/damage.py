"""Reports a file that is damaged, forged or too new, in one way for every format."""

import contextlib
import zlib
from collections.abc import Iterator
from typing import Any


class Damaged(Exception):
    """What is wrong with a file. `reporting_damage` adds the file's name."""


def require(condition: Any, cause: str) -> None:
    if not condition:
        raise Damaged(cause)


@contextlib.contextmanager
def reporting_damage(path: str, *library_errors: type[Exception]) -> Iterator[None]:
    """Turns any failure to make sense of a file into a ValueError that names the file."""
    malformed = KeyError, IndexError, TypeError, AttributeError, OverflowError, RecursionError
    caught: tuple[type[Exception], ...] = (Damaged, zlib.error, *library_errors, *malformed)
    try:
        yield
    except caught as error:
        cause = str(getattr(error, "message", error))[:300]
        if isinstance(error, malformed):
            cause = f"its manifest is malformed ({type(error).__name__}: {cause})"
        raise ValueError(f"{path} is damaged: {cause}. Copy or save it again.") from error


def check_version(path: str, version: Any, newest: int) -> None:
    require(type(version) is int and version >= 1, "it has no valid format version")
    if version > newest:
        raise ValueError(
            f"{path} has format version {version}, and this weightbook reads up to {newest}. "
            "Upgrade weightbook."
        )
