"""Walks the objects of a checkpoint and those of the program side by side.

Keras 3 silently leaves out the layers that a model keeps in a list or a dict, and a dict is where
most models keep their tables. So those layers are added, but only for the models that hold a table.
"""

import collections
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf

from weightbook import _model
from weightbook._compat import keras_layers, tf_checkpoints
from weightbook._compat.tf_restore import ObjectGraph
from weightbook.embeddings._storage.labels import Label, Labelled
from weightbook.embeddings._table.names import TableLayer

# Checkpoints store this name.
_HELD_LAYERS = "_held_layers"


def pairs_below(graph: ObjectGraph, roots: Mapping[int, Any]) -> Iterator[tuple[int, Any]]:
    """Each node with the object in its place, from `roots` down, as TensorFlow matches them."""
    queue, seen = collections.deque(roots.items()), set(roots)
    while queue:
        yield (pair := queue.popleft())
        node, value = pair
        if not (children := graph.children(node)):
            continue
        # These lead to a table, which the layer may not have created yet.
        if isinstance(value, keras.Layer) and _HELD_LAYERS in children:
            _track(value)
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


def track_if_it_holds_a_table(model: keras.Layer) -> None:
    """For all the layers below `model`, even those that hold no table themselves."""
    layers = _model.layers(model)
    if any(isinstance(layer, TableLayer) for layer in layers):
        for owner in layers:
            if isinstance(owner, Labelled):  # A child that holds nothing is still stored by name.
                tf_checkpoints.set_empty_child(owner, str(owner.label()), Label.parse)
            if _untracked_sublayers(owner):
                _track(owner)


def _track(owner: keras.Layer) -> None:
    """For the layers directly below `owner`, including those that it gets later."""
    if tf_checkpoints.get_child(owner, _HELD_LAYERS) is None:
        tf_checkpoints.add_child(owner, _HELD_LAYERS, _NestedLayers(owner))


class _NestedLayers(tf_checkpoints.Trackable):
    """A child of a layer in checkpoints, whose own children are the sublayers that were missing."""

    def __init__(self, owner: keras.Layer) -> None:
        self._owner = owner

    def before_listing_children(self) -> None:
        for name, layer in _untracked_sublayers(self._owner).items():
            tf_checkpoints.add_child(self, name, layer)


def _untracked_sublayers(owner: keras.Layer) -> dict[str, keras.Layer]:
    """The layers directly below `owner` that are not its attributes, by a path like `blocks/0`."""
    if _model.is_graph(owner) and getattr(owner, "inputs", None):
        return {}  # A built Sequential or functional model tracks all its layers.
    paths = _model.attribute_paths(owner)
    attributes = {id(value) for value in vars(owner).values()}
    return {
        paths.get(id(layer), str(i)): layer
        for i, layer in enumerate(keras_layers.sublayers(owner))
        if id(layer) not in attributes
    }
