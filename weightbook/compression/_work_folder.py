"""Keeps what a large job has computed on disk: out of memory, and ready for a run after a kill."""

import contextlib
import hashlib
import os
import pathlib
import shutil
import time
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from weightbook._base import files, leftovers

# Raise it when a change of method makes stored results unfit to go on from.
_VERSION = 1
# What a killed job has left is removed once nobody has gone on with it for so long.
_SECONDS_KEPT = 14 * 24 * 3600


class WorkFolder:
    """Arrays under keys. A key is anything whose `repr` says all that its arrays depend on."""

    def __init__(self, path: pathlib.Path) -> None:
        self.path, self.is_resumed = path, any(path.glob("*.npz"))

    def __contains__(self, key: Any) -> bool:
        return self._file(key).exists()

    def __getitem__(self, key: Any) -> dict[str, np.ndarray]:
        with np.load(self._file(key), allow_pickle=False) as arrays:
            return dict(arrays)

    def __setitem__(self, key: Any, arrays: dict[str, Any]) -> None:
        with files.replacing(str(self._file(key))) as staged, open(staged, "wb") as file:
            np.savez(file, **arrays)

    def _file(self, key: Any) -> pathlib.Path:
        return self.path / f"{_digest([key])}.npz"


@contextlib.contextmanager
def opened(job: Iterable[Any]) -> Iterator[WorkFolder]:
    """The folder of the job that these arrays and values describe. Success removes it."""
    root = pathlib.Path(os.environ.get("XDG_CACHE_HOME") or pathlib.Path.home() / ".cache")
    path = root / "weightbook" / f"compress-{_digest([_VERSION, *job])}"
    try:
        path.mkdir(0o700, parents=True, exist_ok=True)
        path.touch()
    except OSError as error:
        raise OSError(
            f"So large a model needs a folder to work in: {error}. Set XDG_CACHE_HOME to one."
        ) from error
    for other in path.parent.glob("compress-*"):
        with contextlib.suppress(OSError):
            if time.time() - other.stat().st_mtime > _SECONDS_KEPT:
                shutil.rmtree(other)
    with open(path / "lock", "wb") as lock:
        if files.try_to_lock(lock.fileno()):
            yield WorkFolder(path)
            shutil.rmtree(path, ignore_errors=True)
        else:  # The same job is running and will remove the folder, or this disk has no locks.
            with leftovers.temporary_folder(path.parent) as own:
                yield WorkFolder(pathlib.Path(own))


def _digest(parts: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray) and part.dtype != object:
            digest.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
            part = part.dtype, part.shape
        digest.update(repr(part.tolist() if isinstance(part, np.ndarray) else part).encode())
    return digest.hexdigest()[:24]
