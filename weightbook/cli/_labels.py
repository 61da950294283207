"""Reads the labels that `compare` takes, and puts each beside its input."""

import collections
import dataclasses
import pathlib
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from weightbook import _data
from weightbook._base import numerals, terminal, text_files
from weightbook.cli import _csv, _inputs

# Titles of columns, in lower case and with letters only. pandas's index has none.
_LABEL = re.compile(r"(true)?(label|class|target|category|y)(s|id|idx|index|name|true)?")
_ID = re.compile(r"|unnamed|row|key|idx|index|(file|image|img)?(name|path)?")
_ID_SUFFIX = re.compile(r"(.*[^A-Za-z])?(?i:id)|.*[a-z](Id|ID)")
_BITS = "0", "1", "0.0", "1.0", "False", "True", "FALSE", "TRUE"
_PASS_CLASSES = "Pass --classes, a file with a name on each line, in the model's order."


class NoClasses(ValueError):
    """A folder's subfolders are not known to be the model's classes."""


@dataclasses.dataclass(frozen=True)
class Outputs:
    """What labels have to fit.

    Attributes:
        names: Those of the model's outputs, if it has several.
        classes: How many its one output tells apart, or None if it does not look like a classifier.
        class_names: Their names in the model's order, if the user gave them.
    """

    names: list[str]
    classes: int | None
    class_names: list[str] | None

    @classmethod
    def of(cls, model: keras.Model, inputs: Any, classes_path: str | None) -> "Outputs":
        x, _, _ = next(_data.evaluation_batches(model, inputs, None, None))
        outputs = _data.State(model, x, "data").first_outputs
        first, *others = keras.tree.flatten(outputs)
        names = outputs if isinstance(outputs, dict) else getattr(model, "output_names", ())
        classes = None if others else _count_classes(model, first)
        given = text_files.lines(classes_path) if classes_path else None
        if given and (len(set(given)) != len(given) or classes not in (None, len(given))):
            raise ValueError(
                f"{classes_path} must name each of the model's {classes} classes once; it has "
                f"{len(given)} lines with {len(set(given))} names."
            )
        return cls(list(names) if others else [], classes, given)

    def numbers_of(self, names: Sequence[str], where: str) -> np.ndarray:
        if not self.class_names:
            raise NoClasses(
                f"The labels in {where} are names, such as {names[0][:40]!r}, and a model does not "
                f"know those of its classes. {_PASS_CLASSES}"
            )
        places = {_composed(name): i for i, name in enumerate(self.class_names)}
        if unknown := [name for name in names if _composed(name) not in places]:
            raise ValueError(f"{where} has the class {unknown[0][:40]!r}. Add it to --classes.")
        return np.array([places[_composed(name)] for name in names])


def of_subfolders(images: Sequence[pathlib.Path], folder: str, outputs: Outputs) -> np.ndarray:
    """Each image's class, which is its subfolder. Keras orders those by their names."""
    if loose := [image for image in images if len(image.parts) == 1]:
        raise NoClasses(f"{loose[0]} is in no subfolder of {folder}. Move it to that of its class.")
    names = [image.parts[0] for image in images]
    if outputs.class_names:
        return outputs.numbers_of(names, folder)
    order = sorted(set(names))
    are_numbers = all(name.isdecimal() for name in order)
    if len(order) != outputs.classes:
        if not (are_numbers and max(map(int, order)) < (outputs.classes or 0)):
            raise NoClasses(
                f"{folder} has {len(order)} subfolders, and the model has "
                f"{outputs.classes or 'no'} classes. {_PASS_CLASSES}"
            )
        return np.array(list(map(int, names)))
    if are_numbers and order != sorted(order, key=int):
        raise NoClasses(
            f"Keras would put the subfolders of {folder} in the order {', '.join(order[:4])}, ..., "
            f"and not by their numbers. {_PASS_CLASSES}"
        )
    listed = ", ".join(order[:8]) + ", ..." * (len(order) > 8)
    print(terminal.printable(f"The classes are the subfolders, in the order {listed}"))
    return dataclasses.replace(outputs, class_names=order).numbers_of(names, folder)


def read(path: str, outputs: Outputs, table: Any, images: Sequence[pathlib.Path] | None) -> Any:
    """One array, or several by name. The inputs may be from a `table`, or be `images`."""
    if path.lower().endswith(_csv.SUFFIXES):
        return _of_table(path, outputs, table, images)
    if images:
        raise _no_file_names(path)
    arrays = _inputs.arrays(path)
    keys = [list(arrays)[i] for i in _label_columns(list(arrays), outputs)]
    found = {
        key: outputs.numbers_of(list(array.astype(str).ravel()), path)
        if (array := arrays[key]).dtype.kind in "SU"
        else array
        for key in keys
    }
    if not found:
        raise ValueError(f"{path} has no labels. Write them with numpy.save.")
    are_unnamed = keys == [f"arr_{i}" for i in range(len(keys))]
    return found[keys[0]] if len(keys) == 1 else tuple(found.values()) if are_unnamed else found


