"""Reads the inputs that commands take: NumPy, CSV and text files, and images."""

import functools
import os
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from weightbook import _data
from weightbook._base import files, text_files
from weightbook.cli import _csv, _images


def read(
    path: str, model: keras.Model, pixel_range: Sequence[float] | None = None
) -> tuple[Any, Any]:
    """The inputs, in a form that the model's `predict` takes, and any table that they are from.

    `pixel_range` is what the model takes for black and white.
    """
    if os.path.isdir(path):
        text_files.check_installed(path, "PIL")
        return _images.ImageFolder(path, model, pixel_range), None
    if pixel_range:
        raise ValueError("--pixel-range applies only to a folder of images. Leave it out.")
    if path.lower().endswith(_csv.SUFFIXES):
        table = _csv.read(path, functools.partial(_data.names_inputs, model))
        return _data.frame_as_inputs(model, table, path), table
    if path.lower().endswith(".txt"):
        return _lines_for(model, path), None
    found = arrays(path)
    if _data.has_preprocessor(model) and len(found) == 1:  # It may make several inputs of it.
        return next(iter(found.values())), None
    return _data.arrange_inputs(model, found, path), None


def arrays(path: str) -> dict[str, np.ndarray]:
    with files.readable(path) as local, open(local, "rb") as file:
        try:
            loaded = np.load(file, allow_pickle=False)
            # The one array of a .npy file gets the name that `numpy.savez` would give it.
            found = {"arr_0": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
            return {name: array.view() for name, array in found.items()}  # Bytes have no view.
        except Exception as error:  # Damage shows as many kinds of error, even a MemoryError.
            raise ValueError(
                f"{path} is not a .npy or .npz file of numbers, or it is damaged. Write it with "
                "numpy.save, or give a .csv file, a .txt file or a folder of images."
            ) from error


def _lines_for(model: keras.Model, path: str) -> Any:
    specs = _data.known_specs(model)
    takes_text = len(specs) == 1 and specs[0].dtype == "string"
    if specs and not takes_text and not _data.has_preprocessor(model):
        raise ValueError(
            f"{path} is text, and {model.name} takes numbers. Give a .csv or .npy file, or a model "
            "with a preprocessor."
        )
    if _data.is_language_model(model):
        return np.array(text_files.paragraphs(path), object)
    lines = np.array(text_files.lines(path), object)
    return lines[:, None] if takes_text and len(specs[0].shape) == 2 else lines
