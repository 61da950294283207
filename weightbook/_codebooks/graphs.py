"""Decoding inside an exported graph, which must first unpack the indices with its own operators."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from weightbook._base.packing import Field, split_fields
from weightbook._codebooks.codebook import Codebook
from weightbook._codebooks.ops import Ops
from weightbook._codebooks.spec import decode, layout


class GraphOps(Ops, Protocol):
    """What a runtime must be able to do for `decode_in_graph`. Its integers are int32."""

    def unpack(self, field: Field, shape: Sequence[int], /) -> Any:
        """The numbers in a field, each from 0 to `2**width - 1`, in this shape."""

    def join_channels(self, parts: list[Any], order: np.ndarray, /) -> Any:
        """Concatenates `[outer, channels, inner]` tensors on axis 1, and gathers `order` on it."""


def indices_by_width(codebook: Codebook) -> Iterator[tuple[int, np.ndarray]]:
    """Each width of index, narrowest first, and the `[outer, channels, inner]` indices of it."""
    indices = codebook.indices.reshape(layout(codebook.indices.shape, codebook.axis))
    widths = codebook.spec.channels_by_width(codebook.arrays)
    for bits, channels in widths.items():
        yield bits, indices if len(widths) == 1 else indices.take(channels, 1)


def index_fields(codebook: Codebook) -> list[list[Field]]:
    """What the graph stores in place of the indices: the fields of each of `indices_by_width`."""
    return [split_fields(indices, bits) for bits, indices in indices_by_width(codebook)]


def decode_in_graph(codebook: Codebook, fields: list[list[Field]], ops: GraphOps) -> Any:
    """Adds the operators that turn `index_fields(codebook)` into the weight's values."""
    spec, arrays = codebook.spec, codebook.arrays
    if len(fields) == 1:
        indices = _indices(fields[0], spec.shape, ops)
    else:
        outer, _, inner = layout(spec.shape, spec.axis)
        channels = list(spec.channels_by_width(arrays).values())
        parts = [
            _indices(own_fields, (outer, len(own_channels), inner), ops)
            for own_fields, own_channels in zip(fields, channels, strict=True)
        ]
        joined = ops.join_channels(parts, np.argsort(np.concatenate(channels)))
        indices = ops.reshape(joined, spec.shape)
    return decode(spec, arrays | {"indices": indices}, ops)


def _indices(fields: list[Field], shape: Sequence[int], ops: GraphOps) -> Any:
    terms = []
    for field in fields:
        numbers = ops.unpack(field, shape)
        terms.append(ops.multiply(numbers, np.array(2**field.shift)) if field.shift else numbers)
    return functools.reduce(ops.add, terms)
