"""`save_delta` and `apply_delta`, which keep a served model up to date while another trains."""

import collections
import itertools
import threading
import uuid
import weakref
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from weightbook import _model
from weightbook._base import arguments, files
from weightbook.embeddings._layers import clustered
from weightbook.embeddings._layers.base import BaseEmbedding
from weightbook.embeddings._layers.dynamic import DynamicEmbedding, table_of
from weightbook.embeddings._storage import (
    changes,
    checks,
    delta_files,
    keras_files,
    matching,
    transfer,
)
from weightbook.embeddings._storage.delta_files import Manifest, Reader
from weightbook.embeddings._table import names
from weightbook.embeddings._table.partition import Partition, with_most_workers
from weightbook.embeddings._table.resources import eagerly_on_host
from weightbook.embeddings._table.table import ROWS, Delta, Table

# Two threads must not both find that a delta is the next one.
_applying = threading.Lock()
# The series that each table has moved on from. Their full deltas would take it back in time.
_left: weakref.WeakKeyDictionary[keras.Layer, set[str]] = weakref.WeakKeyDictionary()


def save_delta(model: keras.Layer, path: files.Path, *, full: bool = False) -> None:
    """Writes the rows that have changed since the last delta, with all the ordinary weights.

    >>> trained, served = (wb.embeddings.DynamicEmbedding(2, name="user") for _ in range(2))
    >>> trained.assign([1, 2], [[1, 1], [2, 2]])
    >>> wb.embeddings.save_delta(trained, "0.delta")  # The first holds everything.
    >>> trained.remove([1])
    >>> wb.embeddings.save_delta(trained, "1.delta")
    >>> for path in "0.delta", "1.delta":
    ...     wb.embeddings.apply_delta(served, path)
    >>> served.items()[0].tolist()
    [2]

    On several workers, all of them make the call, and the chief writes the file.

    Args:
        model: A built model that has dynamic tables, or one table.
        path: The file to write. It appears whole or not at all.
        full: Write every row, so that no earlier delta is needed. The first one after a start
            or a restore is always full.
    """
    layers, path = _table_layers(model, "save_delta"), files.as_path(path)
    tables = {i: table_of(x) for i, x in enumerate(layers) if isinstance(x, DynamicEmbedding)}
    if not tables:
        raise ValueError(
            f"{model.name} has only clustered tables. Save deltas from the trained one."
        )
    partition, weights = _partition(layers), _ordinary_weights(model)
    with eagerly_on_host():
        delta = _next_delta(list(tables.values()), partition, arguments.flag("full", full))
        frozen = [i for i in range(len(layers)) if i not in tables]
        manifest = Manifest(delta, [x.name for x in layers], frozen, [w.key for w in weights])
        headers = {i: transfer.rows_only_header(table) for i, table in tables.items()}
        senders = {i: changes.Sender(t, headers[i], not delta.number) for i, t in tables.items()}

        def arrays() -> Iterator[tuple[str, np.ndarray]]:
            for i, sender in senders.items():
                rows = keras_files.named_arrays(headers[i], ((ROWS, x) for x in sender.chunks()))
                yield from delta_files.table_arrays(i, rows, sender.removed())
            yield from delta_files.weight_arrays(map(_served_values, weights))

        try:
            partition.run_or_fail_together(lambda: _write(partition, path, manifest, arrays()))
        except BaseException:
            for sender in senders.values():
                sender.undo()
            raise
    for table in tables.values():
        table.last_delta = table.changes.since = delta


def apply_delta(model: keras.Layer, path: files.Path) -> None:
    """Updates a model's tables and weights from a delta, while other threads go on calling it.

    >>> trained = wb.embeddings.DynamicEmbedding(1, name="user")
    >>> trained.assign([1, 2], [[1.0], [2.0]])
    >>> wb.embeddings.save_delta(trained, "0.delta")
    >>> served = wb.embeddings.cluster_table(trained)
    >>> trained.assign([3], [[2.0]])
    >>> wb.embeddings.save_delta(trained, "1.delta")
    >>> wb.embeddings.apply_delta(served, "1.delta")
    >>> served([1, 3]).numpy().tolist()
    [[1.0], [2.0]]

    Args:
        model: A built model like the one that was saved, with any number of shards and workers. Its
            tables may be clustered. On several workers, all of them make the call.
        path: A full delta, or the one that follows the last that the model has taken.

    Raises:
        ValueError, OSError: If the delta is damaged, out of order or from another model. Nothing
            is then changed.
    """
    layers, path = _table_layers(model, "apply_delta"), files.as_path(path)
    if wrapper := next(iter(_model.wrappers(model)), None):
        raise ValueError(
            f"{wrapper.name} is clustered, pruned or quantized, and a delta has only the values "
            "that result. Strip the model, and apply the delta to that."
        )
    partition = _partition(layers)
    with _applying, eagerly_on_host(), Reader() as reader:

        def check() -> tuple[list[_Update], list[tuple[keras.Variable, np.ndarray]]]:
            reader.open(path)
            return _table_updates(reader, layers), _weight_updates(reader, model)

        updates, assignments = partition.run_or_fail_together(check)
        if len(set(partition.all_gather_text(repr(reader.manifest.delta)))) > 1:
            raise ValueError(f"The workers were given different deltas; this one has {path}.")
        for update in updates:
            update.apply()
        for variable, values in assignments:
            variable.assign(values)
        for update in updates:
            update.receiver.last_delta = reader.manifest.delta


