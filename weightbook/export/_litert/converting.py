"""`save_litert`."""

import importlib.util
import warnings
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook import _model, distribute
from weightbook._base import arguments, files
from weightbook._codebooks import Codebook
from weightbook.embeddings import ClusteredEmbedding, DynamicEmbedding
from weightbook.export import _reading, _serving

_ENCODINGS = ("packed", "dense", "int8")


@distribute.chief_writes
def save_litert(
    model: keras.Layer,
    path: files.Path,
    *,
    encoding: str = "packed",
    calibration_data: Any = None,
    int8_io: bool = False,
    input_signature: Sequence[Any] | None = None,
) -> None:
    """Writes a `.tflite` file that runs on the stock LiteRT interpreter, with built-in ops only.

    >>> clustered = wb.cluster_weights(model, 4)
    >>> wb.export.save_litert(clustered, "mlp.tflite")
    >>> from ai_edge_litert.interpreter import Interpreter
    >>> serve = Interpreter("mlp.tflite").get_signature_runner()
    >>> (input_name,) = serve.get_input_details()
    >>> np.allclose(serve(**{input_name: x})["output_0"], clustered(x), atol=1e-5)
    True

    Args:
        model: A clustered model, or a stripped one.
        path: The file.
        encoding: `"packed"` is the smallest, and decodes its weights in the first inference.
            `"dense"` stores floats, and `"int8"` computes in integers throughout. All three
            keep the clusters and the zeros.
        calibration_data: For `"int8"`, typical inputs, about a hundred: an array, or a list
            or dict of arrays for a model with several inputs.
        int8_io: For `"int8"`, make the inputs and outputs int8 too, rather than float32.
        input_signature: As for `save_saved_model`.
    """
    _model.check_model(model)
    _check_no_lookup(model)
    path, int8_io = files.as_path(path), arguments.flag("int8_io", int8_io)
    if encoding not in _ENCODINGS:
        raise ValueError(f"encoding must be one of {', '.join(_ENCODINGS)}; got {encoding!r}.")
    if encoding == "int8" and calibration_data is None:
        raise ValueError("encoding='int8' needs calibration_data: about a hundred typical inputs.")
    if encoding != "int8" and (calibration_data is not None or int8_io):
        raise ValueError("calibration_data and int8_io apply only with encoding='int8'.")
    if encoding == "packed" and importlib.util.find_spec("ai_edge_litert") is None:
        raise ImportError(
            "A packed LiteRT file needs the extra `litert`: pip install ai-edge-litert"
        )

    signature = _named(_model.signature_of(model, input_signature))
    samples = _model.signature_batches(signature, calibration_data) if encoding == "int8" else None
    items = list(_reading.read(model))
    constants = [_serving.constant(item) for item in items if _serving.is_read_only(item)]

    def convert(signature: list[Any]) -> bytes:
        # The converter's input is a temporary SavedModel, with the weights as float constants.
        with files.staging(path) as folder:
            _serving.save(model, constants, signature, folder)
            return _convert(folder, samples, int8_io)

    try:
        data = convert(signature)
    except _ConversionError as error:
        # A recurrent layer converts only with a fixed batch size.
        single = keras.tree.map_structure(_with_batch_of_one, signature)
        if input_signature is not None or single == signature:
            raise ValueError(f"{model.name} {error}") from error
        try:
            data = convert(single)
        except _ConversionError:
            raise ValueError(f"{model.name} {error}") from error
        warnings.warn(
            f"LiteRT needs a fixed batch size for {model.name}, so {path} takes batches of 1. "
            "Pass input_signature for another size.",
            stacklevel=2,
        )
    if encoding == "packed":
        from weightbook.export._litert import packing  # It needs the extra `litert`.

        codebooks = [item.content for item in items if isinstance(item.content, Codebook)]
        data = packing.pack(data, codebooks)
    files.write_bytes(path, data)


def _check_no_lookup(model: keras.Layer) -> None:
    for layer in _model.layers(model):
        if isinstance(layer, DynamicEmbedding | ClusteredEmbedding):
            raise ValueError(
                f"LiteRT has no ops to look up the keys of {layer.name}. Use save_saved_model, or "
                "export the part of the model that follows the tables."
            )


class _ConversionError(Exception):
    """Why the converter failed, as the rest of a sentence that starts with the model's name."""


def _convert(folder: str, samples: list[dict[str, np.ndarray]] | None, int8_io: bool) -> bytes:
    converter = tf.lite.TFLiteConverter.from_saved_model(folder, ["serving_default"])
    if samples is not None:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
        converter.representative_dataset = lambda: iter(samples)
        if int8_io:
            converter.inference_input_type = converter.inference_output_type = tf.int8
    try:
        return converter.convert()
    except Exception as error:  # The converter's own class of error is not public.
        lines = [line.split("error: ")[-1] for line in str(error).splitlines() if "error: " in line]
        raise _ConversionError(
            f"cannot be converted to LiteRT's built-in ops: {(lines or [str(error)])[0][:300]}. An "
            "input_signature with fixed sizes may help."
        ) from error


def _named(signature: list[Any]) -> list[Any]:
    """Gives each input a name, which is how the interpreter and calibration refer to it."""
    specs = []
    for i, (path, spec) in enumerate(keras.tree.flatten_with_path(signature)):
        if not isinstance(spec, tf.TensorSpec):
            raise ValueError(f"LiteRT takes only dense inputs; input_signature has {spec}.")
        name = spec.name or (path[-1] if isinstance(path[-1], str) else f"input_{i}")
        specs.append(tf.TensorSpec(spec.shape, spec.dtype, name))
    return keras.tree.pack_sequence_as(signature, specs)


def _with_batch_of_one(spec: tf.TensorSpec) -> tf.TensorSpec:
    shape = spec.shape.as_list()
    return tf.TensorSpec([shape[0] or 1, *shape[1:]] if shape else [], spec.dtype, spec.name)
