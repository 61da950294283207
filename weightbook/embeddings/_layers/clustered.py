"""`ClusteredEmbedding`, the small and frozen table that is served in a dynamic one's place."""

import functools
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook import _codebooks, distribute, kernels
from weightbook._base import arguments
from weightbook._compat import tf_functions, tf_restore
from weightbook.embeddings._clustered import lookup, packing, updates
from weightbook.embeddings._clustered.packing import Chunks, Packed
from weightbook.embeddings._clustered.snapshots import Layout
from weightbook.embeddings._layers.base import BaseEmbedding
from weightbook.embeddings._table import hashing
from weightbook.embeddings._table.initial_rows import InitialRows
from weightbook.embeddings._table.table import Delta

FORMAT_VERSION = 1
MAX_BITS = 8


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
        padding_id: As for `DynamicEmbedding`.
        last_delta: Tells a saved layer which delta comes next.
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
        padding_id: int | str | None = None,
        last_delta: Sequence[Any] | None = None,
        format_version: int = FORMAT_VERSION,
        **kwargs: Any,
    ) -> None:
        if format_version > FORMAT_VERSION:
            raise ValueError(
                f"This clustered table has format version {format_version}, and this weightbook "
                f"reads up to {FORMAT_VERSION}. Upgrade weightbook."
            )
        super().__init__(output_dim, combiner, initializer, key_dtype, padding_id, **kwargs)
        count = arguments.integer("count", count, 0)
        self.bits = arguments.integer("bits", bits, 1, MAX_BITS)
        self.supports_jit = self.key_dtype != "string"
        # The rows are a clustered weight with a codebook for each column. Unlike in a packed file,
        # each row's indices start on a new byte, so that a lookup can gather whole rows.
        spec = _codebooks.Spec((1, self.output_dim), self._working_dtype, 2**self.bits, axis=(1,))
        layout = {
            "keys": ((count,), "int64"),
            "packed": ((count, _codebooks.packed_size(self.output_dim, spec.bits)), "uint8"),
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
        self._updates = updates.Updates(self.name, Layout(self.output_dim, self.bits, spec.dtype))
        self._last_delta = last_delta and tuple(last_delta)

    @property
    def count(self) -> int:
        return self._keys.shape[0] if self._updates.count is None else self._updates.count

    @tf.autograph.experimental.do_not_convert
    def size(self) -> Any:
        """The number of keys that have a row: an int or, inside a `tf.function`, a tensor."""
        if tf.executing_eagerly():
            return self.count
        count = tf.constant(self.count, tf.int64)
        return self._read(lambda: count, lambda recent, _: recent[-1])

    def _lookup(self, ids: tf.Tensor) -> tf.Tensor:
        keys = hashing.to_keys(ids)

        def in_weights() -> list[tf.Tensor]:
            places, is_found = (rows := self._rows()).find(keys)
            return [rows.read(places)[0], is_found & (self.count > 0)]

        in_updates = functools.partial(updates.find_rows, keys=keys, layout=self._updates.layout)
        initial = InitialRows(self._initial, self.output_dim, self._working_dtype)
        rows, is_found = self._read(in_weights, in_updates)
        return lookup.or_initial(rows, is_found, keys, initial)

    def _top_k(self, queries: tf.Tensor, k: int) -> Any:
        return self._read(
            lambda: list(self._rows().top_k(queries, k)),
            functools.partial(updates.top_k, queries=queries, k=k, layout=self._updates.layout),
        )

    def _found_dtype(self) -> str:
        return "int64"  # Of a string, only the fingerprint is kept.

    def _read(self, in_weights: Callable[[], Any], in_updates: Callable[..., Any]) -> Any:
        """Calls the one of these that has the current rows, whenever the graph is run."""
        is_final = tf.executing_eagerly() or tf_functions.is_saving()  # No delta can come later.
        if kernels.portable.is_set() or (is_final and self._updates.count is None):
            return in_weights()
        recent, merged = self._updates.snapshots()
        if self._updates.count is not None:
            return in_updates(recent, merged)
        return tf.cond(recent[-1] < 0, in_weights, lambda: in_updates(recent, merged))

    def _rows(self) -> lookup.SortedRows:
        keys, packed, centroids = (weight.value for weight in self.weights)
        if not self.count:  # A search needs something to read.
            keys, packed = tf.zeros([1], tf.int64), tf.zeros([1, packed.shape[1]], tf.uint8)
        keys, centroids = tf.convert_to_tensor(keys), tf.convert_to_tensor(centroids)
        return lookup.SortedRows(keys, self.count, packed, centroids)

    def get_config(self) -> dict[str, Any]:
        own = {"count": self.count, "bits": self.bits, "format_version": FORMAT_VERSION}
        last_delta = {"last_delta": list(self._last_delta)} if self._last_delta else {}
        return super().get_config() | own | last_delta


class Receiver:
    """What `apply_delta` does to a clustered table."""

    def __init__(self, layer: ClusteredEmbedding) -> None:
        self._layer, self._updates = layer, layer._updates  # noqa: SLF001

    @property
    def last_delta(self) -> Delta | None:
        series, number, checksum = self._layer._last_delta or ("", 0, None)  # noqa: SLF001
        # The layer's config may have come with other weights than it has now.
        return Delta(series, number) if checksum == self._checksum() else None

    @last_delta.setter
    def last_delta(self, delta: Delta | None) -> None:
        self._layer._last_delta = delta and (*delta, self._checksum())  # noqa: SLF001

    def check(self, values: np.ndarray, source: str) -> None:
        packing.check_finite(values, source)

    def replace(self, chunks: Chunks, count: int) -> None:
        self._updates.replace(chunks, count)
        self._redirect_weights()

    def change(self, chunks: Chunks, removed: np.ndarray) -> None:
        if self._updates.count is None:
            self._updates.start_from(Packed(*self._layer.get_weights()))
            self._redirect_weights()
        self._updates.change(chunks, removed)

    def _checksum(self) -> int:
        is_updated = self._updates.count is not None
        centroids = self._updates.centroids() if is_updated else self._layer.weights[-1].numpy()
        return zlib.crc32(centroids.tobytes())

    def _redirect_weights(self) -> None:
        for position, weight in enumerate(self._layer.weights):
            weight.__class__ = _UpdatedWeight
            weight.source_of_values = functools.partial(self._updates.variable, position)


class _UpdatedWeight(tf_restore.RestoredByAssign, keras.Variable):
    """A weight of a table that has taken a delta. It reads as the current rows, to be saved."""

    # A copy of the variable does not get this, and so is an ordinary one.
    source_of_values: Callable[[], tf.Variable] | None = None

    @property
    def value(self) -> Any:
        return self.source_of_values() if self.source_of_values else super().value

    @property
    def shape(self) -> tf.TensorShape:
        return self.value.shape if self.source_of_values else super().shape

    def assign(self, value: Any) -> Any:
        if self.source_of_values:
            raise ValueError(
                f"{self.path} belongs to a clustered table that has taken deltas, so it cannot be "
                "assigned. Apply a full delta, or load the file into a new model."
            )
        return super().assign(value)
