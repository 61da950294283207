"""Reads a model's weights for an exporter: from replica 0, and as codebooks where possible."""

import dataclasses
import warnings
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from weightbook import _model, clustering, distribute
from weightbook._codebooks import Codebook, Content
from weightbook._model import values_of
from weightbook.clustering import ClusteredWeight, content_of
from weightbook.embeddings import ClusteredEmbedding, DynamicEmbedding


@dataclasses.dataclass(frozen=True)
class ModelWeight:
    """A weight of the source architecture, and the values that the model computes with.

    `notes` are what `compress` chose and measured for it, as fields of a manifest.
    """

    weight: _model.Weight
    content: Content
    clustered: ClusteredWeight | None
    notes: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def latent(self) -> np.ndarray:
        return values_of(self.weight.variable)


def check_no_table(model: keras.Layer, what: str) -> None:
    for state in distribute.external_states(model.weights):
        raise ValueError(
            f"{what} cannot hold {state.name}, a dynamic table. Freeze it first, with "
            "weightbook.embeddings.cluster_table(model). Or export it with save_saved_model."
        )


def check_no_lookup(model: keras.Layer) -> None:
    for layer in _model.layers(model):
        if isinstance(layer, DynamicEmbedding | ClusteredEmbedding):
            raise ValueError(
                f"LiteRT has no ops to look up the keys of {layer.name}. Use save_saved_model, or "
                "export the part of the model that follows the tables."
            )


def read(model: keras.Layer, warn: bool = True) -> Iterator[ModelWeight]:
    """Each weight in turn, so that an exporter need hold only one."""
    any_codebook = any(isinstance(layer, ClusteredEmbedding) for layer in _model.layers(model))
    notes = (clustering.record_of(model) or {}).get("weights", {})
    for weight in _model.weights(model):
        clustered = _model.source_of(weight.variable)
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
