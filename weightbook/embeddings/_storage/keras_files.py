"""A whole table as named arrays, for Keras's files and for `get_weights`."""

import collections
from collections.abc import Iterator
from typing import Any

import numpy as np
import safetensors.numpy

from weightbook.embeddings._storage import schema as _contents
from weightbook.embeddings._storage import transfer as _transfer
from weightbook.embeddings._storage.schema import PARTS, Chunk, Contents
from weightbook.embeddings._table import hashing as _keys
from weightbook.embeddings._table.table import Table


def write(table: Table, store: Any, slots: bool) -> None:
    header, counts = _transfer.header_of(table, slots), collections.Counter[str]()
    for part, columns in _transfer.all_chunks(table, header):
        if "texts" in columns:
            columns["texts"], columns["text_lengths"] = _keys.join_texts(columns["texts"])
        for name, values in columns.items():
            store[f"{part}.{counts[part]}.{name}"] = values
        counts[part] += 1
    store["header"] = np.frombuffer(header.to_json(chunks=counts), np.uint8)


def read(store: Any, source: str) -> Contents:
    if "header" not in store.keys():  # noqa: SIM118 - Keras's stores differ in `in`.
        raise ValueError(
            f"{source} is not a dynamic table. If it is a clustered one, this model's class cannot "
            "hold it: export what cluster_table gives as a SavedModel."
        )
    with _contents.reading(source, OSError):
        header, fields = _contents.parse_header(np.asarray(store["header"]).tobytes())

    def chunks() -> Iterator[Chunk]:
        with _contents.reading(source, OSError):
            for part in PARTS:
                for i in range(fields["chunks"].get(part, 0)):
                    columns = {
                        n: np.asarray(store[f"{part}.{i}.{n}"]) for n in header.columns(part)
                    }
                    if "texts" in columns:
                        lengths = np.asarray(store[f"{part}.{i}.text_lengths"])
                        columns["texts"] = _keys.split_texts(columns["texts"], lengths)
                    header.check(part, columns)
                    yield part, columns

    return Contents(source, header, chunks)


def to_bytes(table: Table) -> np.ndarray:
    arrays: dict[str, np.ndarray] = {}
    write(table, arrays, slots=False)
    return np.frombuffer(safetensors.numpy.save(arrays), np.uint8)


def from_bytes(data: np.ndarray, table: str) -> Contents:
    source = f"The array for {table}"
    if data.dtype != np.uint8:
        raise ValueError(
            f"{source} must be the bytes that get_weights gave; got {data.dtype}. Arithmetic does "
            "not apply to them: use items and assign."
        )
    with _contents.reading(source, safetensors.SafetensorError):
        arrays = safetensors.numpy.load(data.tobytes())
    return read(arrays, source)
