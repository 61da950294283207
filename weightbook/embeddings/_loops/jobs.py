"""Runs a loop for many tables in one compiled call, which several threads can share.

With a call for each table, threads would spend their time in handing the GIL to each other. And
Numba takes no list of arrays without a cost for each. So a call gets the addresses of the arrays'
Python objects, and reads their data and shapes as NumPy's C interface does.
"""

import types
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from weightbook.embeddings._loops.compiling import inline, loop

# Where an ndarray has its pointers to the data and to the shape, in words.
_DATA = object.__basicsize__ // 8
_SHAPE = _DATA + 2

body: Any = None  # Each copy of `_run_jobs` has its own.


def job_loop(function: Callable[..., None]) -> Any:
    """Makes a function of contiguous arrays into a loop for `threads.run`."""
    own = function.__code__  # Numba's cache goes by the file and the name.
    code = _run_jobs.__code__.replace(
        co_filename=own.co_filename, co_firstlineno=own.co_firstlineno
    )
    copy = types.FunctionType(code, globals() | {"body": inline(function)}, function.__name__)
    copy.__qualname__ = f"{function.__name__}_jobs"
    return loop(copy)


def _run_jobs(jobs: Any, like: Any) -> None:
    """A job is a zero and the address of each argument. Those have the types of `like`."""
    for job in jobs:
        if _claim(job.ctypes.data):
            body(*_arrays(job.ctypes.data, like))


@intrinsic
def _claim(typing_context: Any, address: Any) -> Any:
    """Whether this thread is the first to get to the job."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word = ir.IntType(64)
        old = builder.atomic_rmw("xchg", _words(builder, arguments[0]), word(1), "monotonic")
        return builder.icmp_signed("==", old, word(0))

    return numba.boolean(address), generate


@intrinsic
def _arrays(typing_context: Any, address: Any, like: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def read(start: Any, place: int) -> Any:
            return builder.load(cgutils.gep(builder, _words(builder, start), place))

        arrays = []
        for place, kind in enumerate(like, 1):
            source, array = read(arguments[0], place), context.make_array(kind)(context, builder)
            shape = [read(read(source, _SHAPE), axis) for axis in range(kind.ndim)]
            strides = [ir.IntType(64)(kind.dtype.bitwidth // 8)]
            for size in reversed(shape[1:]):
                strides.insert(0, builder.mul(strides[0], size))
            data = builder.inttoptr(read(source, _DATA), array.data.type)
            context.populate_array(
                array, data=data, shape=shape, strides=strides, itemsize=strides[-1], meminfo=None
            )
            arrays.append(array._getvalue())  # noqa: SLF001
        return context.make_tuple(builder, like, arrays)

    return like(address, like), generate


def _words(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, ir.IntType(64).as_pointer())
