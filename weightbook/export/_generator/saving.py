"""`save_generator`, and the generators that `compress` writes to measure."""

import contextlib
import dataclasses
import os
from collections.abc import Mapping

import keras

from weightbook import _isolated, _model
from weightbook._base import arguments, files, leftovers, terminal
from weightbook._codebooks import Content
from weightbook.distribute._cluster.chief import chief_writes
from weightbook.export._generator import checking
from weightbook.export._generator.decoder import CannotGenerate, Decoder
from weightbook.export._generator.formats import Format
from weightbook.export._generator.litert_lm import LiteRTLM
from weightbook.export._generator.onnx_genai import OnnxGenAI
from weightbook.export._generator.vocabulary import Vocabulary
from weightbook.export._runtime.exported_model import ExportedModel, in_float32
from weightbook.export._runtime.exporting import Export
from weightbook.export._runtime.job import Recipe
from weightbook.export._runtime.report import Report
from weightbook.export._runtime.target import Target

LITERT_LM, ONNX_GENAI = FORMATS = LiteRTLM(), OnnxGenAI()
_OTHER_SUFFIXES = ".tflite", ".onnx", ".keras", ".safetensors", ".gguf"
# Room for a chat template, which comes from a preset that `compress` does not know.
_TEMPLATE_BYTES = 16_000


@chief_writes
def save_generator(
    model: keras.Model,
    path: files.Path,
    *,
    max_length: int | None = None,
    preset: files.Path | None = None,
    check: bool = True,
    progress: bool | None = None,
) -> Report:
    """Writes a keras-hub `CausalLM` with its tokenizer, for a stock runtime that generates text.

    [Generating text](generating.md) has the whole way from a preset's name.

    >>> llm = keras_hub.models.CausalLM.from_preset("hf://distilbert/distilgpt2")  # doctest: +SKIP
    >>> llm = wb.compress(llm, bits=4, runtime="litert", calibration_data="a.txt")  # doctest: +SKIP
    >>> wb.export.save_generator(llm, "model.litertlm")  # doctest: +SKIP

    Args:
        model: Usually what `compress` returned for the runtime `"litert"` or `"onnx"`.
        path: A `.litertlm` file for LiteRT-LM. Any other name is a folder for onnxruntime-genai.
        max_length: The most tokens of a prompt and its continuation together, up to 16,384. By
            default 1,024, or the model's own limit if that is lower.
        preset: The `hf://` address or the folder that the model came from. The generator gets its
            chat template, stop tokens and rules of splitting text, which keras-hub does not read.
        check: Run the generator before it is put in place, and compare its tokens and logits with
            the model's, up to the end of the context.
        progress: As for `save_litert`.

    Raises:
        ValueError: If the model does not convert, or the file is wrong. `path` is then unchanged.
    """
    path, check = files.as_path(path), arguments.flag("check", check)
    show = None if progress is None else arguments.flag("progress", progress)
    source = None if preset is None else files.as_path(preset, "preset")
    return Generation(format_of(path), model, max_length, source).save(path, check, show)


def format_of(path: str) -> Format:
    if (suffix := os.path.splitext(path)[1].lower()) in _OTHER_SUFFIXES:
        raise ValueError(f"A generator is a .litertlm file or a folder, and no {suffix} file.")
    return LITERT_LM if suffix == ".litertlm" else ONNX_GENAI


class Generation:
    """The export of a generator. Making one finds, in seconds, most of what could stop it."""

    def __init__(
        self, form: Format, model: keras.Model, length: int | None = None, preset: str | None = None
    ) -> None:
        _model.check_model(model)
        with in_float32(model):
            self._format, self._decoder = form, Decoder(model, length)
        self._vocabulary = Vocabulary.of(model, preset)
        self._endpoints = form.endpoints(self._decoder)
        form.target.check_installed()
        form.runner.check_installed()

    @classmethod
    def if_possible(cls, model: keras.Model, target: Target) -> "Generation | None":
        for form in FORMATS:
            if form.target is target and form.runner.is_installed():
                with contextlib.suppress(CannotGenerate):
                    return cls(form, model)
        return None

    def extra_bytes(self) -> int:
        """About what a generator takes beyond the model's plain file."""
        return self._format.extra_bytes(self._decoder, self._vocabulary) + _TEMPLATE_BYTES

    def save(self, path: str, check: bool, show: terminal.Show) -> Report:
        with self._format.staging(path) as staged:
            report = self._write(staged, None, show)
            if check:
                terminal.announcer(show)(f"Checking the generator in {self._format.runner.NAME}")
                report = dataclasses.replace(report, error=self._check(staged, report))
        return report

    def size_with(self, contents: Mapping[_model.Weight, Content]) -> int:
        """Its bytes with these `contents` in some weights, plus room for a chat template."""
        with leftovers.temporary_folder() as folder:
            path = os.path.join(folder, "generator")
            return self._write(path, contents, False).file_bytes + _TEMPLATE_BYTES

    def _write(
        self,
        path: str,
        contents: Mapping[_model.Weight, Content] | None,
        show: terminal.Show,
    ) -> Report:
        form, graph = self._format, os.path.join(os.path.dirname(path), "graph")
        exported = ExportedModel.of(
            self._decoder.model, form.runner.NAME, None, self._endpoints, contents, may_write=False
        )
        export = Export(form.target, Recipe(generates=True), exported, {}, graph, show)
        report = export.run(check=False, may_fix_batch=False)
        form.package(graph, self._decoder, self._vocabulary, path)
        report = dataclasses.replace(report, oldest_version=None, not_on_gpu=None)
        return dataclasses.replace(report, runtime=form.runner.NAME, file_bytes=files.size_of(path))

    def _check(self, path: str, report: Report) -> float:
        runner, model = self._format.runner, self._decoder.model
        is_rounded = any(
            each.state in ("integer", "sparse") and each.bits <= 8
            for each in report.weights.values()
        )
        try:
            with _isolated.Child(runner, path) as generator, in_float32(model):
                return checking.check(generator, self._decoder, self._vocabulary, is_rounded)
        except (checking.Mismatch, _isolated.ChildError) as error:
            fault = f"does not run: {error}" if isinstance(error, _isolated.ChildError) else error
            raise ValueError(
                f"In {runner.NAME}, the generator of {model.name} {fault}. Nothing was written. "
                "Try the other runtime."
            ) from None
