"""Lets a stripped or loaded weight be exported in the groups that it had.

Groups and scales cannot be found from the values alone. The hint holds no indices, and is used
only while it still gives the values bit for bit.
"""

import dataclasses

import keras
import numpy as np

from weightbook import kernels
from weightbook._codebooks import Codebook, split_shape

_ATTRIBUTE = "_weightbook_hint"


def remember(variable: keras.Variable, codebook: Codebook | None) -> None:
    if codebook is not None and codebook.grouping is not None:
        vars(variable)[_ATTRIBUTE] = dataclasses.replace(codebook, indices=np.empty(0))


def hint_of(variable: keras.Variable) -> Codebook | None:
    return vars(variable).get(_ATTRIBUTE)


@kernels.uncompiled()
def recall(variable: keras.Variable, values: np.ndarray) -> Codebook | None:
    """The remembered codebook, if it gives `values`."""
    hint = hint_of(variable)
    if hint is None or hint.grouping is None or hint.axis is None:
        return None
    grouping, normalised = hint.grouping, values
    if grouping.columns is not None:
        scales, offsets = grouping.columns.reshape(2, *split_shape(values.shape, hint.axis)[1])
        normalised = (values - offsets) / scales
    table = hint.centroids[grouping.groups] * grouping.scales[:, None]
    indices = kernels.nearest_centroid(normalised, table, hint.axis).numpy()
    codebook = dataclasses.replace(hint, indices=indices)
    return codebook if np.array_equal(codebook.dense(), values) else None
