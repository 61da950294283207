"""Gives integer weights to the products and lookups whose inputs and outputs are floats."""

from typing import Any

import numpy as np
import onnx

from weightbook.export._lowering.stand_ins import Role, Use
from weightbook.export._onnx import decoding
from weightbook.export._onnx.graph import RUNTIME_DOMAIN, Graph
from weightbook.export._onnx.target import MAX_SIGNED, block_size
from weightbook.export._runtime import matrices
from weightbook.export._runtime.job import Job
from weightbook.export._runtime.matrices import Matrix

# MatMulNBits's `accuracy_level` at which it rounds its inputs to 8 bits.
_IN_INTEGERS = 4


def replace(graph: Graph, node: Any, use: Use, job: Job) -> bool:
    """Appends the node in integers, if it can be."""
    if use.role not in (Role.PRODUCT, Role.LOOKUP):
        return job.decline(use, f"no faster integer kernel for its {use.role.value}")
    if not (grid := job.grid_for(use, is_static=False)):
        return False
    assert grid.grid
    is_signed = grid.grid.bits == 8 and np.abs(grid.integers).max() <= MAX_SIGNED
    if use.role is Role.LOOKUP:
        y = (_signed_rows if is_signed else _rows)(graph, node.input[1], grid, use)
    else:
        multiply = _by_channel if is_signed or use.is_patches else _in_blocks
        y = multiply(graph, node.input[0], grid)
        graph.label(use)
        y = graph.apply("Add", [y, node.input[2]]) if node.input[2:] else y  # As a Gemm has.
    graph.apply("Identity", [y], node.output[0])
    return True


def _by_channel(graph: Graph, x: str, grid: Matrix) -> str:
    """The fastest kernel for many inputs. It rounds all of them with one scale."""
    assert grid.grid
    zero = np.int8(2 ** (grid.grid.bits - 1) if grid.grid.bits < 8 else 0)
    matrix = graph.apply("Transpose", [decoding.OnnxOps(graph).integers(grid, zero)])
    inputs = [x, matrix, grid.scales[:, 0], np.array(zero)]
    return graph.apply("DynamicQuantizeMatMul", inputs, domain=RUNTIME_DOMAIN)


def _in_blocks(graph: Graph, x: str, grid: Matrix) -> str:
    (channels, columns), (data, scales, sizes) = grid.shape, _blocks(graph, grid)
    data = graph.reshape(data, [channels, -1, sizes["block_size"] * sizes["bits"] // 8])
    attributes = {"K": columns, "N": channels, "accuracy_level": _IN_INTEGERS, **sizes}
    return graph.apply("MatMulNBits", [x, data, scales], domain=RUNTIME_DOMAIN, **attributes)


def _rows(graph: Graph, ids: str, grid: Matrix, use: Use) -> str:
    data, scales, sizes = _blocks(graph, grid)
    rows = graph.apply("GatherBlockQuantized", [data, ids, scales], domain=RUNTIME_DOMAIN, **sizes)
    graph.label(use)
    return rows


def _signed_rows(graph: Graph, ids: str, grid: Matrix, use: Use) -> str:
    """From the same bytes as `_by_channel`, which a tied weight then shares."""
    rows = graph.apply("Gather", [decoding.OnnxOps(graph).integers(grid, np.int8(0)), ids])
    graph.label(use)
    rows = graph.apply("Cast", [rows], to=onnx.TensorProto.FLOAT)
    return graph.apply("Mul", [rows, graph.apply("Gather", [grid.scales, ids])])


def _blocks(graph: Graph, grid: Matrix) -> tuple[str, str, dict[str, int]]:
    """The bytes of each row, the scale of each block, and the attributes that describe them."""
    assert grid.grid
    size, bits, channels = block_size(grid), grid.grid.bits, grid.shape[0]
    whole = grid.padded(size)
    data = matrices.packed(whole.integers, bits, 2 ** (bits - 1)).reshape(channels, -1)
    shape = np.array([channels, whole.shape[1] // size], np.int64)
    scales = graph.apply("Expand", [grid.scales.astype(np.float32), shape])
    return graph.constant(data), scales, {"bits": bits, "block_size": size}
