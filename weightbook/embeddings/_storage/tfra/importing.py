"""Fills a table from one of TFRA's layers, in either of its two kinds of file.

TFRA stores a layer's rows as one variable, and each of the optimizer's slots as another.
"""

import dataclasses
import re
from collections.abc import Collection, Iterator
from typing import Any

import tensorflow as tf

from weightbook.embeddings._storage import transfer
from weightbook.embeddings._storage.schema import Chunk, StoredTable
from weightbook.embeddings._storage.tfra.checkpoint import Checkpoint
from weightbook.embeddings._storage.tfra.key_value_files import KeyValueFiles
from weightbook.embeddings._table import hashing
from weightbook.embeddings._table.resources import eagerly_on_host
from weightbook.embeddings._table.table import ROWS, SLOT, Table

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


def load(table: Table, path: str, name: str | None, key_dtype: str, value_dtype: str) -> None:
    """Replaces the table's contents. See `import_tfra`."""
    source: Any = KeyValueFiles.find(path, key_dtype, value_dtype) or Checkpoint.find(path)
    if source is None:
        raise FileNotFoundError(
            f"{path} has no key/value files and no checkpoint with a table. Give the folder or "
            "the prefix that TFRA saved to."
        )
    variable = _choose_variable(source.path, source.variables, name, table.name)
    slots = {slot: other for other in source.variables if (slot := _slot_name(other, variable))}
    for each in variable, *slots.values():
        source.check(each, table.options.width)
    header = dataclasses.replace(
        transfer.header_of(table, with_slots=False),
        key_dtype="string" if source.has_strings(variable) else "int64",
        slots=dict.fromkeys(slots, 0.0),
        last_delta=None,
    )

    def chunks(variable: str, column: str) -> Iterator[Chunk]:
        for ids, values in source.read(variable, header.width, header.chunk_size):
            keys = hashing.to_keys(tf.constant(ids)).numpy()
            yield ROWS, {"keys": keys, "texts": ids, column: values}

    with eagerly_on_host():
        for slot, other in slots.items():  # Finds any damage before the table changes.
            sum(1 for _ in chunks(other, slot))
        transfer.replace(
            table, StoredTable(source.path, header, lambda: chunks(variable, "values"))
        )
        # A slot's keys have an order of their own, and may include some that have lost their row.
        for slot in slots.keys() & table.slots.keys():
            for _, columns in chunks(slots[slot], SLOT + slot):
                transfer.put(table, ROWS, columns, add_keys=False)


def _slot_name(variable: str, rows_variable: str) -> str | None:
    """Keras 3's name for the slot that `variable` holds, if it is a slot of `rows_variable`."""
    if not variable.startswith(f"{rows_variable}_"):
        return None
    match = _SLOT_SUFFIX.fullmatch(variable.removeprefix(rows_variable))
    return _RENAMED_SLOTS.get(match[1], match[1]) if match else None


def _choose_variable(
    path: str, variables: Collection[str], name: str | None, default_name: str
) -> str:
    """The variable that holds the rows of the layer that the user means."""
    layers = {
        variable.removesuffix("-parameter"): variable
        for variable in sorted(variables)
        if not any(_slot_name(variable, other) for other in variables)
    }
    if name is None and len(layers) == 1:
        (name,) = layers
    name = name or default_name
    if name not in layers:
        raise ValueError(f"{path} has no table {name!r}. Pass one of {list(layers)} as name.")
    return layers[name]
