"""Puts the layers that a model keeps in a list or a dict into its `tf.train.Checkpoint`.

Keras 3 silently leaves them out, and a dict is where most models keep their tables. Only the
models that hold a table are changed.
"""

import keras

from weightbook import _model
from weightbook._compat import keras_layers, tf_checkpoints
from weightbook.embeddings._storage.labels import Label, Labelled
from weightbook.embeddings._table.names import TableLayer

# Checkpoints store this name.
CHILD_NAME = "_held_layers"


def track_if_it_holds_a_table(model: keras.Layer) -> None:
    """For all the layers below `model`, even those that hold no table themselves."""
    layers = _model.layers(model)
    if any(isinstance(layer, TableLayer) for layer in layers):
        for owner in layers:
            if isinstance(owner, Labelled):  # A child that holds nothing is still stored by name.
                tf_checkpoints.set_empty_child(owner, str(owner.label()), Label.parse)
            if _untracked_sublayers(owner):
                track(owner)


def track(owner: keras.Layer) -> None:
    """For the layers directly below `owner`, including those that it gets later."""
    if tf_checkpoints.get_child(owner, CHILD_NAME) is None:
        tf_checkpoints.add_child(owner, CHILD_NAME, _NestedLayers(owner))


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
