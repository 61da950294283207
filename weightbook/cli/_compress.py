"""`weightbook compress`."""

import contextvars
import glob
import math
import os
from collections.abc import Iterator, Sequence
from typing import Any

import keras

from weightbook import _model, clustering, compression, export
from weightbook._base import files, terminal
from weightbook.cli import _models, _output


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
    has_budget = any(goal is not None for goal in (target_size, max_error, plan))
    bits = None if has_budget else bits or 4
    # Flags that only plain clustering has keep --calibration for the int8 converter alone.
    only_plain = per_channel or preserve_sparsity or (bits or 0) > compression.MAX_BITS
    calibrates = output.calibration and not (only_plain and output.kind == "litert-int8")
    is_plain = not (has_budget or calibrates or save_plan)
    if only_plain and not is_plain:
        raise ValueError(
            "--per-channel, --preserve-sparsity and more than 8 --bits are for plain clustering. "
            "Leave them out with --calibration, --target-size, --max-error or a plan."
        )
    if preserve_sparsity and bits == 1:
        raise ValueError("--preserve-sparsity takes one cluster, so it needs --bits 2 or more.")
    if output.calibration is None and (max_error or outputs != "auto"):
        raise ValueError("--max-error and --outputs are about outputs, so they need --calibration.")
    if target_size and output.kind != "packed":
        raise ValueError(
            "--target-size is the size of a packed file. Write a .safetensors file, and convert "
            "that with `weightbook export`."
        )
    if output.codebook_dtype and (target_size or max_error):
        raise ValueError("--codebook-dtype would change the size and the error. Leave it out.")
    planned = None if plan is None else compression.Plan.load(plan)

    print(f"Opening {model}", flush=True)
    source = _models.load(model, imports)
    if clustering.wrappers(source):
        raise ValueError(f"{model} is already clustered. Use `weightbook export` to pack it.")
    if is_plain:
        options = {"cluster_per_channel": per_channel, "preserve_sparsity": preserve_sparsity}
        clustered = _cluster(
            source, bits, min_size=min_size, overrides=dict.fromkeys(skip), **options
        )
    else:
        clustered = compression.compress(
            source,
            bits=bits,
            target_bytes=target_size,
            max_error=max_error,
            plan=planned,
            calibration_data=output.calibration and _output.inputs(output.calibration, source),
            outputs=outputs,
            overrides=dict.fromkeys([*skip, *_smaller(source, min_size)]),
            in_place=True,
            verbose=True,
        )
    output.write(clustered)
    _write_extra_files(clustered, output.path, save_plan, html)


def _check_extra_files(paths: list[str | None], others: list[str | None], force: bool) -> None:
    taken = [os.path.realpath(path) for path in others if path]
    for path in filter(None, paths):
        if os.path.realpath(path) in taken:
            raise ValueError(f"{path} is given for two things. Give each its own name.")
        taken.append(os.path.realpath(path))
        _models.check_unused(path, force)


def _write_extra_files(model: keras.Model, path: str, plan: str | None, html: str | None) -> None:
    if plan is not None:
        compression.plan_of(model).save(plan)
        print(f"Wrote {plan}")
    if html is not None:
        summary = export.summary_of_model(model, os.path.basename(path), _models.size_of(path))
        files.write_bytes(html, export.render_page(summary).encode(errors="replace"))
        print(f"Wrote {html}")


def _smaller(model: keras.Model, min_size: int) -> list[str]:
    """Patterns for exactly the kernels that have fewer values than this."""
    kernels = (w for w in _model.weights(model) if not clustering.classify(w)[0])
    return [glob.escape(w.key) for w in kernels if math.prod(w.variable.shape) < min_size]


def _cluster(model: keras.Model, bits: Any, **options: Any) -> keras.Model:
    context = contextvars.copy_context()
    context.run(clustering.progress.set, _printed)
    return context.run(clustering.cluster_weights, model, 2**bits, in_place=True, **options)


def _printed(keys: list[str]) -> Iterator[str]:
    for i, key in enumerate(keys, 1):
        print(f"Clustering {i}/{len(keys)}: {terminal.printable(key)}", flush=True)
        yield key
