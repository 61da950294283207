"""The arrays that a table is made of, in memory or in mapped files."""

import contextlib
import ctypes
import glob
import math
import mmap
import os
import tempfile
import weakref
from typing import Any

import numpy as np
import tensorflow as tf

from weightbook._base import files

# TensorFlow takes an array without copying it if it starts at a multiple of this many bytes.
ALIGNMENT = 64
_HUGE_PAGE = 2**21
_PREFIX, _SUFFIX = "weightbook-", ".rows"


def empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """`np.empty`, but aligned."""
    if (dtype := np.dtype(dtype)).hasobject:
        return np.empty(shape, dtype)
    data = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, data, -_address(data) % ALIGNMENT)


def lasting(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """`empty`, for an array that is read at random and will be outgrown.

    A large one takes no memory until it is written, and gives all of it back when it is freed.
    """
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < _HUGE_PAGE // 2 or np.dtype(dtype).hasobject:
        return empty(shape, dtype)
    mapping = mmap.mmap(-1, size + 2 * _HUGE_PAGE, access=mmap.ACCESS_COPY)
    with contextlib.suppress(AttributeError, OSError):  # Not every system has them.
        mapping.madvise(mmap.MADV_HUGEPAGE)  # With small pages, most reads would miss the TLB.
    return np.ndarray(shape, dtype, mapping, -_address(mapping) % _HUGE_PAGE)


def _address(buffer: Any) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))  # `array.ctypes` takes much longer.


def as_tensor(array: np.ndarray) -> tf.Tensor:
    """A tensor that shares the memory of an aligned array of numbers."""
    if array.dtype.hasobject or not array.size:
        return tf.constant(array)
    bits = array.view(f"int{8 * array.itemsize}")  # DLPack lacks bfloat16.
    return tf.bitcast(tf.experimental.dlpack.from_dlpack(bits.__dlpack__()), array.dtype)


class Column:
    """An entry of `row_shape` for each key, and spare room at the end.

    Attributes:
        array: The entries. It is replaced when it grows, and the old one stays readable.
        default: The value that a new key gets, unless it is given another.
    """

    def __init__(self, dtype: Any, row_shape: tuple[int, ...] = (), default: Any = 0) -> None:
        self.array, self.default = empty((0, *row_shape), dtype), default

    def reserve(self, count: int, used: int) -> None:
        """Makes room for `count` entries, and keeps the first `used`."""
        if count > len(self.array):
            # Growing by a fixed factor keeps the total copying linear in the size.
            grown = self._like(max(count, 2 * len(self.array)))
            grown[:used] = self.array[:used]
            self.array = grown

    def clear(self, count: int) -> None:
        """Forgets the entries, and makes room for `count`."""
        self.array = self._like(count)

    def _like(self, count: int) -> np.ndarray:
        return lasting((count, *self.array.shape[1:]), self.array.dtype)


class MappedColumn(Column):
    """A column in a file of its own, which is deleted with it."""

    def __init__(self, directory: str, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._directory = directory
        self._descriptor, path = tempfile.mkstemp(_SUFFIX, _PREFIX, directory)
        files.try_to_lock(self._descriptor)  # For as long as the column lives.
        weakref.finalize(self, _close_and_delete, self._descriptor, path)

    def reserve(self, count: int, used: int) -> None:
        if count <= len(self.array):
            return
        shape = max(count, len(self.array) * 9 // 8), *self.array.shape[1:]
        size = math.prod(shape) * self.array.itemsize
        try:
            # If a write to the mapping found the disk full, it would kill the process.
            os.posix_fallocate(self._descriptor, self.array.nbytes, size - self.array.nbytes)
        except OSError as error:
            os.ftruncate(self._descriptor, self.array.nbytes)
            raise OSError(
                error.errno,
                f"A table cannot grow in {self._directory}: {error.strerror}. Its rows are "
                "unchanged. Make room there, or give it a max_size or another directory.",
            ) from None
        mapping = mmap.mmap(self._descriptor, size)
        mapping.madvise(mmap.MADV_RANDOM)  # A row's neighbours are not worth reading.
        self.array = np.ndarray(shape, self.array.dtype, mapping)

    def clear(self, count: int) -> None:
        self.reserve(count, 0)  # The file never gets shorter, since a lookup may be reading it.


def prepare_directory(directory: str) -> None:
    """Creates it, and deletes the files that killed processes have left there."""
    if not hasattr(os, "posix_fallocate"):
        raise ValueError(
            "A table's directory needs Linux. Leave it out, to keep the rows in memory."
        )
    os.makedirs(directory, exist_ok=True)
    for path in glob.glob(os.path.join(glob.escape(directory), f"{_PREFIX}*{_SUFFIX}")):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            if files.try_to_lock(file.fileno()):
                os.remove(path)


def _close_and_delete(descriptor: int, path: str) -> None:
    os.close(descriptor)
    with contextlib.suppress(FileNotFoundError):
        os.remove(path)
