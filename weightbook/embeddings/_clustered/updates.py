"""The rows of a clustered table once it has taken a delta.

The layer's weights have fixed shapes, and three of them cannot change at one instant. So the first
delta moves the rows into two snapshots: `merged` has the whole table, and `recent` the keys that
have changed since. A delta rewrites only the small one, until that has grown enough to be merged.
"""

import warnings
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any

import numpy as np
import tensorflow as tf

from weightbook import distribute
from weightbook._compat import tf_checkpoints, tf_functions
from weightbook.embeddings._clustered import packing
from weightbook.embeddings._clustered.packing import Chunks, Packed
from weightbook.embeddings._clustered.snapshots import Layout, Snapshot
from weightbook.embeddings._table import retrieval

# `recent` is merged when it has more than one in so many of the table's keys.
_MERGE_RATIO = 32
# Centroids that fit leave a relative squared error of about 2.5 / 4^bits. Rows have drifted away
# from them if it is more than this / 2^bits.
_DRIFT = 1.5
_ROWS_DECODED_AT_ONCE = 2**16


class Updates(distribute.ExternalState, tf_checkpoints.Trackable):
    """A layer has these from the start, so that the graphs that it has traced see its deltas.

    Attributes:
        count: The number of keys in the table, or None until the first delta.
    """

    def __init__(self, name: str, layout: Layout) -> None:
        self.name, self.layout = name, layout
        self.count: int | None = None
        self._variables: list[tf.Variable] = []
        empty = layout.write(self._no_rows(), np.zeros(0), count=-1)

        self._merged, self._recent = _eagerly(
            lambda: [tf.Variable(empty, trainable=False, shape=[None]) for _ in range(2)]
        )

    def saved_model_children(self) -> dict[str, Any]:
        return {"merged": self._merged, "recent": self._recent}

    def copy(self) -> "Updates":
        return Updates(self.name, self.layout)  # A copy of the layer has the rows in its weights.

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
            rows = _present(*_overlaid(*map(self._view, self.snapshots())))
            return [tf.Variable(array, trainable=False) for array in rows]

        self._variables = self._variables or _eagerly(make)
        return self._variables[position]

    def centroids(self) -> np.ndarray:
        return self._view(self.snapshots()[0])[0].centroids

    def replace(self, chunks: Chunks, count: int) -> None:
        """Takes a full delta, and fits new centroids to it."""
        centroids = packing.fit(chunks, count, self._no_rows().centroids, self.name)
        self.start_from(packing.pack(chunks, centroids)[0])

    def start_from(self, rows: Packed) -> None:
        count = len(rows.keys)
        self._merged.assign(self.layout.write(rows, np.ones(count, bool), count))
        # An empty snapshot would mark the key 0 as removed.
        first = Packed(rows.keys[:1], rows.packed[:1], rows.centroids)
        self._recent.assign(self.layout.write(first, np.ones(len(first.keys), bool), count))
        self.count, self._variables = count, []

    def change(self, chunks: Chunks, removed: np.ndarray) -> None:
        """Takes a delta with only some keys. The first must follow `start_from`."""
        assert self.count is not None
        recent, merged = map(self._view, self.snapshots())
        written, error = packing.pack(chunks, merged[0].centroids)
        no_indices = np.zeros((len(removed), self.layout.row_bytes), np.uint8)
        gone = Packed(removed, no_indices, written.centroids), np.zeros(len(removed), bool)
        delta = _overlaid((written, np.ones(len(written.keys), bool)), gone)
        (is_recent, is_kept), (_, is_merged) = (_find(x, delta[0].keys) for x in (recent, merged))
        count = self.count + len(written.keys) - int(np.where(is_recent, is_kept, is_merged).sum())
        recent = _overlaid(delta, recent)

        if error > _DRIFT / 2**self.layout.bits or not self.count:
            if 2 * len(written.keys) >= count:  # Then refitting costs no more than the delta does.
                return self._refit(chunks, _present(*_overlaid(recent, merged)), written.keys)
            warnings.warn(
                f"The new rows of {self.name} are far from its centroids, and lose {error:.0%} of "
                "their squared size. To fit new ones, apply a delta that was saved with full=True.",
                stacklevel=2,
            )
        if len(recent[0].keys) * _MERGE_RATIO > count:
            return self.start_from(_present(*_overlaid(recent, merged)))
        self._recent.assign(self.layout.write(*recent, count))
        self.count, self._variables = count, []

    def _refit(self, written: Chunks, rows: Packed, written_keys: np.ndarray) -> None:
        others = np.flatnonzero(~np.isin(rows.keys, written_keys))

        def chunks() -> Iterator[dict[str, np.ndarray]]:
            yield from written()
            for start in range(0, len(others), _ROWS_DECODED_AT_ONCE):
                chosen = others[start : start + _ROWS_DECODED_AT_ONCE]
                yield {"keys": rows.keys[chosen], "values": rows.rows(chosen)}

        self.replace(chunks, len(rows.keys))

    def _view(self, snapshot: tf.Tensor) -> "_Flagged":
        return self.layout.read(np.asarray(memoryview(snapshot)))  # Unlike `numpy`, it is no copy.

    def _no_rows(self) -> Packed:
        return Packed.empty(self.layout.width, self.layout.bits, self.layout.dtype)


def _eagerly(function: Callable[[], Any]) -> Any:
    """Calls `function` in a new thread, which is outside any strategy's scope, trace or export."""
    with futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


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
def top_k(recent: tf.Tensor, merged: tf.Tensor, queries: tf.Tensor, k: int, layout: Layout) -> Any:
    new, old = Snapshot(recent, layout), Snapshot(merged, layout)

    def read_new(places: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        rows, is_present = new.read(places)
        return rows, is_present & ~new.is_repeat(places)

    def read_old(places: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        (rows, is_present), (_, is_recent) = old.read(places), new.find(tf.gather(old.keys, places))
        return rows, is_present & ~old.is_repeat(places) & ~is_recent

    found = zip(new.top_k(queries, k, read_new), old.top_k(queries, k, read_old), strict=True)
    scores, keys = (tf.concat(pair, 1) for pair in found)
    return list(retrieval.best_of(scores, keys, k))


# Rows, and whether each is present or marks a key that was removed.
_Flagged = tuple[Packed, np.ndarray]


def _overlaid(top: _Flagged, bottom: _Flagged) -> _Flagged:
    """The keys of both, sorted and without repeats. Where both have a key, `top` counts."""
    keys, firsts = np.unique(np.concatenate([top[0].keys, bottom[0].keys]), return_index=True)
    packed = np.concatenate([top[0].packed, bottom[0].packed])[firsts]
    return Packed(keys, packed, bottom[0].centroids), np.concatenate([top[1], bottom[1]])[firsts]


def _present(rows: Packed, is_present: np.ndarray) -> Packed:
    kept = is_present.astype(bool)
    return Packed(rows.keys[kept], rows.packed[kept], rows.centroids.copy())


def _find(rows: _Flagged, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Whether each key is among the rows, and whether it is present there."""
    places = np.maximum(np.searchsorted(rows[0].keys, keys, side="right") - 1, 0)
    is_here = rows[0].keys[places] == keys
    return is_here, is_here & (rows[1][places] != 0)
