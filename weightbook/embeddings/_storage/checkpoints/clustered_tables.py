"""Makes `tf.train.Checkpoint` restore clustered tables by name. Their rows are ordinary weights."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

from weightbook._base.flags import Flag
from weightbook._compat.tf_restore import ObjectGraph
from weightbook.embeddings._storage import matching
from weightbook.embeddings._storage.checkpoints import walking
from weightbook.embeddings._storage.labels import Label, Labelled

# While this is set, a table's weights ignore what TensorFlow finds in their places.
by_name = Flag("by_name")


@contextlib.contextmanager
def restoring(graph: ObjectGraph, prefix: str, roots: Mapping[int, Any]) -> Iterator[None]:
    """For the block in which TensorFlow restores the objects below `roots`."""
    children = {node: graph.children(node) for node in walking.nodes_below(graph, roots)}
    labels = {node: x for node, names in children.items() for x in map(Label.parse, names) if x}
    if not labels:
        yield
        return
    below = (x for root in roots.values() for x in tf.train.TrackableView(root).descendants())
    tables = {table: table.name for table in below if isinstance(table, Labelled)}
    places = [(x, node) for node, x in walking.pairs_below(graph, roots) if isinstance(x, Labelled)]
    pairs = matching.match(tables, {node: label.name for node, label in labels.items()}, places)
    matching.check_none_left(prefix, [name for x, name in tables.items() if x not in pairs], [])
    with by_name():
        yield
    reader = tf.train.load_checkpoint(prefix)
    for table, node in pairs.items():
        names = {n: graph.tensor_name(child) for n, child in children[node].items()}
        arrays = [reader.get_tensor(names[n]) for n in table.ATTRIBUTES if names.get(n)]
        table.restore(arrays, labels[node], prefix)
