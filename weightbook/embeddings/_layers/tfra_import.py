"""`import_tfra`, which fills a layer from the files of TensorFlow Recommenders Addons (TFRA)."""

from typing import Any

from weightbook._base import files
from weightbook.embeddings._layers.base import dtype_name
from weightbook.embeddings._layers.dynamic import DynamicEmbedding, table_of
from weightbook.embeddings._storage import checks, schema
from weightbook.embeddings._storage.tfra import importing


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
    path = files.as_path(directory, "directory")
    importing.load(table_of(table), path, name, key_dtype, value_dtype)
