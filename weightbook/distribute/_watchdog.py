"""Ends a wait for the other workers that has lasted longer than the timeout.

TensorFlow's collectives have a timeout of their own, but each starts a thread that sleeps for
all of it. With a timeout of minutes, a process soon cannot start another thread.
"""

import atexit
import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from weightbook._compat import keras_training
from weightbook.distribute import _world

_POLL_SECONDS = 0.5

# Each gives None while nothing waits, and otherwise a value that tells one wait from the next.
_probes: list[Callable[[], Any]] = []
_waits: list[object] = []


def watch(probe: Callable[[], Any]) -> None:
    _start()
    _probes.append(probe)


@contextlib.contextmanager
def waiting() -> Iterator[None]:
    """Counts the whole block as one wait, for the collectives that a strategy runs by itself."""
    _start()
    _waits.append(wait := object())
    try:
        yield
    finally:
        _waits.remove(wait)


@functools.cache
def _start() -> None:
    stop = threading.Event()
    thread = threading.Thread(target=_patrol, args=[stop], name="weightbook watchdog", daemon=True)
    _probes.append(lambda: _waits[-1:] or None)
    thread.start()
    # In reverse order: the thread must not be inside TensorFlow when Python ends.
    atexit.register(thread.join)
    atexit.register(stop.set)


def _patrol(stop: threading.Event) -> None:
    last: list[Any] = []
    since = time.monotonic()
    while not stop.wait(_POLL_SECONDS):
        seen = [probe() for probe in _probes]
        if seen != last or all(wait is None for wait in seen):
            last, since = seen, time.monotonic()
        elif time.monotonic() - since > _world.timeout():
            keras_training.abort_collectives(_world.lost_message())
            return
