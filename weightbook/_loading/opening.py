"""Tells a file's format from its content, and hands it to the reader for that."""

import contextlib
import os
import re
import zipfile
from collections.abc import Callable, Mapping
from typing import Any

import keras

from weightbook import _isolated, _packed_file, export
from weightbook._base import files
from weightbook._loading.keras_2 import archive, hdf5, saved_model
from weightbook._loading.keras_2.refusals import Refusal, unknown
from weightbook.export._keras_file import with_own_members

# It opens a Keras 2 model, and gives None for one of Keras 3.
_Reader = Callable[[str], keras.Model | None]
# What users bring in place of a Keras model, by a pattern for the first bytes. A packed file starts
# with a length, which may look like any of these, but its ninth byte is "{".
_OTHER_FORMATS = {
    rb"....TFL3": "a LiteRT model",
    rb"\x08.[\x12\x1a\x22\x28\x32\x3a]": "an ONNX model",
    rb"GGUF": "a GGUF model",
    rb"\x80[\x02-\x05]": "a pickle",
    rb"PK\x03\x04": "a zip file, such as PyTorch's",
}


def load_model(path: files.Path, custom_objects: Mapping[str, Any] | None = None) -> keras.Model:
    """Opens a model of Keras 2 or Keras 3, or a packed file, as a Keras 3 model.

    A Keras 2 model may be an .h5 file, a .keras file or a SavedModel. It gives the outputs that it
    gave in Keras 2, and tf-keras need not be installed. No code in a file is ever run. The model is
    not compiled. Unlike Keras's own function, it gives a stripped model its groups and grids back.

    >>> model.save("model.keras")
    >>> opened = wb.load_model("model.keras")
    >>> np.array_equal(opened(x), model(x))
    True

    Args:
        path: The file, or a SavedModel's folder.
        custom_objects: Your own classes and functions by name, written for Keras 3. The function
            of a Keras 2 `Lambda` layer goes under that layer's name.

    Raises:
        ValueError: It is no Keras model, or has a layer that cannot be opened rightly.
        OSError: It cannot be read.
    """
    path = files.as_path(path)
    if not isinstance(custom_objects, Mapping | None):
        raise ValueError(f"custom_objects must be a dict; got {custom_objects!r}.")
    objects = dict(custom_objects or {})
    if files.is_folder(path) and files.exists(os.path.join(path, "saved_model.pb")):
        return _load_keras(path, path, saved_model.load, objects)
    if files.exists(f"{path}.index") or path.endswith(".weights.h5"):
        raise ValueError(f"{path} holds only weights. Save the whole model with model.save.")
    if os.path.basename(path) == "saved_model.pb":
        raise ValueError(f"{path} is a part of a SavedModel. Give its folder.")
    with files.readable(path) as local:
        if reader := _reader_for(local, path):
            return _load_keras(local, path, reader, objects)
    with _packed_file.open_packed(path) as packed:  # A plain model would lack the learned ranges.
        is_quantized = packed.quantization is not None
    return export.load_packed(path, clustered=is_quantized, custom_objects=objects)


def _reader_for(local: str, path: str) -> _Reader | None:
    """It is None for what can only be a packed file."""
    with open(local, "rb") as file:
        start = file.read(16)
    suffix = os.path.splitext(path)[1].lower()
    if start.startswith(b"PK") and (suffix == ".keras" or _is_keras_archive(local)):
        return archive.load
    for pattern, kind in _OTHER_FORMATS.items():
        if start[8:9] != b"{" and re.match(pattern, start, re.DOTALL):
            raise ValueError(
                f"{path} is {kind}, and weightbook needs a Keras model. Give the .keras file, .h5 "
                "file or Keras 2 SavedModel that it was made from."
            )
    # Up to 2.12, Keras also wrote HDF5 under the name .keras.
    if start.startswith(b"\x89HDF") or suffix in (".h5", ".hdf5"):
        _check_hdf5(local, path)  # A zip file has checksums instead.
        return hdf5.load
    return archive.load if suffix == ".keras" else None


def _is_keras_archive(local: str) -> bool:
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(local) as file:
        return {"config.json", "metadata.json"} <= set(file.namelist())
    return False


def _check_hdf5(local: str, path: str) -> None:
    try:
        with _isolated.Child(_isolated.Hdf5Checker) as child:
            child.call("check", os.path.abspath(local))
    except _isolated.ChildError as error:
        cause = "reading it hangs or crashes" if isinstance(error, _isolated.Crash) else error
        raise ValueError(
            f"Keras cannot open {path}: it is damaged, or not an HDF5 file ({str(cause)[:200]}). "
            "Copy or save it again."
        ) from error


def _load_keras(local: str, path: str, reader: _Reader, objects: dict[str, Any]) -> keras.Model:
    try:
        with keras.saving.custom_object_scope(objects):
            if (model := reader(local)) is not None:
                return model
            model = keras.saving.load_model(local, compile=False, safe_mode=True)
    except Refusal as error:
        raise ValueError(f"Cannot open {path}: {error}") from error
    except Exception as error:  # A layer's from_config may raise anything.
        raise ValueError(f"Keras cannot open {path}: {_cause(error)}") from error
    return with_own_members(model, local, path) if reader is archive.load else model


def _cause(error: BaseException) -> str:
    """The first thing that went wrong. Keras wraps it in the whole config, many times."""
    while error.__context__ is not None:
        error = error.__context__
    text = str(error).split("Full object config")[0].strip()
    if missing := re.search(r"Could not locate \w+ '(.*?)'|Unknown [\w ]+: '(.*?)'", text):
        return unknown(missing[1] or missing[2])
    if "lambda" in text.lower() and "safe" in text:
        return "it holds a Python lambda, which is code. Load it with Keras, if you trust it."
    return text[:400]  # The rest is usually a config, which can run to pages.
