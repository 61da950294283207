"""Gives integer weights to the products and lookups whose inputs and outputs are floats."""

from typing import Any, NamedTuple

import numpy as np
import onnx

from weightbook.export._lowering.stand_ins import Role, Use
from weightbook.export._onnx import decoding
from weightbook.export._onnx.graph import RUNTIME_DOMAIN, Graph, attributes_of
from weightbook.export._onnx.target import block_size
from weightbook.export._runtime import matrices
from weightbook.export._runtime.job import Job
from weightbook.export._runtime.matrices import Matrix

# MatMulNBits's `accuracy_level` at which it rounds its inputs to 8 bits.
_IN_INTEGERS = 4
# With fewer inputs or outputs, it takes longer to round many rows than integers save.
_MIN_SIZE = 96
_STEP = np.array(1 / 255, np.float32)


class _Rounded(NamedTuple):
    """A tensor's values are `integers * _STEP * spans + lowest`."""

    integers: str
    spans: str
    lowest: str


def run(graph: Graph, uses: dict[str, Use], job: Job) -> None:
    """`uses` has each node that reads a weight, by its output."""
    tables = {use.matrix.key for use in job.program.uses if use.role is Role.LOOKUP}

    def add(node: Any) -> None:
        use = uses.get(node.output[0])
        if not (use and _replace(graph, node, use, job, use.matrix.key in tables)):
            graph.nodes.append(node)

    graph.rebuild(add)


def _replace(graph: Graph, node: Any, use: Use, job: Job, is_table: bool) -> bool:
    """Appends the node in integers, if it can be."""
    if use.role not in (Role.PRODUCT, Role.LOOKUP):
        return job.decline(use, f"no faster integer kernel for its {use.role.value}")
    # These stay packed in memory. A table's lookup and its product share it there, and a step on
    # one token takes as long as it takes to read the weights.
    is_packed = is_table or job.recipe.generates
    if use.has_many_rows and min(use.shape) < _MIN_SIZE and not (is_packed or use.is_patches):
        return job.decline(use, "floats are faster for so small a matrix")
    if not (grid := job.grid_for(use, is_static=False)):
        return False
    is_signed = grid.bits == 8 and grid.can_be_signed and not job.recipe.generates
    if use.role is Role.LOOKUP:
        y = (_signed_rows if is_signed else _rows)(graph, node.input[1], grid, use)
    else:
        if is_signed or (use.has_many_rows and grid.is_by_channel and not is_packed):
            y = _by_channel(graph, node.input[0], grid, use)
        else:
            y = _in_blocks(graph, node.input[0], grid)
            graph.label(use)
        y = graph.apply("Add", [y, node.input[2]]) if node.input[2:] else y  # As a Gemm has.
    graph.apply("Identity", [y], node.output[0])
    return True


def _by_channel(graph: Graph, x: str, grid: Matrix, use: Use) -> str:
    """The fastest kernel for many rows. It takes a byte for each weight in memory."""
    bits, is_signed = grid.bits, grid.can_be_signed
    zero = np.int8(2 ** (bits - 1) if bits < 8 else 0) if is_signed else np.uint8(128)
    matrix = graph.apply("Transpose", [decoding.OnnxOps(graph).integers(grid, zero)])
    if not use.has_many_rows:  # More ops would take longer than the product.
        inputs = [x, matrix, grid.scales[:, 0], np.array(zero)]
        y = graph.apply("DynamicQuantizeMatMul", inputs, domain=RUNTIME_DOMAIN)
        graph.label(use)
        return y
    rounded = (use.is_patches and _rounded_patches(graph, x)) or _rounded(graph, x, [-1])
    inputs = [rounded.integers, matrix, _STEP, grid.scales[:, 0], "", np.array(zero)]
    y = graph.apply("MatMulIntegerToFloat", inputs, domain=RUNTIME_DOMAIN)
    graph.label(use)
    sums = graph.apply("Cast", [grid.integers.sum(1, dtype=np.int32)], to=onnx.TensorProto.FLOAT)
    offsets = graph.apply("Mul", [rounded.lowest, graph.apply("Mul", [sums, grid.scales[:, 0]])])
    return graph.apply("Add", [graph.apply("Mul", [y, rounded.spans]), offsets])


def _rounded(graph: Graph, x: str, axes: list[int]) -> _Rounded:
    """Each row or image has its own range. With one for all, a large token would ruin the rest."""
    over = np.array(axes, np.int64)
    x = graph.apply("Sub", [x, lowest := graph.apply("ReduceMin", [x, over])])
    spans = graph.apply("Max", [graph.apply("ReduceMax", [x, over]), np.array(1e-30, np.float32)])
    shares = graph.apply("Mul", [x, graph.apply("Reciprocal", [spans])])
    return _Rounded(graph.apply("QuantizeLinear", [shares, _STEP]), spans, lowest)


def _rounded_patches(graph: Graph, x: str) -> _Rounded | None:
    """Rounds the image before its patches are copied, which are then a quarter of the bytes."""
    joining, order = graph.producer(x), [0, 1, 2, 3]
    if joining.op_type == "Transpose":  # The converter has moved it past the copying.
        joining, order = graph.producer(joining.input[0]), attributes_of(joining)["perm"]
    slices = list(map(graph.producer, joining.input if joining.op_type == "Concat" else []))
    if not slices or any(each.op_type != "Slice" for each in slices):
        return None
    rounded = _rounded(graph, slices[0].input[0], [1, 2, 3])
    image, parts = graph.apply("Transpose", [rounded.integers], perm=order), []
    for _, starts, ends, axes, *steps in (each.input for each in slices):
        before = graph.values(axes)
        assert before is not None
        moved = np.argsort(order).astype(before.dtype)[before]
        parts.append(graph.apply("Slice", [image, starts, ends, moved, *steps]))
    return rounded._replace(integers=graph.apply("Concat", parts, axis=3))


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
    size, bits, channels = block_size(grid), grid.bits, grid.shape[0]
    whole = grid.padded(size)
    data = matrices.packed(whole.integers, bits, 2 ** (bits - 1)).reshape(channels, -1)
    shape = np.array([channels, whole.shape[1] // size], np.int64)
    scales = graph.apply("Expand", [grid.scales.astype(np.float32), shape])
    return graph.constant(data), scales, {"bits": bits, "block_size": size}
