"""`import_tfra`, which fills a layer from the files of TensorFlow Recommenders Addons (TFRA)."""

from weightbook._base import files
from weightbook.embeddings._layers.dynamic import DynamicEmbedding, table_of
from weightbook.embeddings._storage import tfra_files


def import_tfra(table: DynamicEmbedding, directory: files.Path, name: str | None = None) -> None:
    """Replaces a table's contents by what TFRA's FileSystemSaver wrote, optimizer slots included.

    Here NumPy writes the two files that TFRA would write for a layer `user` with one shard:

    >>> stem = "user-parameter_mht_1of1_rank0_size1"
    >>> np.array([7, 42], "int64").tofile(f"{stem}-keys")
    >>> np.array([[1, 2], [3, 4]], "float32").tofile(f"{stem}-values")
    >>> users = wb.embeddings.DynamicEmbedding(2, shards=4)
    >>> wb.embeddings.import_tfra(users, ".")
    >>> users([42]).numpy().tolist()
    [[3.0, 4.0]]

    Args:
        table: A layer of the same width, with any number of shards.
        directory: The folder with the `-keys` and `-values` files, or the SavedModel or
            checkpoint folder that holds it. Of several checkpoints, the last is read.
        name: The name of TFRA's layer. By default, the only one, or else the name of `table`.

    Raises:
        ValueError, OSError: If a file is missing, is cut short or has rows of another width. The
            table is then unchanged.
    """
    if not isinstance(table, DynamicEmbedding):
        raise ValueError(f"table must be a DynamicEmbedding; got {type(table).__name__}.")
    tfra_files.load(table_of(table), files.as_path(directory, "directory"), name, table.name)
