"""A table as a header and chunks of columns, which every stored form holds.

docs/shard-format.md describes them.
"""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from weightbook.embeddings._table import hashing as _keys

FORMAT_VERSION = 1
ROWS, WAITING = PARTS = "rows", "waiting"
SLOT = "slot."

# Its part, and its columns as arrays or tensors.
Chunk = tuple[str, dict[str, Any]]


class NewerError(ValueError):
    """The format is a later release's."""


@dataclasses.dataclass(frozen=True)
class Header:
    """What a stored table holds.

    Attributes:
        name: The layer's name, which may differ among workers if Keras made it up.
        width: The number of values in a row.
        dtype: Their type, and the slots'.
        key_dtype: "int64" or "string", or None if the table has never had a key.
        step: The number of training steps so far.
        has_usage: Whether the rows have counters.
        optimizer: The kind of optimizer that the slots are for, if that is known.
        slots: The first value of each slot.
    """

    name: str = dataclasses.field(compare=False, repr=False)
    width: int
    dtype: str
    key_dtype: str | None
    step: int
    has_usage: bool
    optimizer: str | None
    slots: dict[str, float]

    @property
    def chunk_size(self) -> int:
        """Rows in a chunk. A multiple of 64, at which TensorFlow slices without copying."""
        return 64 * max(1, min(2**12, 2**16 // self.width))

    def columns(self, part: str) -> dict[str, tuple[str, tuple[int, ...]]]:
        """The type of each column, and the shape of one of its rows."""
        columns: dict[str, tuple[str, tuple[int, ...]]] = {"keys": ("int64", ())}
        if part == WAITING or self.has_usage:
            columns["usage"] = "int64", (2,)
        if part == ROWS:
            if self.key_dtype == "string":
                columns["texts"] = "object", ()
            for name in "values", *(SLOT + slot for slot in self.slots):
                columns[name] = self.dtype, (self.width,)
        return columns

    def check(self, part: str, columns: dict[str, np.ndarray]) -> None:
        for name, (dtype, shape) in self.columns(part).items():
            values, expected = columns[name], (columns["keys"].size, *shape)
            if (values.dtype.name, values.shape) != (dtype, expected):
                raise ValueError(f"its {name} are {values.dtype} of shape {values.shape}")

    def to_json(self, **more: Any) -> bytes:
        return json.dumps({"version": FORMAT_VERSION, **dataclasses.asdict(self), **more}).encode()


@dataclasses.dataclass(frozen=True)
class Contents:
    """A stored table. `chunks` reads it anew each time, and raises if it is damaged."""

    source: str
    header: Header
    chunks: Callable[[], Iterator[Chunk]]


def parse_header(text: bytes) -> tuple[Header, dict[str, Any]]:
    """The header, and all the fields that were stored with it."""
    fields = json.loads(text)
    if fields["version"] > FORMAT_VERSION:
        raise NewerError(
            f"has format version {fields['version']}, and this weightbook reads up to "
            f"{FORMAT_VERSION}. Upgrade weightbook."
        )
    header = Header(**{field.name: fields[field.name] for field in dataclasses.fields(Header)})
    is_sound = (
        isinstance(header.width, int)
        and header.width > 0
        and isinstance(header.step, int)
        and header.dtype in ("float32", "float64")
        and header.key_dtype in (None, *_keys.KEY_DTYPES)
        and all(isinstance(fill, int | float) for fill in header.slots.values())
    )
    if not is_sound:
        raise ValueError("its header makes no sense")
    return header, fields


@contextlib.contextmanager
def reading(source: str, *errors: type[Exception]) -> Iterator[None]:
    """Reports whatever is wrong with a stored table as a ValueError that names `source`."""
    faults = ValueError, LookupError, TypeError, AttributeError
    try:
        yield
    except NewerError as error:
        raise ValueError(f"{source} {error}") from None
    except faults + errors as error:
        cause = getattr(error, "message", None) or str(error)
        raise ValueError(
            f"{source} is cut short, damaged or from another save ({cause}). No table was changed; "
            "use an earlier copy."
        ) from error
