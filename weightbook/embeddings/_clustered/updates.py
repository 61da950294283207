"""The rows of a clustered table once it has taken a delta.

The layer's weights have fixed shapes, and three of them cannot change at one instant. So the first
delta moves the rows into two snapshots: `merged` has the whole table, and `recent` the keys that
have changed since. A delta rewrites only the small one, until that has grown enough to be merged.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from weightbook._compat import tf_checkpoints, tf_functions
from weightbook.distribute._cluster.external_state import ExternalState
from weightbook.embeddings._clustered import fitting, snapshots
from weightbook.embeddings._clustered.decoding import RowDecoder
from weightbook.embeddings._clustered.fitting import ClusteredRows
from weightbook.embeddings._clustered.snapshots import Layout, SearchedSnapshot, Snapshot
from weightbook.embeddings._table import retrieval, strings
from weightbook.embeddings._table.host import in_new_thread
from weightbook.embeddings._table.initial_rows import Initial
from weightbook.embeddings._table.store import Chunks

# `recent` is merged when it has more than one in so many of the table's keys.
_MERGE_RATIO = 32
# Centroids that fit leave a relative squared error of up to 2.7 / 4^bits. Rows have drifted away
# from them if it is more than twice that.
_DRIFT = 5.4
# New centroids are fitted once one in so many of the keys has drifted. They would hardly follow
# fewer, and each fit rounds the other rows once more.
_REFIT_RATIO = 16
_ROWS_DECODED_AT_ONCE = 2**16


class Updates(ExternalState, tf_checkpoints.Trackable):
    """A layer has these from the start, so that the graphs that it has traced see its deltas.

    Attributes:
        count: The number of keys in the table, or None until the first delta.
        texts: If the table keeps strings, a hash table that has them from the first delta on.
    """

    def __init__(self, name: str, layout: Layout, initial: Initial, has_texts: bool) -> None:
        self.name, self.layout, self.initial, self._drifted = name, layout, initial, 0
        self.count: int | None = None
        self._variables: list[tf.Variable] = []
        empty = layout.write(ClusteredRows.empty(layout.zero_centroids()), initial.salt, count=-1)
        self._merged, self._recent = in_new_thread(
            lambda: [tf.Variable(empty, trainable=False, shape=[None]) for _ in range(2)]
        )
        table = tf.lookup.experimental.MutableHashTable
        self.texts = in_new_thread(lambda: table(tf.int64, tf.string, "")) if has_texts else None

    def saved_model_children(self) -> dict[str, Any]:
        texts = {} if self.texts is None else {"texts": self.texts}
        return {"merged": self._merged, "recent": self._recent, **texts}

    def copy(self) -> "Updates":
        """A copy of the layer has the rows in its weights."""
        return Updates(self.name, self.layout, self.initial, self.texts is not None)

    # For graphs.

    def snapshots(self) -> tuple[tf.Tensor, tf.Tensor]:
        """`recent` and `merged`. They are written in the other order, so these fit together."""
        recent = self._recent.read_value()
        with tf.control_dependencies([recent]):
            return recent, self._merged.read_value()

    # For Python.

    def variable(self, position: int) -> tf.Variable:
        """One of the layer's weights. They are made once after a delta, if they are asked for."""

        def make() -> list[tf.Variable]:
            rows = _present(_overlaid(*self._views()))
            arrays = rows.weights()
            if self.texts is not None:
                arrays += strings.with_ends(self.texts.lookup(tf.constant(rows.keys)).numpy())
            return [tf.Variable(array, trainable=False) for array in arrays]

        self._variables = self._variables or in_new_thread(make)
        return self._variables[position]

    def centroids(self) -> np.ndarray:
        return self._views()[0].centroids

    def set_seed(self, seed: int) -> None:
        self.initial, recent = self.initial.with_seed(seed), self._recent.numpy()
        recent[snapshots.SALT] = self.initial.salt
        self._recent.assign(recent)

    def add_texts(self, keys: np.ndarray, texts: np.ndarray) -> None:
        if self.texts is not None:
            self.texts.insert(tf.constant(keys), tf.constant(texts, tf.string))

    def replace(self, chunks: Chunks, count: int) -> None:
        """Takes a full delta, and fits new centroids to it."""
        self.start_from(fitting.cluster(chunks, count, self.layout.zero_centroids(), self.name))
        self._drifted = 0

    def start_from(self, rows: ClusteredRows) -> None:
        count = len(rows.keys)
        self._merged.assign(self.layout.write(rows, 0, count))
        self._set_recent(rows.take(slice(1)), count)  # With no key, it would mark 0 as removed.
        if self.texts is not None:
            self.texts.remove(tf.constant(np.setdiff1d(self.texts.export()[0], rows.keys, True)))

    def change(self, chunks: Chunks, removed: np.ndarray) -> None:
        """Takes a delta with only some keys. The first must follow `start_from`."""
        assert self.count is not None
        recent, merged = self._views()
        written, error = fitting.round_to(merged.centroids, chunks, has_scales=True)
        marks = np.zeros((len(removed), written.packed.shape[1]), np.uint8)
        delta = _overlaid(written, ClusteredRows(removed, marks, written.centroids))
        (is_recent, is_kept), (_, is_merged) = (_find(x, delta.keys) for x in (recent, merged))
        count = self.count + len(written.keys) - int(np.where(is_recent, is_kept, is_merged).sum())
        recent = _overlaid(delta, recent)

        self._drifted += len(written.keys) * (error > min(_DRIFT / 4**self.layout.bits, 0.7))
        if self._drifted * _REFIT_RATIO > count:
            self._refit(chunks, _present(_overlaid(recent, merged)), written.keys)
        elif len(recent.keys) * _MERGE_RATIO > count:
            self.start_from(_present(_overlaid(recent, merged)))
        else:
            self._set_recent(recent, count)

    def _set_recent(self, rows: ClusteredRows, count: int) -> None:
        self._recent.assign(self.layout.write(rows, self.initial.salt, count))
        self.count, self._variables = count, []

    def _refit(self, written: Chunks, rows: ClusteredRows, written_keys: np.ndarray) -> None:
        others = rows.take(~np.isin(rows.keys, written_keys))
        decoder = RowDecoder(others.keys, len(others.keys), others.packed, others.centroids)

        def chunks() -> Iterator[dict[str, np.ndarray]]:
            yield from written()
            for start in range(0, len(others.keys), _ROWS_DECODED_AT_ONCE):
                chosen = slice(start, start + _ROWS_DECODED_AT_ONCE)
                yield {"keys": others.keys[chosen], "values": decoder.read(chosen)[0].numpy()}

        self.replace(chunks, len(rows.keys))

    def _views(self) -> list[ClusteredRows]:
        # Unlike `numpy`, a memoryview is no copy.
        return [self.layout.read(np.asarray(memoryview(each))) for each in self.snapshots()]


