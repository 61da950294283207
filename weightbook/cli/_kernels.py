"""`weightbook kernels`: says how the kernels run, and checks and times them.

Unlike the other commands, it also runs where JAX is installed in place of TensorFlow.
"""

import collections
import operator
import statistics

from weightbook._base import terminal
from weightbook.kernels._selfcheck.runner import SelfCheck
from weightbook.kernels._selfcheck.timing import Benchmark

_describe = operator.attrgetter("description")


def run(check: bool, benchmark: bool, size: int | None, search: bool = False) -> None:
    here = SelfCheck()
    print(f"The kernels run in {here.backend} on {here.device}, because {here.reason}.")
    if search and not here.can_run_triton:
        raise ValueError("--search tunes the Triton kernels, which cannot run here. Leave it out.")
    if check:
        _check(here)
    if benchmark or search:
        _benchmark(here, size or here.default_size, search)


def _check(here: SelfCheck) -> None:
    problems = here.prepare_checks()
    mismatches = [here.check(p) for p in terminal.track("Checking", problems, _describe)]
    where = "in Triton's interpreter and not on a GPU"
    if here.can_run_triton:
        where = f"on {here.device}, from {here.framework}"
    print(f"\nTriton's kernels against NumPy, {where}:")
    verdicts = [f"WRONG: {mismatch}" if mismatch else "ok" for mismatch in mismatches]
    print(terminal.format_table(zip(map(_describe, problems), verdicts, strict=True)))
    if failed := sum(map(bool, mismatches)):
        raise ValueError(
            f"{failed} of {len(problems)} checks failed. Train with WEIGHTBOOK_KERNELS=xla."
        )
    print(f"All {len(problems)} checks passed.")


def _benchmark(here: SelfCheck, size: int, search: bool) -> None:
    benchmark = here.prepare_benchmark(size)
    header = ["", "copy GB/s"]
    for backend in benchmark.backends:
        header += [f"{backend} ms", "GB/s", "of copy"]
    if here.can_run_triton:
        header.append("Triton's bytes over the least")
    rows = []
    for problem in terminal.track("Timing", benchmark.problems, _describe):
        copy, timings = benchmark.time(problem)
        row = [problem.description, f"{copy.bytes_per_second / 1e9:.1f}"]
        for timing in timings:
            speed, share = timing.bytes_per_second, timing.bytes_per_second / copy.bytes_per_second
            row += [f"{timing.seconds * 1e3:.3f}", f"{speed / 1e9:.1f}", f"{share:.0%}"]
        if here.can_run_triton:
            row.append(f"{benchmark.traffic(problem):.2f}")
        rows.append(row)
    print(f"\n{size:,} float32 weights on {here.device}, from {here.framework}:")
    print(terminal.format_table(rows, header, right=range(1, len(header))))
    print(
        f"A call with nothing to do takes {benchmark.call_overhead() * 1e3:.3f} ms. "
        "If a time is close to that, raise --size."
    )
    if search:
        _search(benchmark)


def _search(benchmark: Benchmark) -> None:
    ratios = collections.defaultdict(list)
    for problem in terminal.track("Searching", benchmark.problems, _describe):
        for change, ratio in benchmark.search(problem).items():
            ratios[change].append(ratio)
    rows = []
    for (name, value), found in sorted(ratios.items()):
        summary = statistics.geometric_mean(found), min(found), max(found)
        rows.append([f"{name} = {value}", str(len(found)), *(f"{x:.2f}" for x in summary)])
    print("\nTimes with other values in kernels/_triton/tile_sizes.py, over those with its own:")
    header = ["", "kernels", "mean", "lowest", "highest"]
    print(terminal.format_table(rows, header, right=range(1, len(header))))
