"""`import_tfra`, which fills a layer from the files of TensorFlow Recommenders Addons (TFRA).

TFRA stores a layer's rows as one variable, and each of the optimizer's slots as another.
"""

import dataclasses
import re
from collections.abc import Collection, Iterator
from typing import Any

import tensorflow as tf

from weightbook._base import files
from weightbook.embeddings._layers.base import dtype_name
from weightbook.embeddings._layers.dynamic import DynamicEmbedding, table_of
from weightbook.embeddings._storage import checks, schema, transfer
from weightbook.embeddings._storage.checkpoints import shard_files
from weightbook.embeddings._storage.schema import Chunk, StoredTable
from weightbook.embeddings._storage.tfra.checkpoint import Checkpoint
from weightbook.embeddings._storage.tfra.key_value_files import KeyValueFiles
from weightbook.embeddings._table import hashing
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


def import_tfra(
    table: DynamicEmbedding,
    directory: files.Path,
    name: str | None = None,
    *,
    key_dtype: Any = None,
    value_dtype: Any = "float32",
) -> None:
    """Replaces a table's contents by a table that TFRA has saved, optimizer slots included.

    Here NumPy writes the two files that TFRA's FileSystemSaver would write for a layer `user`:

    >>> stem = "user-parameter_mht_1of1_rank0_size1"
    >>> np.array([7, 42], "int64").tofile(f"{stem}-keys")
    >>> np.array([[1, 2], [3, 4]], "float32").tofile(f"{stem}-values")
    >>> users = wb.embeddings.DynamicEmbedding(2, shards=4)
    >>> wb.embeddings.import_tfra(users, ".")
    >>> users([42]).numpy().tolist()
    [[3.0, 4.0]]

    Args:
        table: A layer of the same width, with any number of shards.
        directory: A checkpoint's prefix or folder, a SavedModel, or the folder with the `-keys`
            and `-values` files of FileSystemSaver. Of several checkpoints, the last is read.
        name: The name of TFRA's layer. By default, the only one, or else the name of `table`.
        key_dtype: For FileSystemSaver's files, which have no header: `"int64"`, `"int32"` or
            `"string"`. By default, the `key_dtype` of `table`, or else `"int64"`.
        value_dtype: For those files: `"float32"`, `"float16"`, `"bfloat16"` or `"float64"`.

    Raises:
        ValueError, OSError: If a file is missing, is cut short or has rows of another width. The
            table is then unchanged.
    """
    if not isinstance(table, DynamicEmbedding):
        raise ValueError(f"table must be a DynamicEmbedding; got {type(table).__name__}.")
    checks.check_eager("import_tfra")
    key_dtype = dtype_name(
        "key_dtype", key_dtype or table.input_dtype, ("int64", "int32", "string")
    )
    value_dtype = dtype_name("value_dtype", value_dtype, schema.ROW_DTYPES)
    source = _open(files.as_path(directory, "directory"), key_dtype, value_dtype)
    _load(table_of(table), source, name)


def _load(table: Table, source: KeyValueFiles | Checkpoint, name: str | None) -> None:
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
            yield ROWS, {"keys": hashing.to_key_array(ids), "texts": ids, column: values}

    for slot, other in slots.items():  # Finds any damage before the table changes.
        sum(1 for _ in chunks(other, slot))
    transfer.replace(table, StoredTable(source.path, header, lambda: chunks(variable, "values")))
    # A slot's keys have an order of their own, and may include some that have lost their row.
    for slot in slots.keys() & table.slots.keys():
        for _, columns in chunks(slots[slot], SLOT + slot):
            transfer.put(table, ROWS, columns, add_keys=False)


def _open(path: str, key_dtype: str, value_dtype: str) -> KeyValueFiles | Checkpoint:
    if tf.io.gfile.isdir(path):
        key_value_files = KeyValueFiles(path, key_dtype, value_dtype)
        if key_value_files.variables:
            return key_value_files
    if prefix := shard_files.find_prefix(path):
        checkpoint = Checkpoint(prefix)
        if checkpoint.variables:
            return checkpoint
    raise FileNotFoundError(
        f"{path} has no key/value files and no checkpoint with a table. Give the folder or the "
        "prefix that TFRA saved to."
    )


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
