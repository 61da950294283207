"""`import_tfra`."""

import collections
import dataclasses
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from weightbook._base import files
from weightbook.embeddings._layers.dynamic import DynamicEmbedding, table_of
from weightbook.embeddings._storage import transfer as _transfer
from weightbook.embeddings._storage.schema import ROWS, SLOT, Chunk, Contents
from weightbook.embeddings._table.resources import at_once

gfile = tf.io.gfile

_FOLDER = "TFRADynamicEmbedding"
_FILE = re.compile(r"(.+)_mht_(\d+)of(\d+)_rank(\d+)_size(\d+)-(?:keys|values)")
# Keras 2's names for slots, where Keras 3 has others.
_SLOTS = {
    "m": "momentum",
    "v": "velocity",
    "vhat": "velocity_hat",
    "rms": "velocity",
    "mg": "average_gradient",
}
_KNOWN_SLOTS = [*_SLOTS, *_SLOTS.values(), "accumulator", "linear"]
_SLOT_NAME = re.compile(rf".*?[-_]({'|'.join(_KNOWN_SLOTS)})")


def import_tfra(table: DynamicEmbedding, directory: files.Path, name: str | None = None) -> None:
    """Replaces a table's contents by what TFRA's FileSystemSaver wrote, optimizer slots included.

    Args:
        table: A layer of the same width, with any number of shards.
        directory: The folder with the `-keys` and `-values` files, or the SavedModel or
            checkpoint folder that holds it. Of several checkpoints, the last is read.
        name: The name of TFRA's layer. By default that of `table`, or else the only one.

    Raises:
        ValueError, OSError: If a file is missing, cut or of another width. The table is unchanged.
    """
    if not isinstance(table, DynamicEmbedding):
        raise ValueError(f"table must be a DynamicEmbedding; got {type(table).__name__}.")
    folder, own = _folder(files.as_path(directory, "directory")), table_of(table)
    stored = _stored(folder)
    base = _chosen(folder, stored, name, table.name)
    slots = {
        _SLOTS.get(match[1], match[1]): stems
        for other, stems in stored.items()
        if other.startswith(f"{base}_") and (match := _SLOT_NAME.fullmatch(other[len(base) :]))
    }
    width, header = table.output_dim, _transfer.header_of(own, slots=False)
    header = dataclasses.replace(header, key_dtype="int64", slots=dict.fromkeys(slots, 0.0))

    def chunks(stems: list[str], column: str) -> Iterator[Chunk]:
        for stem in stems:
            for keys, values in _read(stem, width, header.chunk_size):
                yield ROWS, {"keys": keys, column: values}

    for stems in stored[base], *slots.values():
        for stem in stems:
            _check(stem, width)
    with at_once():
        _transfer.replace(own, Contents(folder, header, lambda: chunks(stored[base], "values")))
        # A slot has its own order, and may have keys that the table has since lost.
        for slot in slots.keys() & own.slots.keys():
            for _, columns in chunks(slots[slot], SLOT + slot):
                known = own.rows.index.find(tf.constant(columns["keys"])).numpy() >= 0
                _transfer.put(own, ROWS, {n: values[known] for n, values in columns.items()})


def _folder(directory: str) -> str:
    if not gfile.isdir(directory):
        raise FileNotFoundError(f"{directory} is not a folder. Give the one that TFRA saved to.")
    names = [name.rstrip("/") for name in gfile.listdir(directory)]
    numbers = [match[1] for n in names if (match := re.fullmatch(rf"{_FOLDER}-(\d+)", n))]
    last = [f"{_FOLDER}-{max(numbers, key=int)}"] if numbers else []
    inside = (gfile.join(directory, name) for name in (*last, _FOLDER, f"variables/{_FOLDER}"))
    return (
        directory
        if any(map(_FILE.fullmatch, names))
        else next(filter(gfile.isdir, inside), directory)
    )


def _stored(folder: str) -> dict[str, list[str]]:
    """The stems of all the files that each of TFRA's variables must have, by its name."""
    layouts: dict[str, set[tuple[int, int]]] = collections.defaultdict(set)
    for match in filter(None, map(_FILE.fullmatch, gfile.listdir(folder))):
        layouts[match[1]].add((int(match[3]), int(match[5])))
    stored = {}
    for name, found in layouts.items():
        (shards, ranks), *others = found
        if others or shards * ranks > 2**20:
            raise ValueError(
                f"{folder} has files of {name} for the shard and rank counts {sorted(found)}. Keep "
                "those of one save."
            )
        stored[name] = [
            gfile.join(folder, f"{name}_mht_{shard + 1}of{shards}_rank{rank}_size{ranks}")
            for rank in range(ranks)
            for shard in range(shards)
        ]
    return stored


def _chosen(folder: str, stored: dict[str, Any], name: str | None, default: str) -> str:
    """The variable that holds the rows of the layer `name`."""
    layers = {
        variable.removesuffix("-parameter"): variable
        for variable in sorted(stored)
        if not any(
            variable.startswith(f"{v}_") and _SLOT_NAME.fullmatch(variable[len(v) :])
            for v in stored
        )
    }
    if not layers:
        raise FileNotFoundError(
            f"{folder} has no key/value files. Save the table with TFRA's FileSystemSaver."
        )
    if name is None and len(layers) == 1:
        (name,) = layers
    if (name or default) not in layers:
        raise ValueError(
            f"{folder} has no table {name or default!r}. Pass one of {list(layers)} as name."
        )
    return layers[name or default]


def _check(stem: str, width: int) -> None:
    """The files have no header, so their sizes are all that can be checked."""
    for file in f"{stem}-keys", f"{stem}-values":
        if not gfile.exists(file):
            raise FileNotFoundError(f"{file} is missing. The table is unchanged; copy every file.")
    keys, values = (gfile.stat(f"{stem}-{kind}").length for kind in ("keys", "values"))
    if keys % 8 or values != keys // 8 * width * 4:
        raise ValueError(
            f"{stem}-values has {values} bytes, and {stem}-keys has {keys}, which are not int64 "
            f"keys with {width} float32 values each. A file is cut short, or the table needs "
            "another width. It is unchanged."
        )


def _read(stem: str, width: int, count: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    with gfile.GFile(f"{stem}-keys", "rb") as keys, gfile.GFile(f"{stem}-values", "rb") as values:
        while data := keys.read(8 * count):
            rows = np.frombuffer(values.read(len(data) // 2 * width), "<f4")
            yield np.frombuffer(data, "<i8"), rows.reshape(-1, width)
