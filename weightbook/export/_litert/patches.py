"""The patches of an image, laid out so that a convolution becomes a product with a matrix."""

import itertools
from typing import Any

from ai_edge_litert import schema_py_generated as schema

from weightbook.export._litert.graph import Graph, Op, Type, make


def extract(
    graph: Graph, image: int, kernel: list[int], conv: Any, output: list[int]
) -> int | None:
    """Appends the ops for `[batch, height, width, values in a patch]`, from CONV_2D's options.

    Returns None if the padding depends on a size of the image that the file leaves open.
    """
    _, height, width, channels = kernel
    strides, dilations = (conv.strideH, conv.strideW), (conv.dilationHFactor, conv.dilationWFactor)
    reaches = (height - 1) * dilations[0], (width - 1) * dilations[1]
    if conv.padding == schema.Padding.SAME:
        amounts = {}
        for axis, stride, reach in zip((1, 2), strides, reaches, strict=True):
            size = graph.open_shape(image)[axis]
            if size < 0 and stride > 1 and reach:
                return None
            total = max(reach - (size - 1) % stride, 0)
            amounts[axis] = total // 2, total - total // 2
        if any(map(sum, amounts.values())):
            image = pad(graph, image, amounts)
    if (height, width, *strides) == (1, 1, 1, 1):
        return image

    # One slice for each place in the window. Its end counts from the back, so any image will do.
    slices, shape = [], [*output[:-1], channels]
    for row, column in itertools.product(range(height), range(width)):
        begin = 0, row * dilations[0], column * dilations[1], 0
        end = 0, begin[1] - reaches[0], begin[2] - reaches[1], 0
        to_the_end = sum(1 << axis for axis in range(4) if end[axis] == 0)
        bounds = map(graph.integers, (begin, end, (1, *strides, 1)))
        options = make(schema.StridedSliceOptionsT, endMask=to_the_end)
        slices.append(graph.apply(Op.STRIDED_SLICE, [image, *bounds], shape, Type.FLOAT32, options))
    if len(slices) == 1:
        return slices[0]
    shape = [*output[:-1], channels * len(slices)]
    options = make(schema.ConcatenationOptionsT, axis=3)
    return graph.apply(Op.CONCATENATION, slices, shape, Type.FLOAT32, options)


def pad(graph: Graph, x: int, amounts: dict[int, tuple[int, int]]) -> int:
    """Appends a PAD, with so many zeros before and after some of the axes."""
    pairs = [amounts.get(axis, (0, 0)) for axis in range(len(graph.shape(x)))]
    shape = [size + sum(pair) for size, pair in zip(graph.shape(x), pairs, strict=True)]
    return graph.apply(Op.PAD, [x, graph.integers(pairs)], shape, Type.FLOAT32)
