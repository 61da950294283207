"""Lets threads read a table while another changes it."""

import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


class Lock:
    """A writer is inside `with lock:`. A reader waits only if a write overlaps its first attempt.

    So lookups run in parallel. Blocks of one thread may be nested.

    Attributes:
        unchanged: Hold this to keep writers out for a long time, while lookups go on.
    """

    def __init__(self) -> None:
        self.unchanged, self._writing = threading.RLock(), threading.RLock()
        self._depth = self._writes = 0

    def __enter__(self) -> None:
        self.unchanged.acquire()
        self._writing.acquire()
        self._depth += 1

    def __exit__(self, *error: object) -> None:
        self._writes += 1
        self._depth -= 1
        self._writing.release()
        self.unchanged.release()

    def version(self) -> int | None:
        """It is None during a write, and afterwards another number than before."""
        return None if self._depth else self._writes

    def read(self, function: Callable[[], T]) -> T:
        """The result of `function` at a moment when nothing was being written.

        The function must not fail on a table that is half changed. That result is thrown away.
        """
        if (before := self.version()) is not None:
            result = function()
            if self.version() == before:
                return result
        with self._writing:
            return function()
