"""`save_litert`."""

import dataclasses
import os
import shutil
import warnings
from collections.abc import Sequence
from typing import Any

import keras

from weightbook import _model, distribute, quantization
from weightbook._base import arguments, files
from weightbook._isolated import Arrays, LiteRTRunner, MicroRunner
from weightbook.export._litert import int8
from weightbook.export._litert.converter import Converter
from weightbook.export._runtime import extras, grids, writing
from weightbook.export._runtime.checking import Checker, Outcome
from weightbook.export._runtime.report import Report
from weightbook.export._runtime.source import Source, warn_of_preprocessor

_ENCODINGS = "packed", "dense", "int8", "micro"


@distribute.chief_writes
def save_litert(
    model: keras.Layer,
    path: files.Path,
    *,
    encoding: str = "packed",
    calibration_data: Any = None,
    int8_io: bool = False,
    input_signature: Sequence[Any] | None = None,
    check: bool = True,
) -> Report:
    """Writes a `.tflite` file that runs on the stock LiteRT interpreter, with built-in ops only.

    >>> small = wb.compress(model, bits=4, calibration_data=x, runtime="litert")
    >>> report = wb.export.save_litert(small, "mlp.tflite")
    >>> from ai_edge_litert.interpreter import Interpreter
    >>> serve = Interpreter("mlp.tflite").get_signature_runner()
    >>> (input_name,) = serve.get_input_details()
    >>> np.allclose(serve(**{input_name: x})["output_0"], small(x), atol=0.05)
    True

    Args:
        model: A clustered model, or a stripped one.
        path: The file.
        encoding: `"packed"` stores each weight at its own bits. The grids of
            `compress(runtime="litert")` go to the integer kernels, and free codebooks are decoded
            in the first inference. `"dense"` stores floats. `"int8"` has integer activations too,
            and `"micro"` is int8 with the lookup tables of LiteRT Micro.
        calibration_data: Typical inputs of the file, about a hundred: an array, a list or dict of
            arrays for several inputs, or a dataset. `"int8"` and `"micro"` need them, unless the
            model has learned its ranges in quantization-aware training.
        int8_io: For those two, make the inputs and outputs int8 too, rather than float32.
        input_signature: As for `save_saved_model`.
        check: Run the file before it is put in place, and compare it with the model. Without
            `calibration_data`, the inputs are made up.

    Raises:
        ValueError: If the model does not convert, or the file is wrong. `path` is then unchanged.
    """
    path, int8_io = files.as_path(path), arguments.flag("int8_io", int8_io)
    check, needs_data = arguments.flag("check", check), encoding in ("int8", "micro")
    if encoding not in _ENCODINGS:
        raise ValueError(f"encoding must be one of {', '.join(_ENCODINGS)}; got {encoding!r}.")
    _model.check_model(model)
    has_ranges = needs_data and quantization.has_learned_ranges(model)
    if needs_data and calibration_data is None and not has_ranges:
        raise ValueError(
            f"encoding={encoding!r} needs calibration_data: about a hundred inputs. Only a "
            "quantized model that has been trained does without."
        )
    if int8_io and not needs_data:
        raise ValueError("int8_io applies only with encoding='int8' or 'micro'.")
    if encoding in ("packed", "micro") or has_ranges:
        extras.check_installed("micro" if encoding == "micro" else "litert")
    elif check and extras.missing_packages("litert"):
        warnings.warn(f"{path} is not checked. For that, pip install ai-edge-litert", stacklevel=3)
        check = False

    source = Source.of(model, input_signature, "LiteRT")
    with files.replacing(path) as staged:
        writer = Writer(source, staged, calibration_data, check, input_signature is None)
        report = writer.write(encoding, int8_io)
    if writer.has_fixed_batch and encoding != "micro":
        warnings.warn(
            f"LiteRT needs a fixed batch size for {model.name}, so {path} takes batches of 1. "
            "Pass input_signature for another size.",
            stacklevel=3,
        )
    warn_of_preprocessor(model, path)
    return report


