"""Puts what `adapt` found into TensorFlow's checkpoints, which hold only variables."""

import base64

import keras
import tensorflow as tf

from weightbook import _assets


class Vocabularies(tf.train.experimental.PythonState):
    """A model's vocabularies and bin boundaries, as something that a checkpoint can hold.

    >>> def make(words):
    ...     (lookup := keras.layers.StringLookup()).adapt(words)
    ...     model = keras.Sequential([lookup])
    ...     vocabularies = wb.distribute.Vocabularies(model)
    ...     return lookup, tf.train.Checkpoint(model=model, vocabularies=vocabularies)
    >>> path = make(["cat"])[1].save("run/checkpoint")
    >>> lookup, checkpoint = make(["dog"])
    >>> status = checkpoint.restore(path)
    >>> print(*lookup.get_vocabulary())
    [UNK] cat

    `CheckpointedEvaluator.follow` looks for it under the name `vocabularies`.
    """

    def __init__(self, model: keras.Layer) -> None:
        self._model = model

    def serialize(self) -> str:
        return base64.b64encode(_assets.to_bytes(self._model)).decode()

    def deserialize(self, string_value: str) -> None:
        assets = _assets.from_bytes(base64.b64decode(string_value))
        _assets.check(self._model, assets, "The checkpoint")
        _assets.restore(self._model, assets)
