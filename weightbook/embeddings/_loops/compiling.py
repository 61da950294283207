"""How the loops are compiled."""

import contextlib
import hashlib
import pathlib
import types
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import caching
from numba.extending import intrinsic

# A loop asks for the memory of the key that is this many places ahead. Rows lie all over the
# table, and without this it would spend most of its time waiting for them.
AHEAD = 32
_CACHE_LINE = 64


def loop(function: Callable[..., Any]) -> Any:
    """Compiles on first use. The result runs without the GIL, and checks no bounds."""
    compiled: Any = numba.njit(function, nogil=True, error_model="numpy")
    with contextlib.suppress(RuntimeError):  # No folder for the cache can be written.
        compiled._cache = _Cache(function)  # noqa: SLF001
    return compiled


class _Cache(caching.FunctionCache):
    """Names each file after all that its machine code depends on.

    Numba's own cache numbers a function's files. Workers that compile at once may then take the
    same number, and later processes run the code for another type or processor.
    """

    def __init__(self, function: Callable[..., Any]):
        super().__init__(function)
        self._code, self._function_name = function.__code__, function.__qualname__
        # A loop holds the code of the functions that it calls.
        paths = sorted(pathlib.Path(self._code.co_filename).parent.glob("*.py"))
        self._sources = b"".join(path.read_bytes() for path in paths)

    def load_overload(self, signature: Any, context: Any) -> Any:
        return self._only_for(signature, context.codegen()).load_overload(signature, context)

    def save_overload(self, signature: Any, result: Any) -> None:
        self._only_for(signature, result.codegen).save_overload(signature, result)

    def _only_for(self, signature: Any, codegen: Any) -> Any:
        key = repr((signature, codegen.magic_tuple(), numba.__version__)).encode()
        digest = hashlib.sha256(key + self._sources).hexdigest()[:16]
        named = types.FunctionType(self._code, {})
        named.__qualname__ = f"{self._function_name}.{digest}"
        return caching.FunctionCache(named)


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
