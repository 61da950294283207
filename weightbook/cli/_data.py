"""Reads the inputs and labels that commands take: NumPy, CSV and text files, and images."""

import dataclasses
import importlib.util
import io
import os
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from weightbook import _model
from weightbook._base import files
from weightbook.cli import _images

_TABLE_SUFFIXES = ".csv", ".tsv"
_SEPARATORS = ",;\t|"


@dataclasses.dataclass(frozen=True)
class Source:
    """A file or folder of inputs. `pixel_range` is what the model takes for black and white."""

    path: str
    pixel_range: Sequence[float] | None = None

    def inputs_for(self, model: keras.Model) -> Any:
        """The inputs, in a form that the model's `predict` takes."""
        path, suffix = self.path, os.path.splitext(self.path)[1].lower()
        if os.path.isdir(path):
            _check_installed("PIL", path)
            return _images.ImageFolder(path, model, self.pixel_range)
        if self.pixel_range:
            raise ValueError("--pixel-range applies only to a folder of images. Leave it out.")
        if suffix in _TABLE_SUFFIXES:
            return _model.frame_as_inputs(model, _table(path), path)
        if suffix == ".txt":
            return _lines_for(model, path)
        return _model.arrange_inputs(model, _arrays(path), path)


def labels(path: str) -> Any:
    """One array, or several by name. A table gives a number, or a vector, for each row."""
    if path.lower().endswith(_TABLE_SUFFIXES):
        columns = [_model.column_as_numbers(column, path) for _, column in _table(path).items()]
        return columns[0] if len(columns) == 1 else np.stack(columns, 1)
    arrays = _arrays(path)
    return next(iter(arrays.values())) if len(arrays) == 1 else arrays or None


def _arrays(path: str) -> dict[str, np.ndarray]:
    with files.readable(path) as local, open(local, "rb") as file:
        try:
            loaded = np.load(file, allow_pickle=False)
            # The one array of a .npy file gets the name that `numpy.savez` would give it.
            arrays = {"arr_0": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
            return {name: array.view() for name, array in arrays.items()}  # Bytes have no view.
        except Exception as error:  # Damage shows as many kinds of error, even a MemoryError.
            raise ValueError(
                f"{path} is not a .npy or .npz file of numbers, or it is damaged. Write it with "
                "numpy.save, or give a .csv file, a .txt file or a folder of images."
            ) from error


def _text(path: str) -> str:
    with files.readable(path) as local, open(local, encoding="utf-8-sig") as file:
        try:
            text = file.read()
        except UnicodeDecodeError as error:
            raise ValueError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    if "\0" in text:
        raise ValueError(f"{path} holds zero bytes, so it is not UTF-8 text. Save it as UTF-8.")
    if not text.strip():
        raise ValueError(f"{path} is empty. Give some typical inputs.")
    return text


def _lines_for(model: keras.Model, path: str) -> Any:
    specs = _model.known_specs(model)
    takes_text = len(specs) == 1 and specs[0].dtype == "string"
    if specs and not takes_text and not _model.has_preprocessor(model):
        raise ValueError(
            f"{path} is text, and {model.name} takes numbers. Give a .csv or .npy file, or a model "
            "with a preprocessor."
        )
    lines = np.array([line.strip() for line in _text(path).split("\n") if line.strip()], object)
    return lines[:, None] if takes_text and len(specs[0].shape) == 2 else lines


def _table(path: str) -> Any:
    """Every cell as text, so that the model's inputs decide its type, and "NA" or "007" stays."""
    _check_installed("pandas", path)
    import pandas as pd

    text = _text(path)
    header = next(line for line in text.split("\n") if line.strip())
    options = {"sep": max(_SEPARATORS, key=header.count), "dtype": str, "keep_default_na": False}
    try:
        cells = pd.read_csv(io.StringIO(text), header=None, **options).fillna("")
    except pd.errors.ParserError as error:
        raise ValueError(f"{path} is not a table ({str(error).strip()}). Mend that row.") from error
    cells = cells.apply(lambda column: column.str.strip())
    cells = cells[(cells != "").any(axis=1)]
    if len(cells) < 2:
        raise ValueError(f"{path} needs a header, and rows of inputs below it.")
    # A column with no title is the index that pandas writes, or follows a last separator.
    cells = cells.loc[:, cells.iloc[0] != ""]
    titles = list(cells.iloc[0])
    is_numbered = len(titles) > 1 and titles == [str(i) for i in range(len(titles))]
    if pd.to_numeric(cells.iloc[0], errors="coerce").notna().all() and not is_numbered:
        raise ValueError(f"{path} starts with numbers. Add a header that names the columns.")
    return cells.iloc[1:].set_axis(titles, axis=1).set_axis(range(1, len(cells)))


def _check_installed(module: str, path: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise ImportError(f"Reading {path} needs the extra `data`: pip install pandas pillow")
