"""Spreads the jobs of a compiled loop over the cores."""

import functools
import os
from collections.abc import Iterable
from concurrent import futures
from typing import Any

import numpy as np
import tensorflow as tf

# The arguments of one call of a loop: contiguous arrays, the first with a row for each key.
Job = tuple[np.ndarray, ...]

# Waking another thread takes as long as a loop does for so many values.
_VALUES_PER_THREAD = 2**16


def run(loop: Any, jobs: Iterable[Job]) -> None:
    """Carries out the jobs of a `job_loop`, in any order."""
    alike: dict[tuple[Any, ...], list[Job]] = {}
    for job in jobs:
        alike.setdefault(tuple([array.dtype for array in job]), []).append(job)
    for own in alike.values():
        addresses = np.array([(0, *map(id, job)) for job in own])
        count = min(sum(job[0].size for job in own) // _VALUES_PER_THREAD, len(own), _count())
        # A helper holds the jobs for as long as it runs, even if this thread is interrupted.
        helpers = [_pool(os.getpid()).submit(_help, loop, addresses, own) for _ in range(count - 1)]
        try:
            loop(addresses, own[0])
        finally:
            for helper in helpers:
                helper.cancel() or helper.result()


def split(job: Job) -> list[Job]:
    """A job in parts for several threads. Its first two arrays have an entry for each key."""
    if job[0].size < 2 * _VALUES_PER_THREAD:
        return [job]
    length = -(-_VALUES_PER_THREAD // (2 * job[0].shape[1]))
    parts = (slice(start, start + length) for start in range(0, len(job[0]), length))
    return [(job[0][part], job[1][part], *job[2:]) for part in parts]


def _help(loop: Any, addresses: np.ndarray, jobs: list[Job]) -> None:
    loop(addresses, jobs[0])


@functools.cache
def _count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return tf.config.threading.get_intra_op_parallelism_threads() or cores or 1


@functools.cache
def _pool(process: int) -> futures.ThreadPoolExecutor:
    """A forked process needs its own."""
    return futures.ThreadPoolExecutor(_count(), "weightbook-tables")
