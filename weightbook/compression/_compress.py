"""`compress`: checks its arguments, runs the steps in order, and wraps the result."""

import dataclasses
import math
import numbers
import os
from collections.abc import Mapping
from typing import Any

import keras

from weightbook import _model, _stacking, clustering, distribute, export
from weightbook._base import arguments, files, terminal
from weightbook._codebooks import Codebook
from weightbook.compression import _objective, _outputs, _selection
from weightbook.compression._measure import sizes
from weightbook.compression._objective import Objective
from weightbook.compression._plan import MAX_BITS, Choice, Plan
from weightbook.compression._running import HELD_OUT_EVERY, Runner
from weightbook.compression._solve import budgets
from weightbook.compression._solve.solver import Solution, Solver

# Entropy-coded integers have at most 8 bits, and most are far below the largest, so they cannot use
# more bits than about this. With more room, codebooks of fixed width are the more accurate.
_MAX_CODED_BITS = 6.5


def compress(
    model: keras.Model,
    *,
    bits: int | None = None,
    target_bytes: float | None = None,
    max_error: float | None = None,
    plan: Plan | files.Path | None = None,
    sparsity: float | tuple[int, int] | None = None,
    runtime: str | None = None,
    activations: str | None = None,
    entropy_coding: bool | None = None,
    calibration_data: Any = None,
    outputs: str = "auto",
    overrides: Mapping[str | type, Choice | Mapping[str, Any] | None] | None = None,
    batch_size: int | None = None,
    tuning_steps: int | None = None,
    min_size: int = 0,
    in_place: bool = False,
    verbose: bool = False,
    progress: bool = True,
) -> Any:
    """Clusters a trained model so that its outputs change little, with no labels and no training.

    Give one of `bits`, `target_bytes`, `max_error` and `plan`; or `sparsity`, with one of those or
    alone. The zeros of a model that is pruned already stay zero.

    >>> small = wb.compress(model, bits=4, calibration_data=x[:32], tuning_steps=0)
    >>> {key: codebook.bits for key, codebook in wb.clustering.codebooks(small).items()}
    {'hidden/kernel': 4, 'logits/kernel': 4}
    >>> wb.compare(model, small, x[32:]).error < 0.15
    True

    Args:
        model: A built model.
        bits: The width of every index, from 1 to 8. For `"litert"` and `"onnx"`, small weights that
            are slow or inaccurate with it get more, for up to a fifth more bytes.
        target_bytes: The most that the file from `save_packed` may take, or that of `runtime`.
        max_error: The most that the outputs may change, as `compare` measures it: 0.01 is 1% of
            their RMS. The result is the smallest model found that keeps to it.
        plan: A `Plan`, or the path of a saved one.
        sparsity: Also prune each kernel to this share of zeros, or to m zeros in each n inputs
            for `(m, n)`. With calibration data, the other values move to make up for them. Alone,
            it leaves those as floats.
        runtime: Where the model is to run fast. `"litert"` and `"onnx"` get integer grids of 2, 4
            or 8 bits, for `save_litert` and `save_onnx`. `"micro"` gets the lookup tables of
            `save_litert(encoding="micro")`. By default the codebooks are for the packed file, which
            is the most accurate for a size, and computes in floats.
        activations: With `runtime`, those that the file is to have, as in `save_litert`. For
            `"int8"` and `"int16"`, no weight gets blocks, which need float activations.
        entropy_coding: Whether to store the weights as entropy-coded integers. This is the most
            accurate for the size of the packed file, and any other export takes a byte for each
            value. By default it is on with `target_bytes`, unless there is a `runtime` or there
            is room for nearly 8 bits.
        calibration_data: Typical inputs, in any form that `predict` takes. A sample of 4,096
            is used. Without them, only the weights are.
        outputs: `"logits"` or `"probabilities"` keeps the distribution over the last axis close,
            and `"values"` the numbers themselves.
        overrides: For key patterns or layer types, as in `cluster_weights`: `{"bits": 8}`, with a
            `"granularity"` or a `"sparsity"` if you like, or None to leave those weights alone.
            `number_of_clusters`, as a power of two, and `cluster_per_channel` say the same.
        batch_size: Inputs to run at once. By default, from the size of the activations.
        tuning_steps: Steps of tuning centroids, scales and biases against the float model's
            outputs. By default, from the model's cost.
        min_size: Leave alone the weights that have fewer values than this.
        in_place: Compress `model` itself, and not a copy of it.
        verbose: Print every step, and the weights that did not get the whole method.
        progress: Show the slow steps with their time left, in a terminal or a notebook.

    Returns:
        A clustered model, to export or to compile and fine-tune.

    Raises:
        ValueError: For a bad argument, or a budget that cannot be met. `model` is then unchanged.
    """
    goals = {"bits": bits, "target_bytes": target_bytes, "max_error": max_error, "plan": plan}
    sparsity = _selection.parse_sparsity(sparsity)
    only_prunes = bool(sparsity) and all(goal is None for goal in goals.values())
    if not only_prunes:
        _check_goal(**goals)
    elif runtime or entropy_coding:
        raise ValueError("runtime and entropy_coding are for integers. Give bits or a size too.")
    _objective.check_kind(outputs)
    if tuning_steps is not None:
        tuning_steps = arguments.integer("tuning_steps", tuning_steps, 0)
    min_size = arguments.integer("min_size", min_size, 0)
    in_place = arguments.flag("in_place", in_place)
    show = True if verbose else None if arguments.flag("progress", progress) else False
    if max_error is not None and calibration_data is None:
        raise ValueError("max_error is measured on the outputs, so it needs calibration_data.")
    plan = _as_plan(plan)
    target = _target_of(runtime, plan, bits, activations)
    if entropy_coding is not None and arguments.flag("entropy_coding", entropy_coding) and target:
        raise ValueError(f"entropy_coding is for the packed file. Leave it out for {target.name}.")
    if outputs == "auto" and max_error is not None:
        outputs = "values"  # Which is what `max_error` measures.
    elif outputs == "auto" and plan is not None:
        outputs = plan.outputs

    _model.check_model(model)
    _model.check_before(model, _model.Stage.PRUNED if in_place else _model.Stage.CLUSTERED)
    if target_bytes is not None:
        export.check_no_table(model, "The file that target_bytes is for")
        if target:  # Its size is found by writing it.
            export.recipe_for(
                target, None, target.encoding, activations, calibration_data is not None
            )
    batches = []
    if calibration_data is not None:
        least = HELD_OUT_EVERY if max_error else 1
        batches = _model.calibration_batches(model, calibration_data, batch_size, least)

    def measure(solution: Solution) -> int:
        assert target
        if show:
            print(f"Measuring the file for {target.title}", flush=True)
        return export.runtime_bytes(source, solution.contents, target, activations, batches[:1])

    def solve() -> tuple[Solution, dict[str, Any]]:
        runner, objective = None, None
        if batches:
            runner = Runner(source, batches, holds_out=max_error is not None)
            first = _outputs.floats(runner.state.first_outputs, required=max_error is not None)
            objective = Objective.of(model, first, outputs)
        bounds = _sizes(source, selection, objective, target_bytes)
        solver = Solver(selection, bounds, runner, objective, tuning_steps, show)
        if target_bytes is not None and target:
            solution = budgets.for_measured_size(solver, int(target_bytes), measure)
        elif target_bytes is not None:
            solution = budgets.for_size(solver, int(target_bytes))
        elif max_error is not None:
            solution = budgets.for_error(solver, max_error, bool(show))
        elif selection.may_widen:
            solution = budgets.for_at_least_bits(solver, selection.bytes_for_speed)
        else:
            solution = budgets.for_bits(solver)
        record = solver.record(solution)
        if show and record["notes"]:
            print(terminal.format_table(record["notes"].items()), flush=True)
        return solution, record

    # The result's variables belong to the model's strategy. The work is done on one device.
    with distribute.scope_of(model.weights):
        if _model.wrappers(model):  # It is pruned, and the copy gets the zeros in its values.
            source = _model.strip(model)
        else:
            source = model if in_place else _model.copies([model], "model")[0]
        selection = _selection.select(
            source,
            bits,
            plan,
            overrides,
            min_size,
            target,
            activations in ("int8", "int16"),
            target_bytes,
            bool(entropy_coding),
            bool(batches),
            sparsity,
            only_prunes,
        )
        if entropy_coding is None and target_bytes is not None and target is None:
            selection = _coded_if_it_pays(source, selection, target_bytes)
        return _wrap(source, selection, *distribute.outside_scope(solve))


