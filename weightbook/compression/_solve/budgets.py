"""Finds the model that a size or an error allows."""

import math
from typing import Any

from weightbook._base.terminal import readable_size
from weightbook.compression import _allocation
from weightbook.compression._job import Job, Result
from weightbook.compression._progress import Progress

_MAX_TRIALS = 8
# The search ends once a smaller model could save no more than this share.
_CLOSE_ENOUGH = 0.02


def check_size(target_bytes: int, smallest: int | None) -> None:
    if smallest is not None and target_bytes < smallest:
        raise ValueError(
            f"{target_bytes:,} bytes are too few. The smallest size possible is {smallest} bytes "
            f"({readable_size(smallest)})."
        )


def for_size(job: Job, target_bytes: int) -> Result:
    frontier = _allocation.Frontier(job.menus)
    check_size(target_bytes, job.fixed_bytes + frontier.sizes[0])
    return job.realise(frontier.within(target_bytes - job.fixed_bytes))


def for_error(
    job: Job, max_error: float, seen: list[Any], unseen: list[Any], progress: Progress
) -> Result:
    """Tries selections along the frontier, and keeps the smallest whose measured error passes."""
    frontier = _allocation.Frontier(job.menus)
    sizes, losses = [job.fixed_bytes + size for size in frontier.sizes], frontier.losses

    def trial(position: int) -> tuple[Result, float]:
        result = job.realise(frontier.at(position))
        error = max(job.errors(result, *filter(None, (seen, unseen))))
        progress.say(f"At {readable_size(sizes[position])} the error is {error:.3g}")
        return result, error

    failed, passed, best = -1, len(sizes) - 1, None
    ratio = 1.0  # Of the measured squared error to the estimated loss.
    for count in range(_MAX_TRIALS):
        if passed - failed < 2 or sizes[failed + 1] >= sizes[passed] * (1 - _CLOSE_ENOUGH):
            break
        margin = 1 if best else 1.1**count  # Grows until a trial passes.
        guess = sum(loss * ratio * margin > max_error**2 for loss in losses)
        if count >= _MAX_TRIALS // 2 and best is not None:
            guess = (failed + passed) // 2
        # Each trial must narrow the search by a step that matters.
        lowest = sum(size <= sizes[failed] * (1 + _CLOSE_ENOUGH / 2) for size in sizes)
        highest = sum(size < sizes[passed] * (1 - _CLOSE_ENOUGH) for size in sizes) - 1
        position = max(failed + 1, min(max(guess, lowest if failed >= 0 else 0), highest))
        result, error = trial(position)
        if error <= max_error:
            passed, best = position, result
        else:
            failed = position
        if losses[position] and math.isfinite(error):
            ratio = error**2 / losses[position]
    if best is None:
        best, error = trial(passed)
        if error > max_error:
            raise ValueError(
                f"max_error={max_error:g} cannot be met. The least error possible is {error:.3g}; "
                "allow that, or give more bits in overrides."
            )
    return best
