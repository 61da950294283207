"""`weightbook compare`."""

from collections.abc import Sequence

from weightbook import _model, compression, export
from weightbook.cli import _arrays, _models


class NoInputs(ValueError):
    """No data was given, and none could be made up."""


def run(
    model: str,
    file: str,
    imports: Sequence[str],
    data: str | None,
    labels: str | None,
    outputs: str,
) -> None:
    if labels and not data:
        raise ValueError("--labels go with --data. Pass both.")
    arrays = _arrays.read(labels) if labels else {}
    y = next(iter(arrays.values())) if len(arrays) == 1 else arrays or None
    original = _models.load(model, imports)
    if data:
        batches = _model.evaluation_batches(original, _arrays.inputs_for(original, data), y, None)
    elif made_up := export.made_up_inputs(original):
        batches = ((x, None, None) for x in made_up)
    else:
        raise NoInputs(f"{model} runs on no made-up inputs, so a comparison needs data.")
    comparison = compression.compare_batches(original, file, batches, None, outputs)
    print(f"\n{file} beside {model}, on {data or 'made-up inputs'}:\n{comparison}")
