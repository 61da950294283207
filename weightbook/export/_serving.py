"""Traces a model's inference with other tensors in place of its weights, and saves that."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from weightbook import _codebooks, _model, clustering, distribute, kernels
from weightbook._model import Replacement
from weightbook.export import _reading


def constant(item: _reading.ModelWeight) -> Replacement:
    """Puts the weight's values into the graph itself."""
    return Replacement(item.weight, lambda: tf.constant(_codebooks.dense(item.content)))


def is_read_only(item: _reading.ModelWeight) -> bool:
    """Whether inference surely leaves this weight as it is."""
    is_norm = isinstance(item.weight.layer, keras.layers.BatchNormalization)
    is_trained = clustering.classify(item.weight)[0] < _model.Tier.STATE
    return bool(item.clustered) or is_norm or is_trained


def save(
    model: keras.Layer,
    replacements: Sequence[Replacement],
    signature: list[Any],
    directory: str,
    resources: Sequence[Any] = (),
) -> None:
    """Writes a SavedModel that holds only the variables that its graph still reads.

    `resources` are further objects for it to hold, which the replacements read from.
    """

    def serve(*inputs: Any) -> Any:
        with _model.substituted(replacements):
            return model(*inputs, training=False)

    root = tf.Module()
    root.serve = tf.function(serve, input_signature=signature, autograph=False)
    root.resources = [*resources, *_lookup_tables(model)]
    root.tables = [state.served() for state in distribute.external_states(model.weights)]
    with _model.replaceable(model, replacements), kernels.portable():
        root.state = list(root.serve.get_concrete_function().variables)
        signatures = {"serve": root.serve, "serving_default": root.serve}
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        tf.saved_model.save(root, directory, signatures, options)


def _lookup_tables(model: keras.Layer) -> list[Any]:
    """The hash tables of layers such as StringLookup, which a SavedModel must hold too."""
    members = (member for layer in _model.layers(model) for member in vars(layer).values())
    return [m for m in members if isinstance(m, tf.saved_model.experimental.TrackableResource)]
