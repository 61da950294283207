"""`weightbook compare`."""

from collections.abc import Iterator, Sequence
from typing import Any

import keras

from weightbook import _data, _isolated
from weightbook._base import terminal
from weightbook.cli import _images, _inputs, _labels, _models, _paths
from weightbook.compression._compare import compare, compare_batches
from weightbook.export._opening import made_up_inputs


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
    classes: str | None,
    outputs: str,
) -> None:
    if (labels or classes) and not data:
        raise ValueError("--labels and --classes go with --data. Pass that too.")
    if _paths.is_same(model, file):
        raise ValueError(
            f"{model} and {file} are one file. Give the float model, and then the file that was "
            "made from it."
        )
    original = _models.load(model, imports, task, sequence_length)
    _models.compile_as_stored(original, model, imports)
    if _isolated.Generator.of(file):
        if not data or labels or classes:
            raise ValueError("A generator is compared on text alone. Pass a .txt file as --data.")
        text, _ = _inputs.read(data, original, pixel_range)
        print(f"\n{file} beside {model}, on {data}:\n{compare(original, file, text)}")
        return
    x, y = None, None
    if data:
        x, table = _inputs.read(data, original, pixel_range)
        if isinstance(x, _images.ImageFolder):
            x.labels = _labels_of_images(original, x, data, labels, classes)
        elif labels:
            y = _labels.read(labels, _labels.Outputs.of(original, x, classes), table, None)
        elif classes:
            raise ValueError("--classes names the classes of --labels. Pass those too.")
    show(original, model, file, batches_of(original, model, x, y), data, outputs)


def batches_of(original: keras.Model, name: str, x: Any, y: Any = None) -> Iterator[_data.Batch]:
    """Of `x`, or of made-up inputs if that is None."""
    if x is not None:
        return _data.evaluation_batches(original, x, y, None)
    if made_up := made_up_inputs(original):
        return ((each, None, None) for each in made_up)
    raise NoInputs(f"{name} runs on no made-up inputs, so a comparison needs data.")


def show(
    original: keras.Model,
    name: str,
    file: str,
    batches: Iterator[_data.Batch],
    data: str | None,
    outputs: str,
    float_path: str | None = None,
) -> None:
    """Runs `file` beside the model that it was made from, and prints the comparison."""
    comparison = compare_batches(original, file, batches, None, outputs, float_path)
    print(f"\n{file} beside {name}, on {data or 'made-up inputs'}:\n{comparison}")


def _labels_of_images(
    model: keras.Model,
    images: _images.ImageFolder,
    folder: str,
    labels: str | None,
    classes: str | None,
) -> Any:
    """Subfolders that are not the model's classes are an error only if labels were asked for."""
    is_asked = labels or classes
    if not is_asked and all(len(name.parts) == 1 for name in images.names):
        return None
    outputs = _labels.Outputs.of(model, images, classes)
    if labels and not _paths.is_same(labels, folder):
        return _labels.read(labels, outputs, None, images.names)
    try:
        return _labels.of_subfolders(images.names, folder, outputs)
    except _labels.NoClasses as error:
        if is_asked:
            raise
        print(terminal.printable(f"No accuracy is measured. {error}"))
        return None
