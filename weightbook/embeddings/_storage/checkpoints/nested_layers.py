"""Puts the layers that a model keeps in a list or a dict into its `tf.train.Checkpoint`.

Keras 3 silently leaves them out, and a dict is where most models keep their tables. Only the
models that create or call a table are changed. A layer does not know which model holds it, so
those are found on the call stack.
"""

import weakref

import keras
import tensorflow as tf

from weightbook import _model
from weightbook._compat import call_stack, keras_layers, tf_checkpoints

# Checkpoints store this name.
_CHILD_NAME = "_held_layers"

# The tables whose callers have been tracked. Eager calls skip them, since a walk takes time.
_already_called: weakref.WeakSet[keras.Layer] = weakref.WeakSet()


def track_in_creators(table: keras.Layer) -> None:
    """For the layers whose `__init__` or `build` is creating `table`, and will store it next."""
    for owner in call_stack.callers(keras.Layer):
        if owner is not table:
            _nested_layers_of(owner)


def track_in_callers(table: keras.Layer) -> None:
    """For the model that is calling `table`, and all its layers. It may not have created it."""
    if tf.executing_eagerly() and table in _already_called:
        return
    *_, outermost = call_stack.callers(keras.Layer)
    if outermost is not table:
        _already_called.add(table)
        for owner in _model.layers(outermost):
            if _untracked_sublayers(owner):
                _nested_layers_of(owner).track_layers()


class _NestedLayers(tf_checkpoints.Trackable):
    """A child of a layer in checkpoints, whose own children are the sublayers that were missing."""

    def __init__(self, owner: keras.Layer) -> None:
        self._owner = owner

    def track_layers(self) -> None:
        for name, layer in _untracked_sublayers(self._owner).items():
            tf_checkpoints.add_child(self, name, layer)

    def before_listing_children(self) -> None:
        self.track_layers()  # The owner may have gained layers since the last time.


def _nested_layers_of(owner: keras.Layer) -> _NestedLayers:
    """The owner's `_NestedLayers`, which is added if it has none."""
    nested = tf_checkpoints.get_child(owner, _CHILD_NAME)
    if nested is None:
        nested = _NestedLayers(owner)
        tf_checkpoints.add_child(owner, _CHILD_NAME, nested)
    return nested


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
