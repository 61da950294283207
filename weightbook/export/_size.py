"""The size of a packed file: exactly, or as a bound that can be had before the weights are fitted.

The bound is a sum over weights. It allows the most digits that each checksum, offset and
measurement can have, so it also holds after any amount of training.
"""

import json
import math
import warnings
from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from weightbook import _codebooks, _model, clustering, distribute
from weightbook._codebooks import Codebook
from weightbook.clustering import Settings
from weightbook.export import _container, _manifest, _packed, _read

# No measurement of four digits, up to a million, is longer in JSON.
LONGEST_NUMBER = 1.234e-100

_Tensors = Mapping[str, tuple[tuple[int, ...], int]]  # The shape and item size of each role.


def dense_bytes(model: keras.Layer) -> int:
    variables = (weight.variable for weight in _model.weights(model))
    sizes = (math.prod(v.shape) * tf.as_dtype(v.dtype).size for v in variables)
    return sum(sizes) + _table_bytes(model)


def _table_bytes(model: keras.Layer) -> int:
    return sum(state.nbytes() for state in distribute.external_states(model.weights))


def packed_bytes(model: keras.Layer) -> int:
    """The size of the file that `save_packed` would write, and any dynamic table as it is."""
    writer = _surroundings(model)
    for item in _read.read(model, warn=False):
        writer.add_weight(*_packed.encode(item, {}, None, False))
    return writer.size() + _table_bytes(model)


class Bound:
    """Bounds the parts of one model's file.

    Attributes:
        largest: No size or offset in the file is larger.
        fixed: For all but the weights and what `compress` found.
    """

    def __init__(self, model: keras.Layer) -> None:
        writer = _surroundings(model)
        size = writer.size()
        # A codebook of 256 floats for a channel of one value is the most that a weight can grow.
        self.largest = 10 ** len(str(size + 300 * dense_bytes(model))) - 1
        # The offsets of these tensors grow as weights are added, and so may the padding.
        self.fixed = size + 2 * len(str(self.largest)) * (writer.tensor_count + 1) + 8

    def summary(self, summary: dict[str, Any]) -> int:
        return len(_json(_json({"compression": summary})))

    def unclustered(self, weight: _model.Weight, notes: dict[str, Any]) -> int:
        """As it is stored now, or as plain values if training takes away a chance codebook."""
        values = _model.values_of(weight.variable)
        sizes = []
        for content in values, clustering.content_of(weight, values):
            item = _read.ModelWeight(weight, content, None, notes)
            entry, tensors = _packed.encode(item, {}, None, False)
            sizes.append(self._bytes(entry, {r: (t.shape, t.itemsize) for r, t in tensors.items()}))
        return max(sizes)

    def clustered(
        self, weight: _model.Weight, like: Codebook, settings: Settings, notes: dict[str, Any]
    ) -> int:
        """For any codebook with the shapes and groups of `like`."""
        entry = _manifest.entry_of(weight.key, weight.variable) | notes
        entry |= {"encoding": "codebook", "bits": like.bits, "axis": like.axis}
        entry |= _packed.training_fields(settings)
        tensors = {"centroids": (like.centroids.shape, like.centroids.itemsize)}
        if (grouping := like.grouping) is not None:
            entry |= {"encoding": "grouped", "bits": grouping.bits}
            width = _codebooks.index_bits(len(grouping.bits))
            tensors = {
                "centroids": ((int(grouping.used().sum()),), 4),
                "groups": ((_codebooks.packed_size(len(grouping.groups), width),), 1),
                "channel_scales": (grouping.scales.shape, 2),
            } | ({} if grouping.columns is None else {"columns": (grouping.columns.shape, 4)})
        others = sum(math.prod(shape) * size for shape, size in tensors.values())
        return self._bytes(entry, tensors | {"indices": ((like.nbytes - others,), 1)})

    def _bytes(self, entry: dict[str, Any], tensors: _Tensors) -> int:
        manifest, header, data = _json(entry) + ",", 0, 0
        for role, (shape, size) in tensors.items():
            name = f"{entry['key']}:{role}"
            manifest += f"{_json(name)}:{2**32},"
            fields = {"dtype": "BF16", "shape": shape, "data_offsets": [self.largest] * 2}
            header += len(f"{_json(name)}:{_json(fields)},")
            data += math.prod(shape) * size
        # The manifest is a string inside the header, and so is quoted again.
        return len(_json(manifest)) - 2 + header + data


def _json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def _surroundings(model: keras.Layer) -> _container.Writer:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Saving will say so, if there is no architecture to store.
        return _packed.surroundings(model)
