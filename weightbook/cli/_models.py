"""Opens the model files that commands take.

TensorFlow is imported only where it is needed, as `inspect` reads a packed file without it.
"""

import contextlib
import importlib
import importlib.util
import inspect
import os
import sys
import types
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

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


def compile_as_stored(model: "keras.Model", path: str, imports: Sequence[str]) -> None:
    """Gives the model the loss and metrics that its file names, so that they count as in Python."""
    from weightbook import _loading

    if not _presets.is_preset(path):  # keras-hub compiles those.
        _loading.compile_as_stored(model, path, _objects(imports))


def _open(path: str, imports: Sequence[str], task: str | None) -> "keras.Model":
    # Importing these registers our layers with Keras.
    from weightbook import _loading, clustering, embeddings  # noqa: F401

    objects = _objects(imports)
    if _presets.is_preset(path):
        with contextlib.redirect_stdout(sys.stderr):  # keras-hub's notes would spoil --json.
            return _presets.load(path, task)
    return _loading.load_model(path, objects)


def _objects(imports: Sequence[str]) -> dict[str, Any]:
    return {name: item for module in imports for name, item in _objects_in(module).items()}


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
    if getattr(sys.modules.get(spec.name), "__file__", None) == spec.origin:
        return sys.modules[spec.name]  # Running it again would make new classes.
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(spec.name, module)
    spec.loader.exec_module(module)
    return module
