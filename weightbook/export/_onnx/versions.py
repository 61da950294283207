"""Which releases of ONNX Runtime run a file. Older ones refuse it when they load it."""

from collections.abc import Sequence
from typing import Any

from weightbook.export._onnx.graph import attributes_of, with_nested

OLDEST = "1.20"
# The first release that has each kernel, by its op and its bits.
_ADDED = {
    ("MatMulNBits", 8): "1.22",
    ("GatherBlockQuantized", 4): "1.23",
    ("GatherBlockQuantized", 8): "1.23",
    ("MatMulNBits", 2): "1.24",
    ("GatherBlockQuantized", 2): "1.27",
}


def oldest(nodes: Sequence[Any]) -> str:
    own = (node for node in with_nested(nodes) if node.domain)
    kernels = ((node.op_type, attributes_of(node).get("bits", 0)) for node in own)
    return max((_ADDED.get(kernel, OLDEST) for kernel in kernels), default=OLDEST)
