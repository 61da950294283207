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
        # A checkpoint's path is only the prefix of its files.
        file = f"{self.path}.index" if self.kind == "checkpoint" else self.path
        _models.check_unused(file, self.force)

    @property
    def kind(self) -> str | None:
        """The format that was asked for, or else the one that the path's suffix implies."""
        return self.format or _FORMAT_OF_SUFFIX.get(os.path.splitext(self.path)[1].lower())

    def calibration_data(self, model: keras.Model) -> Any:
        """The arrays of `--calibration`, if it was given, in the structure that the model takes."""
        if not self.calibration:
            return None
        return _model.arrange_inputs(model, _read_arrays(self.calibration), self.calibration)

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
            with files.replacing(self.path, ".keras") as staged:
                clustering.strip_clustering(model).save(staged)
        else:
            data = self.calibration_data(model) if self.kind == "litert-int8" else None
            encoding = _LITERT_ENCODINGS[str(self.kind)]
            export.save_litert(model, self.path, encoding=encoding, calibration_data=data)
        size = sum(map(_models.size_of, paths))
        dense = export.dense_bytes(model)
        print(
            f"Wrote {terminal.readable_size(size)}. Dense, the weights take "
            f"{terminal.readable_size(dense)}: {dense / size:.1f} times as much."
        )


def _read_arrays(path: str) -> dict[str, np.ndarray]:
    with files.readable(path) as local:
        try:
            loaded = np.load(local, allow_pickle=False)
            # The one array of a .npy file gets the name that `numpy.savez` would give it.
            return {"arr_0": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise ValueError(
                f"{path} is not a .npy or .npz file of numbers. Write it with numpy.save."
            ) from error
