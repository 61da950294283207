"""Judges a file, and keeps floats in the layers at which integers ruin its result."""

import dataclasses
import re
import warnings
from collections.abc import Callable, Sequence

from weightbook._isolated import Runner
from weightbook.export._runtime.checking import FLOAT_LIMIT, Checker, Outcome
from weightbook.export._runtime.job import Job
from weightbook.export._runtime.report import listed

# Rounding every activation to 8 bits costs a few percent. In some models it costs more, as each
# layer adds a little. That is still ordinary noise, unless the result is ruined, or unless floats
# in so few layers make it good.
GOOD, RUINED, _FEW_LAYERS = 0.1, 0.25, 2


def settle(
    job: Job, checker: Checker, runner: type[Runner], announce: Callable[[str], None]
) -> tuple[Job, Outcome]:
    """`job` has written its file. Returns the job that has written a file that passes."""
    outcome, name = checker.run(runner, job.path), checker.exported.model.name
    # A slow runner gets so few inputs that they show only what is ruined.
    good = max(RUINED if runner.MAX_CHECKED_BATCHES else GOOD, checker.noise)
    in_floats = good if checker.exported.rounds_activations else FLOAT_LIMIT
    if outcome.level <= (good if job.static or job.dynamic else in_floats):
        return job, outcome
    if not (job.static or job.dynamic):
        raise _refusal(job, checker, runner, outcome)
    is_ruined = outcome.level > max(RUINED, good)
    if not is_ruined and (job.recipe.integer_ports or job.target.has_fixed_sizes):
        return job, outcome  # Floats cost too much there.

    def attempt(changed: Job) -> Outcome:
        changed.write()
        return checker.run(runner, job.path)

    announce(f"The file {outcome}. Looking for the layers at fault")
    free = dataclasses.replace(job, recipe=dataclasses.replace(job.recipe, integer_ports=False))
    exact = free.without(_places(job))
    if (without_integers := attempt(exact)).level > in_floats:
        raise _refusal(exact, checker, runner, without_integers)
    most = None if is_ruined else _FEW_LAYERS
    found = _with_fewest_floats(free, job.static, lambda each: attempt(each).level <= good, most)
    places = found.float_layers if found else []
    if job.recipe.integer_ports:
        raise ValueError(
            f"With integers throughout, the file for {name} {outcome}, because of "
            f"{listed(places) or 'its inputs or outputs'}. Nothing was written. To keep floats "
            "there, leave out int8_io."
        )
    if found:
        warnings.warn(
            f"With integers throughout, the file {outcome}. So these compute in floats, which is "
            f"slower: {', '.join(places)}.",
            stacklevel=2,
        )
    job = (found or job).without()
    return job, attempt(job)


def at_fault(
    places: Sequence[str], passes: Callable[[set[str]], bool], most: int | None = None
) -> set[str] | None:
    """A few of these places, which must do without integers for the file to pass.

    `passes(some)` checks the file that has none in those. It is known to pass with all of them, and
    to fail with none. Halves get their integers back, and only one that fails is divided further.
    The result is None as soon as more than `most` are found.
    """
    without, found = set(places), 0
    groups = _halves(places) if len(places) > 1 else []
    while groups:
        group = groups.pop()
        if passes(without - set(group)):
            without -= set(group)
        elif len(group) > 1:
            groups += _halves(group)
        elif most is not None and (found := found + 1) > most:
            return None
    return without


def _with_fewest_floats(
    job: Job, static: set[str], passes: Callable[[Job], bool], most: int | None
) -> Job | None:
    """First it finds the products that need float inputs, and then the other layers of `static`."""
    places = _places(job)
    floats: set[str] | None = set()
    if not passes(dynamic := job.without(not_static=places)):
        suspects = [place for place in places if place in dynamic.dynamic]
        floats = at_fault(suspects, lambda some: passes(dynamic.without(some)), most)
    if floats is None:
        return None
    job = job.without(floats)
    if not static or (floats and passes(job)):
        return job
    suspects = [place for place in places if place in static - floats]
    others = at_fault(suspects, lambda some: passes(job.without(not_static=some)), most)
    return None if others is None else job.without(not_static=others)


def _places(job: Job) -> list[str]:
    """The empty one is that of the ops that a converter has added."""
    return ["", *job.program.places.names]


def _refusal(job: Job, checker: Checker, runner: type[Runner], outcome: Outcome) -> ValueError:
    """The error for a file that computes in floats, and is wrong nonetheless."""
    cause = f"In {runner.NAME}, the file for {checker.exported.model.name} {outcome}"
    if outcome.failure:
        ops = (op for op in re.findall(r"\w+", outcome.failure) if op in job.places_of_ops)
        tagged = job.program.places.of_converted(outcome.failure) or ""
        places = job.places_of_ops.get(next(ops, ""), [tagged])
        named = listed(list(dict.fromkeys(filter(None, places))))
        return ValueError(
            f"{cause}{f' (in {named})' if named else ''}. Nothing was written. Leave that layer "
            "out of the model and do its work in your program, or build it from other ops."
        )
    if op := checker.first_wrong_op(job.target.exposing_runner, job.write_exposed(), outcome):
        cause += f", from {op} on"
    return ValueError(
        f"{cause}. Nothing was written. Build that part from other ops, try an input_signature "
        "with fixed sizes, or pass check=False to get the file as it is."
    )


def _halves(group: Sequence[str]) -> list[Sequence[str]]:
    return [group[len(group) // 2 :], group[: len(group) // 2]]
