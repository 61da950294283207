"""Writes a model in the format that the output flags of `compress` and `export` ask for."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import keras

from weightbook import _model, export, quantization
from weightbook._base import files, terminal
from weightbook.cli import _c_array, _data, _images, _models

_FORMAT_OF_SUFFIX = {
    ".safetensors": "packed",
    ".tflite": "litert",
    ".onnx": "onnx",
    ".keras": "keras",
}
_LITERT_ENCODINGS = {
    "litert": "packed",
    "litert-dense": "dense",
    "litert-int8": "int8",
    "litert-micro": "micro",
}
_NEEDS_CALIBRATION = "litert-int8", "litert-micro"


@dataclasses.dataclass(frozen=True)
class Output:
    """Where and how to write a model. It is checked when it is made, before any long work."""

    path: str
    format: str | None
    force: bool
    codebook_dtype: str | None
    entropy_coding: bool
    calibration: str | None
    c_array: str | None
    check: bool
    pixel_range: Sequence[float] | None
    runtime: str | None = None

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
        if self.c_array and self.kind not in _LITERT_ENCODINGS:
            raise ValueError("--c-array applies only to a LiteRT file.")
        if self.kind in ("litert", "litert-micro", "onnx"):
            export.check_installed(self.kind.removeprefix("litert-"))
        # A checkpoint's path is only the prefix of its files.
        file = f"{self.path}.index" if self.kind == "checkpoint" else self.path
        _models.check_unused(file, self.force, is_folder=self.kind == "saved-model")

    @property
    def kind(self) -> str | None:
        """The format that was asked for, or else the one that the path's suffix implies."""
        implied = _FORMAT_OF_SUFFIX.get(os.path.splitext(self.path)[1].lower())
        is_micro = implied == "litert" and self.runtime == "micro"
        return self.format or ("litert-micro" if is_micro else implied)

    @property
    def is_for_runtime(self) -> bool:
        return self.kind == "onnx" or self.kind in _LITERT_ENCODINGS

    @property
    def needs_calibration(self) -> bool:
        return self.kind in _NEEDS_CALIBRATION

    @property
    def source(self) -> _data.Source | None:
        return _data.Source(self.calibration, self.pixel_range) if self.calibration else None

    def check_calibration(self, model: keras.Model | None = None) -> None:
        """Only a quantized `model`, which has learned its ranges, can be int8 without data."""
        has_ranges = model is not None and quantization.has_learned_ranges(model)
        if self.needs_calibration and self.calibration is None and not has_ranges:
            raise ValueError(f"--format {self.kind} needs --calibration. Pass both.")

    def calibration_data(self, model: keras.Model) -> Any:
        """The inputs of `--calibration`, if it was given, in the form that the model takes."""
        return self.source and self.source.inputs_for(model)

    def write(self, model: keras.Model, data: Any, is_raw: bool = False) -> None:
        """`data` are typical inputs of the file, or None. Raw ones are those of `predict`."""
        is_raw = data is not None and (is_raw or isinstance(data, _images.ImageFolder))
        if is_raw and self.is_for_runtime and _model.has_preprocessor(model):
            data = ((x,) for x in _model.calibration_batches(model, data, None))
        print(f"Writing {self.path}", flush=True)
        paths, report = [self.path], None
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
            export.save_stripped(model, self.path)
        elif self.kind == "onnx":
            report = export.save_onnx(model, self.path, calibration_data=data, check=self.check)
        else:
            encoding = _LITERT_ENCODINGS[str(self.kind)]
            report = export.save_litert(
                model, self.path, encoding=encoding, calibration_data=data, check=self.check
            )
        size = sum(map(files.size_of, paths))
        dense = export.dense_bytes(model)
        print(
            f"Wrote {terminal.readable_size(size)}. Dense, the weights take "
            f"{terminal.readable_size(dense)}: {dense / size:.1f} times as much."
        )
        if report:
            print(report)
        if self.c_array:
            _c_array.write(self.path, self.c_array)
            print(f"Wrote {self.c_array}")
