"""Lets a stripped or loaded weight be exported in the groups, or on the grid, that it had.

Groups and scales cannot be found from the values alone, so the variable keeps its codebook as a
hint. The hint holds no indices, and is used only while it still gives the values bit for bit.
"""

import keras
import numpy as np

from weightbook import _codebooks, _model, kernels
from weightbook._codebooks import NUMPY, Codebook


def as_hint(codebook: Codebook) -> Codebook | None:
    """The codebook without its indices, or None if the values alone would give it."""
    if codebook.spec.is_plain:
        return None
    return codebook.with_arrays(indices=np.broadcast_to(0, codebook.indices.shape))


@kernels.uncompiled()
def recall(variable: keras.Variable, values: np.ndarray) -> Codebook | None:
    """The remembered codebook, if it gives `values`."""
    if (hint := _model.hint_of(variable)) is None:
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
