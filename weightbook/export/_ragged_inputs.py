"""Keeps a model's ragged and sparse inputs, and their names, in a SavedModel."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from weightbook import _model
from weightbook.export._endpoints import Endpoint


def as_declared(endpoint: Endpoint) -> Endpoint:
    """Makes each spec of a default signature ragged or sparse, if its `keras.Input` is."""
    if not endpoint.declared_names:
        return endpoint
    symbolic = keras.tree.flatten(_model.symbolic_inputs(endpoint.model))
    return endpoint.with_specs(map(_of_kind, keras.tree.flatten(endpoint.signature), symbolic))


def _of_kind(spec: tf.TensorSpec, symbolic: keras.KerasTensor) -> tf.TypeSpec:
    if symbolic.ragged:
        # Keras does not say which axes are ragged. Those after the last open one cannot be.
        rank = max((i for i, size in enumerate(spec.shape) if i and size is None), default=1)
        return tf.RaggedTensorSpec(spec.shape, spec.dtype, rank)
    return tf.SparseTensorSpec(spec.shape, spec.dtype) if symbolic.sparse else spec


def with_named_parts(function: Callable[..., Any], endpoint: Endpoint) -> Any:
    """A serving signature takes only dense tensors. TensorFlow would number the parts of others.

    So the ragged input `x` comes as `x_values` and `x_row_splits`, and a sparse one as `x_indices`,
    `x_values` and `x_dense_shape`. `function` takes the endpoint's own inputs.
    """
    specs = keras.tree.flatten(endpoint.signature)
    if not endpoint.declared_names or all(isinstance(spec, tf.TensorSpec) for spec in specs):
        return function
    parts = []
    for name, spec in zip(endpoint.declared_names, specs, strict=True):
        suffixes = [""]
        if isinstance(spec, tf.SparseTensorSpec):
            suffixes = ["_indices", "_values", "_dense_shape"]
        elif isinstance(spec, tf.RaggedTensorSpec):
            further = (f"_row_splits_{i}" for i in range(1, spec.ragged_rank))
            suffixes = ["_values", "_row_splits", *further]
        own = zip(tf.nest.flatten(spec, expand_composites=True), suffixes, strict=True)
        parts += [tf.TensorSpec(x.shape, x.dtype, name + suffix) for x, suffix in own]

    def serve(*tensors: tf.Tensor) -> Any:
        inputs = tf.nest.pack_sequence_as(specs, tensors, expand_composites=True)
        return function(*keras.tree.pack_sequence_as(endpoint.signature, inputs))

    return tf.function(serve, input_signature=parts, autograph=False)