def _traced_once(function: Callable[..., Any]) -> Callable[..., Any]:
    """Lets all tables share the function's graph: one for use under XLA, and one for the rest."""
    graphs = [tf.function(function, autograph=False, reduce_retracing=True) for _ in range(2)]
    return lambda *args, **kwargs: graphs[tf_functions.is_compiled()](*args, **kwargs)


@_traced_once
def find_rows(recent: tf.Tensor, merged: tf.Tensor, keys: tf.Tensor, layout: Layout) -> list[Any]:
    """A row for each key, and whether it is really that key's."""
    found = []
    for snapshot in Snapshot(recent, layout), Snapshot(merged, layout):
        places, is_here = snapshot.find(keys)
        found.append((is_here, *snapshot.read(places)))
    (is_recent, new_rows, is_kept), (is_merged, old_rows, is_present) = found
    rows = tf.where(is_recent[:, None], new_rows, old_rows)
    return [rows, tf.where(is_recent, is_kept, is_merged & is_present)]


@_traced_once
def top_k(recent: tf.Tensor, merged: tf.Tensor, queries: tf.Tensor, k: Any, layout: Layout) -> Any:
    new = SearchedSnapshot(recent, layout)
    found = (each.top_k(queries, k) for each in (new, SearchedSnapshot(merged, layout, new)))
    scores, keys = (tf.concat(pair, 1) for pair in zip(*found, strict=True))
    best, places = tf.math.top_k(scores, k)
    return [best, retrieval.take(keys, places)]


def _overlaid(top: ClusteredRows, bottom: ClusteredRows) -> ClusteredRows:
    """The keys of both, sorted and without repeats. Where both have a key, `top` counts."""
    keys, firsts = np.unique(np.concatenate([top.keys, bottom.keys]), return_index=True)
    packed = np.concatenate([top.packed, bottom.packed])[firsts]
    return ClusteredRows(keys, packed, bottom.centroids.copy())


def _present(rows: ClusteredRows) -> ClusteredRows:
    return rows.take(rows.packed[:, -1] != 0)


def _find(rows: ClusteredRows, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Whether each key is among the rows, and whether it is present there."""
    places = np.maximum(np.searchsorted(rows.keys, keys, side="right") - 1, 0)
    is_here = rows.keys[places] == keys
    return is_here, is_here & (rows.packed[places, -1] != 0)