def _coded_if_it_pays(
    model: keras.Model, selection: _selection.Selection, target_bytes: float
) -> _selection.Selection:
    coded = dataclasses.replace(selection, entropy_coding=True)
    pays = sizes.Sizes(model, coded, None).mean_bits(target_bytes) < _MAX_CODED_BITS
    return coded if pays else selection


def _sizes(
    model: keras.Model,
    selection: _selection.Selection,
    objective: Objective | None,
    target_bytes: float | None,
) -> sizes.Sizes | sizes.RuntimeSizes:
    """The bytes of each choice. Where it can, it refuses `target_bytes` before the long work."""
    if selection.target:
        estimates = sizes.RuntimeSizes(selection, selection.target)
        if target_bytes is not None:
            budgets.check_lower_bound(int(target_bytes), estimates.smallest())
        return estimates
    bounds = sizes.Sizes(model, selection, objective.kind if objective else None)
    if target_bytes is not None:
        budgets.check_size(int(target_bytes), bounds.smallest())
    return bounds


def _wrap(
    model: keras.Model, selection: _selection.Selection, solution: Solution, record: dict[str, Any]
) -> Any:
    """Makes the clustered model. This is the only step that changes `model`."""
    settings: dict[str, Any] = selection.reasons | record["notes"]
    # The order numbers the variables in a file, so it must not be that of a set.
    with_zeros = [w.key for w in _model.weights(model) if w.key in selection.with_zeros]
    settings |= dict.fromkeys(with_zeros, _stacking.ZerosOnly())
    for weight, content in solution.contents.items():
        if isinstance(content, Codebook) and (choice := solution.allocation[weight.key].choice):
            settings[weight.key] = selection.settings(weight, content.spec, choice)
    clustered = clustering.wrap_with_settings(model, settings)
    for weight, content in solution.contents.items():
        _stacking.assign_weight(weight.variable, content)
    clustering.set_record(clustered, record)
    return clustered


