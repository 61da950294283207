"""Writes products in the form that ONNX Runtime fuses into kernels for integer activations.

That form has the input, the weight and the bias each come from a DequantizeLinear node, with
nothing but a ReLU between the product and the QuantizeLinear after it. A quantized model has those
nodes around its activations already, and calibration adds them.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from weightbook.export._lowering.stand_ins import Role, Use
from weightbook.export._onnx import decoding
from weightbook.export._onnx.graph import Graph
from weightbook.export._runtime.job import Job, scale_and_zero_point

# The runtime moves a DequantizeLinear past these by itself.
_MOVES = "Transpose", "Reshape", "MaxPool", "Squeeze", "Unsqueeze", "Identity"
# These have integer kernels, which are used if all their inputs and their output are rounded.
_ARITHMETIC = "Add", "Concat", "AveragePool", "GlobalAveragePool"
_PRODUCTS = Role.PRODUCT, Role.CONVOLUTION, Role.DEPTHWISE


def run(graph: Graph, uses: dict[str, Use], ranges: Mapping[str, Any], job: Job) -> None:
    """`uses` has each node that reads a weight, by its output. It loses those that are done."""
    one = _Pass(graph, uses, ranges, job)
    nodes, graph.nodes = graph.nodes, []
    for node in nodes:
        one.add(node)


class _Pass:
    def __init__(
        self, graph: Graph, uses: dict[str, Use], ranges: Mapping[str, Any], job: Job
    ) -> None:
        self._graph, self._uses, self._ranges, self._job = graph, uses, ranges, job
        self._readers = graph.readers()
        # For each tensor that is rounded, the names of its scale and its zero point.
        self._rounded: dict[str, list[str]] = {}
        self._to_round: set[str] = set()
        self._replaced: set[str] = set()

    def add(self, node: Any) -> None:
        y, rounded = node.output[0], self._rounded
        if y in self._replaced or (y in self._uses and self._product(node)):
            return
        self._graph.nodes.append(node)
        place = self._job.program.places.of_converted(node.name) or ""
        is_arithmetic = node.op_type in _ARITHMETIC and set(node.input) <= rounded.keys()
        if node.op_type == "DequantizeLinear":
            rounded[y] = node.input[1:]
        elif node.op_type in _MOVES and node.input[0] in rounded:
            rounded[y] = rounded[node.input[0]]
        elif node.op_type == "Pad" and node.input[0] in rounded and not any(node.input[2:]):
            self._round_last(rounded[node.input[0]])  # It still is, which the runtime must be told.
        elif y in self._to_round:
            self._round_result()
        elif is_arithmetic and self._job.may_be_static(place):
            self._job.static.add(place)
            self._round_result()

    def _product(self, node: Any) -> bool:
        """Appends it with integer weights, and with the bias that follows it, if it can."""
        graph, use, (x, _, *bias) = self._graph, self._uses[node.output[0]], node.input
        if use.role not in _PRODUCTS or not self._job.may_be_static(use.place):
            return False
        offsets, y = self._bias(node, use) if not bias else (graph.values(bias[0]), node.output[0])
        if offsets is None or not (x in self._rounded or x in self._ranges):
            return False
        if not (rounding := self._rounded.get(x) or self._measured(x)):
            return False
        if not (grid := self._job.grid_for(use, is_static=True)):
            return False
        x = x if x in self._rounded else self._round(x, rounding)
        step = np.asarray(graph.values(rounding[0])).item()
        grid = grid.with_bias(offsets, step)
        # Signed weights are faster, but some processors then add pairs of products in 16 bits.
        zero = np.int8(0) if grid.can_be_signed else np.uint8(128)
        is_matrix, scales = use.role is Role.PRODUCT, grid.scales[:, 0]
        integers = graph.reshape(decoding.OnnxOps(graph).integers(grid, zero), use.shape)
        integers = graph.apply("Transpose", [integers], perm=[1, 0] if is_matrix else [0, 3, 1, 2])
        inputs = [integers, scales, np.full(len(scales), zero)]
        weight = graph.apply("DequantizeLinear", inputs, axis=int(is_matrix))
        graph.label(use)
        inputs = [np.rint(offsets / scales / step).astype(np.int32), scales * np.float32(step)]
        bias = graph.apply("DequantizeLinear", inputs, axis=0)
        if is_matrix:
            graph.apply("Add", [graph.apply("MatMul", [x, weight]), bias], y)
        else:
            graph.apply("Conv", [x, weight, bias], y)
            graph.nodes[-1].attribute.extend(node.attribute)
        del self._uses[node.output[0]]
        self._replaced.add(y)
        self._round_result()
        return True

    def _bias(self, node: Any, use: Use) -> tuple[np.ndarray, str]:
        """What the node after it adds to each channel, if anything, and the name of that sum."""
        (y,), shape = node.output, [use.shape[0], *[1, 1] * (use.role is not Role.PRODUCT)]
        after, *others = self._readers[y]
        if not others and after and after.op_type == "Add":
            terms = self._graph.values(after.input[after.input[0] == y])
            ends = [] if terms is None else [terms.size, *terms.shape[-len(shape) :]]
            if terms is not None and ends == [shape[0], *shape]:
                return terms.ravel(), after.output[0]
        return np.zeros(shape[0], np.float32), y

    def _round_result(self) -> None:
        """That of the last node or, if only a ReLU reads it, that of the ReLU."""
        after, *others = self._readers[y := self._graph.nodes[-1].output[0]]
        if after and not others and after.op_type in ("Relu", "Clip"):
            self._to_round.add(after.output[0])
        elif after and after.op_type != "QuantizeLinear" and (rounding := self._measured(y)):
            self._round_last(rounding)

    def _measured(self, name: str) -> list[str] | None:
        if not (found := self._ranges.get(name)) or not (found := scale_and_zero_point(*found)):
            return None
        scale, zero_point = np.array(found[0], np.float32), np.array(found[1] + 128, np.uint8)
        return [self._graph.constant(scale), self._graph.constant(zero_point)]

    def _round_last(self, rounding: list[str]) -> None:
        node = self._graph.nodes[-1]
        y, node.output[0] = node.output[0], f"{node.output[0]}/exact"
        self._rounded[self._round(node.output[0], rounding, y)] = rounding

    def _round(self, x: str, rounding: list[str], output: str = "") -> str:
        integers = self._graph.apply("QuantizeLinear", [x, *rounding])
        return self._graph.apply("DequantizeLinear", [integers, *rounding], output)
