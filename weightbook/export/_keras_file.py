"""A stripped model's .keras file, with members that keep its groups, grids and learned ranges.

Each such member is a packed file, which has a version and checksums. Keras ignores them. The layers
write their own (see `_model.save_hints_with`), and one at the top holds the ranges.
"""

import os
import shutil
import tempfile
import zipfile
from collections.abc import Mapping
from typing import Any

import keras

from weightbook import _codebooks, _model, _stacking, quantization
from weightbook._base import files


def save_stripped(model: keras.Model, path: str) -> None:
    """Writes the original architecture, from which `load_keras` gets back what exporters need."""
    quantization.check_recordable(model, "A stripped .keras file")
    with files.replacing(path, ".keras") as staged:
        _stacking.strip(model).save(staged)
        if record := quantization.record_of(model):
            writer, member = _codebooks.PackedWriter(), f"{staged}.member"
            writer.add_quantization(record)
            writer.write(member)
            with zipfile.ZipFile(staged, "a") as archive:
                archive.write(member, _model.HINT_FILE)


def load_keras(path: files.Path, *, custom_objects: Mapping[str, Any] | None = None) -> Any:
    """Loads a .keras file to export it, with the groups and grids that its weights had.

    >>> small = wb.compress(model, bits=4, runtime="litert")
    >>> wb.strip_clustering(small).save("stripped.keras")
    >>> wb.export.save_packed(wb.export.load_keras("stripped.keras"), "mlp.safetensors")
    >>> loaded = wb.export.load_packed("mlp.safetensors", clustered=True)
    >>> wb.clustering.codebooks(loaded)["hidden/kernel"].grid.scales.shape
    (1, 16)

    `keras.saving.load_model` gives the same values, but only as floats.

    Args:
        path: Any .keras file. It is opened in Keras's safe mode.
        custom_objects: Classes and functions that are not registered with Keras, by name.

    Returns:
        An uncompiled model. If a command wrote the file from a quantized model, the result is
        quantized too, and has its ranges.

    Raises:
        ValueError: If the file is damaged or newer.
    """
    path = files.as_path(path)
    if not path.endswith(".keras"):
        raise ValueError(f"path must end in .keras; got {path}.")
    with files.readable(path) as local:
        model = keras.saving.load_model(local, custom_objects, compile=False, safe_mode=True)
        return with_own_members(model, local, path)


def with_own_members(model: keras.Model, local: str, path: str) -> keras.Model:
    """Completes a model that Keras has loaded from `local`, which messages call `path`."""
    if not path.lower().endswith(".keras"):
        return model
    record, stored = None, []
    with (
        _codebooks.reporting_damage(path, zipfile.BadZipFile),
        zipfile.ZipFile(local) as archive,
        tempfile.TemporaryDirectory() as folder,
    ):
        for name in archive.namelist():
            if name.rpartition("/")[2] != _model.HINT_FILE:
                continue
            with archive.open(name) as member, open(copy := os.path.join(folder, "m"), "wb") as out:
                shutil.copyfileobj(member, out)
            with _codebooks.open_packed(copy, f"{name} in {path}") as file:
                stored += [(item, item.load()) for item in file.weights]
                record = record or file.quantization
        _model.restore_hints(model, stored)
    if record:
        quantization.check_record(model, record, path, wraps=True)
        model = quantization.wrap_from_record(model, record)
        quantization.restore_ranges(model, record)
    return model
