"""A stripped model's .keras file, with members that keep its groups, grids and learned ranges.

Each such member is a packed file, which has a version and checksums. Keras ignores them. The layers
write their own (see `hints.save_with`), and one at the top holds the ranges.
"""

import zipfile

import keras

from weightbook import _packed_file, _stacking
from weightbook._base import files, leftovers
from weightbook._base.damage import reporting_damage
from weightbook._transforms import hints
from weightbook.quantization._record import (
    check_record,
    check_recordable,
    quantization_record,
    restore_ranges,
    wrap_from_record,
)


def save_stripped(model: keras.Model, path: str) -> None:
    """Writes the original architecture, with what `wb.load_model` keeps for exporters."""
    check_recordable(model, "A stripped .keras file")
    with files.replacing(path, ".keras") as staged:
        _stacking.strip(model).save(staged)
        if record := quantization_record(model):
            writer, member = _packed_file.PackedWriter(), f"{staged}.member"
            writer.add_quantization(record)
            writer.write(member)
            with zipfile.ZipFile(staged, "a") as archive:
                archive.write(member, hints.FILE)


def with_own_members(model: keras.Model, local: str, path: str) -> keras.Model:
    """Completes a model that Keras has loaded from `local`, which messages call `path`."""
    record, stored = None, []
    with (
        reporting_damage(path, zipfile.BadZipFile),
        zipfile.ZipFile(local) as archive,
        leftovers.temporary_folder() as folder,
    ):
        for name in archive.namelist():
            if name.rpartition("/")[2] != hints.FILE:
                continue
            member = archive.extract(name, folder)
            with _packed_file.open_packed(member, f"{name} in {path}") as file:
                stored += [(item, item.load()) for item in file.weights]
                record = record or file.quantization
        hints.restore(model, stored)
    if record:
        check_record(model, record, path, wraps=True)
        model = wrap_from_record(model, record)
        restore_ranges(model, record)
    return model
