"""The file of a delta: a zip archive of arrays. docs/shard-format.md describes it."""

import contextlib
import dataclasses
import io
import json
import zipfile
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from weightbook._base import files
from weightbook.embeddings._storage import keras_files, schema
from weightbook.embeddings._storage.schema import StoredTable
from weightbook.embeddings._table.table import Delta

# Version 2 added the fields from `after` on.
FORMAT_VERSION = 2
_MANIFEST = "delta.json"
_ZIP_ERRORS = zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError, MemoryError

NamedArrays = Iterable[tuple[str, np.ndarray]]


@dataclasses.dataclass(frozen=True)
class Manifest:
    """What a delta holds.

    Attributes:
        delta: Its series and its number.
        tables: The names of the model's tables.
        frozen: The positions in `tables` of the clustered ones, for which it holds nothing.
        weights: The keys of the ordinary weights.
        after: The number of the delta since which it holds the changes, or None if it is full.
        table_settings: For each table, what decides its outputs besides its rows.
        layers: The same for Keras's own layers, by their keys.
        parts: The layers that hold tables, any of which a server may be.
        sources: In a functional model, the layers with weights that feed each such layer.
    """

    delta: Delta
    tables: list[str]
    frozen: list[int]
    weights: list[str]
    after: int | None
    table_settings: list[dict[str, Any]]
    layers: dict[str, dict[str, Any]]
    parts: dict[str, dict[str, Any]]
    sources: dict[str, list[str]]


def table_arrays(position: int, rows: NamedArrays, removed: np.ndarray) -> NamedArrays:
    yield from ((f"tables/{position}/{name}", array) for name, array in rows)
    yield f"tables/{position}/removed", removed


def weight_arrays(values: Iterable[np.ndarray]) -> NamedArrays:
    for position, array in enumerate(values):
        is_bfloat16 = array.dtype.name == "bfloat16"  # NumPy's files lack this type.
        yield f"weights/{position}", array.astype(np.float32) if is_bfloat16 else array


def write(path: str, manifest: Manifest, arrays: NamedArrays) -> None:
    """Takes one array at a time, so that a table is never in memory twice."""
    fields = {"version": FORMAT_VERSION, **dataclasses.asdict(manifest)}
    with files.replacing(path) as staged, zipfile.ZipFile(staged, "w") as archive:
        archive.writestr(_MANIFEST, json.dumps(fields))
        for name, array in arrays:
            with archive.open(f"{name}.npy", "w", force_zip64=array.nbytes > 2**30) as member:
                np.save(member, array, allow_pickle=False)


class Reader(contextlib.ExitStack):
    """An open delta. Each read checks the checksum of what it reads."""

    manifest: Manifest

    def open(self, path: str) -> None:
        self.path, local = path, self.enter_context(files.readable(path))
        with self._reporting_damage():
            self._archive = self.enter_context(zipfile.ZipFile(local))
            fields = json.loads(self._read(_MANIFEST))
            schema.check_version(version := fields.pop("version"), FORMAT_VERSION)
            fields["delta"] = delta = Delta(*fields["delta"])
            if version == 1:
                fields["after"] = delta.number - 1 if delta.number else None
                fields["table_settings"] = [{}] * len(fields["tables"])
                fields |= {"layers": {}, "parts": {}, "sources": {}}
            self.manifest = Manifest(**fields)

    def table(self, position: int) -> StoredTable:
        source = f"The table {self.manifest.tables[position]} in {self.path}"
        return keras_files.read(_Folder(self, f"tables/{position}/"), source)

    def removed(self, position: int) -> np.ndarray:
        keys = self.array(f"tables/{position}/removed")
        with self._reporting_damage():
            return keys.astype(np.int64, casting="no").reshape(-1)

    def weight(self, position: int) -> np.ndarray:
        return self.array(f"weights/{position}")

    def array(self, name: str) -> np.ndarray:
        with self._reporting_damage():
            return np.load(io.BytesIO(self._read(f"{name}.npy")), allow_pickle=False)

    def _read(self, name: str) -> bytes:
        if self._archive.getinfo(name).compress_type != zipfile.ZIP_STORED:
            raise ValueError(f"{name} is compressed")  # It could expand without bound.
        return self._archive.read(name)

    def _reporting_damage(self) -> contextlib.AbstractContextManager[None]:
        return schema.reporting_damage(self.path, *_ZIP_ERRORS)


class _Folder:
    """One table's arrays, as `keras_files.read` takes them."""

    def __init__(self, reader: Reader, prefix: str) -> None:
        self._reader, self._prefix = reader, prefix

    def keys(self) -> list[str]:
        return ["header"]

    def __getitem__(self, name: str) -> np.ndarray:
        return self._reader.array(self._prefix + name)