class Writer:
    """Converts a model, edits the result for an encoding, and checks it.

    `path` must be in a folder of its own, which gets scratch files too.

    Attributes:
        has_fixed_batch: Whether the file takes batches of 1, where the signature was open.
    """

    def __init__(
        self, source: Source, path: str, data: Any, check: bool, may_fix_batch: bool
    ) -> None:
        self._source, self._path, self._may_fix_batch = source, path, may_fix_batch
        self._float_path = f"{path}.float"
        self._examples: list[Arrays] = []
        if data is not None:
            self._examples = _model.signature_batches(source.model, source.signature, data)
        self._check = check
        self.has_fixed_batch = False

    def write(self, encoding: str, int8_io: bool = False) -> Report:
        source = int8.rounded(self._source) if encoding in ("int8", "micro") else self._source
        if encoding == "micro":  # Its interpreter cannot resize a tensor.
            source = source.with_batch_of_one()
        with Converter(source, os.path.dirname(self._path)) as converter:
            converter.to_float(self._float_path, self._may_fix_batch)
            self.has_fixed_batch = converter.source.signature != self._source.signature
            as_given = dataclasses.replace(
                self._source, rounds_activations=source.rounds_activations
            )
            checker = Checker(as_given, self._examples, self._check)
            if encoding in ("int8", "micro"):
                return self._write_int8(converter, checker, encoding == "micro", int8_io)
        if encoding == "packed":
            return self._write_packed(source, checker)

        def copy(_: set[str]) -> writing.Uses:
            shutil.copyfile(self._float_path, self._path)
            return writing.Uses(slow=dict.fromkeys(source.codebooks, "the dense encoding"))

        return self._report(*writing.write_checked(copy, checker, LiteRTRunner, self._path))

    def _write_packed(self, source: Source, checker: Checker) -> Report:
        from weightbook.export._litert import graph, integer_ops, packing  # These need the extra.

        finder = grids.Finder(source.codebooks)

        def write(floats: set[str]) -> writing.Uses:
            model = graph.Model(self._float_path)
            uses = integer_ops.use_integers(model, finder, floats)
            packing.pack(model, list(source.codebooks.values()))
            model.write(self._path)
            free = (key for key in source.codebooks if key not in finder.grids)
            uses.slow |= dict.fromkeys(free, writing.FREE_CODEBOOK)
            return uses

        return self._report(*writing.write_checked(write, checker, LiteRTRunner, self._path))

    def _write_int8(
        self, converter: Converter, checker: Checker, is_micro: bool, int8_io: bool
    ) -> Report:
        runner, source, uses = (
            MicroRunner if is_micro else LiteRTRunner,
            converter.source,
            writing.Uses(),
        )

        def finish_and_check() -> Outcome:
            codebooks = list(self._source.codebooks.values())
            if source.rounds_activations:
                from weightbook.export._litert import trained  # It needs the extra.

                finder, codebooks = grids.Finder(source.codebooks), []
                uses.slow = trained.restore(self._path, finder, merges_scales=not is_micro).slow
            if is_micro:
                from weightbook.export._litert import micro  # So does this.

                micro.add_tables(self._path, codebooks)
            return checker.run(runner, self._path)

        outcome, problem = int8.write(
            converter, self._float_path, self._path, self._examples, int8_io, finish_and_check
        )
        if not problem:
            return self._report(uses, outcome, runner.NAME)
        cause = f"For {runner.NAME}, the int8 file of {self._source.model.name} {problem}"
        if is_micro or int8_io or extras.missing_packages("litert"):
            remedy = "leave out int8_io, " if int8_io else ""
            remedy += "" if self._examples else "pass calibration_data, "
            raise ValueError(
                f"{cause}. Nothing was written. Give the model inputs of one size, {remedy}unroll "
                "recurrent layers, or pass check=False to get the file as it is."
            )
        warnings.warn(
            f"{cause}. So it has int8 weights and products, with floats between them.", stacklevel=2
        )
        if source.rounds_activations:
            converter.load(dataclasses.replace(source, rounds_activations=False))
            converter.to_float(self._float_path, self._may_fix_batch)
            checker = Checker(self._source, self._examples, self._check)
        return self._write_packed(converter.source, checker)

    def _report(self, uses: writing.Uses, outcome: Outcome, runtime: str = "LiteRT") -> Report:
        size = os.path.getsize(self._path)
        return Report(runtime, size, outcome.error, uses.slow, outcome.arena_bytes)