def _of_table(path: str, outputs: Outputs, table: Any, images: Any) -> Any:
    frame = _csv.read(path, lambda cells: "label" in map(str.lower, cells))
    titles = list(frame.columns)
    chosen = [i for i, title in enumerate(titles) if title]
    # The titles of one-hot vectors are their classes, which may look like any other title.
    is_one_hot = len(chosen) == outputs.classes and frame.iloc[:, chosen].isin(_BITS).all(axis=None)
    chosen = chosen if is_one_hot else _label_columns(titles, outputs)
    names = set(outputs.class_names or ())
    chosen = [i for i in chosen if names >= set(frame.iloc[:, i]) and not is_one_hot] or chosen
    if len(chosen) > 1 and _counts_rows(list(frame.iloc[:, chosen[0]])):
        chosen = chosen[1:]
    if not chosen:
        raise ValueError(f"{path} has only ids. Add a column with the title `label`.")
    others = frame.iloc[:, [i for i in range(len(titles)) if i not in chosen]]
    rows = _rows_of_images(others, images, path) if images else _rows(others, table, path)
    labels = frame.iloc[rows, chosen]
    cells = list(labels.iloc[:, 0])
    if len(chosen) == 1 and _are_names(cells, outputs):
        return outputs.numbers_of(cells, path)
    columns = _data.as_numbers(labels, path)
    if outputs.names and set(labels.columns) == set(outputs.names):
        return dict(zip(labels.columns, columns, strict=True))
    return columns[0] if len(columns) == 1 else np.stack(columns, 1)


def _label_columns(titles: list[str], outputs: Outputs) -> list[int]:
    """Those that are named for the outputs, or the one titled like `label`, or all but ids."""
    if outputs.names and set(outputs.names) <= set(titles):
        return [titles.index(name) for name in outputs.names]
    named = [i for i, title in enumerate(titles) if _LABEL.fullmatch(_letters(title))]
    others = [i for i, title in enumerate(titles) if not _is_id(title) or len(titles) == 1]
    # Beside x and z, a column y is a part of the label.
    is_coordinate = len(named) == 1 and _letters(titles[named[0]]) == "y" and "x" in titles
    return named if len(named) == 1 and not is_coordinate and not outputs.names else others


def _rows(others: Any, table: Any, path: str) -> list[int]:
    """The row of each input's label. `others` are the columns beside the labels."""
    rows = list(range(len(others)))
    ids = {title.casefold(): list(column) for title, column in others.items() if _is_id(title)}
    given = {} if table is None else {str(title).casefold(): c for title, c in table.items()}
    for title in sorted(ids.keys() & given.keys(), reverse=True):  # The one without a title last.
        if (wanted := list(given[title])) == ids[title]:
            return rows
        places = {key: row for row, key in enumerate(ids[title])}
        missing = [key for key in wanted if key not in places]
        # pandas's index may have been counted anew in one of the files.
        if not title or missing or len(places) != len(rows):
            raise ValueError(
                f"The ids in the column {title!r} of {path} do not give one label to each input"
                f"{f', such as {missing[0][:40]!r}' if missing else ''}. Mend them or, if the rows "
                "are in the inputs' order, remove that column."
            )
        return [places[key] for key in wanted]
    for title, keys in ids.items():
        in_order = sorted(keys, key=lambda key: (len(key), key))
        if _counts_rows(in_order) and keys != in_order:
            raise ValueError(
                f"The column {title!r} of {path} numbers the rows in another order than they "
                "are in. Sort them by it or, if they are in the inputs' order, remove it."
            )
    return rows


def _rows_of_images(others: Any, images: Sequence[pathlib.Path], path: str) -> list[int]:
    """By the column that has the images' paths or names, with or without their suffixes."""
    for key in pathlib.PurePath.as_posix, (lambda p: p.name), (lambda p: p.stem):
        wanted = [_composed(key(image)) for image in images]
        for _, column in reversed(list(others.items())):  # pandas's index, if any, comes last.
            rows = collections.defaultdict(list)
            for row, cell in enumerate(column):
                parts = _composed(cell).replace("\\", "/").split("/")
                for start in range(len(parts)):  # A path may start above the folder.
                    rows["/".join(parts[start:])].append(row)
            if len(set(wanted)) == len(wanted) and all(len(rows[name]) == 1 for name in wanted):
                return [rows[name][0] for name in wanted]
    raise _no_file_names(path)


def _no_file_names(path: str) -> ValueError:
    return ValueError(
        f"{path} does not name each image once, and a folder's images have no order. Give a .csv "
        "file with the columns `file` and `label`, or put each class in a subfolder."
    )


def _count_classes(model: keras.Model, output: Any) -> int | None:
    if len(output.shape) != 2 or not output.dtype.is_floating:
        return None
    losses = keras.tree.flatten(getattr(model, "loss", None))
    name = "".join(str(getattr(loss, "name", loss) or "") for loss in losses)
    if name and "crossentropy" not in name:
        return None
    if output.shape[1] > 1:
        return None if "binary" in name else output.shape[1]
    return 2 if name or 0 <= np.min(output) <= np.max(output) <= 1 else None


def _are_names(cells: list[str], outputs: Outputs) -> bool:
    """With --classes, even numbers may be names, as 1 to 10 are."""
    if outputs.class_names and set(cells) <= set(outputs.class_names):
        return True
    return not any(numerals.is_number(cell) or cell.lower() in ("true", "false") for cell in cells)


def _counts_rows(cells: list[str]) -> bool:
    first = 1 if cells[0] == "1" else 0
    return len(cells) > 2 and cells == [str(first + i) for i in range(len(cells))]


def _is_id(title: str) -> bool:
    is_numbered = title.isdecimal()  # As pandas names the columns of a matrix.
    is_id = _ID.fullmatch(_letters(title)) or _ID_SUFFIX.fullmatch(title)
    return bool(is_id) and not is_numbered and not _LABEL.fullmatch(_letters(title))


def _letters(title: str) -> str:
    return re.sub(r"[\W_]|(?<=: )\d+", "", title).casefold()


def _composed(name: str) -> str:
    """macOS keeps the accents of a file's name apart from their letters."""
    return unicodedata.normalize("NFC", name)
