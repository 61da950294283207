"""The patches of an image, laid out so that a convolution becomes a product with a matrix."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from weightbook.export._onnx.graph import Graph

# A slice that ends here runs to the end of its axis.
_END = 2**31 - 1


def extract(graph: Graph, image: str, window: Sequence[int], conv: dict[str, Any]) -> str | None:
    """Appends the nodes for `[batch, height, width, values in a patch]`, from Conv's attributes.

    `image` has its channels first. Returns None if the padding depends on the image's size.
    """
    strides, dilations = (np.array(conv.get(name, [1, 1])) for name in ("strides", "dilations"))
    reaches = (np.array(window) - 1) * dilations
    pads, auto_pad = conv.get("pads", [0] * 4), conv.get("auto_pad", b"NOTSET")
    if auto_pad == b"SAME_UPPER" and (strides == 1).all():
        pads = [*reaches // 2, *reaches - reaches // 2]
    elif auto_pad not in (b"NOTSET", b"VALID"):
        return None

    def apply(op: str, x: str, *lists: Any) -> str:
        return graph.apply(op, [x, *(np.array(each, np.int64) for each in lists)])

    image = graph.apply("Transpose", [image], perm=[0, 2, 3, 1])
    if any(pads):
        image = apply("Pad", image, [0, *pads[:2], 0, 0, *pads[2:], 0])
    # One slice for each place in the window. Its end counts from the back, so any image will do.
    slices = []
    for place in itertools.product(*map(range, window)):
        begin = place * dilations
        end = np.where(begin < reaches, begin - reaches, _END)
        slices.append(apply("Slice", image, begin, end, [1, 2], strides))
    return graph.apply("Concat", slices, axis=3)
