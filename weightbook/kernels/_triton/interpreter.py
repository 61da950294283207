"""Runs kernels on NumPy arrays, in Triton's interpreter. This module is a `calls.Launcher`.

The process must set TRITON_INTERPRET=1 before it imports Triton, and then cannot compile.
"""

from collections.abc import Sequence
from typing import Any

import ml_dtypes  # noqa: F401  Lets NumPy look up "bfloat16".
import numpy as np

from weightbook.kernels._triton import calls, ptx

# Results start out full of this byte, so that a value which the kernel fails to write is wrong.
_POISON = 0xA5
# The bytes before and after each result in which a stray write is noticed.
_MARGIN = 2**12


class Pointer:
    """An address, with as much of a PyTorch tensor's interface as the interpreter uses.

    The interpreter copies each argument to the host and back. Here both copies do nothing.
    """

    def __init__(self, address: int, dtype: str) -> None:
        self.address, self.dtype = address, dtype

    def data_ptr(self) -> int:
        return self.address

    def _itself(self, *args: Any, **kwargs: Any) -> "Pointer":
        return self

    untyped_storage = cpu = new_empty = set_ = copy_ = storage_offset = size = stride = _itself


def run(kernel: calls.Kernel, grid: Sequence[int], pointers: Sequence[Pointer]) -> None:
    arguments = dict(zip(ptx.pointer_names(kernel), pointers, strict=True))
    with np.errstate(all="ignore"):  # As on a GPU, infinity minus infinity is no cause to warn.
        ptx.function_of(kernel)[tuple(grid)](**arguments, **dict(kernel.constants))


def shape_of(array: np.ndarray) -> Sequence[int]:
    return array.shape


def launch(call: calls.Call, *operands: np.ndarray) -> list[np.ndarray]:
    """Runs a call, and checks that it writes nothing outside its results."""
    inputs = [np.array(call.sizes, np.int64), *map(np.ascontiguousarray, operands)]
    buffers, results = [], []
    for shape, dtype in call.results:
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        buffers.append(np.full(size + 2 * _MARGIN, _POISON, np.uint8))
        results.append(buffers[-1][_MARGIN:-_MARGIN].view(dtype).reshape(shape))
    run(call.kernel, call.grid, [Pointer(x.ctypes.data, x.dtype.name) for x in inputs + results])
    if any((x[:_MARGIN] != _POISON).any() or (x[-_MARGIN:] != _POISON).any() for x in buffers):
        raise ValueError(f"{call.kernel.name} wrote outside its result.")
    return results
