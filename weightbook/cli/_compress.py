"""`weightbook compress`.

With calibration data, a budget or a plan, it runs `compress`. Otherwise it runs `cluster_weights`,
which has options of its own. The flags that write extra files never change which of them runs.
"""

import contextvars
import os
from collections.abc import Sequence
from typing import Any

import keras

from weightbook import _model, _report, clustering, compression, export
from weightbook._base import files, terminal
from weightbook.cli import _models, _output

_DEFAULT_BITS = 4


def run(
    model: str,
    imports: Sequence[str],
    bits: int | None,
    target_size: int | None,
    max_error: float | None,
    plan: str | None,
    per_channel: bool,
    preserve_sparsity: bool,
    min_size: int,
    skip: Sequence[str],
    outputs: str,
    save_plan: str | None,
    html: str | None,
    **output_options: Any,
) -> None:
    output = _output.Output(**output_options)
    _check_extra_files([save_plan, html], [model, output.path, output.calibration], output.force)
    has_goal = any(goal is not None for goal in (target_size, max_error, plan))
    width = bits or _DEFAULT_BITS
    cannot_be_planned = preserve_sparsity or width > compression.MAX_BITS
    needs_plain = per_channel or cannot_be_planned
    # Beside a flag of plain clustering, --calibration can still be for LiteRT's int8 converter.
    calibrates = output.calibration and not (needs_plain and output.kind == "litert-int8")
    is_plain = not (has_goal or calibrates)
    if needs_plain and not is_plain:
        raise ValueError(
            "--per-channel, --preserve-sparsity and more than 8 --bits are for plain clustering. "
            "Leave them out with --calibration, --target-size, --max-error or --plan."
        )
    if save_plan and cannot_be_planned:
        raise ValueError(
            "A plan cannot hold --preserve-sparsity or more than 8 --bits, which are for plain "
            "clustering. Leave out --save-plan."
        )
    if preserve_sparsity and bits == 1:
        raise ValueError("--preserve-sparsity takes one cluster, so it needs --bits 2 or more.")
    _check_goal(output, target_size, max_error, outputs)
    loaded_plan = None if plan is None else compression.Plan.load(plan)

    print(f"Opening {model}", flush=True)
    source = _models.load(model, imports)
    if _model.wrappers(source):
        raise ValueError(f"{model} is already clustered. Use `weightbook export` to pack it.")
    if is_plain:
        clustered = _cluster_with_progress(
            source,
            number_of_clusters=2**width,
            cluster_per_channel=per_channel,
            preserve_sparsity=preserve_sparsity,
            overrides=dict.fromkeys(skip),
            min_size=min_size,
            in_place=True,
        )
    else:
        clustered = compression.compress(
            source,
            bits=None if has_goal else width,
            target_bytes=target_size,
            max_error=max_error,
            plan=loaded_plan,
            calibration_data=output.calibration_data(source),
            outputs=outputs,
            overrides=dict.fromkeys(skip),
            min_size=max(min_size, 0),
            in_place=True,
            verbose=True,
        )
    output.write(clustered)
    if save_plan is not None:
        (_plain_plan if is_plain else compression.plan_of)(clustered).save(save_plan)
        print(f"Wrote {save_plan}")
    if html is not None:
        _write_page(clustered, output.path, html)


def _check_goal(
    output: _output.Output, target_size: int | None, max_error: float | None, outputs: str
) -> None:
    if output.calibration is None and (max_error or outputs != "auto"):
        raise ValueError("--max-error and --outputs are about outputs, so they need --calibration.")
    if target_size and output.kind != "packed":
        raise ValueError(
            "--target-size is the size of a packed file. Write a .safetensors file, and convert "
            "that with `weightbook export`."
        )
    if output.codebook_dtype and (target_size or max_error):
        raise ValueError("--codebook-dtype would change the size and the error. Leave it out.")


def _check_extra_files(paths: list[str | None], others: list[str | None], force: bool) -> None:
    """Makes sure that none of `paths` would replace another file, even with --force."""
    taken = [os.path.realpath(path) for path in others if path]
    for path in filter(None, paths):
        if os.path.realpath(path) in taken:
            raise ValueError(f"{path} is given for two things. Give each its own name.")
        taken.append(os.path.realpath(path))
        _models.check_unused(path, force)


def _cluster_with_progress(model: keras.Model, **options: Any) -> keras.Model:
    context = contextvars.copy_context()
    context.run(clustering.progress.set, lambda keys: terminal.track("Clustering", keys, str))
    return context.run(clustering.cluster_weights, model, **options)


def _plain_plan(model: keras.Model) -> compression.Plan:
    """The bits and granularity that `cluster_weights` gave each weight."""
    return compression.Plan(
        {
            key: compression.Choice(codebook.bits, "channel" if codebook.axis else "tensor")
            for key, codebook in clustering.codebooks(model).items()
        }
    )


def _write_page(model: keras.Model, model_path: str, path: str) -> None:
    name, size = os.path.basename(model_path), _models.size_of(model_path)
    page = _report.render_page(export.summary_of_model(model, name, size))
    files.write_bytes(path, page.encode(errors="replace"))
    print(f"Wrote {path}")
