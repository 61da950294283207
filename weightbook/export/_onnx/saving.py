"""`save_onnx`."""

import dataclasses
import os
import re
import warnings
from collections.abc import Sequence
from typing import Any

import keras

from weightbook import _isolated, _model, distribute, quantization
from weightbook._base import arguments, files
from weightbook._codebooks import Codebook
from weightbook._isolated import OnnxConverter, OnnxRunner
from weightbook.export._runtime import extras, grids, writing
from weightbook.export._runtime.checking import INTEGER_LIMIT, Checker
from weightbook.export._runtime.files import layer_names
from weightbook.export._runtime.report import Report
from weightbook.export._runtime.source import (
    Source,
    check_size,
    input_name,
    output_name,
    warn_of_preprocessor,
    widened,
)

# The newest that tf2onnx writes.
_OPSET = 18
# tf2onnx takes many times the memory of the constants that it sees. So it is not shown a weight
# with this many values.
_MIN_HIDDEN_SIZE = 2**16
_NO_KERNEL = "no faster integer kernel for its op, so it is decoded when the file is loaded"


@distribute.chief_writes
def save_onnx(
    model: keras.Layer,
    path: files.Path,
    *,
    calibration_data: Any = None,
    input_signature: Sequence[Any] | None = None,
    check: bool = True,
) -> Report:
    """Writes an `.onnx` file in which each weight is stored at its own bits.

    The grids of `compress(runtime="onnx")` go to ONNX Runtime's integer kernels. Free codebooks
    need only standard operators, and are decoded when the file is loaded. A quantized model's
    activations are rounded to the ranges that it learned.

    >>> clustered = wb.cluster_weights(model, 4)
    >>> report = wb.export.save_onnx(clustered, "mlp.onnx")
    >>> import onnxruntime
    >>> session = onnxruntime.InferenceSession("mlp.onnx")
    >>> (outputs,) = session.run(None, {session.get_inputs()[0].name: x})
    >>> np.allclose(outputs, clustered(x), atol=1e-5)
    True

    Args:
        model: A clustered model, or a stripped one.
        path: The file.
        calibration_data: Typical inputs of the file, to check it on, as for `save_litert`.
        input_signature: As for `save_saved_model`.
        check: As for `save_litert`.

    Raises:
        ValueError: If the model does not convert, or the file is wrong. `path` is then unchanged.
    """
    path, check = files.as_path(path), arguments.flag("check", check)
    extras.check_installed("onnx")
    source = Source.of(model, input_signature, "ONNX")
    source = dataclasses.replace(source, rounds_activations=quantization.has_learned_ranges(model))
    with files.replacing(path) as staged:
        report = write(source, staged, calibration_data, check)
    warn_of_preprocessor(model, path)
    return report


def write(source: Source, path: str, data: Any, check: bool) -> Report:
    """`path` must be in a folder of its own, which gets scratch files too."""
    from weightbook.export._onnx import decoding, graph, products, trained  # These need the extra.

    model, converted = source.model, f"{path}.converted"
    check_size(model, sum(content.nbytes for content in source.contents.values()), "in ONNX")
    examples = [] if data is None else _model.signature_batches(model, source.signature, data)
    hidden = [
        weight
        for weight, content in source.contents.items()
        if isinstance(content, Codebook) or content.size >= _MIN_HIDDEN_SIZE
    ]
    outputs = layer_names(model, source.save(f"{path}.saved", hidden))
    _convert(model, f"{path}.saved", converted)
    weights = {input_name(i): weight for i, weight in enumerate(hidden, len(source.specs))}
    contents = {name: source.contents[weight] for name, weight in weights.items()}
    codebooks = {name: each for name, each in contents.items() if isinstance(each, Codebook)}
    finder = grids.Finder(source.codebooks)
    trained_finder = grids.Finder(source.codebooks | source.trained_grids())

    def write_with(floats: set[str]) -> writing.Uses:
        edited = graph.Graph(converted)
        for node in graph.with_nested(edited.nodes):
            if node.op_type == OnnxConverter.KEPT_EINSUM:
                node.op_type = "Einsum"
        for name, content in contents.items():
            if not isinstance(content, Codebook):
                edited.set_constant(name, content.astype(widened(content.dtype.name), copy=False))
        if source.rounds_activations:
            trained.use_integers(edited, codebooks, trained_finder)
        uses = products.use_integers(edited, codebooks, finder, floats)
        # A weight that some node still reads is decoded, ahead of all the others.
        used, nodes = edited.drop_unused(), edited.take_nodes()
        for name in filter(used.__contains__, codebooks):
            decoding.OnnxOps(edited).decode(codebooks[name], name)
            is_grid = weights[name].key in finder.grids
            uses.slow[weights[name].key] = _NO_KERNEL if is_grid else writing.FREE_CODEBOOK
        edited.nodes += nodes
        edited.rename_ports(
            {input_name(i): name for i, name in enumerate(source.specs)},
            {
                output_name(i): name + "_output" * (name in source.specs)
                for i, name in enumerate(outputs)
            },
        )
        edited.write(path)
        return uses

    checker = Checker(source, examples, check)
    if not source.rounds_activations:
        uses, outcome = writing.write_checked(write_with, checker, OnnxRunner, path)
    else:
        uses, outcome = write_with(set()), checker.run(OnnxRunner, path)
        if not outcome.passes(INTEGER_LIMIT):
            warnings.warn(
                f"With the ranges that {model.name} learned, the file {outcome}. So it has floats "
                "between its products.",
                stacklevel=4,
            )
            return write(dataclasses.replace(source, rounds_activations=False), path, data, check)
    return Report(OnnxRunner.NAME, os.path.getsize(path), outcome.error, uses.slow)


def _convert(model: keras.Layer, folder: str, path: str) -> None:
    with _isolated.Child(OnnxConverter) as converter:
        try:
            converter.call("convert", folder, path, _OPSET)
            failure = None
        except _isolated.ChildError as error:
            failure = " ".join(str(error).split())[:300].rstrip(".")
    if missing := re.findall(r"Tensorflow op \[(.*): (\w+)\] is not supported", converter.log):
        places = {op: re.sub(r"^(\w*PartitionedCall\w*/)+", "", place) for place, op in missing}
        failure = "it has no " + " or ".join(f"{op} (in {places[op]})" for op in sorted(places))
    if failure:
        raise ValueError(
            f"{model.name} cannot be converted by tf2onnx: {failure}. Use other ops there, or "
            "export with save_litert or save_saved_model."
        )
