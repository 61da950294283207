"""Leaves a pruned weight's zeros out of the file, and out of the product where that is faster.

XNNPACK has no sparse matrix product, so LiteRT's own kernels take those. They are slower for each
value, and win only with many zeros. Any other pruned weight is filled in once, by DENSIFY.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from weightbook import _codebooks
from weightbook._codebooks import Codebook
from weightbook.export._litert import fusing, layouts
from weightbook.export._litert.graph import Graph, Node, Rounding, Tensor, make
from weightbook.export._lowering.stand_ins import Use
from weightbook.export._runtime.job import Job
from weightbook.export._runtime.report import WeightReport


class _Kernel(NamedTuple):
    """A sparse kernel, with nanoseconds on one thread of a processor with AVX2.

    Attributes:
        block: It stores and skips so many neighbours of a row together.
        time: For each stored value and each input.
        dense_times: XNNPACK's, to read a value and to multiply it with each input.
    """

    block: int
    time: float
    dense_times: tuple[float, float]


_FOR_FLOATS = _Kernel(4, 0.22, (0.05, 0.023)), _Kernel(1, 1.0, (0.05, 0.023))
_FOR_INTEGERS = _Kernel(16, 0.07, (0.003, 0.015))
# What it takes to leave XNNPACK, and what the sparse kernels take for each output.
_CALL_TIME, _OUTPUT_TIME = 500, 1.2
# An open batch size counts as this one.
_OPEN_BATCH = 8
# The integer kernel counts a row's blocks in a byte.
_MAX_BLOCKS = 255
# About what the description of a sparse tensor, and DENSIFY, add to the file.
_OVERHEAD_BYTES = 256
# With any other version, an older XNNPACK takes the op, and reads its weight as a dense one.
_VERSION = 8


def run(graph: Graph, job: Job) -> None:
    for node in graph.take_nodes():
        if (use := node.use) and node.op != fusing.STAND_IN and job.recipe.encoding != "dense":
            if use.matrix.grid or job.recipe.rounds_weights:
                _in_integers(node, use, job)
            elif _is_pruned(use.matrix.content):
                _in_floats(graph, node, use, job)
        graph.nodes.append(node)


def bytes_of_indices(tensor: Tensor) -> int:
    levels = tensor.sparsity.dimMetadata if tensor.sparsity else ()
    vectors = (each for level in levels for each in (level.arraySegments, level.arrayIndices))
    return sum(vector.values.nbytes for vector in vectors if vector)


def _is_pruned(content: _codebooks.Content) -> bool:
    """An entropy-coded weight has zeros in any case."""
    is_coded = isinstance(content, Codebook) and content.spec.is_coded
    return not is_coded and _codebooks.is_pruned(content)


def _in_floats(graph: Graph, node: Node, use: Use, job: Job) -> None:
    values, key = use.matrix.values(), use.matrix.key
    if kernel := next((each for each in _FOR_FLOATS if _is_faster(each, node, use, values)), None):
        _use_kernel(node, _tensor(values, kernel.block, key))
        job.note(use, WeightReport("sparse", 32))
        return
    values = layouts.in_layout(use, values)
    blocks = (each.block for each in _FOR_FLOATS if not values.shape[-1] % each.block)
    stored = min((_tensor(values, block, key) for block in blocks), key=_bytes)
    # A codebook is smaller still, but slow. That is worth up to a byte for each value.
    if _bytes(stored) < (
        values.size if isinstance(use.matrix.content, Codebook) else values.nbytes
    ):
        node.inputs[fusing.weight_position(use)] = graph.apply("DENSIFY", [stored], stored.like())
        node.use = None
        job.note(use, WeightReport("decoded", 32, "no sparse kernel is faster with these zeros"))


def _in_integers(node: Node, use: Use, job: Job) -> None:
    matrix, kernel = use.matrix, _FOR_INTEGERS
    if matrix.shape[1] > kernel.block * _MAX_BLOCKS or (matrix.grid and not matrix.is_by_channel):
        return
    values = matrix.integers if matrix.grid else matrix.values()
    if _is_faster(kernel, node, use, values) and (grid := job.grid_for(use, is_static=False)):
        rounding = Rounding(grid.scales[:, 0])
        _use_kernel(node, _tensor(grid.integers, kernel.block, matrix.key, rounding))
        job.note(use, WeightReport("sparse", 8))


def _use_kernel(node: Node, weight: Tensor) -> None:
    """A convolution of one pixel is a product too."""
    activation = node.options.fusedActivationFunction
    node.options = make(
        "FullyConnectedOptions", keepNumDims=True, fusedActivationFunction=activation
    )
    node.op, node.version, node.inputs[1], node.use = "FULLY_CONNECTED", _VERSION, weight, None


def _is_faster(kernel: _Kernel, node: Node, use: Use, values: np.ndarray) -> bool:
    if not fusing.is_product(node, use) or values.shape[-1] % kernel.block:
        return False
    shape = node.inputs[0].shape
    rows = use.rows * _OPEN_BATCH if -1 in shape else math.prod(shape) / values.shape[-1]
    dense = values.size * (kernel.dense_times[0] + rows * kernel.dense_times[1])
    spare = (dense - _CALL_TIME) / max(rows, 1) - _OUTPUT_TIME * len(values)
    if kernel.time * np.count_nonzero(values) > spare:  # This is quicker to count than the blocks.
        return False
    return bool(kernel.time * kernel.block * _blocks(values, kernel.block)[1].sum() < spare)


def _blocks(values: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """`[rows, blocks, size]`, and which of them to store. LiteRT refuses a tensor with none."""
    blocks = values.reshape(-1, values.shape[-1] // size, size)
    is_stored: Any = blocks.any(2)
    is_stored[0, 0] |= not is_stored.any()
    return blocks, is_stored


def _tensor(
    values: np.ndarray, block: int, key: str | None, rounding: Rounding | None = None
) -> Tensor:
    """Compressed sparse rows."""
    blocks, is_stored = _blocks(values, block)
    last = make("DimensionMetadata", format=schema.DimensionType.SPARSE_CSR)
    last.arraySegmentsType, last.arraySegments = _vector(np.append(0, is_stored.sum(1).cumsum()))
    last.arrayIndicesType, last.arrayIndices = _vector(is_stored.nonzero()[1])
    levels = [*(make("DimensionMetadata", denseSize=size) for size in values.shape[:-1]), last]
    sparsity = make("SparsityParameters", dimMetadata=levels, blockMap=[])
    if block > 1:
        levels.append(make("DimensionMetadata", denseSize=block))
        sparsity.blockMap = [values.ndim - 1]
    sparsity.traversalOrder = list(range(len(levels)))
    tensor = Tensor.of(values, rounding, key or "")
    tensor.data, tensor.sparsity = blocks[is_stored], sparsity
    return tensor


def _vector(numbers: np.ndarray) -> tuple[int, Any]:
    kind = "Uint8" if numbers.max() < 2**8 else "Uint16" if numbers.max() < 2**16 else "Int32"
    vector = make(f"{kind}Vector", values=numbers.astype(kind.lower()))
    return getattr(schema.SparseIndexVector, f"{kind}Vector"), vector


def _bytes(tensor: Tensor) -> int:
    assert tensor.data is not None
    return tensor.data.nbytes + bytes_of_indices(tensor) + _OVERHEAD_BYTES
