"""How the loops are compiled."""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.extending import intrinsic

# A loop asks for the memory of the key that is this many places ahead. Rows lie all over the
# table, and without this it would spend most of its time waiting for them.
AHEAD = 32
_CACHE_LINE = 64


def loop(function: Callable[..., Any]) -> Any:
    """Compiles on first use. The result runs without the GIL, and checks no bounds."""
    try:
        return numba.njit(function, nogil=True, error_model="numpy", cache=True)
    except RuntimeError:  # No folder for the cache can be written.
        return numba.njit(function, nogil=True, error_model="numpy")


# For a part of a loop's body.
inline: Any = numba.njit(error_model="numpy", forceinline=True)


@inline
def prefetch_row(matrix: Any, row: int) -> None:
    """Starts to load a row into the cache. One that is out of range does no harm."""
    length = matrix.strides[0]
    start = matrix.ctypes.data + numba.uint64(row * length)
    _prefetch(start)
    if length > _CACHE_LINE:  # The processor follows a longer row by itself.
        _prefetch(start + numba.uint64(_CACHE_LINE))
        _prefetch(start + numba.uint64(length - 1))


@intrinsic
def _prefetch(typing_context: Any, address: Any = None) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer, int32 = ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, int32, int32, int32])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        # For reading, into every level of the cache, as data.
        builder.call(function, [builder.inttoptr(arguments[0], pointer), *map(int32, (0, 3, 1))])

    return numba.void(numba.uint64), generate
