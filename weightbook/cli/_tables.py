"""Finds a checkpoint, and prints its dynamic tables."""

import re
from typing import Any

from weightbook._base import files, terminal


def checkpoint_at(path: str) -> str | None:
    """The prefix of the checkpoint that `path` stands for, if there is one.

    `path` may be the prefix, one of its files, a `CheckpointManager`'s folder or a SavedModel.
    """
    if not files.is_folder(path):
        prefixes = [path, re.sub(r"\.(index|data-\d{5}-of-\d{5})$", "", path)]
    else:
        import tensorflow as tf  # Only here, as `inspect` reads a packed file without it.

        prefixes = [tf.io.gfile.join(path, "variables", "variables")]
        if state := tf.train.get_checkpoint_state(path):
            prefixes.append(state.model_checkpoint_path)
    return next((prefix for prefix in prefixes if files.exists(f"{prefix}.index")), None)


def print_tables(tables: list[dict[str, Any]]) -> None:
    for table in tables:
        lines = [
            "{name}: {keys:,} {kind}keys of {width} {dtype} values, {bytes:,} bytes, after "
            "{steps:,} steps".format(**table, kind=f"{table['key_dtype'] or ''} ".lstrip())
        ]
        if table["slots"]:
            of = f" of {table['optimizer']}" if table["optimizer"] else ""
            lines.append(f"  slots{of}: {', '.join(table['slots'])}")
        if table["waiting"]:
            lines.append(f"  waiting for admission: {table['waiting']:,} keys")
        for i, shard in enumerate(table.get("files", ())):
            lines.append(f"  shard {i}: {shard['keys']:,} keys in {shard['file']}")
        print(*map(terminal.printable, lines), sep="\n")
