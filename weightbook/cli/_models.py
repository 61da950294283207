"""Opens the model files that commands take.

TensorFlow is imported only where it is needed, as `inspect` reads a packed file without it.
"""

import importlib
import importlib.util
import inspect
import os
import sys
import types
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from weightbook._base import files
from weightbook.cli import _presets

if TYPE_CHECKING:
    import keras

_KERAS_SUFFIXES = ".keras", ".h5", ".hdf5"


def is_keras_file(path: str) -> bool:
    """Whether its name says so, or it is the folder of a SavedModel that Keras 2 wrote."""
    metadata = os.path.join(path, "keras_metadata.pb")
    return path.lower().endswith(_KERAS_SUFFIXES) or os.path.exists(metadata)


def load(
    path: str, imports: Sequence[str], task: str | None = None, sequence_length: int | None = None
) -> "keras.Model":
    """Opens what `wb.load_model` does, or a keras-hub preset."""
    if task and not _presets.is_preset(path):
        raise ValueError("--task applies only to a keras-hub preset. Leave it out.")
    model = _open(path, imports, task)
    if sequence_length:
        if not hasattr(getattr(model, "preprocessor", None), "sequence_length"):
            raise ValueError(
                "--sequence-length needs a model that preprocesses text. Leave it out."
            )
        model.preprocessor.sequence_length = sequence_length
    return model


def _open(path: str, imports: Sequence[str], task: str | None) -> "keras.Model":
    # Importing these registers our layers with Keras.
    from weightbook import _loading, clustering, embeddings  # noqa: F401

    objects = {name: item for module in imports for name, item in _objects_in(module).items()}
    if _presets.is_preset(path):
        return _presets.load(path, task)
    return _loading.load_model(path, objects)


def check_unused(path: str, force: bool, is_folder: bool = False) -> None:
    """Makes sure, before any long work, that an output can and may be written."""
    files.check_writable(path, is_folder)
    if not force and files.exists(path):
        raise FileExistsError(f"{path} exists. Pass --force to replace it.")


def check_extra_files(paths: list[str | None], others: list[str | None], force: bool) -> None:
    """Makes sure that none of `paths` would replace another file, even with --force."""
    taken = [os.path.realpath(path) for path in others if path]
    for path in filter(None, paths):
        if os.path.realpath(path) in taken:
            raise ValueError(f"{path} is given for two things. Give each its own name.")
        taken.append(os.path.realpath(path))
        check_unused(path, force)


def _objects_in(name: str) -> dict[str, Any]:
    """Imports the user's module or file, and gives its classes and functions by name."""
    from weightbook import _model

    try:
        module = _import(name)
    except Exception as error:  # It is the user's code.
        raise ValueError(f"--import {name} failed: {type(error).__name__}: {error}") from error
    members = inspect.getmembers(module, lambda m: inspect.isclass(m) or inspect.isfunction(m))
    return {name: item for name, item in members if not _model.is_stock(item)}


def _import(name: str) -> types.ModuleType:
    # As `python file.py` and `python -m module` do, so that the module finds its neighbours.
    is_file = name.endswith(".py")
    sys.path.insert(0, os.path.dirname(os.path.abspath(name)) if is_file else os.getcwd())
    if not is_file:
        return importlib.import_module(name)
    spec = importlib.util.spec_from_file_location(os.path.basename(name)[:-3], name)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(spec.name, module)
    spec.loader.exec_module(module)
    return module
