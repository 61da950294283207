"""Walks the objects of a checkpoint and those of the program side by side."""

import collections
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf

from weightbook._compat.tf_restore import ObjectGraph
from weightbook.embeddings._storage.checkpoints import nested_layers


def pairs_below(graph: ObjectGraph, roots: Mapping[int, Any]) -> Iterator[tuple[int, Any]]:
    """Each node with the object in its place, from `roots` down, as TensorFlow matches them."""
    queue, seen = collections.deque(roots.items()), set(roots)
    while queue:
        yield (pair := queue.popleft())
        node, value = pair
        if not (children := graph.children(node)):
            continue
        # These lead to a table, which the layer may not have created yet.
        if isinstance(value, keras.Layer) and nested_layers.CHILD_NAME in children:
            nested_layers.track(value)
        members = tf.train.TrackableView.children(value)
        for name, child in children.items():
            if name in members and child not in seen:
                seen.add(child)
                queue.append((child, members[name]))


def nodes_below(graph: ObjectGraph, roots: Iterable[int]) -> set[int]:
    """`roots`, and all the nodes that can be reached from them without going back to node 0."""
    found, unvisited = set(), list(roots)
    while unvisited:
        if (node := unvisited.pop()) not in found:
            found.add(node)
            unvisited += filter(None, graph.children(node).values())
    return found
