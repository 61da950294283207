"""Makes `tf.train.Checkpoint` restore tables, by name. Each worker reads only its own shards."""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf

from weightbook import _model
from weightbook._compat import tf_restore
from weightbook._compat.tf_restore import ObjectGraph, Restore
from weightbook.embeddings._storage import matching, transfer
from weightbook.embeddings._storage.checkpoints import deferred_restore, saver, shard_files, walking
from weightbook.embeddings._storage.labels import Label, Labelled, restoring_by_name
from weightbook.embeddings._storage.schema import StoredTable
from weightbook.embeddings._storage.state import TableState
from weightbook.embeddings._table.host import eagerly_on_host
from weightbook.embeddings._table.partition import with_most_workers
from weightbook.embeddings._table.table import Table

# A table, what it is to hold, and how many keys of each part this worker owns.
Checked = list[tuple[Table, StoredTable, dict[str, int]]]

# Restores are numbered. One that is still waiting for a layer must not undo a later one.
_numbers = itertools.count(1)
_last_restore: weakref.WeakKeyDictionary[Table, int] = weakref.WeakKeyDictionary()


def restore(graph: ObjectGraph, request: tf_restore.Request) -> None:
    """Checks the tables, lets TensorFlow restore the other objects, and then fills the tables."""
    tables = _TableRestore(graph, request.prefix)
    named = {n: request.children[k] for k, n in graph.children(0).items() if k in request.children}
    top, checked = {**named, 0: request.root}, []
    if tables.paths or TableState.has_instances:
        checked = tables.check(top, _tables_in(request.children.values()))
    with _restoring_clustered(graph, request.prefix, _roots(top)):
        running = request.run()
    tables.load(checked)
    tables.follow(running)


def join(running: Restore) -> None:
    """Takes part in a restore that began when there was no table yet."""
    _TableRestore(running, running.path).follow(running)


def read_tables(
    tables: Iterable[Table],
    prefix: str,
    find_paths: Callable[[shard_files.Reader], Mapping[Table, str]],
    with_slots: bool = True,
) -> Checked:
    """Reads this worker's shards once, for those of the tables that `find_paths` finds.

    All workers raise if a shard is damaged or unfit on any, or if they read different tables.
    """

    def check() -> Checked:
        reader, checked = shard_files.Reader(prefix), []
        for table, path in find_paths(reader).items():
            own = table.partition
            stored = reader.contents(path, own.shards, own.own_shards, with_slots)
            checked.append((table, stored, transfer.check_and_count(table, stored)))
        return checked

    partition = with_most_workers(table.partition for table in tables)
    checked = partition.run_or_fail_together(check)
    if not partition.all_agree([stored.header for _, stored, _ in checked]):
        raise ValueError(
            f"The workers are restoring different checkpoints; this one has {prefix}. No table was "
            "changed. Give all of them the chief's."
        )
    return checked


@contextlib.contextmanager
def _restoring_clustered(
    graph: ObjectGraph, prefix: str, roots: Mapping[int, Any]
) -> Iterator[None]:
    """For the block in which TensorFlow restores. A clustered table's rows are ordinary weights."""
    children = {node: graph.children(node) for node in walking.nodes_below(graph, roots)}
    labels = {node: x for node, names in children.items() for x in map(Label.parse, names) if x}
    if not labels:
        yield
        return
    tables = {table: table.name for table in _below(roots.values(), Labelled)}
    places = [(x, node) for node, x in walking.pairs_below(graph, roots) if isinstance(x, Labelled)]
    pairs = matching.match(tables, {node: label.name for node, label in labels.items()}, places)
    matching.check_none_left(prefix, [name for x, name in tables.items() if x not in pairs], [])
    with restoring_by_name():
        yield
    reader = tf.train.load_checkpoint(prefix)
    for table, node in pairs.items():
        names = {n: graph.tensor_name(child) for n, child in children[node].items()}
        arrays = [reader.get_tensor(names[n]) for n in table.ATTRIBUTES if names.get(n)]
        table.restore(arrays, labels[node], prefix)


