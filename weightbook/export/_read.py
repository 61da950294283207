"""Reads a model's weights for an exporter: from replica 0, and as codebooks where possible."""

import dataclasses
import warnings
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook.clustering import Codebook, _checks, _hints, _kinds, _substitution, _walk, _wrapper
from weightbook.clustering._weight import ClusteredWeight
from weightbook.distribute import _external
from weightbook.embeddings import ClusteredEmbedding, DynamicEmbedding
from weightbook.export import _blocks, _discover

Content = Codebook | np.ndarray


@dataclasses.dataclass(frozen=True)
class ModelWeight:
    """A weight of the source architecture, and the values that the model computes with.

    `notes` are what `compress` chose and measured for it, as fields of a manifest.
    """

    weight: _walk.Weight
    content: Content
    clustered: ClusteredWeight | None
    notes: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def latent(self) -> np.ndarray:
        return values_of(self.weight.variable)


def check_model(model: Any) -> None:
    _checks.check_layer(model, "model")
    if not _checks.is_built(model):
        raise ValueError(f"model ({model.name}) is not built. Call it on a batch first.")


def check_no_table(model: keras.Layer, what: str) -> None:
    for state in _external.states(model.weights):
        raise ValueError(
            f"{what} cannot hold {state.name}, a dynamic table. Freeze it first, with "
            "weightbook.embeddings.cluster_table(model). Or export it with save_saved_model."
        )


def check_no_lookup(model: keras.Layer) -> None:
    for layer in _walk.layers(model):
        if isinstance(layer, DynamicEmbedding | ClusteredEmbedding):
            raise ValueError(
                f"LiteRT has no ops to look up the keys of {layer.name}. Use save_saved_model, or "
                "export the part of the model that follows the tables."
            )


def read(model: keras.Layer, warn: bool = True) -> Iterator[ModelWeight]:
    """Each weight in turn, so that an exporter need hold only one."""
    any_codebook = any(isinstance(layer, ClusteredEmbedding) for layer in _walk.layers(model))
    notes = (_wrapper.record_of(model) or {}).get("weights", {})
    for weight in _walk.weights(model):
        clustered = _substitution.source_of(weight.variable)
        if clustered is None:
            content = content_of(weight, values_of(weight.variable))
        elif clustered.is_custom:
            content = content_of(weight, np.asarray(clustered.final_values()))
        else:
            content = clustered.codebook()
        any_codebook |= isinstance(content, Codebook)
        yield ModelWeight(weight, content, clustered, notes.get(weight.key, {}))
    if warn and not any_codebook:
        warnings.warn(
            f"{model.name} has no clustered weight, so its file is no smaller. Call "
            "cluster_weights first.",
            stacklevel=2,
        )


def values_of(variable: keras.Variable) -> np.ndarray:
    """Replica 0's values. On a CPU this is a read-only view, not a copy."""
    return np.asarray(tf.convert_to_tensor(_substitution.latent(variable)))


def dense(content: Content) -> np.ndarray:
    return _blocks.unpacked(content).dense() if isinstance(content, Codebook) else content


def content_of(weight: _walk.Weight, values: np.ndarray) -> Content:
    if recalled := _hints.recall(weight.variable, values):
        return recalled
    tier, _ = _kinds.classify(weight)
    # A bias that is still all zeros has not been clustered.
    if tier >= _kinds.Tier.STATE or (tier and values.min() == values.max()):
        return values
    axes = [_kinds.channel_axes(weight)]
    if values.ndim == 4:
        axes.append((1,))  # tfmot's channels, for a channels_first convolution.
    return _discover.find_codebook(values, filter(None, axes)) or values
