"""Reads all of an HDF5 file, to find damage before Keras meets it.

The format has no checksums. One wrong byte can make its library crash, loop for ever, or ask for
gigabytes.
"""

import faulthandler
import math
import os
import sys
from typing import Any

# Reading may take this long, and this much longer for each byte.
_SECONDS, _SECONDS_PER_BYTE = 10, 1e-7
# It may take this much more memory than the process has, and than the file's own size.
_SPARE_BYTES = 2**28
# Keras does not compress arrays. A tool that does cannot shrink them more than this.
_MAX_EXPANSION = 1000


class Hdf5Checker:
    def check(self, path: str) -> None:
        import h5py

        size = os.path.getsize(path)
        faulthandler.dump_traceback_later(_SECONDS + size * _SECONDS_PER_BYTE, exit=True)
        _limit_memory(_SPARE_BYTES + 2 * size)

        def read(name: str, item: Any) -> None:
            dict(item.attrs)
            if isinstance(item, h5py.Dataset) and item.shape is not None:
                stored = item.id.get_storage_size() * (_MAX_EXPANSION if item.compression else 1)
                claimed = math.prod(item.shape) * item.dtype.itemsize
                if claimed > min(stored, size * _MAX_EXPANSION):
                    raise ValueError(f"{name} claims the shape {item.shape}")
                if not item.compression:
                    item[()]

        with h5py.File(path, "r") as file:
            read("/", file)
            file.visititems(read)


def _limit_memory(extra: int) -> None:
    if sys.platform == "linux":
        import resource

        with open("/proc/self/statm") as file:
            used = int(file.read().split()[0]) * resource.getpagesize()
        hard = resource.getrlimit(resource.RLIMIT_AS)[1]
        if hard == resource.RLIM_INFINITY or used + extra < hard:
            resource.setrlimit(resource.RLIMIT_AS, (used + extra, hard))
