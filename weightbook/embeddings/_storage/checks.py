"""What is checked before rows are moved into a table or out of it."""

from typing import Any

import numpy as np
import tensorflow as tf

from weightbook.embeddings._storage.schema import StoredTable
from weightbook.embeddings._table.table import Table


def check_eager(function: str) -> None:
    if not tf.executing_eagerly():
        raise ValueError(
            f"{function} acts on a table at once, and a graph would not repeat that. Call it "
            "outside tf.function."
        )


def check_header(stored: StoredTable, name: str, width: int, key_dtype: str | None) -> None:
    """Raises unless the stored rows fit a table like this, which may be a clustered one."""
    header = stored.header
    # A table that has never had a key fits either type of key.
    for what, theirs, ours in (
        ("rows of width", header.width, width),
        ("keys of type", header.key_dtype or key_dtype, key_dtype or header.key_dtype),
    ):
        if theirs != ours:
            raise ValueError(
                f"{stored.source} has {what} {theirs}, and {name} has {ours}. No table "
                "was changed; restore into a layer like the one that was saved."
            )


def check_finite(values: np.ndarray, source: str) -> None:
    if not np.isfinite(values).all():
        raise ValueError(
            f"{source} holds NaN or infinite values, which cannot be served. Training has probably "
            "diverged: use an earlier checkpoint."
        )


def check_range(table: Table, values: Any, source: str) -> None:
    """Raises if a finite value would become infinite in a table of float16."""
    if table.options.row_dtype == "float16":
        sizes = np.abs(np.asarray(values, np.float64))
        if (too_large := sizes[np.isfinite(sizes) & (sizes > np.finfo(np.float16).max)]).size:
            raise ValueError(
                f"{source} has the value {too_large[0]:g}, which is too large for the float16 rows "
                f"of {table.name}. No table was changed; use row_dtype='bfloat16'."
            )
