"""`warm_start`, which takes tables from the checkpoint of another model."""

import functools

import keras

from weightbook import _model
from weightbook._base import files
from weightbook.embeddings._storage import checks, matching, transfer
from weightbook.embeddings._storage.checkpoints import restoring, shard_files
from weightbook.embeddings._storage.state import tables_of
from weightbook.embeddings._table import names
from weightbook.embeddings._table.table import Table


def warm_start(model: keras.Layer, checkpoint: files.Path) -> list[str]:
    """Fills those of a model's tables that a checkpoint has under the same name.

    >>> old = wb.embeddings.DynamicEmbedding(2, name="user")
    >>> old.assign([7], [[1, 2]])
    >>> prefix = tf.train.Checkpoint(anything=old).save("old/ckpt")
    >>> new = keras.Sequential([wb.embeddings.DynamicEmbedding(2, name="user")])
    >>> wb.embeddings.warm_start(new, prefix)
    ['user']
    >>> new(np.array([7])).numpy().tolist()
    [[1.0, 2.0]]

    It takes the keys, rows and counters. The slots start afresh, and no other weight changes.

    Args:
        model: A model that has created its tables, or one table.
        checkpoint: A checkpoint's prefix, a folder of checkpoints, or a SavedModel.

    Returns:
        The names of the tables that were filled.

    Raises:
        ValueError, OSError: If no name matches, or a table of the same name is damaged or has
            another width. No table is then changed.
    """
    _model.check_layer(model, "model")
    checks.check_eager("warm_start")
    path = files.as_path(checkpoint, "checkpoint")
    tables, prefix = tables_of(model), shard_files.find_prefix(path) or path
    find_paths = functools.partial(_paths, tables)
    checked = restoring.read_tables(tables, prefix, find_paths, with_slots=False)
    for table, stored, counts in checked:
        transfer.replace(table, stored, counts)
        table.last_delta = None  # That series is another model's.
    return [table.name for table, _, _ in checked]


def _paths(tables: list[Table], reader: shard_files.Reader) -> dict[Table, str]:
    """The path in the checkpoint of each table that it has."""
    stored = {path: reader.name_of(path) for path in reader.tables}
    ours = {table: table.name for table in tables if not names.is_made_up(table.name)}
    paths = matching.by_name(ours, stored)
    for table, name in ours.items():
        same = [path for path in stored if stored[path] == name]
        if len(same) > 1:
            raise ValueError(
                f"{reader.prefix} has {len(same)} tables called {name!r}, at {same}. No table was "
                "changed. Restore the model that was saved, and save the one that you want."
            )
        if same:
            paths[table] = same[0]
    if not paths:
        raise ValueError(
            f"{reader.prefix} has the tables {list(stored.values())}, and the model has "
            f"{[table.name for table in tables]}. Give those that belong together the same name."
        )
    return {table: paths[table] for table in tables if table in paths}