def _check_goal(**goals: Any) -> None:
    given = {name: value for name, value in goals.items() if value is not None}
    if len(given) != 1:
        raise ValueError(
            f"Give one of {', '.join(goals)}, as in bits=4; got {' and '.join(given) or 'none'}."
        )
    ((name, value),) = given.items()
    if name == "bits":
        arguments.integer(name, value, 1, MAX_BITS)
    elif name != "plan":
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if not is_number or not 0 < value < math.inf:
            raise ValueError(f"{name} must be a number above 0; got {value!r}.")


def _target_of(
    runtime: Any, plan: Plan | None, bits: int | None, activations: Any
) -> export.Target | None:
    planned = export.target_named(None if plan is None else plan.runtime)
    if not (target := export.target_named(runtime) or planned):
        if activations is not None:
            raise ValueError("activations are those of a runtime's file. Give runtime too.")
        return None
    if planned and planned.has_grids != target.has_grids:
        raise ValueError(f"The plan is for {planned.name}, not {runtime}. Leave runtime out.")
    if activations is not None:
        arguments.one_of(f"For {target.title}, activations", activations, target.activations)
    if bits not in (None, *target.bits):
        *others, last = map(str, target.bits)
        raise ValueError(
            f"The kernels of {target.name} take {', '.join(others)} or {last} bits; got "
            f"bits={bits}. For a size in between, give target_bytes."
        )
    return target


def _as_plan(plan: Any) -> Plan | None:
    if plan is None or isinstance(plan, Plan):
        return plan
    if isinstance(plan, str | os.PathLike):
        return Plan.load(plan)
    if isinstance(plan, Mapping):
        return Plan(plan)
    raise ValueError(f"plan must be a Plan or the path of one; got {type(plan).__name__}.")
