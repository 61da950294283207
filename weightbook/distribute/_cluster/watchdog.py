"""Turns a worker that died or stalled into a ConnectionError on the others.

TensorFlow's collectives have a timeout of their own, but each call starts a thread that sleeps for
all of it. With a timeout of minutes, a process runs out of threads after a few thousand calls. So
one thread here watches every wait, and aborts the collectives when one has lasted too long.
"""

import atexit
import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from weightbook._compat import tf_collectives
from weightbook.distribute._cluster.world import World, lost_worker_message, worker_timeout

# About how late a timeout is noticed. That is nothing beside a timeout of minutes.
_POLL_SECONDS = 0.5

# What TensorFlow raises, depending on when the other worker went away.
_LOST_WORKER_ERRORS = (
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
    tf.errors.UnavailableError,
)

_probes: list[Callable[[], Any]] = []
_open_blocks: list[object] = []


@contextlib.contextmanager
def reporting_lost_workers(world: World) -> Iterator[None]:
    """Raises TensorFlow's errors for a lost worker as one ConnectionError that says what to do."""
    try:
        yield
    except _LOST_WORKER_ERRORS as error:
        if world.workers == 1:
            raise
        raise ConnectionError(lost_worker_message()) from error


def add_probe(probe: Callable[[], Any]) -> None:
    """Watches `probe()`, which is None while nothing waits, and otherwise identifies the wait."""
    _start()
    _probes.append(probe)


@contextlib.contextmanager
def time_limit(world: World) -> Iterator[None]:
    """Applies the timeout to a block in which the strategy runs collectives of its own."""
    if world.workers == 1:
        yield
        return
    _start()
    _open_blocks.append(block := object())
    try:
        yield
    finally:
        _open_blocks.remove(block)


@functools.cache
def _start() -> None:
    stop = threading.Event()
    thread = threading.Thread(target=_watch, args=[stop], name="weightbook watchdog", daemon=True)
    _probes.append(lambda: _open_blocks[-1:] or None)
    thread.start()
    # These run in reverse order. The thread must not be inside TensorFlow when Python ends.
    atexit.register(thread.join)
    atexit.register(stop.set)


def _watch(stop: threading.Event) -> None:
    last_waits: list[Any] = []
    since = time.monotonic()
    while not stop.wait(_POLL_SECONDS):
        waits = [probe() for probe in _probes]
        if waits != last_waits or all(wait is None for wait in waits):
            last_waits, since = waits, time.monotonic()
        elif time.monotonic() - since > worker_timeout():
            tf_collectives.abort_collectives(lost_worker_message())
            return
