"""`save_delta` and `apply_delta`, which keep a served model up to date while another trains."""

import collections
import threading
import uuid
import weakref
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from weightbook import _assets, _model, _wrappers
from weightbook._base import arguments, files
from weightbook.embeddings._layers import clustered, delta_models, delta_parts
from weightbook.embeddings._layers.base import BaseEmbedding
from weightbook.embeddings._layers.dynamic import DynamicEmbedding, table_of
from weightbook.embeddings._storage import changes, checks, delta_files, matching, transfer
from weightbook.embeddings._storage.delta_files import Manifest, Reader
from weightbook.embeddings._table import initial_rows
from weightbook.embeddings._table.host import eagerly_on_host
from weightbook.embeddings._table.partition import Partition, with_most_workers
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
        full: Write every row, so that no earlier delta is needed. A server that is up to date may
            skip it. The first one after a start or a restore is always full.

    Raises:
        ValueError: If a row or a weight is NaN. The next delta then holds these changes too.
    """
    layers, path = _table_layers(model, "save_delta"), files.as_path(path)
    tables = {i: table_of(x) for i, x in enumerate(layers) if isinstance(x, DynamicEmbedding)}
    if not tables:
        raise ValueError(
            f"{model.name} has only clustered tables. Save deltas from the trained one."
        )
    partition, weights = _partition(layers), delta_models.ordinary_weights(model)
    last, since = _place_in_series(list(tables.values()))
    is_full = arguments.flag("full", full) or not since
    with eagerly_on_host():
        if last and since:
            delta = Delta(last.series, last.number + 1)
        else:
            delta = Delta(partition.of_each_worker(uuid.uuid4().hex)[0], 0)
        manifest = Manifest(
            delta,
            tables=[layer.name for layer in layers],
            frozen=[i for i in range(len(layers)) if i not in tables],
            weights=[weight.key for weight in weights],
            after=since.number if since and not is_full else None,
            table_settings=list(map(delta_models.table_settings, layers)),
            layers=delta_models.settings(model),
            sources=delta_parts.sources(model),
            parts=delta_parts.parts(model, layers),
        )
        senders = {i: changes.Sender(table, is_full, not since) for i, table in tables.items()}

        def arrays() -> Iterator[tuple[str, np.ndarray]]:
            for i, sender in senders.items():
                yield from delta_files.table_arrays(i, sender)
            values = (
                delta_models.checked(w, delta_models.served_values(w), model.name) for w in weights
            )
            yield from delta_files.weight_arrays(values)

        # After Ctrl-C the file may exist, and so its number is not used again.
        for table in tables.values():
            table.last_delta = delta
        try:
            partition.run_or_fail_together(lambda: _write(partition, path, manifest, arrays()))
        except (ValueError, OSError):
            for table in tables.values():
                table.last_delta = last
            raise
    # So that a server may skip a full delta, the log goes on past it, unless that is getting long.
    is_skippable = since and is_full
    if not is_skippable or any(changes.logged(t) > 2 * t.size() + 2**16 for t in tables.values()):
        for sender in senders.values():
            sender.commit(delta)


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
        model: A built model like the one that was saved, or a part of it such as one tower. Its
            tables may be clustered. On several workers, all of them make the call.
        path: A full delta, or the one that follows the last that the model has taken.

    Raises:
        ValueError, OSError: If the delta is damaged, out of order, from another model or holds
            NaN. Nothing is then changed.
    """
    layers, path = _table_layers(model, "apply_delta"), files.as_path(path)
    if wrapper := next(iter(_wrappers.wrappers(model)), None):
        raise ValueError(
            f"{wrapper.name} is clustered, pruned or quantized, and a delta has only the values "
            "that result. Strip the model, and apply the delta to that."
        )
    partition = _partition(layers)
    with _applying, eagerly_on_host(), Reader() as reader:

        def check() -> tuple[list[_Update], list[tuple[keras.Variable, np.ndarray]]]:
            reader.open(path)
            stored = reader.manifest
            pairs = matching.match_all(
                [x.name for x in layers], stored.tables, path, may_be_part=True
            )
            tables = [
                _Update(reader, j, layers[i]) for i, j in pairs.items() if j not in stored.frozen
            ]
            return tables, delta_models.weight_updates(reader, model, layers, list(pairs.values()))

        updates, assignments = partition.run_or_fail_together(check)
        if not partition.all_agree(reader.manifest.delta):
            raise ValueError(f"The workers were given different deltas; this one has {path}.")
        for update in updates:
            update.apply()
        for variable, values in assignments:
            variable.assign(values)
        if not delta_models.is_traced(layers):
            _assets.follow_variables(model)
        for update in updates:
            update.table.last_delta = reader.manifest.delta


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


