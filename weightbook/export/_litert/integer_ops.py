"""The ops that have kernels for integer activations, and what those ask of their scales."""

import enum
from typing import NamedTuple


class Kind(enum.Enum):
    """How the scale of an op's output follows from those of its inputs."""

    FREE = enum.auto()  # Any scales will do.
    MOVE = enum.auto()  # It is the input's, and each value is one of the input's.
    MEAN = enum.auto()  # It is the input's.
    JOIN = enum.auto()  # All the inputs and the output have the same.


class Kernel(NamedTuple):
    """One op's kernels.

    Attributes:
        int8, int16: The op's versions for them. It is 0 if there is no such kernel.
        fixed: For int8, the scale and the zero point that the output must have, if any.
    """

    kind: Kind
    int8: int
    int16: int
    fixed: tuple[float, int] | None = None


def _rows(kind: Kind, int8: int, int16: int, ops: str) -> dict[str, Kernel]:
    return dict.fromkeys(ops.split(), Kernel(kind, int8, int16))


KERNELS = {
    **_rows(Kind.FREE, 5, 11, "FULLY_CONNECTED"),
    **_rows(Kind.FREE, 3, 4, "CONV_2D"),
    **_rows(Kind.FREE, 3, 5, "DEPTHWISE_CONV_2D"),
    **_rows(Kind.FREE, 4, 4, "TRANSPOSE_CONV"),
    **_rows(Kind.FREE, 2, 3, "ADD MEAN RELU ABS BATCH_MATMUL RSQRT"),
    **_rows(Kind.FREE, 3, 4, "MUL"),
    **_rows(Kind.FREE, 2, 5, "SUB"),
    **_rows(Kind.FREE, 2, 0, "RELU6 GELU SUM SQUARED_DIFFERENCE"),
    **_rows(Kind.FREE, 2, 2, "EXP"),
    **_rows(Kind.FREE, 1, 2, "LEAKY_RELU"),
    **_rows(Kind.FREE, 1, 0, "HARD_SWISH PRELU ELU RELU_N1_TO_1 RELU_0_TO_1"),
    **_rows(Kind.MOVE, 1, 1, "RESHAPE SQUEEZE EXPAND_DIMS"),
    **_rows(Kind.MOVE, 2, 3, "PAD MAX_POOL_2D MIRROR_PAD REDUCE_MAX REDUCE_MIN"),
    **_rows(Kind.MOVE, 2, 4, "GATHER SLICE SPLIT UNPACK RESIZE_NEAREST_NEIGHBOR"),
    **_rows(Kind.MOVE, 2, 4, "SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND"),
    **_rows(Kind.MOVE, 2, 2, "STRIDED_SLICE SPLIT_V"),
    **_rows(Kind.MOVE, 2, 5, "TRANSPOSE"),
    **_rows(Kind.MOVE, 2, 0, "SPACE_TO_DEPTH DEPTH_TO_SPACE ARG_MAX ARG_MIN"),
    **_rows(Kind.MOVE, 3, 3, "BROADCAST_TO REVERSE_V2"),
    **_rows(Kind.MOVE, 3, 0, "TILE"),
    **_rows(Kind.MOVE, 1, 1, "SHAPE"),
    **_rows(Kind.MEAN, 2, 3, "AVERAGE_POOL_2D"),
    **_rows(Kind.MEAN, 3, 4, "RESIZE_BILINEAR"),
    **_rows(Kind.JOIN, 2, 3, "CONCATENATION PACK PADV2"),
    **_rows(Kind.JOIN, 2, 4, "MAXIMUM MINIMUM"),
    **_rows(Kind.JOIN, 2, 2, "SELECT"),
    **_rows(Kind.JOIN, 1, 1, "SELECT_V2"),
    **dict.fromkeys(["LOGISTIC", "SOFTMAX"], Kernel(Kind.FREE, 2, 3, (1 / 256, -128))),
    "TANH": Kernel(Kind.FREE, 2, 3, (1 / 128, 0)),
    "L2_NORMALIZATION": Kernel(Kind.FREE, 2, 0, (1 / 128, 0)),
    "LOG_SOFTMAX": Kernel(Kind.FREE, 2, 0, (1 / 16, 127)),
}
# FULLY_CONNECTED's versions for narrower weights, by their bits and the activations' type.
NARROW_VERSIONS = {(4, "INT8"): 10, (4, "INT16"): 13, (2, "INT8"): 14, (2, "INT16"): 14}
