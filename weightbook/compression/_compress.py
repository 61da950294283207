"""`compress`: runs the steps in order, and wraps the result."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook import _data, _model, _stacking, _wrappers
from weightbook._base import files, terminal
from weightbook._codebooks import Codebook
from weightbook.clustering._model_wrapper import wrap_with_settings
from weightbook.clustering._wrapper import set_compression_record
from weightbook.compression import _language, _outputs, _selection, _work_folder
from weightbook.compression._measure import sizes
from weightbook.compression._objective import Objective
from weightbook.compression._plan import Choice, Plan
from weightbook.compression._request import Request
from weightbook.compression._running import HELD_OUT_EVERY, Runner
from weightbook.compression._solve import budgets
from weightbook.compression._solve.solver import Solution, Solver
from weightbook.distribute._cluster.chief import outside_scope
from weightbook.distribute._cluster.variables import scope_of

# Entropy-coded integers have at most 8 bits, and most are far below the largest, so they cannot use
# more bits than about this. With more room, codebooks of fixed width are the more accurate.
_MAX_CODED_BITS = 6.5
# With this many values to compress, a job takes minutes, and its statistics gigabytes.
_LARGE_SIZE = 50_000_000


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
            is used. Without them, only the weights are. For a keras-hub `CausalLM`, give a text
            file's path or a list of texts, which are cut into full sequences.
        outputs: `"logits"` or `"probabilities"` keeps the distribution over the last axis close,
            and `"values"` the numbers themselves.
        overrides: For key patterns or layer types, as in `cluster_weights`: `{"bits": 8}`, with a
            `"granularity"` or a `"sparsity"` if you like, or None to leave those weights alone.
            `number_of_clusters`, as a power of two, and `cluster_per_channel` say the same.
            `{"preserve_sparsity": True}` keeps a weight's zeros, however few they are.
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
    request = Request(**locals())
    batches = []
    if calibration_data is not None:
        if text := _data.running_text(model, calibration_data, "calibration_data"):
            calibration_data = _language.sequences(model, text, max_error is not None)
        least = HELD_OUT_EVERY if max_error else 1
        batches = _data.calibration_batches(model, calibration_data, batch_size, least)

    # The result's variables belong to the model's strategy. The work is done on one device.
    with scope_of(model.weights):
        if _wrappers.wrappers(model):  # It is pruned, and the copy gets the zeros in its values.
            source = _wrappers.strip(model)
        else:
            source = model if in_place else _wrappers.copies([model], "model")[0]
        selection = _selection.select(source, request)
        if entropy_coding is None and target_bytes is not None and request.target is None:
            selection = _coded_if_it_pays(source, selection, target_bytes)
        return _wrap(source, selection, *outside_scope(_solve, source, selection, batches))


def _solve(
    model: keras.Model, selection: _selection.Selection, batches: list[Any]
) -> tuple[Solution, dict[str, Any]]:
    """The best solution for the goal, and the record of it."""
    request, runner, objective = selection.request, None, None
    if batches:
        runner = Runner(model, batches, holds_out=request.max_error is not None)
        first = _outputs.floats(runner.state.first_outputs, required=request.max_error is not None)
        objective = Objective.of(request.model, first, request.outputs)
    bounds = _sizes(model, selection, objective, request.target_bytes)
    with _work_folder_for(model, selection, batches, objective) as folder:
        if folder:
            doing = "Going on from" if folder.is_resumed else "To go on after a kill, it keeps"
            terminal.announcer(request.show, is_slow=True)(f"{doing} its work in {folder.path}")
        solver = Solver(selection, bounds, runner, objective, folder)
        solution = _for_goal(solver, selection, bounds, batches)
    record = solver.record(solution)
    if request.show and record["notes"]:
        print(terminal.format_table(record["notes"].items()), flush=True)
    return solution, record


def _work_folder_for(
    model: keras.Model,
    selection: _selection.Selection,
    batches: list[Any],
    objective: Objective | None,
) -> contextlib.AbstractContextManager[_work_folder.WorkFolder | None]:
    if not objective or sum(weight.size for weight in selection.eligible) < _LARGE_SIZE:
        return contextlib.nullcontext()
    weights = [part for w in _model.weights(model) for part in (w.key, w.values())]
    inputs = map(np.asarray, tf.nest.flatten(batches, expand_composites=True))
    # The size of the outputs stands for what else the layers do.
    outputs = objective.kind, *(f"{each:.4g}" for each in objective.mean_squares)
    return _work_folder.opened([*weights, *inputs, outputs])


def _for_goal(
    solver: Solver, selection: _selection.Selection, bounds: Any, batches: list[Any]
) -> Solution:
    request = selection.request
    is_language_model = _data.is_language_model(request.model)

    def measure(solution: Solution) -> int:
        assert request.target
        if request.show:
            print(f"Measuring the file for {request.target.title}", flush=True)
        return bounds.measure(solution.contents, batches[:1])

    if request.target_bytes is not None and request.target:
        return budgets.for_measured_size(
            solver, int(request.target_bytes), measure, is_language_model
        )
    if request.target_bytes is not None:
        return budgets.for_size(solver, int(request.target_bytes))
    if request.max_error is not None:
        return budgets.for_error(solver, request.max_error, bool(request.show))
    if selection.may_widen:
        return budgets.for_at_least_bits(solver, selection.bytes_for_speed, is_language_model)
    return budgets.for_bits(solver)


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
    if selection.request.target:
        estimates = sizes.RuntimeSizes(model, selection, selection.request.target)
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
    reasons = selection.reasons | record["notes"]
    settings: dict[str, Any] = {key: _stacking.Skipped(reason) for key, reason in reasons.items()}
    # The order numbers the variables in a file, so it must not be that of a set.
    with_zeros = [w.key for w in _model.weights(model) if w.key in selection.with_zeros]
    settings |= dict.fromkeys(with_zeros, _stacking.ZerosOnly())
    for weight, content in solution.contents.items():
        if isinstance(content, Codebook) and (choice := solution.allocation[weight.key].choice):
            settings[weight.key] = selection.settings(weight, content.spec, choice)
    clustered = wrap_with_settings(model, settings)
    for weight, content in solution.contents.items():
        _stacking.assign_weight(weight.variable, content)
    set_compression_record(clustered, record)
    return clustered
