"""`weightbook reshard`."""

from collections.abc import Sequence

from weightbook._base import files, terminal
from weightbook.cli import _tables
from weightbook.embeddings._storage.checkpoints.resharding import reshard
from weightbook.embeddings._storage.summary import tables_of_checkpoint


def run(checkpoint: str, path: str, shards: int, tables: Sequence[str]) -> None:
    prefix = _tables.checkpoint_at(checkpoint)
    if prefix is None:
        raise FileNotFoundError(
            f"{checkpoint} is no checkpoint. Give a prefix such as run/ckpt-3, or its folder."
        )
    if files.exists(path) and (not files.is_folder(path) or files.list_folder(path)):
        raise FileExistsError(f"{path} is in use. Give a new or empty folder.")
    files.check_writable(path, is_folder=True)
    written = reshard(prefix, path, shards, tables)
    _tables.print_tables(tables_of_checkpoint(written))
    print(f"Wrote {terminal.printable(written)}")
