"""Every tunable size of the Triton kernels, with the other values that are worth trying.

`weightbook kernels --benchmark --search` times those others. The defaults were searched on an
NVIDIA H100. A size changes a kernel's speed, and the order of its sums, and nothing else.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from typing import Any


def _size(default: int, *others: int) -> Any:
    return dataclasses.field(default=default, metadata={"others": others})


@dataclasses.dataclass(frozen=True)
class TileSizes:
    # The search and the gathers. A tile has `values_per_thread` values for each of a program's
    # threads, and a warp is 32 threads.
    warps: int = _size(8, 4, 16)
    values_per_thread: int = _size(8, 4, 16)
    # In a larger tensor, a program takes several tiles. CUDA allows 65,535 along y and z.
    programs: int = _size(2**14, 2**12, 2**15)

    # A program that copies its codebooks to shared memory must use them often enough to repay that.
    staged_bytes: int = _size(24 * 1024, 0, 12 * 1024, 48 * 1024)
    staged_programs: int = _size(2**11, 2**10, 2**12)
    members_per_staged_centroid: int = _size(8, 4, 16)
    # The width of a tile where each column is a channel, with staged codebooks and without.
    staged_columns: int = _size(64, 32, 128)
    columns: int = _size(16, 8, 32)

    # The centroid gradient. A thread loads a batch of values at once, to hide the memory's latency.
    batch: int = _size(32, 16, 64)
    # It reads the sums of this many before it writes any back, to hide that of shared memory.
    sums_in_flight: int = _size(2, 1, 4)
    # Each program writes a part, so there are no more than keep the memory busy. An H100 has room
    # for only 792 with the largest table.
    summing_programs: int = _size(1536, 768, 3072)
    summing_programs_with_large_tables: int = _size(768, 384, 1536)

    @property
    def block(self) -> int:
        """The number of values in a tile of the search or a gather."""
        return 32 * self.warps * self.values_per_thread


_DEFAULT = TileSizes()
_current = contextvars.ContextVar("tile_sizes", default=_DEFAULT)


def current() -> TileSizes:
    return _current.get()


def alternatives() -> dict[str, tuple[int, ...]]:
    """For the name of each size, the values to try in place of its default."""
    return {field.name: field.metadata["others"] for field in dataclasses.fields(TileSizes)}


@contextlib.contextmanager
def changed(**sizes: int) -> Iterator[None]:
    """Gives other sizes to the jobs that are traced in the block."""
    token = _current.set(dataclasses.replace(current(), **sizes))
    try:
        yield
    finally:
        _current.reset(token)
