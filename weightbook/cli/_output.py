"""Writes a model in the format that the output flags of `compress` and `export` ask for."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import keras

from weightbook import export
from weightbook._base import files, terminal
from weightbook.cli import _c_array, _inputs, _paths
from weightbook.export._generator.formats import Format
from weightbook.export._generator.saving import LITERT_LM, ONNX_GENAI, format_of
from weightbook.export._keras_file import save_stripped
from weightbook.export._packed.sizes import dense_bytes
from weightbook.export._runtime.target import Target
from weightbook.export._runtime_files import recipe_for, save_for_target
from weightbook.export._targets import target_named
from weightbook.quantization._wrapper import has_learned_ranges

_FORMAT_OF_SUFFIX = {
    ".safetensors": "packed",
    ".tflite": "litert",
    ".litertlm": "litert-lm",
    ".onnx": "onnx",
    ".keras": "keras",
}
# The runtime and the encoding of each format that is for one.
_FOR_RUNTIMES = {
    "litert": ("litert", "packed"),
    "litert-dense": ("litert", "dense"),
    "litert-int8": ("litert", "int8"),
    "litert-micro": ("micro", "int8"),
    "onnx": ("onnx", "packed"),
    "onnx-dense": ("onnx", "dense"),
    "onnx-int8": ("onnx", "int8"),
}
_GENERATORS = {"litert-lm": LITERT_LM, "onnx-genai": ONNX_GENAI}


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
    activations: str | None
    max_length: int | None
    preset: str | None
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
        if self.c_array and (self.generator or not self.kind.startswith("litert")):
            raise ValueError("--c-array applies only to a LiteRT file.")
        if self.generator:
            self._check_generator(self.generator)
        elif self.max_length or self.preset:
            raise ValueError("--max-length and --preset apply only to a generator. Leave them out.")
        elif self.target:
            self.target.check_installed()
        elif self.activations and not self.runtime:
            raise ValueError("--activations applies only to LiteRT and ONNX files. Leave it out.")

    def _check_generator(self, generator: Format) -> None:
        if self.runtime not in (None, generator.target.name):
            raise ValueError(f"{generator.runner.NAME} needs --runtime {generator.target.name}.")
        if self.activations not in (None, "dynamic"):
            raise ValueError("A generator has dynamic activations. Leave out --activations.")
        if format_of(self.path) is not generator:
            raise ValueError("A file for LiteRT-LM ends in .litertlm, and no other generator does.")
        generator.target.check_installed()
        generator.runner.check_installed()

    def check_paths(
        self, model: str, read: Sequence[str | None], extra: Sequence[str | None]
    ) -> None:
        """`read` and `extra` are the other files that the command reads and writes."""
        # A checkpoint's path is only the prefix of its files.
        suffixes = (".index", ".data-00000-of-00001") if self.kind == "checkpoint" else ("",)
        own = [self.path + suffix for suffix in suffixes]
        _paths.check_outputs(
            [*own, self.c_array, *extra],
            model,
            [self.calibration, *read],
            self.force,
            folder=self.path if self.kind in ("saved-model", "onnx-genai") else None,
        )

    @property
    def kind(self) -> str | None:
        """The format that was asked for, or else the one that the path's suffix implies."""
        implied = _FORMAT_OF_SUFFIX.get(os.path.splitext(self.path)[1].lower())
        is_of_runtime = implied and self.format_of_runtime.startswith(implied)
        return self.format or (self.format_of_runtime if is_of_runtime else implied)

    @property
    def format_of_runtime(self) -> str:
        """That of the usual file for `runtime`."""
        return next(
            (kind for kind, (name, _) in _FOR_RUNTIMES.items() if name == self.runtime), "packed"
        )

    @property
    def target(self) -> Target | None:
        """The runtime that the file is for, if any."""
        return target_named(_FOR_RUNTIMES.get(str(self.kind), [None])[0])

    @property
    def generator(self) -> Format | None:
        return _GENERATORS.get(str(self.kind))

    @property
    def is_static(self) -> bool:
        """Whether the file is to have integer activations, even if the model is not quantized."""
        return bool(self.target) and self._recipe(None, has_data=True).is_static

    def check_calibration(self, model: keras.Model | None = None) -> None:
        """Only a quantized `model`, which has learned its ranges, can be int8 without data."""
        has_ranges = model is not None and has_learned_ranges(model)
        if self.is_static and self.calibration is None and not has_ranges:
            assert self.target
            other = ", or --activations dynamic" * ("dynamic" in self.target.activations)
            raise ValueError(
                f"A file with integer activations needs --calibration. Pass it{other}."
            )

    def calibration_data(self, model: keras.Model) -> Any:
        """The inputs of `--calibration`, if it was given, in the form that the model takes."""
        return self.calibration and _inputs.read(self.calibration, model, self.pixel_range)[0]

    def write(self, model: keras.Model, data: Any) -> None:
        """`data` are typical inputs, or None."""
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
            save_stripped(model, self.path)
        elif self.generator:
            options: dict[str, Any] = {"max_length": self.max_length, "preset": self.preset}
            report = export.save_generator(
                model, self.path, check=self.check, **options, progress=True
            )
        elif self.target:
            recipe = self._recipe(model, data is not None)
            report = save_for_target(
                self.target, recipe, model, self.path, data, check=self.check, progress=True
            )
        size = sum(map(files.size_of, paths))
        dense = dense_bytes(model)
        print(
            f"Wrote {terminal.readable_size(size)}. Dense, the weights take "
            f"{terminal.readable_size(dense)}: {dense / size:.1f} times as much."
        )
        if report:
            print(report)
        if self.c_array:
            _c_array.write(self.path, self.c_array)
            print(f"Wrote {self.c_array}")

    def _recipe(self, model: keras.Model | None, has_data: bool) -> Any:
        assert self.target
        encoding = _FOR_RUNTIMES[str(self.kind)][1]
        return recipe_for(self.target, model, encoding, self.activations, has_data)
