"""Shows `tf.train.Checkpoint` the layers that a model keeps in a list or a dict.

Keras 3 leaves them out without a word, and a dict is where most models keep their tables. Only
the models that create or call a table are changed.
"""

import weakref

import keras
import tensorflow as tf

from weightbook import _model
from weightbook._compat import keras_layers, tf_checkpoints

_NAME = "_held_layers"

_called: weakref.WeakSet[keras.Layer] = weakref.WeakSet()


def track_makers(table: keras.Layer) -> None:
    """For the layers that are creating `table`, and do not hold it yet."""
    for owner in tf_checkpoints.callers(keras.Layer):
        if owner is not table:
            _held_by(owner)


def track_callers(table: keras.Layer) -> None:
    """For the model that is calling `table`, which may have been given it, and all its layers."""
    if tf.executing_eagerly() and table in _called:
        return
    *_, outermost = tf_checkpoints.callers(keras.Layer)
    if outermost is not table:
        _called.add(table)
        for owner in _model.layers(outermost):
            if _unseen(owner):
                _held_by(owner).refresh()


class _Held(tf_checkpoints.Refreshed):
    def __init__(self, owner: keras.Layer) -> None:
        self._owner = owner

    def refresh(self) -> None:
        for name, layer in _unseen(self._owner).items():
            tf_checkpoints.track(self, layer, name)


def _held_by(owner: keras.Layer) -> _Held:
    if (held := tf_checkpoints.tracked(owner, _NAME)) is None:
        tf_checkpoints.track(owner, held := _Held(owner), _NAME)
    return held


def _unseen(owner: keras.Layer) -> dict[str, keras.Layer]:
    """The layers directly below `owner` that are not its attributes, by where they are kept."""
    if _model.is_graph(owner) and getattr(owner, "inputs", None):
        return {}
    paths, seen = _model.attribute_paths(owner), {id(member) for member in vars(owner).values()}
    below = enumerate(keras_layers.sublayers(owner))
    return {paths.get(id(layer), str(i)): layer for i, layer in below if id(layer) not in seen}
