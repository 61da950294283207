"""`compress`."""

import math
import numbers
import os
from collections.abc import Mapping
from typing import Any

import keras

from weightbook import _model, clustering, distribute, export
from weightbook._base import arguments, files
from weightbook.compression import _allocation, _budgets, _objective, _scope
from weightbook.compression._job import Job, Result
from weightbook.compression._plan import Choice, Plan
from weightbook.compression._progress import Progress
from weightbook.compression._sizes import Sizes


def compress(
    model: keras.Model,
    *,
    bits: int | None = None,
    target_bytes: float | None = None,
    max_error: float | None = None,
    plan: Plan | files.Path | None = None,
    calibration_data: Any = None,
    outputs: str = "auto",
    overrides: Mapping[str | type, Choice | Mapping[str, Any] | None] | None = None,
    batch_size: int | None = None,
    tuning_steps: int | None = None,
    in_place: bool = False,
    verbose: bool = False,
) -> Any:
    """Clusters a trained model so that its outputs change little, with no labels and no training.

    Give one of `bits`, `target_bytes`, `max_error` and `plan`.

    Args:
        model: A built model.
        bits: The width of every index, from 1 to 8.
        target_bytes: The most that the file from `save_packed` may take.
        max_error: The most that the outputs may change, as `compare` measures it: 0.01 is 1% of
            their RMS. The result is the smallest model found that keeps to it.
        plan: A `Plan`, or the path of a saved one.
        calibration_data: Typical inputs, in any form that `predict` takes. The first 4,096 are
            used. Without them, only the weights are.
        outputs: `"logits"` or `"probabilities"` keeps the distribution over the last axis close,
            and `"values"` the numbers themselves.
        overrides: For key patterns or layer types, as in `cluster_weights`: `{"bits": 8}`, with a
            `"granularity"` if you like, or None to leave those weights alone.
        batch_size: Inputs to run at once. By default, from the size of the activations.
        tuning_steps: Steps of tuning centroids, scales and biases against the float model's
            outputs. By default, from the model's cost.
        in_place: Compress `model` itself, and not a copy of it.
        verbose: Print the progress.

    Returns:
        A clustered model, to export or to compile and fine-tune.

    Raises:
        ValueError: For a bad argument, or a budget that cannot be met. `model` is then unchanged.
    """
    _check_goal(bits=bits, target_bytes=target_bytes, max_error=max_error, plan=plan)
    _objective.check_kind(outputs)
    if tuning_steps is not None:
        tuning_steps = arguments.integer("tuning_steps", tuning_steps, 0)
    in_place, progress = arguments.flag("in_place", in_place), Progress(bool(verbose))
    if max_error is not None and calibration_data is None:
        raise ValueError("max_error is measured on the outputs, so it needs calibration_data.")
    plan = _as_plan(plan)
    if outputs == "auto":
        outputs = "values" if max_error is not None else "auto" if plan is None else plan.outputs

    _model.check_model(model)
    _model.check_unclustered(model)
    if target_bytes is not None:
        export.check_no_table(model, "The packed file that target_bytes is for")
    _scope.scope_of(model, bits, plan, overrides)  # For its errors, before any long work.
    batches, objective = [], None
    if calibration_data is not None:
        batches = _model.calibration_batches(model, calibration_data, batch_size)
        with _model.refusing(model, "calibration_data"):
            first = model(batches[0], training=False)
        objective = _objective.Objective.of(model, _objective.floats(first), outputs)
        del first

    def solve() -> tuple[Job, Result]:
        scope = _scope.scope_of(source, bits, plan, overrides)
        sizes = Sizes(source, scope, objective.kind if objective else None)
        if target_bytes is not None:
            _budgets.check_size(int(target_bytes), sizes.smallest())
        # The error on inputs that the codebooks were fitted to would flatter them.
        unseen = batches[3::4] if max_error is not None else []
        seen = [x for i, x in enumerate(batches) if i % 4 != 3] if unseen else batches
        job = Job(source, scope, sizes, seen, objective, tuning_steps, progress)
        if target_bytes is not None:
            return job, _budgets.for_size(job, int(target_bytes))
        if max_error is not None:
            return job, _budgets.for_error(job, max_error, seen, unseen, progress)
        values = sum(math.prod(weight.variable.shape) for weight in scope.candidates)
        return job, job.realise(_allocation.at_fair_price(job.menus, values))

    with distribute.scope_of(model.weights):
        source = model if in_place else clustering.copies([model], "model")[0]
        job, result = distribute.outside_scope(solve)
        return job.finish(result)


def _check_goal(**goals: Any) -> None:
    given = {name: value for name, value in goals.items() if value is not None}
    if len(given) != 1:
        raise ValueError(
            f"Give one of {', '.join(goals)}, as in bits=4; got {' and '.join(given) or 'none'}."
        )
    ((name, value),) = given.items()
    if name == "bits":
        arguments.integer(name, value, 1, 8)
    elif name != "plan":
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if not is_number or not 0 < value < math.inf:
            raise ValueError(f"{name} must be a number above 0; got {value!r}.")


def _as_plan(plan: Any) -> Plan | None:
    if plan is None or isinstance(plan, Plan):
        return plan
    if isinstance(plan, str | os.PathLike):
        return Plan.load(plan)
    if isinstance(plan, Mapping):
        return Plan(plan)
    raise ValueError(f"plan must be a Plan or the path of one; got {type(plan).__name__}.")
