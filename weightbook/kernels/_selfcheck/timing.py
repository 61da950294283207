"""Times the kernels beside a plain copy, which shows what the device's memory can deliver."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from weightbook.kernels._selfcheck import launches, problems
from weightbook.kernels._triton import tile_sizes

# Enough for the median to ignore a few disturbed rounds.
_ROUNDS = 7
# A round queues many calls and then waits once, so that a GPU does not idle between the calls,
# and the cost of waiting is shared among them.
_ROUND_SECONDS = 0.03
_MAX_CALLS = 100


@dataclasses.dataclass(frozen=True)
class Timing:
    seconds: float  # The median time of one call.
    bytes_moved: int  # The least that it must read and write: each operand and result once.

    @property
    def bytes_per_second(self) -> float:
        return self.bytes_moved / self.seconds


class Benchmark:
    """Times problems of about `size` values. `driver` is `on_tensorflow` or `on_jax`."""

    def __init__(self, driver: Any, backends: Sequence[str], size: int) -> None:
        self.backends, self.problems = backends, list(problems.to_time(size))
        self._driver = driver
        source = np.random.default_rng(0).standard_normal(size, np.float32)
        self._copy, self._copy_bytes = driver.prepare_copy(source), 2 * source.nbytes

    def time(self, problem: problems.Problem) -> tuple[Timing, list[Timing]]:
        """The timing of the copy, and that of the problem in each backend."""
        functions = [self._driver.prepare(problem, name.lower()) for name in self.backends]
        moved = launches.least_bytes(problem)
        copy, *others = self._median_seconds([self._copy, *functions])
        return Timing(copy, self._copy_bytes), [Timing(seconds, moved) for seconds in others]

    def traffic(self, problem: problems.Problem) -> float:
        """The bytes that Triton's launches move, over the least possible."""
        return launches.bytes_moved(problem) / launches.least_bytes(problem)

    def search(self, problem: problems.Problem) -> dict[tuple[str, int], float]:
        """Changes one tile size at a time. Gives Triton's time with each, over its usual time.

        A size that leaves the problem's launches as they are is skipped.
        """
        usual = [launch.call for launch in launches.of(problem)]
        functions = {}
        for name, others in tile_sizes.alternatives().items():
            for value in others:
                with tile_sizes.changed(**{name: value}):
                    if [launch.call for launch in launches.of(problem)] != usual:
                        functions[name, value] = self._driver.prepare(problem, "triton")
        default = self._driver.prepare(problem, "triton")
        first, *others_seconds = self._median_seconds([default, *functions.values()])
        return {key: s / first for key, s in zip(functions, others_seconds, strict=True)}

    def call_overhead(self) -> float:
        """The seconds that it takes to copy one value. No timing can show less than this."""
        return self._median_seconds([self._driver.prepare_copy(np.ones(1, np.float32))])[0]

    def _median_seconds(self, functions: Sequence[Callable[[], Any]]) -> list[float]:
        for function in functions:
            self._driver.wait(function())  # The first call compiles.
        counts = [
            min(_MAX_CALLS, int(_ROUND_SECONDS / self._seconds_per_call(function, 1)) + 1)
            for function in functions
        ]
        # Taking turns spreads any drift in the machine's speed over all of them.
        rounds = [list(map(self._seconds_per_call, functions, counts)) for _ in range(_ROUNDS)]
        return [statistics.median(times) for times in zip(*rounds, strict=True)]

    def _seconds_per_call(self, function: Callable[[], Any], calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls - 1):
            function()
        self._driver.wait(function())
        return (time.perf_counter() - start) / calls
