"""The size of a packed file: exactly, or as a bound that can be had before the weights are fitted.

The bound is a sum over weights. It allows the most digits that each checksum, offset and
measurement can have, so it also holds after any amount of training.
"""

import warnings
from typing import Any

import keras
import tensorflow as tf

from weightbook import _codebooks, _model, _packed_file, _stacking
from weightbook._packed_file import manifest
from weightbook.distribute._cluster.external_state import external_states
from weightbook.export import _reading
from weightbook.export._packed import saving

# Measurements are stored with four digits. None below a million is longer than this in JSON.
LONGEST_NUMBER = 1.234e-100
# A weight grows the most if each value is a channel, with 256 centroids. This rounds that up.
_MAX_GROWTH = 300


def dense_bytes(model: keras.Layer) -> int:
    """The size of the weights in their own types, and of any dynamic table."""
    sizes = (w.size * tf.as_dtype(w.variable.dtype).size for w in _model.weights(model))
    return sum(sizes) + _table_bytes(model)


def _table_bytes(model: keras.Layer) -> int:
    return sum(state.nbytes() for state in external_states(model.weights))


def packed_bytes(model: keras.Layer) -> int:
    """The size of the file that `save_packed` would write, and any dynamic table as it is."""
    writer = _writer_without_weights(model)
    for item in _reading.read(model, warn=False):
        writer.add_weight(*_packed_file.without_zeros(*saving.encode(item), item.content, False))
    return writer.size() + _table_bytes(model)


class SizeBound:
    """Upper bounds on the parts of one model's packed file, which add up to one on the whole.

    Attributes:
        largest: No size or offset in the file is larger.
    """

    def __init__(self, model: keras.Layer) -> None:
        self._writer = _writer_without_weights(model)
        self.largest = 10 ** len(str(self._writer.size() + _MAX_GROWTH * dense_bytes(model))) - 1

    def without_weights(self, summary: dict[str, Any]) -> int:
        """For all but the weights. `summary` is what `compress` records of the whole model."""
        self._writer.add_compression(summary)
        return self._writer.bound(self.largest)

    def unclustered(self, weight: _model.Weight, notes: dict[str, Any]) -> int:
        """For a weight that is left alone.

        One with few distinct values is saved as a codebook, until training changes it. The bound
        covers both cases.
        """
        values, sizes = weight.values(), []
        for content in values, _stacking.content_of(weight, values):
            entry, tensors = saving.encode(_reading.ModelWeight(weight, content, None, notes))
            sizes.append(_packed_file.weight_bound(entry, tensors, self.largest))
        return max(sizes)

    def clustered(
        self,
        weight: _model.Weight,
        spec: _codebooks.Spec,
        notes: dict[str, Any],
        settings: _stacking.Settings,
    ) -> int:
        """For any codebook with this Spec. One with zeros may take less."""
        entry = manifest.new_entry(weight.key, weight.variable) | notes
        entry |= _packed_file.packed_fields(spec)
        entry |= saving.training_fields(settings)
        tensors = spec.packed_arrays()
        if settings.max_bytes:
            tensors = {"coded": _codebooks.ArraySpec((settings.max_bytes,), "uint8")}
        return _packed_file.weight_bound(entry, tensors, self.largest)


def _writer_without_weights(model: keras.Layer) -> _packed_file.PackedWriter:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # If the architecture cannot be stored, saving will say so.
        return saving.writer_without_weights(model)
