"""`cluster_table`, and the frozen layer that it gives."""

import dataclasses
import functools
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook import _codebooks, _model, clustering, distribute, kernels
from weightbook.embeddings._layers import base as _lookup
from weightbook.embeddings._layers.dynamic import DynamicEmbedding, table_of
from weightbook.embeddings._storage import transfer as _transfer
from weightbook.embeddings._storage.schema import ROWS
from weightbook.embeddings._table import hashing as _keys
from weightbook.embeddings._table.resources import at_once

FORMAT_VERSION = 1
# About this many rows place the centroids.
_SAMPLE_SIZE = 2**17


@keras.saving.register_keras_serializable("weightbook")
class ClusteredEmbedding(_lookup.Lookup):
    """A frozen table whose rows stay packed in memory. `cluster_table` makes one.

    It holds sorted keys, which need no hash table, and a codebook for each column.
    """

    def __init__(
        self,
        output_dim: int,
        *,
        count: int,
        bits: int,
        combiner: str | None = None,
        initializer: Any = "random_uniform",
        key_dtype: str = "int64",
        format_version: int = FORMAT_VERSION,
        **kwargs: Any,
    ) -> None:
        if format_version > FORMAT_VERSION:
            raise ValueError(
                f"This clustered table has format version {format_version}, and this weightbook "
                f"reads up to {FORMAT_VERSION}. Upgrade weightbook."
            )
        super().__init__(output_dim, combiner, initializer, key_dtype, **kwargs)
        self.count, self.bits = _lookup.positive("count", count), _as_bits(bits)
        add = functools.partial(
            self.add_weight, initializer="zeros", trainable=False, autocast=False
        )
        row_bytes = _codebooks.packed_size(self.output_dim, self.bits)
        layout = {
            "keys": ((self.count,), "int64"),
            "packed": ((self.count, row_bytes), "uint8"),
            "centroids": ((self.output_dim, 2**self.bits), self.variable_dtype),
        }
        # Nothing here learns, and workers cannot mirror uint8.
        self._keys, self._packed, self._centroids = distribute.outside_scope(
            lambda: [add(shape=shape, dtype=dtype, name=n) for n, (shape, dtype) in layout.items()]
        )

    def size(self) -> int:
        """The number of keys that have a row."""
        return self.count

    def _rows(self, ids: tf.Tensor) -> tf.Tensor:
        keys, known = _keys.as_int64(ids), tf.convert_to_tensor(self._keys)
        places = tf.minimum(tf.searchsorted(known, keys, out_type=tf.int64), self.count - 1)
        rows = kernels.packed_embedding_gather(
            self._packed.value, self._centroids, places, self.output_dim, axis=1
        )
        return self._initial.filled(rows, keys, tf.gather(known, places) != keys)

    def get_config(self) -> dict[str, Any]:
        own = {"count": self.count, "bits": self.bits, "format_version": FORMAT_VERSION}
        return super().get_config() | own


def cluster_table(table: keras.Layer, bits: int = 4) -> Any:
    """Freezes a dynamic table for serving, with `bits` for each value and 8 bytes for each key.

    Args:
        table: A `DynamicEmbedding`, or a model that holds some. It is left as it is.
        bits: From 1 to 8.

    Returns:
        A `ClusteredEmbedding`, which is called like the table. For a model, an uncompiled copy
        with one in the place of each table. On several workers, each gets the whole of it.
    """
    _model.check_layer(table, "table")
    bits = _as_bits(bits)
    tables = [layer for layer in _model.layers(table) if isinstance(layer, DynamicEmbedding)]
    if not tables:
        raise ValueError(
            f"{table.name} has no DynamicEmbedding. Use cluster_weights for an ordinary Embedding."
        )
    replacements = [(layer, _clustered(layer, bits)) for layer in tables]
    try:
        return clustering.copy_with_values(table, replacements)
    except clustering.CopyError as error:
        raise ValueError(
            f"{table.name} cannot be copied ({error}). Call cluster_table on each table, and build "
            "a model of the results."
        ) from error


def _as_bits(bits: Any) -> int:
    return _lookup.one_of("bits", _lookup.positive("bits", bits), tuple(range(1, 9)))


def _clustered(layer: DynamicEmbedding, bits: int) -> ClusteredEmbedding:
    table, count = table_of(layer), layer.size()
    if not count:
        raise ValueError(f"{layer.name} is empty. Train or restore it first.")
    header = dataclasses.replace(_transfer.header_of(table, slots=False), has_usage=False)
    chunks = functools.partial(_transfer.all_chunks, table, header, [ROWS])
    with at_once(), kernels.uncompiled():
        sample = []
        for _, chunk in chunks():
            if not np.isfinite(chunk["values"]).all():
                raise ValueError(
                    f"{layer.name} holds NaN or infinite values. Training has probably diverged: "
                    "cluster an earlier checkpoint."
                )
            # By the keys' hashes, so that the result does not depend on the shards.
            chosen = _keys.shard_of(chunk["keys"], -(-count // _SAMPLE_SIZE)).numpy() == 0
            sample.append(chunk["values"][chosen])
        settings = clustering.Settings(2**bits)
        centroids = clustering.initial_centroids(np.concatenate(sample), (1,), settings)
        keys, packed = [], []
        for _, chunk in chunks():
            indices = kernels.nearest_centroid(chunk["values"], centroids, axis=1).numpy()
            keys.append(chunk["keys"])
            packed.append(kernels.pack_rows(indices, 2**bits))
    order = np.argsort(all_keys := np.concatenate(keys))
    config = _lookup.Lookup.get_config(layer) | {"count": count, "bits": bits}
    frozen = ClusteredEmbedding.from_config(config)
    frozen.set_weights([all_keys[order], np.concatenate(packed)[order], centroids])
    frozen.build(None)
    return frozen
