"""A weight's tensor, in the layout of the op that reads it."""

import numpy as np

from weightbook.export._litert.graph import Rounding, Tensor
from weightbook.export._lowering.stand_ins import Role, Use
from weightbook.export._runtime import matrices
from weightbook.export._runtime.matrices import Matrix

# For a weight of so many bits, the versions of ops that first took a scale for each channel.
DEQUANTIZE_VERSIONS = {8: 5, 4: 6, 2: 7}


def tensor_of(use: Use, matrix: Matrix) -> Tensor:
    """The grid, in the layout of the op that reads it."""
    bits, integers = matrix.bits, in_layout(use, matrix.integers)
    axis = {Role.DEPTHWISE: 3, Role.OTHER: 1}.get(use.role, 0)
    scales = matrix.scales if matrix.block_size else matrix.scales[:, 0]
    rounding = Rounding(scales, 0, axis, matrix.block_size)
    data = integers if bits == 8 else matrices.packed(integers, bits)
    return Tensor(list(integers.shape), f"INT{bits}", matrix.key or "", data, rounding)


def in_layout(use: Use, matrix: np.ndarray, channels: int = -1) -> np.ndarray:
    """With `channels=1`, it takes a number for each column."""
    is_other = use.role is Role.OTHER
    values = matrix.reshape((1, channels, use.shape[2]) if is_other else (channels, *use.shape[1:]))
    return values.transpose(3, 1, 2, 0) if use.role is Role.DEPTHWISE else values
