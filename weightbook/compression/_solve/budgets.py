"""Finds the best solution for each kind of goal: given bits, a size, or an error."""

import math
from collections.abc import Callable

from weightbook._base.terminal import readable_size
from weightbook.compression import _speed
from weightbook.compression._solve import allocation
from weightbook.compression._solve.solver import Solution, Solver

# Each trial fits and tunes the whole model, so the search for an error stops after this many,
_MAX_TRIALS = 8
# or once a smaller model could save no more than this share of the size.
_SIZE_TOLERANCE = 0.02
# Until a trial passes, each aims at a loss that is lower by this factor, so that the search does
# not creep up on the limit from above.
_MARGIN_GROWTH = 1.1
# A runtime's file is fitted again if it leaves more than this share of `target_bytes` unused.
_UNUSED_SHARE = 0.03
# A large model needs less of its share for the sensitive weights: this much, and a few bytes.
_USUAL_SPARE_SHARE, _FEW_BYTES = 0.08, 150_000
# With a higher estimated loss than this, every one of those bytes is worth spending.
_HIGH_LOSS = 0.05
# Room for what may differ when the user writes the file, such as a fixed `input_signature`.
_SPARE_SHARE = 0.002


def check_size(target_bytes: int, smallest: int | None) -> None:
    if smallest is not None and target_bytes < smallest:
        raise ValueError(
            f"{target_bytes:,} bytes are too few. The smallest size possible is {smallest} bytes "
            f"({readable_size(smallest)})."
        )


def check_lower_bound(target_bytes: int, bound: int) -> None:
    if target_bytes < bound:
        raise ValueError(
            f"{target_bytes:,} bytes are too few. The narrowest indices alone take {bound} bytes "
            f"({readable_size(bound)})."
        )


def for_bits(solver: Solver) -> Solution:
    """For `bits` or a plan, which leave at most the granularities to choose."""
    return solver.solve(allocation.allocate_at_fixed_bits(solver.candidates, solver.value_count))


def for_at_least_bits(solver: Solver, bytes_for_speed: int, spends_all: bool) -> Solution:
    """For `bits` on a runtime's grids, where small and sensitive weights get more of them.

    With `spends_all`, as for a language model, every spare byte is worth its while.
    """
    frontier = allocation.Frontier(solver.candidates)
    least = frontier.sizes[0] - bytes_for_speed
    size = least + solver.float_bytes
    if spends_all:
        return solver.solve(frontier.within(int(frontier.sizes[0] + _speed.SPARE_SHARE * size)))
    budget = int(least + min(_speed.SPARE_SHARE * size, _USUAL_SPARE_SHARE * size + _FEW_BYTES))
    chosen = allocation.allocate_with_upgrades(solver.candidates, solver.value_count, budget)
    if allocation.total_loss(chosen) > _HIGH_LOSS:
        chosen = frontier.within(max(budget, frontier.sizes[0]))
    return solver.solve(chosen)


def for_size(solver: Solver, target_bytes: int) -> Solution:
    frontier = allocation.Frontier(solver.candidates)
    check_size(target_bytes, solver.fixed_bytes + frontier.sizes[0])
    return solver.solve(frontier.within(target_bytes - solver.fixed_bytes))


def for_measured_size(
    solver: Solver, target_bytes: int, measure: Callable[[Solution], int], tunes_last: bool
) -> Solution:
    """For a runtime's file, whose size is known only by writing it. `measure` does that.

    Each measurement corrects the solver's estimate of the bytes that no allocation changes.
    `tunes_last` is for a file whose size does not depend on tuning.
    """
    frontier, limit = allocation.Frontier(solver.candidates), target_bytes * (1 - _SPARE_SHARE)
    best, last = None, None
    for count in range(_MAX_TRIALS):
        # If it keeps missing, it aims lower each time.
        aim = limit * (1 - _SPARE_SHARE * 2**count)
        chosen = frontier.within(max(frontier.sizes[0], int(aim) - solver.fixed_bytes))
        if chosen != last:
            solution, last = (solver.fit if tunes_last else solver.solve)(chosen), chosen
            size = measure(solution)
            solver.fixed_bytes = size - allocation.total_bytes(chosen)
        is_smallest = allocation.total_bytes(chosen) == frontier.sizes[0]
        if size <= (target_bytes if is_smallest else limit):
            best = solution
            # Only the first trial is repeated for being too small: no measurement guided it.
            if count or size >= target_bytes * (1 - _UNUSED_SHARE):
                break
        elif is_smallest:
            check_size(target_bytes, size)
    if best is None:
        raise ValueError(f"No file of {target_bytes:,} bytes was found. The last took {size:,}.")
    return solver.tune(best) if tunes_last else best


def for_error(solver: Solver, max_error: float, verbose: bool) -> Solution:
    """Tries allocations along the frontier, and keeps the smallest whose measured error passes.

    The estimated losses say where to try, and each trial corrects their scale.
    """
    frontier = allocation.Frontier(solver.candidates)
    sizes, losses = [solver.fixed_bytes + size for size in frontier.sizes], frontier.losses

    def trial(position: int) -> tuple[Solution, float]:
        solution = solver.solve(frontier.at(position))
        error = solver.output_error(solution)
        if verbose:
            print(f"At {readable_size(sizes[position])} the error is {error:.3g}", flush=True)
        return solution, error

    # The answer lies after the position `failed`, and no later than `passed`.
    failed, passed, best = -1, len(sizes) - 1, None
    correction = 1.0  # The measured squared error over the estimated loss.
    for count in range(_MAX_TRIALS):
        if passed - failed < 2 or sizes[failed + 1] >= sizes[passed] * (1 - _SIZE_TOLERANCE):
            break
        if best is not None and count >= _MAX_TRIALS // 2:
            guess = (failed + passed) // 2  # The estimates have not closed in, so bisect.
        else:
            margin = 1 if best else _MARGIN_GROWTH**count
            guess = sum(loss * correction * margin > max_error**2 for loss in losses)
        position = _away_from_the_ends(guess, failed, passed, sizes)
        solution, error = trial(position)
        if error <= max_error:
            passed, best = position, solution
        else:
            failed = position
        if losses[position] and math.isfinite(error):
            correction = error**2 / losses[position]
    if best is None:
        best, error = trial(passed)
        if error > max_error:
            raise ValueError(
                f"max_error={max_error:g} cannot be met. The least error possible is {error:.3g}; "
                "allow that, or give more bits in overrides."
            )
    return best


def _away_from_the_ends(guess: int, failed: int, passed: int, sizes: list[int]) -> int:
    """The position nearest to `guess` at which a trial narrows the search by a useful amount."""
    if failed >= 0:
        guess = max(guess, sum(size <= sizes[failed] * (1 + _SIZE_TOLERANCE / 2) for size in sizes))
    highest = sum(size < sizes[passed] * (1 - _SIZE_TOLERANCE) for size in sizes) - 1
    return max(failed + 1, min(guess, highest))
