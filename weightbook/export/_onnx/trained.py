"""Writes a quantized model's products in the form that ONNX Runtime fuses into integer kernels.

That form has the input, the weight and the bias each come from a DequantizeLinear node, with
nothing but a ReLU between the product and the QuantizeLinear after it.
"""

import collections
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

from weightbook import _codebooks
from weightbook._codebooks import Codebook
from weightbook.export._onnx import decoding
from weightbook.export._onnx.graph import Graph, with_nested
from weightbook.export._onnx.layouts import Layouts
from weightbook.export._runtime.grids import Finder

# The runtime moves a DequantizeLinear past these by itself.
_MOVES = "Transpose", "Reshape", "MaxPool", "Squeeze", "Unsqueeze", "Identity"
# Signed weights are faster, but some processors then add pairs of products in 16 bits. Integers
# beyond this could overflow there, and so they are stored unsigned.
_MAX_SIGNED = 64


def use_integers(graph: Graph, codebooks: Mapping[str, Codebook], finder: Finder) -> None:
    """`codebooks` are those of the tensors with these names."""
    _Rewriter(graph, codebooks, finder).run()


class _Rewriter:
    def __init__(self, graph: Graph, codebooks: Mapping[str, Codebook], finder: Finder) -> None:
        self._graph, self._finder, self._weights = graph, finder, Layouts(graph, codebooks)
        self._readers = collections.defaultdict(list)
        for node in with_nested(graph.nodes):
            for name in node.input:
                self._readers[name].append(node)
        # For each tensor that is rounded, the names of its scale and its zero point.
        self._ranges: dict[str, list[str]] = {}

    def run(self) -> None:
        replaced: set[str] = set()
        for node in self._graph.take_nodes():
            self._weights.follow(node)
            if node.op_type == "DequantizeLinear":
                self._ranges[node.output[0]] = node.input[1:]
            elif node.op_type in _MOVES and node.input[0] in self._ranges:
                self._ranges[node.output[0]] = self._ranges[node.input[0]]
            elif node.op_type in ("Conv", "MatMul"):
                replaced.update(self._replace(node))
            if not replaced.intersection(node.output):
                self._graph.nodes.append(node)
            if node.op_type == "Pad" and node.input[0] in self._ranges and not any(node.input[2:]):
                self._round_again(node)

    def _round_again(self, node: Any) -> None:
        """Padding with zeros leaves a tensor rounded, which the runtime must be told."""
        graph, (result,), scale_and_zero = self._graph, node.output, self._ranges[node.input[0]]
        node.output[0], self._ranges[result] = f"{result}/padded", scale_and_zero
        integers = graph.apply("QuantizeLinear", [*node.output, *scale_and_zero])
        graph.apply("DequantizeLinear", [integers, *scale_and_zero], result)

    def _replace(self, node: Any) -> list[str]:
        """Appends the product with what follows it folded in. Returns the old nodes' outputs."""
        graph, (x, weight, *bias), is_conv = self._graph, node.input, node.op_type == "Conv"
        if x not in self._ranges or weight not in self._weights:
            return []
        values = self._weights[weight]()
        # `Finder` takes the channels first, and the input's channels last.
        order = [0, *range(2, values.ndim), 1] if is_conv else [1, 0]
        if values.ndim != len(order):
            return []
        moved = values.transpose(order)
        shape = [len(moved), *[1] * (values.ndim - 2)]
        offsets = graph.values(bias[0]) if bias else np.zeros(len(moved))
        if offsets is None:
            return []
        factors, offsets, outputs = self._folded(node.output[0], offsets, shape)
        match = self._finder.find(moved.reshape(len(moved), -1) * factors[:, None])
        if not (match and match.is_by_channel):
            return []
        step = graph.values(self._ranges[x][0])
        integers, scales, biases = match.with_bias(offsets, step)
        integers = integers.reshape(moved.shape).transpose(np.argsort(order))
        zero = np.int8(0) if np.abs(integers).max() <= _MAX_SIGNED else np.uint8(128)
        stored = self._bytes(integers.astype(np.float32) + zero, zero.dtype)
        zeros = np.full(len(scales), zero)
        weight = graph.apply("DequantizeLinear", [stored, scales, zeros], axis=order[0])
        bias = graph.apply("DequantizeLinear", [biases, scales * step], axis=0)
        if is_conv:
            graph.apply("Conv", [x, weight, bias], outputs[-1])
            graph.nodes[-1].attribute.extend(node.attribute)
        else:
            graph.apply("Add", [graph.apply("MatMul", [x, weight]), bias], outputs[-1])
        return outputs

    def _folded(
        self, name: str, offsets: np.ndarray, shape: list[int]
    ) -> tuple[np.ndarray, np.ndarray, list[str]]:
        """Follows `name` through the nodes that scale or shift each channel, given in `shape`."""
        factors, outputs = np.ones(len(offsets), np.float32), [name]
        ports = {port.name for port in self._graph.model.graph.output}
        while len(readers := self._readers[outputs[-1]]) == 1 and outputs[-1] not in ports:
            node = readers[0]
            others = [self._graph.values(each) for each in node.input if each != outputs[-1]]
            if node.op_type not in ("Mul", "Add") or not others or (other := others[0]) is None:
                break
            if other.size != len(offsets) or list(other.shape[-len(shape) :]) != shape:
                break
            if node.op_type == "Mul":
                factors, offsets = factors * other.ravel(), offsets * other.ravel()
            else:
                offsets = offsets + other.ravel()
            outputs.append(node.output[0])
        return factors, offsets, outputs

    def _bytes(self, integers: np.ndarray, dtype: np.dtype) -> str:
        """Few distinct values are stored as a codebook, which the runtime decodes at load."""
        graph, book = self._graph, _codebooks.exact_codebook(integers, None, 2**7)
        if book is None or book.nbytes + decoding.OVERHEAD_BYTES > integers.size:
            return graph.constant(integers.astype(dtype))
        kind = onnx.helper.np_dtype_to_tensor_dtype(dtype)
        return graph.apply("Cast", [decoding.OnnxOps(graph).decode(book)], to=kind)
