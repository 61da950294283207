"""Writes a model in the format that the output flags of `compress` and `export` ask for."""

import dataclasses
import os
import zipfile
import zlib
from typing import Any

import keras
import numpy as np

from weightbook import _model, clustering, export
from weightbook._base import files, terminal
from weightbook.cli import _models

_FORMAT_OF_SUFFIX = {".safetensors": "packed", ".tflite": "litert", ".keras": "keras"}
_LITERT_ENCODINGS = {"litert": "packed", "litert-dense": "dense", "litert-int8": "int8"}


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
        _models.check_unused(self.path + ".index" * (self.kind == "checkpoint"), self.force)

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
        size = sum(map(_models.size_of, paths))
        dense = export.dense_bytes(model)
        print(
            f"Wrote {terminal.readable_size(size)}. Dense, the weights take "
            f"{terminal.readable_size(dense)}: {dense / size:.1f} times as much."
        )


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