def _table_layers(model: keras.Layer, function: str) -> list[BaseEmbedding]:
    _model.check_layer(model, "model")
    checks.check_eager(function)
    if not isinstance(model, BaseEmbedding):
        _model.check_model(model)
    if not (layers := [x for x in _model.layers(model) if isinstance(x, BaseEmbedding)]):
        raise ValueError(f"{model.name} has no table. Use save_weights and load_weights for it.")
    return layers


def _partition(layers: list[BaseEmbedding]) -> Partition:
    return with_most_workers(
        table_of(x).partition for x in layers if isinstance(x, DynamicEmbedding)
    )


def _ordinary_weights(model: keras.Layer) -> list[_model.Weight]:
    """In an order that does not depend on the names that Keras has made up."""
    weights = (w for w in _model.weights(model) if not isinstance(w.layer, BaseEmbedding))
    return sorted(weights, key=lambda weight: names.as_given(weight.key))


def _served_values(weight: _model.Weight) -> np.ndarray:
    transform = _model.source_of(weight.variable)
    return np.asarray(transform.final_values()) if transform else _model.values_of(weight.variable)


def _next_delta(tables: list[Table], partition: Partition, full: bool) -> Delta:
    last = tables[0].last_delta
    if last and not full and all(t.last_delta == t.changes.since == last for t in tables):
        return Delta(last.series, last.number + 1)
    return Delta(partition.all_gather_text(uuid.uuid4().hex)[0], 0)


def _write(partition: Partition, path: str, manifest: Manifest, arrays: Iterator[Any]) -> None:
    try:
        if partition.is_chief:
            delta_files.write(path, manifest, arrays)
    finally:
        if partition.is_split:  # The other workers send their rows even if the chief has failed.
            collections.deque(arrays, maxlen=0)


class _Update:
    """One table's part of a delta, which has been read to its end and found to fit."""

    def __init__(self, reader: Reader, position: int, layer: Any) -> None:
        self._layer, self._stored = layer, reader.table(position)
        is_dynamic = isinstance(layer, DynamicEmbedding)
        self.receiver: Any = (
            changes.Receiver(table_of(layer)) if is_dynamic else clustered.Receiver(layer)
        )
        self._is_full, self._removed = not reader.manifest.delta.number, reader.removed(position)
        _check_order(reader, layer, self.receiver.last_delta)
        checks.check_header(self._stored, layer.name, layer.output_dim, layer.key_dtype)
        self._count = 0
        for chunk in self._chunks():
            self.receiver.check(chunk["values"], self._stored.source)
            self._count += len(chunk["keys"])

    def apply(self) -> None:
        if self._is_full and (last := self.receiver.last_delta):
            _left.setdefault(self._layer, set()).add(last.series)
        self.receiver.last_delta = None  # If this is interrupted, only a full delta can mend it.
        if key_dtype := self._stored.header.key_dtype:
            self._layer._accept_dtype(key_dtype)  # noqa: SLF001
        if self._is_full:
            self.receiver.replace(self._chunks, self._count)
        else:
            self.receiver.change(self._chunks, self._removed)

    def _chunks(self) -> Iterator[dict[str, np.ndarray]]:
        return (columns for _, columns in self._stored.chunks())


def _table_updates(reader: Reader, layers: list[BaseEmbedding]) -> list[_Update]:
    manifest = reader.manifest
    pairs = matching.match_all([layer.name for layer in layers], manifest.tables, reader.path)
    return [_Update(reader, j, layers[i]) for i, j in pairs.items() if j not in manifest.frozen]


def _check_order(reader: Reader, layer: keras.Layer, last: Delta | None) -> None:
    series, number = reader.manifest.delta
    if last and last.series == series:
        if number == last.number + 1:
            return
        problem = f"has taken delta {last.number}. Apply delta {last.number + 1} next"
    elif series in _left.get(layer, ()):
        problem = "has gone on to a later series. Apply the next delta of that one"
    elif number:
        problem = "has taken none of that series. Apply the deltas in order, from the full one"
    else:
        return
    raise ValueError(
        f"{reader.path} is out of order: it is delta {number} of its series, and {layer.name} "
        f"{problem}, or a new one that was saved with full=True. Nothing was changed."
    )


def _weight_updates(reader: Reader, model: keras.Layer) -> list[tuple[keras.Variable, np.ndarray]]:
    weights, keys = _ordinary_weights(model), reader.manifest.weights
    arrays = [reader.weight(i) for i in range(len(keys))]
    ours = [f"{names.as_given(w.key)} of shape {tuple(w.variable.shape)}" for w in weights]
    theirs = [f"{names.as_given(k)} of shape {x.shape}" for k, x in zip(keys, arrays, strict=True)]
    for our, their in itertools.zip_longest(ours, theirs, fillvalue="no more weights"):
        if our != their:
            raise ValueError(
                f"{reader.path} has {their} where {model.name} has {our}. Nothing was changed; "
                "apply it to a model like the one that was saved."
            )
    return [(weight.variable, array) for weight, array in zip(weights, arrays, strict=True)]
