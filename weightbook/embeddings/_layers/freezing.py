"""`cluster_table`, which freezes and shrinks a table for serving."""

import warnings
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from weightbook import _model, _transforms, _wrappers
from weightbook._base import arguments
from weightbook.embeddings._clustered import fitting
from weightbook.embeddings._layers.base import BaseEmbedding
from weightbook.embeddings._layers.clustered import MAX_BITS, ClusteredEmbedding, Receiver
from weightbook.embeddings._layers.dynamic import DynamicEmbedding, table_of
from weightbook.embeddings._storage import checks, transfer
from weightbook.embeddings._table import strings
from weightbook.embeddings._table.table import ROWS


def cluster_table(table: keras.Layer, bits: int = 4, *, keep_strings: bool = True) -> Any:
    """Freezes a dynamic table for serving, with `bits` for each value and 8 bytes for each key.

    >>> table = wb.embeddings.DynamicEmbedding(1)
    >>> table.assign([10, 20, 30, 40], [[0.0], [1.0], [8.0], [9.0]])
    >>> frozen = wb.embeddings.cluster_table(table, bits=1)
    >>> frozen([10, 20, 30, 40]).numpy().tolist()
    [[0.5], [0.5], [8.5], [8.5]]

    Args:
        table: A `DynamicEmbedding`, or a model that holds some. It is not changed.
        bits: From 1 to 8. Each row gets one more byte, for a scale, if that pays.
        keep_strings: Without them a table of strings is smaller, and `top_k` gives fingerprints.

    Returns:
        A `ClusteredEmbedding`, which is called like the table. For a model, an uncompiled copy
        with one in the place of each table. On several workers, each gets the whole table.
    """
    _model.check_layer(table, "table")
    checks.check_eager("cluster_table")
    bits = arguments.integer("bits", bits, 1, MAX_BITS)
    layers = [layer for layer in _model.layers(table) if isinstance(layer, DynamicEmbedding)]
    if not layers:
        raise ValueError(
            f"{table.name} has no DynamicEmbedding. Use cluster_weights for an ordinary Embedding."
        )
    keep_strings = arguments.flag("keep_strings", keep_strings)
    replacements = [(layer, _freeze(layer, bits, keep_strings)) for layer in layers]
    if not any(frozen.count for _, frozen in replacements):
        warnings.warn(
            f"{table.name} is empty. Train or restore it first, unless deltas will fill the copy.",
            stacklevel=2,
        )
    # Stripping would lose the ranges that quantization has learned.
    quantized = [
        x for x in _wrappers.wrappers(table) if _wrappers.stage_of(x) is _transforms.Stage.QUANTIZED
    ]
    try:
        return _wrappers.copy_with_values(
            table,
            replacements,
            quantized.__contains__,
            {x for each in quantized for x in _wrappers.transforms_of(each)},
        )
    except _wrappers.CopyError as error:
        raise ValueError(
            f"{table.name} cannot be copied ({error}). Call cluster_table on each table, and build "
            "a model of the results."
        ) from error


def _freeze(layer: DynamicEmbedding, bits: int, keep_strings: bool) -> ClusteredEmbedding:
    """Reads the table twice, a chunk at a time, so that its float rows are never copied whole."""
    table, texts = table_of(layer), dict[int, bytes]()
    has_texts = keep_strings and layer.key_dtype == "string"

    def chunks() -> Iterator[dict[str, np.ndarray]]:
        for chunk in transfer.all_chunks(table, transfer.rows_only_header(table), ROWS):
            texts.update(
                zip(chunk["keys"].tolist(), chunk["texts"], strict=True) if has_texts else ()
            )
            yield chunk

    like = np.zeros((layer.output_dim, 2**bits), table.options.dtype)
    rows = fitting.cluster(chunks, layer.size(), like, layer.name)
    weights = rows.weights()
    if has_texts:
        weights += strings.with_ends(np.array([texts[key] for key in rows.keys.tolist()], object))
    frozen = ClusteredEmbedding.from_config(
        BaseEmbedding.get_config(layer)
        | {"count": len(rows.keys), "bits": bits, "seed": table.initial.seed}
        | {"row_scales": rows.has_scales, "text_bytes": len(weights[3]) if has_texts else None}
    )
    frozen.set_weights(weights)
    frozen.build(None)
    Receiver(frozen).last_delta = table.last_delta
    return frozen
