"""What every stored form of a table holds: a header, and the rows in chunks.

docs/shard-format.md describes both.
"""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from weightbook._base import damage
from weightbook.embeddings._table import hashing
from weightbook.embeddings._table.columns import ALIGNMENT
from weightbook.embeddings._table.store import Columns
from weightbook.embeddings._table.table import PARTS, ROWS, SLOT, WAITING, Delta, Slot

# Version 2 added `row_dtype`, and version 3 `seed` and `slot_widths`.
FORMAT_VERSION = 3
ROW_DTYPES = "float16", "bfloat16", "float32", "float64"

# A chunk has at most this many values, which is 16 MB of float32, and at most this many rows. That
# bounds the memory that copying and restoring need besides the table itself.
_MAX_CHUNK_VALUES, _MAX_CHUNK_ROWS = 2**22, 2**18

# Some rows of a table: the name of their part, and an array or a tensor for each column.
Chunk = tuple[str, dict[str, Any]]


@dataclasses.dataclass(frozen=True)
class Header:
    """Describes a stored table.

    Attributes:
        name: The layer's name. Two headers may be equal without it, because Keras may number it
            differently on each worker.
        width: The number of values in a row.
        dtype: The type of the slots and, unless there is a `row_dtype`, of the values.
        key_dtype: "int64" or "string", or None if the table has never had a key.
        step: The number of training steps so far.
        has_usage: Whether the rows have the counters that eviction needs.
        optimizer: The class of optimizer that the slots are for, if that is known.
        slots: The initial value of each slot, by its name.
        row_dtype: The type of the values, if it is not `dtype`.
        evicted: The number of keys that were evicted since the counts last decayed.
        last_delta: The last delta that was saved from the table, or applied to it.
        seed: That of the initial rows.
        slot_widths: The number of values that a key has in each slot, where it is not `width`.
    """

    name: str = dataclasses.field(compare=False, repr=False)
    width: int
    dtype: str
    key_dtype: str | None
    step: int
    has_usage: bool
    optimizer: str | None
    slots: dict[str, float]
    row_dtype: str | None = None
    evicted: int = 0
    last_delta: Delta | None = None
    seed: int = 0
    slot_widths: dict[str, int] = dataclasses.field(default_factory=dict)

    @property
    def table_slots(self) -> dict[str, Slot]:
        return {n: Slot(x, self.slot_widths.get(n, self.width)) for n, x in self.slots.items()}

    @property
    def chunk_size(self) -> int:
        """The number of rows to write in one chunk."""
        rows = min(_MAX_CHUNK_ROWS, _MAX_CHUNK_VALUES // self.width)
        return ALIGNMENT * max(1, rows // ALIGNMENT)  # So that each chunk of a column is aligned.

    def columns(self, part: str) -> dict[str, tuple[str, tuple[int, ...]]]:
        """For each column of a part, its NumPy type and the shape of one key's entry."""
        columns: dict[str, tuple[str, tuple[int, ...]]] = {"keys": ("int64", ())}
        if part == WAITING or self.has_usage:
            columns["usage"] = "int64", (2,)
        if part == ROWS:
            if self.key_dtype == "string":
                columns["texts"] = "object", ()
            columns["values"] = self.row_dtype or self.dtype, (self.width,)
            columns |= {SLOT + n: (self.dtype, (x.width,)) for n, x in self.table_slots.items()}
        return columns

    def read_chunks(
        self, source: str, counts: Mapping[str, int], read: Callable[[str, int, str], np.ndarray]
    ) -> Iterator[Chunk]:
        """Reads so many chunks of each part, and raises if one is not as this header says.

        `read(part, number, name)` gives one column of one chunk.
        """
        with reporting_damage(source):
            for part in PARTS:
                for number in range(counts.get(part, 0)):
                    columns = {name: read(part, number, name) for name in self.columns(part)}
                    self._check_chunk(part, columns)
                    yield part, columns

    def _check_chunk(self, part: str, columns: Columns) -> None:
        for name, (dtype, shape) in self.columns(part).items():
            values, expected = columns[name], (columns["keys"].size, *shape)
            if (values.dtype.name, values.shape) != (dtype, expected):
                raise damage.Damaged(f"its {name} are {values.dtype} of shape {values.shape}")

    def to_json(self, **extra_fields: Any) -> bytes:
        return json.dumps({"version": FORMAT_VERSION, **vars(self), **extra_fields}).encode()


@dataclasses.dataclass(frozen=True)
class StoredTable:
    """A table that can be read from somewhere, one chunk at a time.

    Attributes:
        source: Where it is, for error messages.
        header: Its header.
        chunks: Reads it from the start on each call. Raises on reaching a damaged chunk.
    """

    source: str
    header: Header
    chunks: Callable[[], Iterator[Chunk]]


def parse_header(text: bytes, source: str) -> tuple[Header, dict[str, Any]]:
    """The header, and all the fields of its JSON. Errors refer to it as `source`."""
    with reporting_damage(source):
        fields = json.loads(text)
        damage.check_version(source, fields["version"], FORMAT_VERSION)
        known = {f.name: fields[f.name] for f in dataclasses.fields(Header) if f.name in fields}
        if known.get("last_delta"):
            known["last_delta"] = Delta(*known["last_delta"])
        header = Header(**known)
        damage.require(_is_valid(header), "its header makes no sense")
    return header, fields


def _is_valid(header: Header) -> bool:
    return (
        isinstance(header.width, int)
        and header.width > 0
        and isinstance(header.name, str)
        and isinstance(header.step, int)
        and isinstance(header.evicted, int)
        and isinstance(header.seed, int)
        and set(header.slot_widths.values()) <= {1}
        and header.row_dtype in (None, *ROW_DTYPES)
        and header.dtype in ("float32", "float64")
        and header.key_dtype in (None, *hashing.KEY_DTYPES)
        and all(isinstance(value, int | float) for value in header.slots.values())
    )


@contextlib.contextmanager
def reporting_damage(source: str, *errors: type[Exception]) -> Iterator[None]:
    """Turns what goes wrong while reading a stored table into a ValueError that names `source`.

    A ValueError passes unless it is among `errors`, so these blocks can be nested.
    """
    malformed = LookupError, TypeError, AttributeError, UnicodeError, json.JSONDecodeError
    caught: tuple[type[Exception], ...] = (damage.Damaged, *malformed, *errors)
    try:
        yield
    except caught as error:
        cause = getattr(error, "message", None) or str(error)
        raise ValueError(
            f"{source} is cut short, damaged or from another save ({cause}). No table was changed; "
            "use an earlier copy."
        ) from error
