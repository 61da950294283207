"""Reads a model's weights for an exporter: from replica 0, and as codebooks where possible."""

import dataclasses
import warnings
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from weightbook import _codebooks, _model, _packed_file, _report, _stacking, _transforms
from weightbook._base.damage import reporting_damage
from weightbook._codebooks import Codebook, Content
from weightbook.clustering._wrapper import compression_record
from weightbook.distribute._cluster.external_state import external_states
from weightbook.embeddings import ClusteredEmbedding


@dataclasses.dataclass(frozen=True)
class ModelWeight:
    """A weight of the model, and the values that the model computes with.

    Attributes:
        content: Those values: a codebook if they have one, even in a stripped model.
        transform: The last of the weight's transforms, or None in a plain or stripped model.
        notes: What `compress` chose and measured for it, as fields of a manifest.
    """

    weight: _model.Weight
    content: Content
    transform: _transforms.Transform | None
    notes: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def clustered(self) -> _stacking.Clustered | None:
        return _stacking.clustering_in(self.transform)

    @property
    def is_pruned(self) -> bool:
        has_mask = self.transform is not None and self.transform.has_mask
        return has_mask or _codebooks.is_pruned(self.content)

    def statistics(self, codebook: Codebook) -> dict[str, Any]:
        """The notes, with the error and histogram that `inspect` shows for this codebook."""
        # `compress` moves the latent values onto their centroids, so it measured them beforehand.
        if "histogram" in self.notes:
            return self.notes
        # What was rounded is the latent values, apart from those that are pruned.
        masks = [x for x in _transforms.stack(self.transform) if isinstance(x, _transforms.Mask)]
        latent = np.asarray(masks[0].final_values()) if masks else self.weight.values()
        return _report.weight_statistics(latent, codebook, bool(self.transform)) | self.notes


def check_no_table(model: keras.Layer, what: str) -> None:
    """Refuses a model with a dynamic table. `what` is the kind of file, for the message."""
    for state in external_states(model.weights):
        raise dynamic_table_error(state.name, what)


def dynamic_table_error(name: str, what: str) -> ValueError:
    return ValueError(
        f"{what} cannot hold {name}, a dynamic table. Freeze it first, with "
        "weightbook.embeddings.cluster_table(model). Or export it with save_saved_model."
    )


def read(model: keras.Layer, warn: bool = True, drops_zeros: bool = False) -> Iterator[ModelWeight]:
    """Each weight in turn, so that an exporter need hold only one.

    `warn` is for a file that will be no smaller. One that `drops_zeros` gains from pruning alone.
    """
    is_smaller = any(isinstance(layer, ClusteredEmbedding) for layer in _model.layers(model))
    notes = (compression_record(model) or {}).get("weights", {})
    for weight in _model.weights(model):
        content = _stacking.read_weight(weight)
        item = ModelWeight(weight, content, weight.transform, notes.get(weight.key, {}))
        if isinstance(content, Codebook) or (drops_zeros and item.is_pruned):
            is_smaller = True
        yield item
    if warn and not is_smaller:
        warnings.warn(
            f"{model.name} has no clustered weight, so its file is no smaller. Call "
            "cluster_weights first.",
            stacklevel=2,
        )


def summary_of_model(model: keras.Layer, name: str, file_bytes: int) -> _report.Summary:
    """What `inspect` shows for a model that came from a file of this name and size."""
    rows = []
    for item in read(model, warn=False):
        content = item.content
        notes = item.statistics(content) if isinstance(content, Codebook) else item.notes
        size = _packed_file.stored_bytes(content)
        rows.append(_report.Row.of(item.weight.key, content, size, notes))
    record = compression_record(model)
    with reporting_damage(name, ValueError):
        curve = _report.Curve.of(record["summary"] if record else None)
    return _report.Summary(name, file_bytes, rows, curve)
