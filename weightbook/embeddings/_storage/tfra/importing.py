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
from weightbook.embeddings._table.host import eagerly_on_host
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
_SLOT_SUFFIX = re.compile(rf"(?:_.*)?[-_]({'|'.join(_SLOT_NAMES)})")
# No optimizer has one of these slots without the other, so alone it is a table such as user_linear.
_PARTNERS = {"m": "v", "v": "m", "vhat": "v", "mg": "rms", "linear": "accumulator"}


def load(table: Table, path: str, name: str | None, key_dtype: str, value_dtype: str) -> None:
    """Replaces the table's contents. See `import_tfra`."""
    source: Any = KeyValueFiles.find(path, key_dtype, value_dtype) or Checkpoint.find(path)
    if source is None:
        raise FileNotFoundError(
            f"{path} has no key/value files and no checkpoint with a table. Give the folder or "
            "the prefix that TFRA saved to."
        )
    layers = _slots_by_variable(source.variables)
    variable = _choose_variable(source.path, layers, name, table.name)
    slots = layers[variable]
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


def _slots_by_variable(variables: Collection[str]) -> dict[str, dict[str, str]]:
    """For each variable of rows, the variable of each of its slots, by Keras 3's name for it."""
    found: dict[str, dict[str, str]] = {}
    for variable in sorted(variables):
        # The slots of user_age start with user_ too.
        owner = max((x for x in found if variable.startswith(f"{x}_")), key=len, default=None)
        match = _SLOT_SUFFIX.fullmatch(variable.removeprefix(owner or variable))
        slot = match[1] if match else ""
        if owner and slot and variable.removesuffix(slot) + _PARTNERS.get(slot, slot) in variables:
            found[owner][_RENAMED_SLOTS.get(slot, slot)] = variable
        else:
            found[variable] = {}
    return found


def _choose_variable(
    path: str, variables: Collection[str], name: str | None, default_name: str
) -> str:
    """The variable that holds the rows of the layer that the user means."""
    layers = {variable.removesuffix("-parameter"): variable for variable in variables}
    if name is None and len(layers) == 1:
        (name,) = layers
    name = name or default_name
    if name not in layers:
        raise ValueError(f"{path} has no table {name!r}. Pass one of {list(layers)} as name.")
    return layers[name]
