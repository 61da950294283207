"""Keeps a weight's groups or grid on a plain variable, for an exporter to use later.

They cannot be found from the values alone, so the variable keeps its codebook as a hint. The hint
holds no indices, and is used only while it still gives the values bit for bit.
"""

import keras
import numpy as np

from weightbook import _codebooks, kernels
from weightbook._codebooks import NUMPY, Codebook
from weightbook._model.transforms import substitution

_ATTRIBUTE = "_weightbook_hint"


def set_hint(variable: keras.Variable, codebook: Codebook | None) -> None:
    """Remembers the codebook, unless the values alone would give it."""
    if codebook is not None and not codebook.spec.is_plain:
        vars(variable)[_ATTRIBUTE] = codebook.with_arrays(indices=codebook.spec.blank_indices)


def hint_of(variable: keras.Variable) -> Codebook | None:
    """The hint of the variable's transform, or else the one that was left on the variable."""
    transform = substitution.source_of(variable)
    return transform.hint() if transform else vars(variable).get(_ATTRIBUTE)


@kernels.uncompiled()
def recall(variable: keras.Variable, values: np.ndarray) -> Codebook | None:
    """The remembered codebook, if it gives `values`."""
    if (hint := hint_of(variable)) is None:
        return None
    spec, arrays = hint.spec, hint.arrays
    if spec.is_grid:
        indices = _codebooks.nearest_on_grid(spec, arrays, values)
    else:
        normalized = _codebooks.remove_column_factors(spec, arrays, values, NUMPY)
        table = _codebooks.channel_table(spec, arrays, NUMPY)
        indices = kernels.nearest_centroid(normalized, table, spec.axis).numpy()
    codebook = hint.with_arrays(indices=indices)
    return codebook if np.array_equal(codebook.dense(), values) else None
