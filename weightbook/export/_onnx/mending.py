"""Undoes what tf2onnx writes that ONNX Runtime refuses, or that would hide a weight's reader."""

from collections.abc import Container
from typing import Any

import numpy as np
from onnx import helper

from weightbook._isolated import OnnxConverter
from weightbook.export._onnx.graph import RUNTIME_DOMAIN, Graph, attributes_of


def run(graph: Graph, stand_ins: Container[str]) -> None:
    """`stand_ins` are the names of their outputs."""
    rounded_tables: dict[str, list[str]] = {}

    def add(node: Any) -> None:
        graph.nodes.append(node)
        if node.op_type == OnnxConverter.KEPT_EINSUM:
            node.op_type = "Einsum"
        elif node.op_type in ("GroupQueryAttention", "RotaryEmbedding"):
            node.domain = RUNTIME_DOMAIN
        elif node.op_type == "Conv":
            _spell_out_padding(node)
        elif node.op_type == "QuantizeLinear" and node.input[0] in stand_ins:
            rounded_tables[node.output[0]] = list(node.input)
        elif node.op_type == "Gather" and node.input[0] in rounded_tables:
            # It rounds a whole table, where the model rounds the rows that it looks up.
            y, (node.input[0], *rounding) = node.output[0], rounded_tables[node.input[0]]
            node.output[0] = f"{y}/exact"
            graph.apply("QuantizeLinear", [node.output[0], *rounding], y)

    graph.rebuild(add)


def _spell_out_padding(node: Any) -> None:
    """The runtime does not pad a dilated convolution by itself. Such a one has no stride."""
    found = attributes_of(node)
    if found.get("auto_pad") == b"SAME_UPPER" and max(found.get("dilations", [1])) > 1:
        reaches = (np.array(found["kernel_shape"]) - 1) * found["dilations"]
        found |= {"auto_pad": "NOTSET", "pads": [*reaches // 2, *reaches - reaches // 2]}
        del node.attribute[:]
        node.attribute.extend(helper.make_attribute(*pair) for pair in found.items())
