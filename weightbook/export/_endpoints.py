"""The functions that a file with a graph offers: the model's call, or those that the user names."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook import _data, _model, _transforms
from weightbook._isolated import Arrays
from weightbook._transforms import substitution


@dataclasses.dataclass(frozen=True)
class Endpoint:
    """One function of a file. To go by the inputs' names, a method needs each to have its own.

    Attributes:
        signature: As `input_signature`.
        model: The model that the function calls, if it is one. Its layers name the outputs.
        declared_names: Those of the model's `keras.Input`s, if the signature was taken from them.
    """

    function: Callable[..., Any]
    signature: list[Any]
    model: keras.Layer
    declared_names: Sequence[str] = ()

    @property
    def specs(self) -> dict[str, tf.TensorSpec]:
        return {spec.name: spec for spec in keras.tree.flatten(self.signature)}

    def call(self, inputs: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        arguments = keras.tree.pack_sequence_as(self.signature, [inputs[n] for n in self.specs])
        return named_outputs(self.function(*arguments))

    def outputs(self, batch: Arrays) -> Arrays:
        """`call`, from arrays to arrays. Use it within `ExportedModel.running`."""
        tensors = {name: tf.constant(batch[name], spec.dtype) for name, spec in self.specs.items()}
        return {name: np.asarray(y) for name, y in self.call(tensors).items()}

    def trace(self, replacements: Sequence[_transforms.Source]) -> Any:
        def call(*tensors: tf.Tensor) -> dict[str, tf.Tensor]:
            with substitution.substituted(replacements):
                return self.call(dict(zip(self.specs, tensors, strict=True)))

        specs = (tf.TensorSpec(spec.shape, spec.dtype) for spec in self.specs.values())
        return tf.function(call, autograph=False).get_concrete_function(*specs)

    def with_specs(self, specs: Iterable[tf.TypeSpec]) -> "Endpoint":
        """With these in the places of the signature's own."""
        signature = keras.tree.pack_sequence_as(self.signature, list(specs))
        return dataclasses.replace(self, signature=signature)

    def with_sizes(self, example: Arrays | None = None) -> "Endpoint":
        """With a batch of one where that is open, and the other open sizes of `example`."""

        def fixed(spec: tf.TensorSpec) -> tf.TensorSpec:
            sizes = [1, *(example[spec.name].shape[1:] if example else spec.shape[1:])]
            shape = [own or size for own, size in zip(spec.shape, sizes, strict=False)]
            return tf.TensorSpec(shape, spec.dtype, spec.name)

        return self.with_specs(map(fixed, self.specs.values()))


def endpoints_of(
    model: keras.Layer, input_signature: Any, endpoints: Any, default: str
) -> dict[str, Endpoint]:
    """Checks an exporter's arguments. Without `endpoints`, the model is one named `default`."""
    if endpoints is None:
        endpoints = {default: (model, input_signature)}
    elif input_signature is not None:
        raise ValueError(
            "Give input_signature or endpoints. An endpoint can have its own signature."
        )
    if not isinstance(endpoints, Mapping) or not endpoints:
        raise ValueError(f"endpoints must be a dict of models or functions; got {endpoints!r}.")
    return {name: _endpoint(model, name, given) for name, given in endpoints.items()}


def named_outputs(outputs: Any) -> dict[str, tf.Tensor]:
    """The tensors of a structure, named as a SavedModel would: by key, or else by position."""
    named = {}
    for i, (path, tensor) in enumerate(keras.tree.flatten_with_path(outputs)):
        has_key = any(isinstance(step, str) for step in path)
        if tensor is not None:
            named["_".join(map(str, path)) if has_key else f"output_{i}"] = tensor
    return named


def _endpoint(model: keras.Layer, name: Any, given: Any) -> Endpoint:
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII)):
        raise ValueError(
            f"An endpoint's name must be letters, digits and underscores; got {name!r}."
        )
    function, signature = given if isinstance(given, tuple) and len(given) == 2 else (given, None)
    signature = getattr(function, "input_signature", None) if signature is None else signature
    if isinstance(function, keras.Layer):
        is_declared = signature is None and _model.symbolic_inputs(function) is not None
        signature = _data.signature_of(function, signature)
        names = [spec.name for spec in keras.tree.flatten(signature)] if is_declared else []
        return Endpoint(functools.partial(function, training=False), signature, function, names)
    if not callable(function) or signature is None:
        raise ValueError(
            f"The endpoint {name} must be a model, or a pair of a function and its input "
            f"signature; got {given!r}."
        )
    # A tf.function would replay a trace that has the weights in it.
    plain: Any = getattr(function, "python_function", function)
    return Endpoint(plain, _data.signature_of(model, signature), keras.Layer(name=name))
