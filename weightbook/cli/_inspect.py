"""`weightbook inspect`.

A packed file is described without TensorFlow, so what needs it is imported inside the functions.
"""

import json
import os
from collections.abc import Sequence
from typing import Any

from weightbook import _report
from weightbook._base import files, terminal
from weightbook.cli import _models, _paths, _presets, _tables


def run(model: str, imports: Sequence[str], as_json: bool, html: str | None, force: bool) -> None:
    is_model = _presets.is_preset(model) or _models.is_keras_file(model)
    if not is_model and (prefix := _tables.checkpoint_at(model)):
        return _describe_checkpoint(prefix, as_json, html)
    _paths.check_outputs([html], model, imports, force)
    runs_in: dict[str, Any] = {}
    if is_model:
        summary, tables = _describe_keras_file(model, imports)
    elif model.lower().endswith((".tflite", ".onnx")):
        (summary, runs_in), tables = _describe_runtime_file(model), []
    else:
        summary, tables = _report.summary_of_packed_file(model), []

    if html is not None:
        files.write_bytes(html, _report.render_page(summary).encode(errors="replace"))
    if as_json:
        others = runs_in | ({"tables": tables} if tables else {})
        print(json.dumps(summary.as_json() | others, indent=2))
        return
    header, *rows = summary.table()
    print(terminal.format_table(rows, header, right=range(1, len(header))))
    print(
        f"\nDense, the weights take {summary.dense_bytes:,} bytes: {summary.ratio:.1f} times as "
        f"much. The file has {summary.file_bytes:,}."
    )
    if runs_in:
        version = runs_in["oldest_version"]
        print(f"It runs in {runs_in['runtime']}{f' {version} and later' if version else ''}.")
    _tables.print_tables(tables)
    if html is not None:
        print(f"Wrote {html}")


def _describe_runtime_file(path: str) -> tuple[_report.Summary, dict[str, Any]]:
    """The summary of its matrices, and where it runs."""

    from weightbook.export._targets import target_of_file

    with files.readable(path) as local:
        if not (target := target_of_file(local)):
            raise ValueError(
                f"{path} is no LiteRT or ONNX file, or it is damaged. Export it again."
            )
        try:
            rows, version = target.describe(local)
        except Exception as error:  # Neither format has checksums, so damage shows in many ways.
            raise ValueError(f"{path} is damaged ({str(error)[:200]}). Export it again.") from error
    summary = _report.Summary(os.path.basename(path), files.size_of(path), rows)
    return summary, {"runtime": target.title, "oldest_version": version}


def _describe_keras_file(path: str, imports: Sequence[str]) -> tuple[_report.Summary, list[Any]]:
    """The summary of the weights, and that of each dynamic table."""

    from weightbook.embeddings._storage.summary import tables_of_model
    from weightbook.export._packed.sizes import dense_bytes
    from weightbook.export._reading import summary_of_model

    model = _models.load(path, imports)
    size = dense_bytes(model) if _presets.is_preset(path) else files.size_of(path)
    summary = summary_of_model(model, os.path.basename(path), size)
    return summary, tables_of_model(model)


def _describe_checkpoint(prefix: str, as_json: bool, html: str | None) -> None:

    from weightbook.embeddings._storage.summary import tables_of_checkpoint

    tables = tables_of_checkpoint(prefix)
    if html is not None or not tables:
        raise ValueError(
            f"Of a checkpoint or a SavedModel, such as {prefix}, inspect only lists the dynamic "
            f"tables, and this has {len(tables)}. For the weights or a page, give a .keras or "
            "packed file."
        )
    if as_json:
        print(json.dumps({"tables": tables}, indent=2))
    else:
        _tables.print_tables(tables)
