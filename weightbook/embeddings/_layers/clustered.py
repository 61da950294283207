"""`ClusteredEmbedding`, the small and frozen table that is served in a dynamic one's place."""

import functools
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook._base import arguments, flags
from weightbook._compat import tf_functions, tf_restore
from weightbook.distribute._cluster.chief import outside_scope
from weightbook.embeddings._clustered import snapshots, updates
from weightbook.embeddings._clustered.decoding import RowDecoder
from weightbook.embeddings._clustered.fitting import ClusteredRows
from weightbook.embeddings._layers.base import BaseEmbedding
from weightbook.embeddings._storage import matching
from weightbook.embeddings._storage.labels import Label, Labelled, restoring_by_name
from weightbook.embeddings._table import hashing, initial_rows, retrieval, strings
from weightbook.embeddings._table.store import Chunks
from weightbook.embeddings._table.table import Delta

# Version 2 added `seed`, `row_scales` and `text_bytes`.
FORMAT_VERSION = 2
MAX_BITS = 8


@keras.saving.register_keras_serializable("weightbook")
class ClusteredEmbedding(Labelled, BaseEmbedding):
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
        seed: The seed of the initial rows, unless the initializer has one.
        row_scales: Whether each row has one more byte, for a scale of its own.
        text_bytes: If it keeps its strings for `top_k`, their total length.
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
        seed: int = 0,
        row_scales: bool = False,
        text_bytes: int | None = None,
        last_delta: Sequence[Any] | None = None,
        format_version: int = 1,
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
        layout = snapshots.Layout(self.output_dim, self.bits, self._working_dtype)
        # Unlike in a packed file, each row starts on a new byte, so that a lookup can gather rows.
        specs = [
            ((count,), "int64"),
            ((count, layout.index_bytes + arguments.flag("row_scales", row_scales)), "uint8"),
            ((self.output_dim, 2**self.bits), layout.dtype),
        ]
        if text_bytes is not None:
            specs += [((arguments.integer("text_bytes", text_bytes, 0),), "uint8"), specs[0]]
        add = functools.partial(
            self.add_weight, initializer="zeros", trainable=False, autocast=False
        )
        for attribute, (shape, dtype) in zip(self.ATTRIBUTES, specs, strict=False):
            # Workers cannot mirror a uint8 variable, and need not, because nothing here is trained.
            own = functools.partial(add, shape=shape, dtype=dtype, name=attribute.lstrip("_"))
            (weight := outside_scope(own)).__class__ = _TableWeight
            setattr(self, attribute, weight)
        initial = self.initial
        if not initial_rows.has_seed(self.initializer):
            initial = initial.with_seed(arguments.integer("seed", seed, -(2**63)))
        self._updates = updates.Updates(self.name, layout, initial, text_bytes is not None)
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
        return self._read(lambda: [count], lambda recent, _: [recent[snapshots.COUNT]])[0]

    def _lookup(self, ids: tf.Tensor) -> tf.Tensor:
        keys = hashing.to_keys(ids)

        def in_weights() -> list[tf.Tensor]:
            places, is_found = (rows := self._rows()).find(keys)
            return [rows.read(places)[0], is_found & (self.count > 0)]

        in_updates = functools.partial(updates.find_rows, keys=keys, layout=self._updates.layout)
        rows, is_found, salt = self._read(in_weights, in_updates)
        return retrieval.or_initial(rows, is_found, keys, self._updates.initial, salt)

    def _top_k(self, queries: tf.Tensor, k: Any) -> Any:
        texts = self._updates.texts

        def in_weights() -> list[tf.Tensor]:
            scores, keys = (rows := self._rows()).top_k(queries, k)
            if texts is None or not self.count:
                return [scores, keys if texts is None else tf.fill(tf.shape(keys), "")]
            places, is_found = rows.find(tf.reshape(keys, [-1]))
            found = strings.take(self._texts.value, self._text_ends.value, places)
            return [scores, tf.reshape(tf.where(is_found, found, ""), [-1, k])]

        def in_updates(recent: tf.Tensor, merged: tf.Tensor) -> list[tf.Tensor]:
            scores, keys = updates.top_k(recent, merged, queries, k, self._updates.layout)
            return [scores, keys if texts is None else tf.reshape(texts.lookup(keys), [-1, k])]

        return self._read(in_weights, in_updates)[:2]

    def _found_dtype(self) -> str:
        return "int64" if self._updates.texts is None else "string"

    def _read(self, in_weights: Callable[[], Any], in_updates: Callable[..., Any]) -> list[Any]:
        """Calls whichever function has the current rows. Gives its results, and then the salt."""
        is_final = tf.executing_eagerly() or tf_functions.is_saving()  # No delta can come later.
        if flags.portable.is_set() or (is_final and self._updates.count is None):
            return [*in_weights(), self._updates.initial.salt]
        recent, merged = self._updates.snapshots()
        read = functools.partial(in_updates, recent, merged)
        if self._updates.count is None:
            read = functools.partial(tf.cond, recent[snapshots.COUNT] < 0, in_weights, read)
        return [*read(), recent[snapshots.SALT]]

    def _rows(self) -> RowDecoder:
        keys, packed, centroids = (weight.value for weight in self.weights[:3])
        if not self.count:  # A search needs something to read.
            keys, packed = tf.zeros([1], tf.int64), tf.zeros([1, packed.shape[1]], tf.uint8)
        keys, centroids = tf.convert_to_tensor(keys), tf.convert_to_tensor(centroids)
        return RowDecoder(keys, self.count, packed, centroids)

    def label(self) -> Label:
        return Label(self.name, self._updates.initial.seed)

    def restore(self, arrays: Sequence[np.ndarray], label: Label | None, source: str) -> None:
        ours, theirs = ([tuple(x.shape) for x in each] for each in (self.weights, arrays))
        if ours != theirs:
            raise ValueError(
                f"{source} has weights of the shapes {theirs} for {self.name}, which has {ours}. "
                "Load the whole model from a .keras file, or make the layer from the saved config."
            )
        for weight, array in zip(self.weights, arrays, strict=True):
            weight.assign(array)
        self._take_seed(label.seed if label else 0)

    def _take_seed(self, seed: int) -> None:
        if not initial_rows.has_seed(self.initializer) and seed != self.label().seed:
            self._updates.set_seed(seed)

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        store["label"] = np.frombuffer(str(self.label()).encode(), np.uint8)

    def load_own_variables(self, store: Any) -> None:
        names, source = set(store.keys()), f"The file's {self.name}"
        text = np.asarray(store["label"]).tobytes() if "label" in names else b""
        label = Label.parse(text.decode(errors="replace"))
        arrays = [np.asarray(store[str(i)]) for i in range(len(self.ATTRIBUTES)) if str(i) in names]
        table = matching.target_of(label.name, source, self) if label else self
        table.restore(arrays, label, source)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "count": self.count,
            "bits": self.bits,
            "seed": self.label().seed,
            "row_scales": self._packed.shape[1] > self._updates.layout.index_bytes,
            "text_bytes": None if self._updates.texts is None else self._texts.shape[0],
            "last_delta": self._last_delta and list(self._last_delta),
            "format_version": FORMAT_VERSION,
        }


