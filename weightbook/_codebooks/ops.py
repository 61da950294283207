"""The few array operations that decoding needs, so that it is written once for every runtime."""

from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np


class Ops(Protocol):
    """Operations on the tensors of one runtime. Any argument may also be a NumPy array.

    Subclass it to inherit the defaults, which suit tensors that have Python's operators. For
    TensorFlow, that leaves `gather` and `reshape` to write.
    """

    def gather(self, values: Any, positions: Any, /) -> Any:
        """`values[positions]`, along the first axis."""

    def reshape(self, values: Any, shape: Sequence[int], /) -> Any:
        """The same values in another shape."""

    def add(self, values: Any, terms: Any, /) -> Any:
        """`values + terms`, where `terms` is broadcast to the shape of `values`."""
        return values + terms

    def multiply(self, values: Any, factors: Any, /) -> Any:
        """`values * factors`, where `factors` is broadcast to the shape of `values`."""
        return values * factors

    def arange(self, stop: int, step: int, /) -> Any:
        """0, `step`, `2 * step` and so on. A graph can compute these rather than store them."""
        return np.arange(0, stop, step)


@runtime_checkable
class KernelOps(Ops, Protocol):
    """Ops with a kernel for the whole table lookup, which `decode` then uses."""

    def look_up(self, table: Any, indices: Any, axis: tuple[int, ...] | None, /) -> Any:
        """Each index's centroid. `table` is `[k]`, or `[channels, k]` with the channels' axes."""


class NumPyOps(Ops):
    def gather(self, values: Any, positions: Any) -> Any:
        return values.take(positions, axis=0)

    def reshape(self, values: Any, shape: Sequence[int]) -> Any:
        return values.reshape(shape)


NUMPY = NumPyOps()
