"""A whole table as named arrays, for `.keras` files, `save_weights` and `get_weights`."""

import collections
from collections.abc import Iterator
from typing import Any

import numpy as np
import safetensors.numpy

from weightbook.embeddings._storage import schema, transfer
from weightbook.embeddings._storage.schema import Chunk, StoredTable
from weightbook.embeddings._table import strings
from weightbook.embeddings._table.table import PARTS, Table


def write(table: Table, arrays: Any, with_slots: bool) -> None:
    """Writes the rows of all workers into a dict, or into the store that Keras gives a layer."""
    header, chunk_counts = transfer.header_of(table, with_slots), collections.Counter[str]()
    for part in table.stores:
        for columns in transfer.all_chunks(table, header, part):
            if "texts" in columns:
                columns["texts"], columns["text_lengths"] = strings.join(columns["texts"])
            for name, values in columns.items():
                arrays[f"{part}.{chunk_counts[part]}.{name}"] = values
            chunk_counts[part] += 1
    arrays["header"] = np.frombuffer(header.to_json(chunks=chunk_counts), np.uint8)


def read(arrays: Any, source: str) -> StoredTable:
    """The table that `write` put into `arrays`. Errors refer to it as `source`."""
    if "header" not in arrays.keys():  # noqa: SIM118 - `in` does not work on all of Keras's stores.
        raise ValueError(
            f"{source} is not a dynamic table. If it is a clustered one, this model's class cannot "
            "hold it: export what cluster_table gives as a SavedModel."
        )
    with schema.reporting_damage(source, OSError):
        header, fields = schema.parse_header(np.asarray(arrays["header"]).tobytes())

    def chunks() -> Iterator[Chunk]:
        with schema.reporting_damage(source, OSError):
            for part in PARTS:
                for i in range(fields["chunks"].get(part, 0)):
                    names = header.columns(part)
                    columns = {name: np.asarray(arrays[f"{part}.{i}.{name}"]) for name in names}
                    if "texts" in columns:
                        lengths = np.asarray(arrays[f"{part}.{i}.text_lengths"])
                        columns["texts"] = strings.split(columns["texts"], lengths)
                    header.check_chunk(part, columns)
                    yield part, columns

    return StoredTable(source, header, chunks)


def to_bytes(table: Table) -> np.ndarray:
    """The table without its slots as one array, since `get_weights` gives one for each variable."""
    arrays: dict[str, np.ndarray] = {}
    write(table, arrays, with_slots=False)
    return np.frombuffer(safetensors.numpy.save(arrays), np.uint8)


def from_bytes(data: np.ndarray, table_name: str) -> StoredTable:
    source = f"The array for {table_name}"
    if data.dtype != np.uint8:
        raise ValueError(
            f"{source} must be the bytes that get_weights gave; got {data.dtype}. Arithmetic does "
            "not apply to them: use items and assign."
        )
    with schema.reporting_damage(source, safetensors.SafetensorError):
        arrays = safetensors.numpy.load(data.tobytes())
    return read(arrays, source)
