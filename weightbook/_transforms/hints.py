"""Keeps a weight's groups or grid on a plain variable, for an exporter to use later.

They cannot be found from the values alone, so the variable keeps its codebook as a hint. The hint
holds no indices, and is used only while it still gives the values bit for bit.

Keras lets each layer that has `save_assets` add files to a .keras archive, and ignores them when it
loads a layer that has no `load_assets`. So a layer with hints adds a packed file of them, with
blank indices, and the model still opens where weightbook is not installed.
"""

import functools
import os
import zlib
from collections.abc import Iterable

import keras
import numpy as np

from weightbook import _model, _packed_file, kernels
from weightbook._base import flags
from weightbook._codebooks import NUMPY, Codebook, Content
from weightbook._compat import keras_layers
from weightbook._packed_file import StoredWeight, manifest
from weightbook._transforms import shadowing, substitution

FILE = "weightbook.safetensors"
_ATTRIBUTE = "_weightbook_hint"


def set_hint(variable: keras.Variable, codebook: Codebook | None) -> None:
    """Remembers the codebook, unless the values alone would give it."""
    if codebook is not None and not codebook.spec.is_plain:
        vars(variable)[_ATTRIBUTE] = codebook.with_arrays(indices=codebook.spec.blank_indices)


def hint_of(variable: keras.Variable) -> Codebook | None:
    """The hint of the variable's transform, or else the one that was left on the variable."""
    transform = substitution.source_of(variable)
    return transform.hint() if transform else vars(variable).get(_ATTRIBUTE)


@flags.uncompiled()
def recall(variable: keras.Variable, values: np.ndarray) -> Codebook | None:
    """The remembered codebook, if it gives `values`."""
    if (hint := hint_of(variable)) is None:
        return None
    spec, arrays = hint.spec, hint.arrays
    if spec.is_grid:
        indices = spec.nearest_on_grid(arrays, values)
    else:
        normalized = spec.remove_column_factors(arrays, values, NUMPY)
        table = spec.channel_table(arrays, NUMPY)
        indices = kernels.nearest_centroid(normalized, table, spec.axis).numpy()
    codebook = hint.with_arrays(indices=indices)
    return codebook if np.array_equal(codebook.dense(), values) else None


def save_with(layer: keras.Layer) -> None:
    """Makes Keras save the hints of the layer's own variables, if there are any."""
    if "save_assets" not in vars(layer) and _hinted(layer):
        shadowing.shadow(layer, "save_assets", functools.partial(_save_assets, layer))


def restore(model: keras.Layer, stored: Iterable[tuple[StoredWeight, Content]]) -> None:
    """Gives each hint to the variables that have the values that it was saved with.

    A layer does not know its place in the model that is saved, so it cannot record a key.
    """
    books = {(item.shape, item.entry["values_crc32"]): content for item, content in stored}
    shapes = {shape for shape, _ in books}
    for weight in _model.weights(model):
        variable, shape = weight.variable, weight.shape
        if shape in shapes and isinstance(book := books.get((shape, _crc32(variable))), Codebook):
            set_hint(variable, book)
            save_with(weight.layer)


def _hinted(layer: keras.Layer) -> list[tuple[keras.Variable, Codebook]]:
    """A variable that has a transform is left out, as its wrapper saves the codebook."""
    plain = (v for v in keras_layers.own_variables(layer) if substitution.source_of(v) is None)
    return [(variable, hint) for variable in plain if (hint := hint_of(variable))]


def _save_assets(layer: keras.Layer, folder: str) -> None:
    if save_own := getattr(type(layer), "save_assets", None):
        save_own(layer, folder)
    if not (hinted := _hinted(layer)):
        return
    writer = _packed_file.PackedWriter()
    for i, (variable, hint) in enumerate(hinted):
        fields, tensors = _packed_file.encode_codebook(
            hint, _packed_file.Rounded(hint.centroids), True
        )
        entry = manifest.new_entry(str(i), variable) | fields
        writer.add_weight(entry | {"values_crc32": _crc32(variable)}, tensors)
    writer.write(os.path.join(folder, FILE))


def _crc32(variable: keras.Variable) -> int:
    return zlib.crc32(np.ascontiguousarray(substitution.latent(variable)).view(np.uint8).data)
