"""`cluster_table`, which freezes and shrinks a table for serving, and the layer that it returns."""

import functools
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook import _codebooks, _model, clustering, distribute, kernels
from weightbook._base import arguments
from weightbook.embeddings._layers.base import BaseEmbedding
from weightbook.embeddings._layers.dynamic import DynamicEmbedding, table_of
from weightbook.embeddings._storage import transfer
from weightbook.embeddings._table import hashing
from weightbook.embeddings._table.resources import eagerly_on_host
from weightbook.embeddings._table.table import ROWS, Table

FORMAT_VERSION = 1
_MAX_BITS = 8
# The centroids are fitted to a sample of about this many rows, so that k-means takes no longer for
# a huge table. Even at 8 bits, that leaves some 500 values for each centroid.
_SAMPLE_SIZE = 2**17


@keras.saving.register_keras_serializable("weightbook")
class ClusteredEmbedding(BaseEmbedding):
    """A frozen table whose rows stay packed in memory. `cluster_table` makes one.

    >>> table = wb.embeddings.DynamicEmbedding(8)
    >>> table.assign(np.arange(64), x)
    >>> frozen = wb.embeddings.cluster_table(table, bits=4)
    >>> [(weight.name, tuple(weight.shape)) for weight in frozen.weights]
    [('keys', (64,)), ('packed', (64, 4)), ('centroids', (8, 16))]

    Each column has its own codebook, and a lookup decodes only the rows that it needs. The keys
    are sorted and found by binary search, so they need no hash table.

    Args:
        output_dim: The number of values in a row.
        count: The number of keys.
        bits: The number of bits for each value, from 1 to 8.
        combiner: As for `DynamicEmbedding`.
        initializer: As for `DynamicEmbedding`. It gives the rows of unknown keys.
        key_dtype: `"int64"` or `"string"`.
        format_version: The version of a saved layer. A later one than this release's is refused.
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
        self.count = arguments.integer("count", count, 1)
        self.bits = arguments.integer("bits", bits, 1, _MAX_BITS)
        # The rows are a clustered weight with a codebook for each column. Unlike in a packed file,
        # each row's indices start on a new byte, so that a lookup can gather whole rows.
        shape = self.count, self.output_dim
        spec = _codebooks.Spec(shape, self.variable_dtype, clusters=2**self.bits, axis=(1,))
        row_bytes = _codebooks.packed_size(self.output_dim, spec.bits)
        layout = {
            "keys": ((self.count,), "int64"),
            "packed": ((self.count, row_bytes), "uint8"),
            "centroids": (spec.table_shape, spec.dtype),
        }
        add = functools.partial(
            self.add_weight, initializer="zeros", trainable=False, autocast=False
        )
        # Workers cannot mirror a uint8 variable, and need not, because nothing here is trained.
        # Checkpoints store the names of these attributes.
        self._keys, self._packed, self._centroids = distribute.outside_scope(
            lambda: [add(shape=shape, dtype=dtype, name=n) for n, (shape, dtype) in layout.items()]
        )

    def size(self) -> int:
        """The number of keys that have a row."""
        return self.count

    def _lookup(self, ids: tf.Tensor) -> tf.Tensor:
        keys, known = hashing.to_keys(ids), tf.convert_to_tensor(self._keys)
        positions = tf.minimum(tf.searchsorted(known, keys, out_type=tf.int64), self.count - 1)
        rows = kernels.packed_embedding_gather(
            self._packed.value, self._centroids, positions, self.output_dim, axis=1
        )
        return self._initial.fill_missing(rows, keys, tf.gather(known, positions) != keys)

    def get_config(self) -> dict[str, Any]:
        own = {"count": self.count, "bits": self.bits, "format_version": FORMAT_VERSION}
        return super().get_config() | own


def cluster_table(table: keras.Layer, bits: int = 4) -> Any:
    """Freezes a dynamic table for serving, with `bits` for each value and 8 bytes for each key.

    >>> table = wb.embeddings.DynamicEmbedding(1)
    >>> table.assign([10, 20, 30, 40], [[0.0], [1.0], [8.0], [9.0]])
    >>> frozen = wb.embeddings.cluster_table(table, bits=1)
    >>> frozen([10, 20, 30, 40]).numpy().tolist()
    [[0.5], [0.5], [8.5], [8.5]]

    Args:
        table: A `DynamicEmbedding`, or a model that holds some. It is not changed.
        bits: From 1 to 8.

    Returns:
        A `ClusteredEmbedding`, which is called like the table. For a model, an uncompiled copy
        with one in the place of each table. On several workers, each gets the whole table.
    """
    _model.check_layer(table, "table")
    bits = arguments.integer("bits", bits, 1, _MAX_BITS)
    layers = [layer for layer in _model.layers(table) if isinstance(layer, DynamicEmbedding)]
    if not layers:
        raise ValueError(
            f"{table.name} has no DynamicEmbedding. Use cluster_weights for an ordinary Embedding."
        )
    replacements = [(layer, _freeze(layer, bits)) for layer in layers]
    try:
        return _model.copy_with_values(table, replacements)
    except _model.CopyError as error:
        raise ValueError(
            f"{table.name} cannot be copied ({error}). Call cluster_table on each table, and build "
            "a model of the results."
        ) from error


def _freeze(layer: DynamicEmbedding, bits: int) -> ClusteredEmbedding:
    """Reads the table twice, a chunk at a time, so that its float rows are never copied whole."""
    table, count = table_of(layer), layer.size()
    if not count:
        raise ValueError(f"{layer.name} is empty. Train or restore it first.")
    key_chunks, packed_chunks = [], []
    # The chunks differ in length, and XLA would compile again for each.
    with eagerly_on_host(), kernels.uncompiled():
        sample = _sample_rows(table, count, layer.name)
        centroids = clustering.initial_centroids(sample, (1,), clustering.Settings(2**bits))
        for chunk in transfer.all_chunks(table, transfer.rows_only_header(table), ROWS):
            indices = kernels.nearest_centroid(chunk["values"], centroids, axis=1).numpy()
            key_chunks.append(chunk["keys"])
            packed_chunks.append(kernels.pack_rows(indices, 2**bits))
    keys = np.concatenate(key_chunks)
    order = np.argsort(keys)
    config = BaseEmbedding.get_config(layer) | {"count": count, "bits": bits}
    frozen = ClusteredEmbedding.from_config(config)
    frozen.set_weights([keys[order], np.concatenate(packed_chunks)[order], centroids])
    frozen.build(None)
    return frozen


def _sample_rows(table: Table, count: int, name: str) -> np.ndarray:
    """About `_SAMPLE_SIZE` of the table's `count` rows. Raises if any row is not finite."""
    sample, one_in = [], -(-count // _SAMPLE_SIZE)
    for chunk in transfer.all_chunks(table, transfer.rows_only_header(table), ROWS):
        if not np.isfinite(chunk["values"]).all():
            raise ValueError(
                f"{name} holds NaN or infinite values. Training has probably diverged: "
                "cluster an earlier checkpoint."
            )
        # Chosen by the keys' hashes, so that the sample does not depend on the workers or shards.
        sample.append(chunk["values"][hashing.shard_of(chunk["keys"], one_in).numpy() == 0])
    return np.concatenate(sample)
