"""The file of a delta: a zip archive of arrays. docs/shard-format.md describes it."""

import contextlib
import dataclasses
import io
import json
import zipfile
from collections.abc import Iterable
from typing import Any

import numpy as np

from weightbook._base import damage, files
from weightbook.embeddings._storage import keras_files, schema
from weightbook.embeddings._storage.changes import Sender
from weightbook.embeddings._storage.schema import StoredTable
from weightbook.embeddings._table.table import Delta

# Version 2 added the fields from `after` on.
FORMAT_VERSION = 2
_MANIFEST = "delta.json"
_READ_ERRORS = zipfile.BadZipFile, EOFError, RuntimeError, OSError, MemoryError, ValueError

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


def table_arrays(position: int, sender: Sender) -> NamedArrays:
    removed = sender.removed()
    for name, array in keras_files.named_arrays(sender.header, sender.chunks()):
        yield f"tables/{position}/{name}", array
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
        with schema.reporting_damage(path, *_READ_ERRORS):
            self._archive = self.enter_context(zipfile.ZipFile(local))
            fields = json.loads(self._read(_MANIFEST))
        with schema.reporting_damage(path):
            version = fields.pop("version")
            damage.check_version(path, version, FORMAT_VERSION)
            fields["delta"] = delta = Delta(*fields["delta"])
            if version == 1:
                fields["after"] = delta.number - 1 if delta.number else None
                fields["table_settings"] = [{}] * len(fields["tables"])
                fields |= {"layers": {}, "parts": {}, "sources": {}}
            self.manifest = Manifest(**fields)

    def table(self, position: int) -> StoredTable:
        source = f"The table {self.manifest.tables[position]} in {self.path}"
        return keras_files.from_named_arrays(
            lambda name: self._array(f"tables/{position}/{name}"), source
        )

    def removed(self, position: int) -> np.ndarray:
        with schema.reporting_damage(self.path):
            return self._array(f"tables/{position}/removed").astype(np.int64, casting="no").ravel()

    def weight(self, position: int) -> np.ndarray:
        return self._array(f"weights/{position}")

    def _array(self, name: str) -> np.ndarray:
        with schema.reporting_damage(self.path, *_READ_ERRORS):
            return np.load(io.BytesIO(self._read(f"{name}.npy")), allow_pickle=False)

    def _read(self, name: str) -> bytes:
        if self._archive.getinfo(name).compress_type != zipfile.ZIP_STORED:
            raise damage.Damaged(f"{name} is compressed")  # It could expand without bound.
        return self._archive.read(name)
