"""Traces a model's inference with other tensors in place of its weights, and saves that."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from weightbook.clustering import _kinds, _sublayers, _substitution, _walk
from weightbook.distribute import _external
from weightbook.export import _read
from weightbook.kernels import _door


@dataclasses.dataclass(frozen=True)
class Replacement:
    """Makes the tensor that stands for a weight in the exported graph."""

    weight: _walk.Weight
    make: Callable[[], tf.Tensor]
    decodes_rows = False

    @property
    def key(self) -> str:
        return self.weight.key

    @property
    def variable(self) -> keras.Variable:
        return self.weight.variable

    def values(self, store_indices: bool = False) -> tf.Tensor:
        return self.make()


def constant(item: _read.ModelWeight) -> Replacement:
    return Replacement(item.weight, lambda: tf.constant(_read.dense(item.content)))


def is_read_only(item: _read.ModelWeight) -> bool:
    """Whether inference surely leaves this weight as it is."""
    is_norm = isinstance(item.weight.layer, keras.layers.BatchNormalization)
    return bool(item.clustered) or is_norm or _kinds.classify(item.weight)[0] < _kinds.Tier.STATE


def signature_of(model: keras.Layer, input_signature: Sequence[Any] | None) -> list[Any]:
    """One structure of `tf.TensorSpec` for each argument of the model."""
    if input_signature is not None:
        if not isinstance(input_signature, list | tuple):
            input_signature = [input_signature]
        return keras.tree.map_structure(_as_spec, list(input_signature))
    source = model.layer if isinstance(model, _walk.Transparent) else model
    if _walk.is_functional(source):
        return [keras.tree.map_structure(_as_spec, source.input)]
    if _walk.is_graph(source) and getattr(source, "inputs", None):
        return [_as_spec(source.inputs[0])]
    config = source.get_build_config() or {}
    shapes = list(config.get("shapes_dict", config).values())
    if not shapes or None in shapes:
        raise ValueError(
            f"The inputs of {model.name} are not known. Pass input_signature, such as "
            "[tf.TensorSpec([None, 28, 28], 'float32')]."
        )
    return [
        keras.tree.map_shape_structure(
            lambda shape: tf.TensorSpec([None, *shape[1:]], source.input_dtype), structure
        )
        for structure in shapes
    ]


def save(
    model: keras.Layer,
    replacements: Sequence[Any],
    signature: list[Any],
    directory: str,
    resources: Sequence[Any] = (),
) -> None:
    """Writes a SavedModel that holds only the variables that its graph still reads."""

    def serve(*inputs: Any) -> Any:
        with _substitution.substituted(replacements):
            return model(*inputs, training=False)

    root = tf.Module()
    root.serve = tf.function(serve, input_signature=signature, autograph=False)
    root.resources = [*resources, *_lookup_tables(model)]
    root.tables = [state.served() for state in _external.states(model.weights)]
    with _substitution.hooked(replacements), _sublayers.fresh_traces(model), _door.portable():
        root.state = list(root.serve.get_concrete_function().variables)
        signatures = {"serve": root.serve, "serving_default": root.serve}
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        tf.saved_model.save(root, directory, signatures, options)


def _as_spec(value: Any) -> tf.TypeSpec:
    if isinstance(value, tf.TypeSpec):
        return value
    if not isinstance(value, keras.KerasTensor | keras.InputSpec):
        raise ValueError(f"input_signature must hold tf.TensorSpec objects; got {value!r}.")
    return tf.TensorSpec(value.shape, value.dtype or "float32", value.name)


def _lookup_tables(model: keras.Layer) -> list[Any]:
    members = (member for layer in _walk.layers(model) for member in vars(layer).values())
    return [m for m in members if isinstance(m, tf.saved_model.experimental.TrackableResource)]
