"""The launches that Triton would make for a problem, and the bytes that they would move."""

import math
from typing import Any

from weightbook.kernels._selfcheck.problems import Problem
from weightbook.kernels._triton import calls, jobs


def of(problem: Problem) -> list[calls.Launch]:
    recorder = calls.Recorder()
    getattr(jobs, problem.job)(recorder, *problem.operands, **problem.options)
    return recorder


def least_bytes(problem: Problem) -> int:
    """What any kernel must move: each operand and each result, once."""
    return _bytes(*problem.operands, *of(problem)[-1].results)


def bytes_moved(problem: Problem) -> int:
    """The same for each launch, so that it includes the search trees and the partial sums."""
    return sum(_bytes(*launch.operands, *launch.results) for launch in of(problem))


def _bytes(*arrays: Any) -> int:
    return sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)