def _place_in_series(tables: list[Table]) -> tuple[Delta | None, Delta | None]:
    """The tables' last delta, and that since which all their changes are known, if there is one."""
    places = {(table.last_delta, table.changes and table.changes.since) for table in tables}
    last, since = places.pop()
    if places:
        return None, None
    return last, since if last and since and last.series == since.series else None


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
        self._series = reader.manifest.delta.series
        is_dynamic = isinstance(layer, DynamicEmbedding)
        self.table = table_of(layer) if is_dynamic else clustered.Receiver(layer)
        self._is_full, self._removed = reader.manifest.after is None, reader.removed(position)
        _check_order(reader, layer, self.table.last_delta)
        checks.check_header(self._stored, layer.name, layer.output_dim, layer.key_dtype)
        ours, theirs = delta_models.table_settings(layer), reader.manifest.table_settings[position]
        if initial_rows.has_seed(layer.initializer):
            ours["seed"] = layer.initial.seed
        # Version 1 does not tell the seed.
        theirs = theirs and theirs | {"seed": self._stored.header.seed}
        delta_models.check_settings(ours, theirs, layer.name, reader.path)

        keys = [np.zeros(0, np.int64)]
        for chunk in self._chunks():
            checks.check_finite(chunk["values"], self._stored.source)
            if isinstance(self.table, Table):
                checks.check_range(self.table, chunk["values"], self._stored.source)
            keys.append(chunk["keys"])
        self._keys = np.concatenate(keys)
        if isinstance(self.table, Table):
            transfer.reserve(self.table, self._keys)

    def apply(self) -> None:
        table, header = self.table, self._stored.header
        if (last := table.last_delta) and last.series != self._series:
            _left.setdefault(self._layer, set()).add(last.series)
        table.last_delta = None  # If this is interrupted, only a full delta can mend it.
        if header.key_dtype:
            self._layer._accept_dtype(header.key_dtype)  # noqa: SLF001
        table.take_seed(header.seed)
        if isinstance(table, Table):
            with table.lock.unchanged:
                removed = table.rows.other_keys(self._keys) if self._is_full else self._removed
            for chunk in self._chunks():  # Lookups wait for one chunk at the most.
                transfer.put(table, ROWS, chunk)
            transfer.remove(table, removed)
        elif self._is_full:
            table.replace(self._chunks, len(self._keys))
        else:
            table.change(self._chunks, self._removed)

    def _chunks(self) -> Iterator[dict[str, np.ndarray]]:
        return (columns for _, columns in self._stored.chunks())


def _check_order(reader: Reader, layer: keras.Layer, last: Delta | None) -> None:
    (series, number), after = reader.manifest.delta, reader.manifest.after
    if last and last.series == series:
        if (after or 0) <= last.number < number:
            return
        problem = f"has taken delta {last.number}. Apply delta {last.number + 1} next"
    elif series in _left.get(layer, ()):
        problem = "has gone on to a later series. Apply the next delta of that one"
    elif after is not None:
        problem = "has taken none of that series. Apply the deltas in order, from the full one"
    else:
        return
    raise ValueError(
        f"{reader.path} is out of order: it is delta {number} of its series, and {layer.name} "
        f"{problem}, or a new one that was saved with full=True. Nothing was changed."
    )
