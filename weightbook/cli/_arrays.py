"""Reads the files of inputs and labels that commands take."""

import zipfile
import zlib
from typing import Any

import keras
import numpy as np

from weightbook import _model
from weightbook._base import files


def inputs_for(model: keras.Model, path: str) -> Any:
    """The file's arrays, in the structure that the model takes."""
    return _model.arrange_inputs(model, read(path), path)


def read(path: str) -> dict[str, np.ndarray]:
    with files.readable(path) as local:
        try:
            loaded = np.load(local, allow_pickle=False)
            # The one array of a .npy file gets the name that `numpy.savez` would give it.
            return {"arr_0": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise ValueError(
                f"{path} is not a .npy or .npz file of numbers. Write it with numpy.save."
            ) from error
