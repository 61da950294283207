"""Opens the model files that commands take, and writes the ones that they make."""

import dataclasses
import importlib
import importlib.util
import inspect
import os
import re
import sys
import types
import zipfile
import zlib
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook import _model, clustering, export
from weightbook._base import files, terminal

gfile = tf.io.gfile

_KERAS_SUFFIXES = ".keras", ".h5", ".hdf5"
_FORMAT_OF_SUFFIX = {".safetensors": "packed", ".tflite": "litert", ".keras": "keras"}
_LITERT_ENCODINGS = {"litert": "packed", "litert-dense": "dense", "litert-int8": "int8"}


def is_keras_file(path: str) -> bool:
    return path.lower().endswith(_KERAS_SUFFIXES)


def load(path: str, imports: Sequence[str]) -> keras.Model:
    """Opens a .keras file, a Keras 2 .h5 file or a packed file."""
    objects = {name: item for module in imports for name, item in _objects_in(module).items()}
    if not is_keras_file(path):
        return export.load_packed(path, custom_objects=objects)
    if path.endswith(".weights.h5"):
        raise ValueError(f"{path} holds only weights. Save the whole model with model.save.")
    with files.readable(path) as local, keras.saving.custom_object_scope(objects):
        try:
            return keras.saving.load_model(local, compile=False, safe_mode=True)
        except Exception as error:  # A layer's from_config may raise anything.
            raise ValueError(f"Keras cannot open {path}: {_cause(error)}") from error


@dataclasses.dataclass(frozen=True)
class Output:
    """Where and how to write a model. It is checked when it is made, before any long work."""

    path: str
    format: str | None
    force: bool
    codebook_dtype: str | None
    entropy_coding: bool
    calibration: str | None

    def __post_init__(self) -> None:
        if self.kind is None:
            raise ValueError(
                f"The name {self.path} does not tell the format. End it in "
                f"{', '.join(_FORMAT_OF_SUFFIX)}, or pass --format."
            )
        if self.kind == "keras" and not self.path.endswith(".keras"):
            raise ValueError(f"Keras needs a name that ends in .keras; got {self.path}.")
        if self.kind != "packed" and (self.codebook_dtype or self.entropy_coding):
            raise ValueError("--codebook-dtype and --entropy-coding apply only to a packed file.")
        if self.kind == "litert-int8" and self.calibration is None:
            raise ValueError("--format litert-int8 needs --calibration. Pass both.")
        check_unused(self.path + ".index" * (self.kind == "checkpoint"), self.force)

    @property
    def kind(self) -> str | None:
        return self.format or _FORMAT_OF_SUFFIX.get(os.path.splitext(self.path)[1].lower())

    def write(self, model: keras.Model) -> None:
        print(f"Writing {self.path}", flush=True)
        paths = [self.path]
        if self.kind == "packed":
            export.save_packed(
                model,
                self.path,
                codebook_dtype=self.codebook_dtype,
                entropy_coding=self.entropy_coding,
            )
        elif self.kind == "saved-model":
            export.save_saved_model(model, self.path)
        elif self.kind == "checkpoint":
            export.save_checkpoint(model, self.path)
            paths = [f"{self.path}.index", *files.data_files(self.path)]
        elif self.kind == "keras":
            with files.replacing(self.path) as staged:
                clustering.strip_clustering(model).save(f"{staged}.keras")
                os.replace(f"{staged}.keras", staged)
        else:
            data = inputs(self.calibration, model) if self.kind == "litert-int8" else None
            encoding = _LITERT_ENCODINGS[str(self.kind)]
            export.save_litert(model, self.path, encoding=encoding, calibration_data=data)
        size = sum(map(size_of, paths))
        dense = export.dense_bytes(model)
        print(
            f"Wrote {terminal.readable_size(size)}. Dense, the weights take "
            f"{terminal.readable_size(dense)}: {dense / size:.1f} times as much."
        )


def check_unused(path: str, force: bool) -> None:
    if gfile.exists(path) and not force:
        raise FileExistsError(f"{path} exists. Pass --force to replace it.")


def size_of(path: str) -> int:
    if not gfile.isdir(path):
        return gfile.stat(path).length if gfile.exists(path) else 0
    return sum(size_of(gfile.join(path, name)) for name in gfile.listdir(path))


def _objects_in(name: str) -> dict[str, Any]:
    """Imports the user's module or file, and gives its classes and functions by name."""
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


def _cause(error: BaseException) -> str:
    """The first thing that went wrong. Keras wraps it in the whole config, many times."""
    while error.__context__ is not None:
        error = error.__context__
    text = str(error).split("Full object config")[0].strip()
    if unknown := re.search(r"Could not locate \w+ '(.*?)'|Unknown [\w ]+: '(.*?)'", text):
        return (
            f"{unknown[1] or unknown[2]} is unknown. Pass --import with the file that defines it."
        )
    if "lambda" in text.lower() and "safe" in text:
        return "it holds a Python lambda, which is code. Load it in Python, if you trust it."
    return text[:400]


def inputs(path: Any, model: keras.Model) -> Any:
    """The arrays of a .npy or .npz file, in the structure that the model takes."""
    arrays = _arrays(path)
    try:
        (structure,) = _model.signature_of(model, None)
    except ValueError:  # A subclass that has not said what it takes.
        structure = None
    if isinstance(arrays, np.ndarray):
        arrays = {"arr_0": arrays}
    if structure is None:
        return next(iter(arrays.values())) if len(arrays) == 1 else arrays
    specs = keras.tree.flatten_with_path(structure)
    names = [place[-1] if place and isinstance(place[-1], str) else s.name for place, s in specs]
    if not set(names) <= set(arrays):
        in_order = [f"arr_{i}" for i in range(len(specs))]
        # The keys of a dict have no order that an unnamed array could follow.
        if len(arrays) == len(specs) == 1 or (
            list(arrays) == in_order and not isinstance(structure, dict)
        ):
            names = list(arrays)
        else:
            raise ValueError(
                f"{path} must have an array for each input: {', '.join(map(str, names))}. It has "
                f"{', '.join(arrays) or 'none'}. Write it with numpy.savez, and those names."
            )
    return keras.tree.pack_sequence_as(structure, [arrays[name] for name in names])


def _arrays(path: str) -> Any:
    with files.readable(path) as local:
        try:
            loaded = np.load(local, allow_pickle=False)
            return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise ValueError(
                f"{path} is not a .npy or .npz file of numbers. Write it with numpy.save."
            ) from error
