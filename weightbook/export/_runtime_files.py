"""`save_litert` and `save_onnx`, and the files that `compress` and `compare` write to measure."""

import contextlib
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras

from weightbook import _data, _model
from weightbook._base import arguments, files, leftovers
from weightbook._codebooks import Content
from weightbook._isolated import Arrays
from weightbook.distribute._cluster.chief import chief_writes
from weightbook.export._runtime.exported_model import ExportedModel
from weightbook.export._runtime.exporting import Export, TooLarge
from weightbook.export._runtime.job import Recipe
from weightbook.export._runtime.report import Report
from weightbook.export._runtime.target import Target
from weightbook.export._targets import LITERT, MICRO, ONNX
from weightbook.quantization._wrapper import has_learned_ranges

_ENCODINGS = "packed", "dense", "int8"


@chief_writes
def save_litert(
    model: keras.Layer,
    path: files.Path,
    *,
    encoding: str = "packed",
    activations: str | None = None,
    calibration_data: Any = None,
    int8_io: bool = False,
    input_signature: Sequence[Any] | None = None,
    endpoints: Mapping[str, Any] | None = None,
    check: bool = True,
    progress: bool | None = None,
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
        model: A compressed, clustered or quantized model, or a stripped one.
        path: The file.
        encoding: How the weights are stored. `"packed"` keeps each at its own bits: the grids of
            `compress(runtime="litert")` go to the integer kernels, and free codebooks are decoded
            in the first inference. `"int8"` gives each a byte, and keeps its clusters. `"dense"`
            stores floats. `"micro"` is int8 in the lookup tables of LiteRT Micro.
        activations: How they are computed. `"dynamic"` keeps floats, and each integer product
            rounds its own input as it runs. `"int8"` and `"int16"` are integers throughout, and
            `"float"` rounds nothing. The default is `"int8"` for the encodings `"int8"` and
            `"micro"` and for a quantized model, and otherwise `"dynamic"`.
        calibration_data: Typical inputs, as for `compress`. About a hundred are enough. With
            `endpoints`, a dict of those by endpoint. Integer activations need them, unless the
            model has learned its ranges in training.
        int8_io: With int8 activations, make the inputs and outputs int8 too, rather than float32.
        input_signature: As for `save_saved_model`.
        endpoints: As for `save_saved_model`. Each becomes a signature of the file.
        check: Run the file before it is put in place, and compare it with the model. Without
            `calibration_data`, the inputs are made up.
        progress: Print each step. By default a slow export does, in a terminal or a notebook.

    Raises:
        ValueError: If the model does not convert, or the file is wrong. `path` is then unchanged.
    """
    arguments.one_of("encoding", encoding, (*_ENCODINGS, "micro"))
    target, encoding = (MICRO, "int8") if encoding == "micro" else (LITERT, encoding)
    recipe = recipe_for(target, model, encoding, activations, calibration_data is not None, int8_io)
    return save_for_target(
        target, recipe, model, path, calibration_data, input_signature, endpoints, check, progress
    )


@chief_writes
def save_onnx(
    model: keras.Layer,
    path: files.Path,
    *,
    encoding: str = "packed",
    activations: str | None = None,
    calibration_data: Any = None,
    input_signature: Sequence[Any] | None = None,
    endpoints: Mapping[str, Any] | None = None,
    check: bool = True,
    progress: bool | None = None,
) -> Report:
    """Writes an `.onnx` file in which each weight is stored at its own bits.

    The grids of `compress(runtime="onnx")` go to ONNX Runtime's integer kernels. Free codebooks
    need only standard operators, and are decoded when the file is loaded.

    >>> clustered = wb.cluster_weights(model, 4)
    >>> report = wb.export.save_onnx(clustered, "mlp.onnx")
    >>> import onnxruntime
    >>> session = onnxruntime.InferenceSession("mlp.onnx")
    >>> (outputs,) = session.run(None, {session.get_inputs()[0].name: x})
    >>> np.allclose(outputs, clustered(x), atol=1e-5)
    True

    The arguments are those of `save_litert`, without the encoding `"micro"` and int16 activations.
    With several `endpoints`, `path` is a folder. It gets an `.onnx` file for each, and one file of
    the weights that they share.

    Raises:
        ValueError: If the model does not convert, or the file is wrong. `path` is then unchanged.
    """
    arguments.one_of("encoding", encoding, _ENCODINGS)
    recipe = recipe_for(ONNX, model, encoding, activations, calibration_data is not None)
    return save_for_target(
        ONNX, recipe, model, path, calibration_data, input_signature, endpoints, check, progress
    )


def recipe_for(
    target: Target,
    model: keras.Layer | None,
    encoding: str,
    activations: str | None,
    has_data: bool,
    int8_io: bool = False,
) -> Recipe:
    """Checks the arguments that say what kind of file to write. The model may not be known yet."""
    if model is not None:
        _model.check_model(model)
    has_ranges = model is not None and has_learned_ranges(model)
    if activations is None:
        is_static = encoding == "int8" or has_ranges
        activations = "float" if encoding == "dense" else "int8" if is_static else "dynamic"
    arguments.one_of(f"For {target.title}, activations", activations, target.activations)
    is_static = Recipe(activations=activations).is_static
    if encoding == "dense" and activations != "float":
        raise ValueError("encoding='dense' computes in floats. Leave out activations.")
    if arguments.flag("int8_io", int8_io) and activations != "int8":
        raise ValueError(
            "int8_io applies only with encoding='int8' or 'micro', or int8 activations."
        )
    if has_ranges and activations == "int16":
        raise ValueError("The model has learned ranges for int8. Call strip_quantization first.")
    if is_static and not (has_data or has_ranges):
        without = ", and activations='dynamic'" * ("dynamic" in target.activations)
        raise ValueError(
            f"A file with {activations} activations needs calibration_data: about a hundred "
            f"inputs. Only a quantized model that has been trained does without{without}."
        )
    # By default, a quantized model's file rounds no more than the model does.
    calibrates = is_static and has_data and (not has_ranges or encoding == "int8" or int8_io)
    rounds_weights = calibrates or (encoding == "int8" and not has_ranges)
    target.check_installed()
    return Recipe(encoding, activations, calibrates, rounds_weights, int8_io)


def runtime_bytes(
    model: keras.Layer,
    contents: Mapping[_model.Weight, Content],
    target: Target,
    activations: str | None,
    batches: list[Any],
) -> int:
    """The size of the usual file for the model with these `contents` in some of its weights."""
    recipe = recipe_for(target, None, target.encoding, activations, bool(batches))
    exported = ExportedModel.of(model, target.title, contents=contents)
    examples = {
        name: _data.signature_batches(endpoint.signature, batches)
        for name, endpoint in exported.endpoints.items()
        if recipe.calibrates
    }
    with leftovers.temporary_folder() as folder:
        export = Export(target, recipe, exported, examples, os.path.join(folder, "model"))
        return export.run(check=False).file_bytes


@contextlib.contextmanager
def float_file(
    model: keras.Layer, target: Target, signature: Any = None, data: Any = None, check: bool = False
) -> Iterator[str | None]:
    """The path of a temporary file in floats, or None if the format cannot hold one so large."""
    exported = ExportedModel.of(model, target.title, signature, contents={})
    with leftovers.temporary_folder() as folder:
        path, examples = os.path.join(folder, "float"), _examples(exported, data, False)
        try:
            Export(target, Recipe("dense", "float"), exported, examples, path).run(check)
        except TooLarge:
            yield None
        else:
            yield path


def save_for_target(
    target: Target,
    recipe: Recipe,
    model: keras.Layer,
    path: files.Path,
    data: Any,
    input_signature: Any = None,
    endpoints: Any = None,
    check: bool = True,
    progress: bool | None = None,
) -> Report:
    path, check = files.as_path(path), arguments.flag("check", check)
    show = None if progress is None else arguments.flag("progress", progress)
    exported = ExportedModel.of(
        model, target.title, input_signature, endpoints, drops_zeros=target.drops_zeros
    )
    examples = _examples(exported, data, endpoints is not None)
    if recipe.calibrates and (lacking := exported.endpoints.keys() - examples.keys()):
        raise ValueError(f"Integer activations need calibration_data for {min(lacking)} too.")
    with target.staging(path, list(exported.endpoints)) as staged:
        export = Export(target, recipe, exported, examples, staged, show)
        report = export.run(check, may_fix_batch=input_signature is None)
    if export.exported.signatures != exported.signatures and not target.has_fixed_sizes:
        warnings.warn(
            f"{target.title} needs a fixed batch size for {model.name}, so {path} takes batches of "
            "1. Pass input_signature for another size.",
            stacklevel=4,
        )
    if endpoints is None and _data.has_preprocessor(model):
        warnings.warn(
            f"{path} cannot hold the preprocessor of {model.name}. The file's inputs are what "
            "model.preprocessor returns. save_packed keeps it.",
            stacklevel=4,
        )
    return report


def _examples(exported: ExportedModel, data: Any, is_by_endpoint: bool) -> dict[str, list[Arrays]]:
    if data is None:
        return {}
    by_endpoint = data if is_by_endpoint else dict.fromkeys(exported.endpoints, data)
    if not (isinstance(by_endpoint, Mapping) and by_endpoint.keys() <= exported.endpoints.keys()):
        raise ValueError(
            "With endpoints, calibration_data must be a dict whose keys are among "
            f"{', '.join(exported.endpoints)}."
        )
    examples = {}
    for name, each in by_endpoint.items():
        endpoint = exported.endpoints[name]
        given = _data.calibration_inputs(endpoint.model, each, endpoint.signature)
        examples[name] = _data.signature_batches(endpoint.signature, given)
    return examples
