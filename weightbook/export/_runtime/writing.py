"""Writes a file whose weights may be integers, with floats wherever integers would ruin it."""

import dataclasses
import warnings
from collections.abc import Callable

from weightbook import _isolated
from weightbook.export._runtime import checking
from weightbook.export._runtime.checking import FLOAT_LIMIT, INTEGER_LIMIT, Checker, Outcome

FREE_CODEBOOK = "a free codebook, where compress(runtime=...) would give integers"
TOO_COARSE = "8 bits are too coarse for its inputs"


@dataclasses.dataclass
class Uses:
    """How a file computes with the model's grids.

    Attributes:
        rounding: The keys of those in a product, which rounds its inputs to 8 bits.
        slow: Those that become floats, and why.
    """

    rounding: set[str] = dataclasses.field(default_factory=set)
    slow: dict[str, str] = dataclasses.field(default_factory=dict)


def write_checked(
    write: Callable[[set[str]], Uses], checker: Checker, runner: type[_isolated.Runner], path: str
) -> tuple[Uses, Outcome]:
    """`write(keys)` makes the file at `path`, in which those weights multiply as floats."""

    def attempt(floats: set[str]) -> Outcome:
        write(floats)
        return checker.run(runner, path)

    uses = write(set())
    outcome = checker.run(runner, path)
    if outcome.passes(INTEGER_LIMIT if uses.rounding else FLOAT_LIMIT):
        return uses, outcome
    exact = attempt(uses.rounding) if uses.rounding else outcome
    if not exact.passes(FLOAT_LIMIT):
        raise checker.refusal(runner, path, exact)
    floats = checking.keep_in_floats(sorted(uses.rounding), attempt)
    warnings.warn(
        f"With integer products throughout, the file {outcome}. So these compute in floats, which "
        f"is slower: {', '.join(sorted(floats))}.",
        stacklevel=2,
    )
    return write(floats), checker.run(runner, path)
