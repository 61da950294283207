"""Which releases of LiteRT run a file rightly, and whether its GPU delegate takes it.

A release refuses a file that lists a newer version of an op than it has, even if no node uses that.
Some releases accept what they then get wrong, so a file with such a weight lists a newer one.
"""

from collections.abc import Iterator

from weightbook.export._litert.graph import Graph, Node

OLDEST = "1.0.1"
# The versions of ops that each release added, as loading a file of each shows.
_ADDED = {
    "1.1.2": {"CAST": 7, "DYNAMIC_UPDATE_SLICE": 3},
    "1.2.0": {"TRANSPOSE": 7},
    "1.3.0": {"DYNAMIC_UPDATE_SLICE": 4},
    "2.0.2": {"PAD": 5, "PADV2": 5, "SQRT": 2},
    "2.1.0": {
        "FULLY_CONNECTED": 14,
        "DEQUANTIZE": 7,
        "CAST": 8,
        "EQUAL": 5,
        "NOT_EQUAL": 4,
        "SLICE": 7,
    },
    "2.1.2": {"EMBEDDING_LOOKUP": 5, "CONCATENATION": 5, "DYNAMIC_UPDATE_SLICE": 5},
    "2.1.3": {"UNPACK": 5},
    "2.1.6": {"ADD": 6, "MUL": 8, "SOFTMAX": 4, "GELU": 3, "SIN": 2, "COS": 2, "TRANSPOSE": 8},
}
# Blocks give zeros or crash up to 1.2.0, and wrong values in XNNPACK from 1.4.0 to 2.0.3. Before
# 2.1.2, a product of floats with 2-bit weights loads, and fails when it runs.
_FOR_BLOCKS, _FOR_2_BITS = "2.1.0", "2.1.2"
# The oldest release fails so with int8 inputs and 4-bit weights, and gets some int16 ops wrong.
_FOR_STATIC = "1.1.2"

# The newest version of each op that the classic GPU delegate takes, as its source has them.
_ON_GPU = {
    op: version
    for version, ops in {
        1: "CUMSUM DENSIFY GATHER ONE_HOT PRELU RESHAPE SELECT SELECT_V2",
        2: "ABS ADD ADD_N AVERAGE_POOL_2D CONCATENATION COS DIV ELU EQUAL EXP FLOOR FLOOR_DIV "
        "FLOOR_MOD GELU GREATER GREATER_EQUAL LEAKY_RELU LESS LESS_EQUAL LOG LOGICAL_AND LOGISTIC "
        "MAXIMUM MAX_POOL_2D MINIMUM MIRROR_PAD NEG NOT_EQUAL PAD PADV2 POW QUANTIZE RELU RELU6 "
        "RELU_0_TO_1 RELU_N1_TO_1 RSQRT SIGN SIN SLICE SOFTMAX SPACE_TO_DEPTH SQRT SQUARE "
        "SQUARED_DIFFERENCE SUB TANH",
        3: "DEQUANTIZE MUL RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR TRANSPOSE_CONV",
        4: "STRIDED_SLICE TRANSPOSE",
        6: "CONV_2D DEPTHWISE_CONV_2D",
        9: "FULLY_CONNECTED",
        99: "BATCH_MATMUL CAST DEPTH_TO_SPACE HARD_SWISH MEAN PACK REDUCE_MAX REDUCE_MIN "
        "REDUCE_PROD SPLIT SPLIT_V SUM TILE UNPACK",
    }.items()
    for op in ops.split()
}


def oldest(graphs: list[Graph]) -> str:
    needed = {release for graph in graphs for node in graph.nodes for release in _needs(node)}
    return next((release for release in reversed(_ADDED) if release in needed), OLDEST)


def refused_before(release: str) -> tuple[str, int] | None:
    """An op and a version of it that all older releases refuse."""
    return next(iter(_ADDED[release].items())) if release in _ADDED else None


def not_on_gpu(graphs: list[Graph]) -> list[str]:
    """The kinds of op that the GPU delegate leaves to the CPU."""
    nodes = (node for graph in graphs if graph.endpoint for node in graph.nodes)
    return sorted(set(filter(None, map(_why_not_on_gpu, nodes))))


def _needs(node: Node) -> Iterator[str]:
    yield from (each for each, ops in _ADDED.items() if node.version >= ops.get(node.op, 99))
    for x in filter(None, node.inputs):
        if x.rounding and x.rounding.block_size:
            yield _FOR_BLOCKS
        if x.dtype == "INT2":
            yield _FOR_2_BITS
        is_static = x.dtype == "INT4" and node.outputs[0].rounding
        if is_static or (x.dtype == "INT16" and x.rounding):
            yield _FOR_STATIC


def _why_not_on_gpu(node: Node) -> str | None:
    if node.op not in _ON_GPU:
        return node.op
    if node.version > _ON_GPU[node.op]:
        return f"{node.op} version {node.version}"
    if node.op != "DENSIFY" and any(x and x.sparsity for x in node.inputs):
        return f"sparse {node.op}"
    allowed = {"FLOAT32", "INT8", "UINT8", "BOOL", *["INT32"] * (node.op in ("CAST", "GATHER"))}
    types = {x.dtype for x in (*node.inputs, *node.outputs) if x and x.data is None}
    return f"{node.op} of {min(types - allowed).lower()}" if types - allowed else None
