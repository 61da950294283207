"""`weightbook compress`."""

import contextlib
import dataclasses
import itertools
import os
import shlex
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import keras

from weightbook import _report, _transforms, _wrappers, compression, export
from weightbook._base import files, presets, terminal
from weightbook.cli import _compare, _models, _output
from weightbook.compression._plan import MAX_BITS
from weightbook.export._generator.saving import Generation
from weightbook.export._reading import summary_of_model
from weightbook.export._runtime_files import float_file

_DEFAULT_BITS = 4


@terminal.signs_of_life()
def run(
    model: str,
    imports: Sequence[str],
    task: str | None,
    sequence_length: int | None,
    bits: int | None,
    target_size: int | None,
    max_error: float | None,
    plan: str | None,
    per_channel: bool,
    flops: float | None,
    sparsity: float | tuple[int, int] | None,
    preserve_sparsity: bool,
    min_size: int,
    skip: Sequence[str],
    fixed_width: bool,
    no_tuning: bool,
    outputs: str,
    save_plan: str | None,
    html: str | None,
    **output_options: Any,
) -> None:
    output = _output.Output(**output_options)
    if output.generator:
        preset = output.preset or (model if presets.has_files(model) else None)
        output = dataclasses.replace(output, runtime=output.generator.target.name, preset=preset)
    output.check_calibration()
    # A plan that is followed may be saved again under its own name.
    output.check_paths(model, [*imports, None if plan == save_plan else plan], [save_plan, html])
    has_goal = any(goal is not None for goal in (target_size, max_error, plan))
    bits = None if has_goal else bits or _DEFAULT_BITS
    if bits and bits > MAX_BITS:
        raise ValueError(f"--bits goes up to {MAX_BITS}. For more, use cluster_weights in Python.")
    if per_channel and has_goal:
        raise ValueError("--per-channel goes with --bits. A size or an error chooses by itself.")
    for_all: dict[str, Any] = {"bits": bits, "granularity": "channel"} if per_channel else {}
    if preserve_sparsity:
        for_all["preserve_sparsity"] = True
    overrides: dict[Any, Any] = ({"*": for_all} if for_all else {}) | dict.fromkeys(skip)
    _check_goal(output, target_size, max_error, outputs)
    if flops is not None:
        _check_flops(output, flops, max_error)
    loaded_plan = None if plan is None else compression.Plan.load(plan)
    if loaded_plan and not output.runtime:
        output = dataclasses.replace(output, runtime=loaded_plan.runtime)

    print(f"Opening {model}", flush=True)
    source = _models.load(model, imports, task, sequence_length)
    if stage := max(map(_wrappers.stage_of, _wrappers.wrappers(source)), default=None):
        if stage is not _transforms.Stage.PRUNED:
            raise ValueError(f"{model} is already {stage}. Use `weightbook export` to pack it.")
        source = _wrappers.strip(source)
    if output.calibration:
        _models.compile_as_stored(source, model, imports)
    data = output.calibration_data(source)
    activations = output.activations or ("int8" if output.is_static else None)
    with _trying_runtime(source, output, data) as in_floats:
        steps = 0 if no_tuning else None
        if flops is not None:
            loss = getattr(source, "loss", None)
            source = compression.prune_channels(
                source,
                flops=flops,
                calibration_data=data,
                outputs=outputs,
                tuning_steps=steps,
                verbose=True,
            )
            if loss:  # It says whether the outputs are logits.
                source.compile(loss=loss)
        clustered = compression.compress(
            source,
            bits=bits,
            target_bytes=target_size,
            max_error=max_error,
            plan=loaded_plan,
            sparsity=sparsity,
            runtime=output.runtime,
            activations=activations if output.runtime else None,
            entropy_coding=False if fixed_width or output.kind != "packed" else None,
            calibration_data=data,
            outputs=outputs,
            overrides=overrides,
            tuning_steps=steps,
            min_size=max(min_size, 0),
            in_place=True,
            verbose=True,
        )
        with _keeping(clustered, output):
            output.write(clustered, data)
        if save_plan is not None:
            compression.plan_of(clustered).save(save_plan)
            print(f"Wrote {save_plan}")
        if html is not None:
            _write_page(clustered, output.path, html)
        if output.generator:
            print(f"Try it: weightbook generate {shlex.quote(output.path)} 'Once upon a time'")
        elif output.check and (output.target or output.calibration):
            try:
                original = _models.load(model, imports, task, sequence_length)
                _models.compile_as_stored(original, model, imports)
                batches = _compare.batches_of(original, model, data)
                _compare.show(
                    original, model, output.path, batches, output.calibration, outputs, in_floats
                )
            except _compare.NoInputs as error:  # The file is written, so this is no failure.
                print(error)


def _trying_runtime(
    model: keras.Model, output: _output.Output, data: Any
) -> contextlib.AbstractContextManager[str | None]:
    """Writes the model in floats, to find what the runtime lacks before the long work starts."""
    if output.generator:  # Its attention and its tokenizer are what could fail.
        Generation(output.generator, model, output.max_length, output.preset)
    if not output.target:
        return contextlib.nullcontext()
    print(f"Trying the float model in {output.target.title}", flush=True)
    return float_file(model, output.target, data=data, check=output.check)


@contextlib.contextmanager
def _keeping(model: keras.Model, output: _output.Output) -> Iterator[None]:
    """If writing the output fails, the model goes into a packed file: beside it, if that works."""
    try:
        yield
    except Exception as error:
        stem = os.path.splitext(output.path)[0]
        for start in stem, os.path.join(tempfile.gettempdir(), os.path.basename(stem)):
            names = (f"{start}.kept{n or ''}.safetensors" for n in itertools.count())
            path = next(name for name in names if not files.exists(name))
            with contextlib.suppress(OSError, ValueError):
                export.save_packed(model, path)
                break
        else:
            raise error
        kept = f"The compressed model is kept: go on with `weightbook export {shlex.quote(path)}`."
        if not isinstance(error, OSError | ValueError):
            print(kept)
            raise
        raise ValueError(f"{error} {kept}") from error


def _check_goal(
    output: _output.Output, target_size: int | None, max_error: float | None, outputs: str
) -> None:
    if output.calibration is None and (max_error or outputs != "auto"):
        raise ValueError("--max-error and --outputs are about outputs, so they need --calibration.")
    if target_size and output.kind != output.format_of_runtime and not output.generator:
        raise ValueError(
            "--target-size is the size of a packed file, or with --runtime of that runtime's. "
            "Write that file, and convert it with `weightbook export` if you need another."
        )
    if output.codebook_dtype and (target_size or max_error):
        raise ValueError("--codebook-dtype would change the size and the error. Leave it out.")


def _check_flops(output: _output.Output, flops: float, max_error: float | None) -> None:
    if not 0 < flops <= 1:
        raise ValueError(
            f"--flops is the share of the multiplications to keep, as 0.5; got {flops:g}."
        )
    if output.calibration is None:
        raise ValueError("--flops chooses channels by the outputs, so it needs --calibration.")
    if max_error:
        raise ValueError("--max-error would not count what --flops loses. Give --bits or a size.")


def _write_page(model: keras.Model, model_path: str, path: str) -> None:
    name, size = os.path.basename(model_path), files.size_of(model_path)
    page = _report.render_page(summary_of_model(model, name, size))
    files.write_bytes(path, page.encode(errors="replace"))
    print(f"Wrote {path}")
