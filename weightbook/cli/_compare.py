"""`weightbook compare`."""

import os
from collections.abc import Sequence
from typing import Any

import keras

from weightbook import _model, compression, export
from weightbook.cli import _data, _models


class NoInputs(ValueError):
    """No data was given, and none could be made up."""


def run(
    model: str,
    file: str,
    imports: Sequence[str],
    task: str | None,
    sequence_length: int | None,
    data: str | None,
    pixel_range: Sequence[float] | None,
    labels: str | None,
    outputs: str,
) -> None:
    if labels and not data:
        raise ValueError("--labels go with --data. Pass both.")
    if labels and data and os.path.isdir(data):
        raise ValueError("--labels go with a file of --data, as a folder's images have no order.")
    y = _data.labels(labels) if labels else None
    original = _models.load(model, imports, task, sequence_length)
    show(original, model, file, _data.Source(data, pixel_range) if data else None, y, outputs)


def show(
    original: keras.Model,
    name: str,
    file: str,
    data: _data.Source | None,
    y: Any,
    outputs: str,
    float_path: str | None = None,
) -> None:
    """Runs `file` beside the model that it was made from, and prints the comparison."""
    if data:
        batches = _model.evaluation_batches(original, data.inputs_for(original), y, None)
    elif made_up := export.made_up_inputs(original):
        batches = ((x, None, None) for x in made_up)
    else:
        raise NoInputs(f"{name} runs on no made-up inputs, so a comparison needs data.")
    comparison = compression.compare_batches(original, file, batches, None, outputs, float_path)
    print(f"\n{file} beside {name}, on {data.path if data else 'made-up inputs'}:\n{comparison}")
