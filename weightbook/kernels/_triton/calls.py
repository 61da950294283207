"""A launch of a Triton kernel, described as data.

A job hands its launches to a `Launcher`, of which TensorFlow, JAX and Triton's interpreter each
have one. So all three launch the same kernels in the same way.
"""

import dataclasses
import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

import numpy as np

# Appended to the sizes. If they were all equal, XLA would launch a kernel to fill their vector.
END_OF_SIZES = -1

# An integer, or a scalar tensor where the size is not known while tracing.
Size = Any
Grid = tuple[int, int, int]


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A function in the package `device`, with values for its constants.

    Its pointers are the sizes as int64, the operands, and the results, in that order. A pointer
    that is not needed is left out by making it the constant None.
    """

    module: str
    name: str
    constants: tuple[tuple[str, Any], ...]
    warps: int

    @classmethod
    def named(cls, path: str, warps: int, **constants: Any) -> "Kernel":
        module, name = path.split(".")
        return cls(module, name, tuple(constants.items()), warps)


@dataclasses.dataclass(frozen=True)
class Call:
    """One launch of a kernel."""

    kernel: Kernel
    grid: Grid
    sizes: Sequence[Size]
    results: Sequence[tuple[Sequence[Size], str]]  # The shape and type of each.


class CompileError(ValueError):
    """A kernel could not be compiled. The message is worded to follow "because"."""


class Launcher(Protocol):
    """Launches kernels on one framework's arrays."""

    def shape_of(self, array: Any) -> Sequence[Size]:
        return array.shape

    def launch(self, call: Call, *operands: Any) -> Sequence[Any]: ...


class Launch(NamedTuple):
    call: Call
    operands: Sequence[Any]
    results: Sequence[Any]  # Only their shapes and types mean anything.


class Recorder(list[Launch]):
    """A `Launcher` that runs nothing. An operand needs only a `shape` and a `dtype`."""

    def shape_of(self, array: Any) -> Sequence[Size]:
        # A job may multiply a size that is not known, and the product must not be known either.
        return [math.nan if size is None else size for size in array.shape]

    def launch(self, call: Call, *operands: Any) -> Sequence[Any]:
        results = [SimpleNamespace(shape=n, dtype=np.dtype(dtype)) for n, dtype in call.results]
        self.append(Launch(call, operands, results))
        return results
