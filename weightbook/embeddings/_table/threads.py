"""Spreads the tables of one call over the cores. The compiled loops run without the GIL."""

import functools
import os
from collections.abc import Callable, Iterable
from concurrent import futures
from typing import Any, TypeVar

import tensorflow as tf

T = TypeVar("T")

# With fewer values than this for each item, threads mostly wait for the GIL and for each other.
_MIN_VALUES = 2**16


def each(function: Callable[..., T], *arguments: Iterable[Any], values: int) -> list[T]:
    """`map`, on several threads if that pays for so many `values` in all."""
    items = list(zip(*arguments, strict=True))
    if len(items) < 2 or values < _MIN_VALUES * len(items) or _count() < 2:
        return [function(*item) for item in items]
    started = [_pool(os.getpid()).submit(function, *item) for item in items]
    futures.wait(started)  # So that nothing is still being changed if one has failed.
    return [future.result() for future in started]


@functools.cache
def _count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return tf.config.threading.get_intra_op_parallelism_threads() or cores or 1


@functools.cache
def _pool(process: int) -> futures.ThreadPoolExecutor:
    """A forked process needs its own."""
    return futures.ThreadPoolExecutor(_count(), "weightbook-tables")
