"""The weights in an ONNX file, for `weightbook inspect`."""

import json
from typing import Any

from weightbook._report import Row
from weightbook.export._onnx import versions
from weightbook.export._onnx.graph import Graph, with_nested


def describe(path: str) -> tuple[list[Row], str]:
    """Those that `Graph.label` has named or, in a file that is not ours, the constant matrices."""
    graph, rows = Graph(path), []
    constants = graph.model.graph.initializer
    sizes = {each.name: _stored_bytes(each) for each in constants}
    behind = {name: {name} for name in sizes}  # The constants that each tensor is made from.
    for node in with_nested(graph.nodes):
        found = {name for x in node.input for name in behind.get(x, ())}
        if all(x in behind for x in node.input):
            behind |= dict.fromkeys(node.output, found)
        # Several may share their bytes, as the two uses of a tied weight do.
        if node.doc_string.startswith("[") and (size := sum(sizes.pop(x, 0) for x in found)):
            key, shape = json.loads(node.doc_string)
            rows.append(Row.in_runtime(key, shape, size))
    plain = (Row.in_runtime(x.name, x.dims, sizes[x.name]) for x in constants if len(x.dims) > 1)
    return rows or list(plain), versions.oldest(graph.nodes)


def _stored_bytes(constant: Any) -> int:
    outside = {entry.key: entry.value for entry in constant.external_data}
    return int(outside.get("length", len(constant.raw_data)))
