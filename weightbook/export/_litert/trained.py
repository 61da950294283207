"""Gives the int8 file of a quantized model the very integers that it was trained with.

The converter scales each channel so that it reaches ±127. That rounds a second time if the channel
shares its scale with others, as in a clustered weight, or if its integers are narrower.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from weightbook._codebooks import GridMatrix
from weightbook.export._litert import fusing, integer_ops
from weightbook.export._litert.graph import Graph, Model, Op
from weightbook.export._runtime.grids import Finder
from weightbook.export._runtime.writing import Uses

# For each product, the positions of its input, its weight and its bias.
_OPERANDS = {
    Op.FULLY_CONNECTED: (0, 1, 2),
    Op.CONV_2D: (0, 1, 2),
    Op.DEPTHWISE_CONV_2D: (0, 1, 2),
    Op.TRANSPOSE_CONV: (2, 1, 3),
}
_NO_RANGE = "a product whose input or output has no learned range"


def restore(path: str, finder: Finder, merges_scales: bool) -> Uses:
    """Rewrites the file. With `merges_scales`, a weight with equal scales gets just one."""
    model = Model(path)
    grids = [g for g in finder.grids.values() if not g.block_size and g.columns is None]
    for graph in model.graphs():
        fusing.fuse_products(graph, finder)
        for operator in graph.subgraph.operators or []:
            if model.code_of(operator) in _OPERANDS:
                _restore_product(graph, operator, grids, merges_scales)
        _dequantize_before_probabilities(graph)
    # The converter has left some products in floats, with float weights.
    uses = integer_ops.use_integers(model, finder, set())
    uses.slow |= dict.fromkeys(sorted(uses.rounding), _NO_RANGE)
    model.write(path)
    return uses


def _restore_product(
    graph: Graph, operator: Any, grids: Iterable[GridMatrix], merges_scales: bool
) -> None:
    inputs = operator.inputs = [*operator.inputs]
    _, weight, bias = _OPERANDS[graph.model.code_of(operator)]
    if (stored := graph.values(inputs[weight], "int8")) is None:
        return
    quantization = graph.tensors[inputs[weight]].quantization
    axis = quantization.quantizedDimension
    moved = np.moveaxis(stored, axis, 0)
    theirs = moved.reshape(len(moved), -1)
    if (found := next(filter(None, (_match(theirs, grid) for grid in grids)), None)) is None:
        return
    integers, factors = found
    scales = quantization.scale * factors
    if merges_scales and np.allclose(scales[integers.any(1)], scales.max(), 1e-5, 0):
        factors, scales = scales.max() / np.asarray(quantization.scale), scales.max(keepdims=True)
    values = np.moveaxis(integers.reshape(moved.shape), 0, axis)
    inputs[weight] = graph.quantized(values, scales, axis)
    if bias < len(inputs) and inputs[bias] >= 0:  # Its scale is the input's times the weight's.
        old = graph.tensors[inputs[bias]].quantization.scale * factors
        values = np.rint(graph.values(inputs[bias], "int32") / factors).astype(np.int32)
        inputs[bias] = graph.quantized(values, old[: len(scales)])


def _dequantize_before_probabilities(graph: Graph) -> None:
    """In int8 a probability is a multiple of 1/256. Where floats follow, it can be exact."""
    operators = graph.subgraph.operators or []
    readers = graph.readers()
    for position, first in enumerate(operators):
        if graph.model.code_of(first) not in (Op.SOFTMAX, Op.LOGISTIC):
            continue
        (middle,) = first.outputs
        if len(readers[middle]) == 1 and middle not in graph.subgraph.outputs:
            later = operators.index(second := readers[middle][0])
            if graph.model.code_of(second) == Op.DEQUANTIZE:
                floats = [graph.tensor_like(second.outputs[0])]
                second.inputs, first.outputs = first.inputs, second.outputs
                second.outputs, first.inputs = floats, floats.copy()
                operators[position], operators[later] = second, first


def _match(theirs: np.ndarray, grid: GridMatrix) -> tuple[np.ndarray, np.ndarray] | None:
    """If the converter made `theirs` from the grid: its integers, and how much larger a step is."""
    if grid.integers.shape != theirs.shape:
        return None
    ours, theirs = grid.integers.astype(np.float32), theirs.astype(np.float32)
    ours *= np.where((ours * theirs).sum(1) < 0, -1, 1)[:, None]  # From a folded BatchNorm.
    factors = np.abs(theirs).max(1) / np.maximum(np.abs(ours).max(1), 1)
    if np.abs(ours * factors[:, None] - theirs).max() > 1:
        return None
    # The converter gives a channel a coarser scale than ours if its bias would overflow otherwise.
    return np.where(factors[:, None] < 1, theirs, ours).astype(np.int8), np.maximum(factors, 1)
