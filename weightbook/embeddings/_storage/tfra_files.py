"""Reads the files that the FileSystemSaver of TensorFlow Recommenders Addons (TFRA) writes.

TFRA stores a layer's rows as one variable, and each of the optimizer's slots as another. A
variable has two files for each shard and rank: `STEM-keys` and `STEM-values`. They hold raw
little-endian arrays, with no header.
"""

import collections
import dataclasses
import re
from collections.abc import Collection, Iterator

import numpy as np
import tensorflow as tf

from weightbook.embeddings._storage import transfer
from weightbook.embeddings._storage.schema import Chunk, StoredTable
from weightbook.embeddings._table.resources import eagerly_on_host
from weightbook.embeddings._table.table import ROWS, SLOT, Table

gfile = tf.io.gfile

_FOLDER = "TFRADynamicEmbedding"
_FILE = re.compile(
    r"(?P<variable>.+)_mht_\d+of(?P<shards>\d+)_rank\d+_size(?P<ranks>\d+)-(?:keys|values)"
)
# The counts of shards and ranks come from file names, and a wrong one must not exhaust the memory.
_MAX_FILES = 2**20
_KEY_BYTES, _VALUE_BYTES = 8, 4
# Keras 3's names for the slots that Keras 2 names differently.
_RENAMED_SLOTS = {
    "m": "momentum",
    "v": "velocity",
    "vhat": "velocity_hat",
    "rms": "velocity",
    "mg": "average_gradient",
}
_SLOT_NAMES = [*_RENAMED_SLOTS, *_RENAMED_SLOTS.values(), "accumulator", "linear"]
_SLOT_SUFFIX = re.compile(rf".*?[-_]({'|'.join(_SLOT_NAMES)})")


def load(table: Table, directory: str, name: str | None, default_name: str) -> None:
    """Replaces the table's contents by those of one of TFRA's layers. See `import_tfra`."""
    folder, width = _find_folder(directory), table.options.width
    stems = _stems_by_variable(folder)
    variable = _choose_variable(folder, stems, name, default_name)
    slot_stems = {slot: stems[other] for other in stems if (slot := _slot_name(other, variable))}
    for variable_stems in stems[variable], *slot_stems.values():
        for stem in variable_stems:
            _check_sizes(stem, width)
    header = dataclasses.replace(
        transfer.header_of(table, with_slots=False),
        key_dtype="int64",
        slots=dict.fromkeys(slot_stems, 0.0),
    )

    def chunks(variable_stems: list[str], column: str) -> Iterator[Chunk]:
        for stem in variable_stems:
            for keys, values in _read(stem, width, header.chunk_size):
                yield ROWS, {"keys": keys, column: values}

    stored = StoredTable(folder, header, lambda: chunks(stems[variable], "values"))
    with eagerly_on_host():
        transfer.replace(table, stored)
        # A slot's keys have an order of their own, and may include some that have lost their row.
        for slot in slot_stems.keys() & table.slots.keys():
            for _, columns in chunks(slot_stems[slot], SLOT + slot):
                transfer.put(table, ROWS, columns, add_keys=False)


def _find_folder(directory: str) -> str:
    """The folder with the files: `directory`, or the one that TFRA made inside it."""
    if not gfile.isdir(directory):
        raise FileNotFoundError(f"{directory} is not a folder. Give the one that TFRA saved to.")
    names = [name.rstrip("/") for name in gfile.listdir(directory)]
    if any(map(_FILE.fullmatch, names)):
        return directory
    steps = [match[1] for name in names if (match := re.fullmatch(rf"{_FOLDER}-(\d+)", name))]
    latest = [f"{_FOLDER}-{max(steps, key=int)}"] if steps else []
    inside = (gfile.join(directory, name) for name in (*latest, _FOLDER, f"variables/{_FOLDER}"))
    return next(filter(gfile.isdir, inside), directory)


def _stems_by_variable(folder: str) -> dict[str, list[str]]:
    """The stems of all the files that each variable should have, whether or not they exist."""
    counts: dict[str, set[tuple[int, int]]] = collections.defaultdict(set)
    for match in filter(None, map(_FILE.fullmatch, gfile.listdir(folder))):
        counts[match["variable"]].add((int(match["shards"]), int(match["ranks"])))
    stems = {}
    for variable, found in counts.items():
        (shards, ranks), *others = found
        if others or shards * ranks > _MAX_FILES:
            raise ValueError(
                f"{folder} has files of {variable} for the shard and rank counts {sorted(found)}. "
                "Keep those of one save."
            )
        stems[variable] = [
            gfile.join(folder, f"{variable}_mht_{shard + 1}of{shards}_rank{rank}_size{ranks}")
            for rank in range(ranks)
            for shard in range(shards)
        ]
    return stems


def _slot_name(variable: str, rows_variable: str) -> str | None:
    """Keras 3's name for the slot that `variable` holds, if it is a slot of `rows_variable`."""
    if not variable.startswith(f"{rows_variable}_"):
        return None
    match = _SLOT_SUFFIX.fullmatch(variable.removeprefix(rows_variable))
    return _RENAMED_SLOTS.get(match[1], match[1]) if match else None


def _choose_variable(
    folder: str, variables: Collection[str], name: str | None, default_name: str
) -> str:
    """The variable that holds the rows of the layer that the user means."""
    layers = {
        variable.removesuffix("-parameter"): variable
        for variable in sorted(variables)
        if not any(_slot_name(variable, other) for other in variables)
    }
    if not layers:
        raise FileNotFoundError(
            f"{folder} has no key/value files. Save the table with TFRA's FileSystemSaver."
        )
    if name is None and len(layers) == 1:
        (name,) = layers
    name = name or default_name
    if name not in layers:
        raise ValueError(f"{folder} has no table {name!r}. Pass one of {list(layers)} as name.")
    return layers[name]


def _check_sizes(stem: str, width: int) -> None:
    """The files have no header, so their sizes are all that can be checked."""
    for file in f"{stem}-keys", f"{stem}-values":
        if not gfile.exists(file):
            raise FileNotFoundError(f"{file} is missing. The table is unchanged; copy every file.")
    keys_size, values_size = (gfile.stat(f"{stem}-{kind}").length for kind in ("keys", "values"))
    count, remainder = divmod(keys_size, _KEY_BYTES)
    if remainder or values_size != count * width * _VALUE_BYTES:
        raise ValueError(
            f"{stem}-values has {values_size} bytes, and {stem}-keys has {keys_size}, which are "
            f"not int64 keys with {width} float32 values each. A file is cut short, or the table "
            "needs another width. It is unchanged."
        )


def _read(stem: str, width: int, chunk_size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    with (
        gfile.GFile(f"{stem}-keys", "rb") as keys_file,
        gfile.GFile(f"{stem}-values", "rb") as values_file,
    ):
        while data := keys_file.read(chunk_size * _KEY_BYTES):
            keys = np.frombuffer(data, "<i8")
            values = np.frombuffer(values_file.read(len(keys) * width * _VALUE_BYTES), "<f4")
            yield keys, values.reshape(-1, width)
