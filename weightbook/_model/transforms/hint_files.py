"""Carries the hints of a stripped model through a .keras file.

Keras lets each layer that has `save_assets` add files to the archive, and ignores them when it
loads a layer that has no `load_assets`. So a layer with hints adds a packed file of them, with
blank indices, and the model still opens where weightbook is not installed.
"""

import functools
import os
import zlib
from collections.abc import Iterable

import keras
import numpy as np

from weightbook import _codebooks
from weightbook._codebooks import Codebook, Content, StoredWeight
from weightbook._compat import keras_layers
from weightbook._model.structure import walking
from weightbook._model.transforms import hints, shadowing, substitution

HINT_FILE = "weightbook.safetensors"


def save_hints_with(layer: keras.Layer) -> None:
    """Makes Keras save the hints of the layer's own variables, if there are any."""
    if "save_assets" not in vars(layer) and _hinted(layer):
        shadowing.shadow(layer, "save_assets", functools.partial(_save_assets, layer))


def restore_hints(model: keras.Layer, stored: Iterable[tuple[StoredWeight, Content]]) -> None:
    """Gives each hint to the variables that have the values that it was saved with.

    A layer does not know its place in the model that is saved, so it cannot record a key.
    """
    books = {(item.shape, item.entry["values_crc32"]): content for item, content in stored}
    shapes = {shape for shape, _ in books}
    for weight in walking.weights(model):
        variable, shape = weight.variable, tuple(weight.variable.shape)
        if shape in shapes and isinstance(book := books.get((shape, _crc32(variable))), Codebook):
            hints.set_hint(variable, book)
            save_hints_with(weight.layer)


def _hinted(layer: keras.Layer) -> list[tuple[keras.Variable, Codebook]]:
    """A variable that has a transform is left out, as its wrapper saves the codebook."""
    plain = (v for v in keras_layers.own_variables(layer) if substitution.source_of(v) is None)
    return [(variable, hint) for variable in plain if (hint := hints.hint_of(variable))]


def _save_assets(layer: keras.Layer, folder: str) -> None:
    if save_own := getattr(type(layer), "save_assets", None):
        save_own(layer, folder)
    if not (hinted := _hinted(layer)):
        return
    writer = _codebooks.PackedWriter()
    for i, (variable, hint) in enumerate(hinted):
        fields, tensors = _codebooks.encode_codebook(hint, _codebooks.Rounded(hint.centroids), True)
        entry = _codebooks.new_entry(str(i), variable) | fields
        writer.add_weight(entry | {"values_crc32": _crc32(variable)}, tensors)
    writer.write(os.path.join(folder, HINT_FILE))


def _crc32(variable: keras.Variable) -> int:
    return zlib.crc32(np.ascontiguousarray(substitution.values_of(variable)).view(np.uint8).data)
