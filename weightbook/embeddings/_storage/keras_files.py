"""A table as named arrays, for `.keras` files, `save_weights`, `get_weights` and deltas."""

import collections
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import ml_dtypes
import numpy as np
import safetensors.numpy

from weightbook.embeddings._storage import schema, transfer
from weightbook.embeddings._storage.schema import Chunk, Header, StoredTable
from weightbook.embeddings._table import strings
from weightbook.embeddings._table.table import Table


def write(table: Table, arrays: Any, with_slots: bool) -> None:
    """Writes the rows of all workers into a dict, or into the store that Keras gives a layer."""
    header = transfer.header_of(table, with_slots)
    chunks = ((p, chunk) for p in table.stores for chunk in transfer.all_chunks(table, header, p))
    for name, values in named_arrays(header, chunks):
        arrays[name] = values


def named_arrays(header: Header, chunks: Iterable[Chunk]) -> Iterator[tuple[str, np.ndarray]]:
    """The arrays that stand for a table. They are of the types that every format has."""
    chunk_counts = collections.Counter[str]()
    for part, columns in chunks:
        if "texts" in columns:
            columns["texts"], columns["text_lengths"] = strings.join(columns["texts"])
        for name, values in columns.items():
            stored = values.view(np.uint16) if values.dtype == ml_dtypes.bfloat16 else values
            yield f"{part}.{chunk_counts[part]}.{name}", stored
        chunk_counts[part] += 1
    yield "header", np.frombuffer(header.to_json(chunks=chunk_counts), np.uint8)


def read(arrays: Any, source: str) -> StoredTable:
    """The table that `write` put into `arrays`. Errors refer to it as `source`."""
    if "header" not in arrays.keys():  # noqa: SIM118 - `in` does not work on all of Keras's stores.
        raise ValueError(
            f"{source} is missing, or is not a dynamic table. If it is a clustered one, this "
            "model's class cannot hold it: export what cluster_table gives as a SavedModel."
        )

    def array(name: str) -> np.ndarray:
        with schema.reporting_damage(source, ValueError, OSError):
            return np.asarray(arrays[name])

    return from_named_arrays(array, source)


def from_named_arrays(array: Callable[[str], np.ndarray], source: str) -> StoredTable:
    """Undoes `named_arrays`, given a function that reads the array of a name."""
    header, fields = schema.parse_header(array("header").tobytes(), source)

    def column(part: str, number: int, name: str) -> np.ndarray:
        values = array(f"{part}.{number}.{name}")
        if name == "texts":
            return strings.split(values, array(f"{part}.{number}.text_lengths"))
        return values.view(ml_dtypes.bfloat16) if values.dtype == np.uint16 else values

    counts: Any = fields.get("chunks")
    return StoredTable(source, header, lambda: header.read_chunks(source, counts, column))


def to_bytes(table: Table, with_slots: bool) -> np.ndarray:
    """The table as one array, since `get_weights` gives one for each variable."""
    arrays: dict[str, np.ndarray] = {}
    write(table, arrays, with_slots)
    return np.frombuffer(safetensors.numpy.save(arrays), np.uint8)


def from_bytes(data: np.ndarray, source: str) -> StoredTable:
    if data.dtype != np.uint8:
        raise ValueError(
            f"{source} must be the bytes that get_weights gave; got {data.dtype}. Arithmetic does "
            "not apply to them: use items and assign."
        )
    with schema.reporting_damage(source, safetensors.SafetensorError, ValueError):
        arrays = safetensors.numpy.load(data.tobytes())
    return read(arrays, source)
