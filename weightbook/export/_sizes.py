"""The size of a runtime's file, which `compress` can learn only by writing one."""

import os
from collections.abc import Mapping
from typing import Any

import keras

from weightbook._base import leftovers
from weightbook._codebooks import Content
from weightbook._model import Weight
from weightbook.export._litert import saving as litert
from weightbook.export._onnx import saving as onnx
from weightbook.export._runtime.source import Source


def runtime_bytes(
    model: keras.Layer, contents: Mapping[Weight, Content], runtime: str, batches: list[Any]
) -> int:
    """For the model with these `contents` in some of its weights. Only "micro" uses `batches`."""
    source = Source.of(model, None, runtime, contents)
    with leftovers.temporary_folder() as folder:
        path = os.path.join(folder, "model")
        if runtime == "onnx":
            return onnx.write(source, path, None, check=False).file_bytes
        data = ((x,) for x in batches) if runtime == "micro" else None
        writer = litert.Writer(source, path, data, check=False, may_fix_batch=True)
        return writer.write("micro" if runtime == "micro" else "packed").file_bytes