class _TableRestore:
    """The tables' part of one restore. It goes on while the model has layers left to build."""

    def __init__(self, graph: ObjectGraph, prefix: str) -> None:
        self.paths = graph.saved_by(saver.NAME, "_state")
        self._graph, self._prefix, self._unused = graph, prefix, dict(self.paths)
        self._number = next(_numbers)
        # The layers whose `build` may yet create some of the stored tables.
        self._awaited: weakref.WeakSet[keras.Layer] = weakref.WeakSet()
        self._is_checking = False

    def check(self, matched: Mapping[int, Any], tables: list[Table]) -> Checked:
        """`matched` has the root and the objects directly below it, by their nodes."""
        is_superseded = any(_last_restore.get(table, 0) > self._number for table in tables)
        tables = list(filter(self._is_due, tables))
        if is_superseded or not (tables or self._unused):
            return []
        find_paths = functools.partial(self._take_paths, _roots(matched), tables)
        with eagerly_on_host():
            return read_tables(tables, self._prefix, find_paths)

    def load(self, checked: Checked) -> None:
        for table, stored, counts in checked:
            transfer.replace(table, stored, counts)
            _last_restore[table] = self._number

    def follow(self, running: Restore) -> None:
        if self.paths:
            deferred_restore.take_over(running, functools.partial(self._catch_up, running))

    def _catch_up(self, running: Restore, new: Collection[Any]) -> None:
        """Restores the tables that have appeared with these objects, if any have."""
        layers = [each for each in new if isinstance(each, keras.Layer)]
        is_awaited = any(layer in self._awaited for layer in layers)
        # Listing a layer's children can make TensorFlow match more objects, and call this again.
        if self._is_checking or not layers:
            return
        self._is_checking = True
        try:
            if is_awaited or any(map(self._is_due, _tables_in(layers))):
                nodes, matched = [0, *self._graph.children(0).values()], running.matched()
                top = {node: matched[node] for node in nodes if node in matched}
                self.load(self.check(top, _tables_in([*top.values(), *layers])))
        finally:
            self._is_checking = False

    def _is_due(self, table: Table) -> bool:
        return _last_restore.get(table, 0) < self._number

    def _take_paths(
        self, roots: Mapping[int, Any], tables: list[Table], reader: shard_files.Reader
    ) -> dict[Table, str]:
        """The path for each table. Raises for any that is left over, once all have been created."""
        graph, placed = self._graph, dict(walking.pairs_below(self._graph, roots))
        nodes = sorted(walking.nodes_below(graph, roots) & self._unused.keys())
        stored = {node: reader.name_of(self._unused[node]) for node in nodes}
        places = [(x.table, node) for node, x in placed.items() if isinstance(x, TableState)]
        pairs = matching.match({table: table.name for table in tables}, stored, places)

        unpaired = stored.keys() - pairs.values()
        layers = {node: x for node, x in placed.items() if isinstance(x, keras.Layer)}
        self._awaited = weakref.WeakSet(
            layer
            for node, layer in layers.items()
            if _may_create_layers(layer) and unpaired & walking.nodes_below(graph, [node])
        )
        if not self._awaited:
            # Only a model is known to be whole. Any other holder may have been left partial.
            extra = sorted(unpaired & walking.nodes_below(graph, layers))
            missing = [table.name for table in tables if table not in pairs]
            matching.check_none_left(self._prefix, missing, [stored[node] for node in extra])
        paths = {table: self._unused.pop(node) for table, node in pairs.items()}
        return dict(sorted(paths.items(), key=lambda pair: pair[1]))


def _roots(matched: Mapping[int, Any]) -> dict[int, Any]:
    """What the user has left out of a `tf.train.Checkpoint` is not to be restored."""
    return {node: x for node, x in matched.items() if node or isinstance(x, keras.Layer)}


def _may_create_layers(layer: keras.Layer) -> bool:
    """Whether it has a `build` to run. A Sequential's rearranges the layers that it has."""
    owner = next(cls for cls in type(layer).__mro__ if "build" in vars(cls))
    return not layer.built and (owner is keras.Sequential or not _model.is_stock(owner))


def _tables_in(roots: Iterable[Any]) -> list[Table]:
    return list(dict.fromkeys(state.table for state in _below(roots, TableState)))


def _below(roots: Iterable[Any], cls: type) -> list[Any]:
    below = (x for root in roots for x in tf.train.TrackableView(root).descendants())
    return [x for x in below if isinstance(x, cls)]
