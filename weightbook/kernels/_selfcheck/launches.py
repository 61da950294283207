"""The launches that Triton would make for a problem, and the bytes that they would move."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from weightbook.kernels._selfcheck.problems import Problem
from weightbook.kernels._triton import calls, jobs


class Launch(NamedTuple):
    call: calls.Call
    operands: Sequence[np.ndarray]
    results: Sequence[np.ndarray]  # Only their shapes and types mean anything.


class _Recorder(list[Launch]):
    """A `calls.Launcher` that runs nothing."""

    def shape_of(self, array: np.ndarray) -> Sequence[int]:
        return array.shape

    def launch(self, call: calls.Call, *operands: Any) -> Sequence[np.ndarray]:
        results = [np.broadcast_to(np.zeros((), dtype), shape) for shape, dtype in call.results]
        self.append(Launch(call, operands, results))
        return results


def of(problem: Problem) -> list[Launch]:
    recorder = _Recorder()
    getattr(jobs, problem.job)(recorder, *problem.operands, **problem.options)
    return recorder


def least_bytes(problem: Problem) -> int:
    """What any kernel must move: each operand and each result, once."""
    return sum(array.nbytes for array in (*problem.operands, *of(problem)[-1].results))


def bytes_moved(problem: Problem) -> int:
    """The same for each launch, so that it includes the search trees and the partial sums."""
    return sum(x.nbytes for launch in of(problem) for x in (*launch.operands, *launch.results))