class Receiver:
    """What `apply_delta` does to a clustered table. The first two members are like `Table`'s."""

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

    def take_seed(self, seed: int) -> None:
        self._layer._take_seed(seed)  # noqa: SLF001

    def replace(self, chunks: Chunks, count: int) -> None:
        self._updates.replace(self._noting_texts(chunks), count)
        self._redirect_weights()

    def change(self, chunks: Chunks, removed: np.ndarray) -> None:
        if self._updates.count is None:
            weights = self._layer.get_weights()
            if weights[3:]:
                texts = strings.split(weights[3], np.diff(weights[4], prepend=0))
                self._updates.add_texts(weights[0], texts)
            self._updates.start_from(ClusteredRows.of_weights(*weights[:3]))
            self._redirect_weights()
        self._updates.change(self._noting_texts(chunks), removed)

    def _noting_texts(self, chunks: Chunks) -> Chunks:
        def noted() -> Iterator[dict[str, np.ndarray]]:
            for chunk in chunks():
                if "texts" in chunk:
                    self._updates.add_texts(chunk["keys"], chunk["texts"])
                yield chunk

        return noted

    def _checksum(self) -> int:
        is_updated = self._updates.count is not None
        centroids = self._updates.centroids() if is_updated else self._layer.weights[2].numpy()
        return zlib.crc32(centroids.tobytes())

    def _redirect_weights(self) -> None:
        for position, weight in enumerate(self._layer.weights):
            weight.source_of_values = functools.partial(self._updates.variable, position)


class _TableWeight(tf_restore.RestoredByAssign, keras.Variable):
    """Once its table has taken a delta, it reads as the current rows, to be saved."""

    # A copy of the variable does not get this, and so is an ordinary one.
    source_of_values: Callable[[], tf.Variable] | None = None

    @property
    def value(self) -> Any:
        return self.source_of_values() if self.source_of_values else super().value

    @property
    def shape(self) -> tf.TensorShape:
        return self.value.shape if self.source_of_values else super().shape

    def assign(self, value: Any) -> Any:
        if restoring_by_name.is_set():
            return None
        if self.source_of_values:
            raise ValueError(
                f"{self.path} belongs to a clustered table that has taken deltas, so it cannot be "
                "assigned. Apply a full delta, or load the file into a new model."
            )
        return super().assign(value)
