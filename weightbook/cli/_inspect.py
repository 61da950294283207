"""`weightbook inspect`."""

import json
import os
from collections.abc import Sequence

from weightbook import embeddings, export
from weightbook._base import files, terminal
from weightbook.cli import _models, _tables


def run(model: str, imports: Sequence[str], as_json: bool, html: str | None, force: bool) -> None:
    if prefix := _tables.checkpoint_at(model):
        return _describe_checkpoint(prefix, as_json, html)
    tables = []
    if html is not None:
        _models.check_unused(html, force)
        if os.path.realpath(html) == os.path.realpath(model):
            raise ValueError(f"--html would replace the model, {model}. Give another name.")
    if _models.is_keras_file(model):
        loaded = _models.load(model, imports)
        summary = export.summary_of_model(loaded, os.path.basename(model), _models.size_of(model))
        tables = embeddings.tables_of_model(loaded)
    else:
        summary = export.summary_of_packed_file(model, _models.size_of(model))

    if html is not None:
        files.write_bytes(html, export.render_page(summary).encode(errors="replace"))
    if as_json:
        print(json.dumps(summary.as_json() | ({"tables": tables} if tables else {}), indent=2))
        return
    table = [[terminal.printable(cell) for cell in row] for row in summary.table()]
    first, *others = (max(map(len, column)) for column in zip(*table, strict=True))
    for key, *cells in table:
        aligned = (cell.rjust(width) for cell, width in zip(cells, others, strict=True))
        print("  ".join([key.ljust(first), *aligned]).rstrip())
    print(
        f"\nDense, the weights take {summary.dense_bytes:,} bytes: {summary.ratio:.1f} times as "
        f"much. The file has {summary.file_bytes:,}."
    )
    _tables.print_tables(tables)
    if html is not None:
        print(f"Wrote {html}")


def _describe_checkpoint(prefix: str, as_json: bool, html: str | None) -> None:
    tables = embeddings.tables_of_checkpoint(prefix)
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
