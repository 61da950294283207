"""Gives a weight stored values or a stored codebook."""

import keras
import numpy as np
import tensorflow as tf

from weightbook import _codebooks, _model
from weightbook._codebooks import BLOCK_SIZE, Codebook, unpacked
from weightbook._codebooks import block_slices as slices
from weightbook._codebooks import decode_block as decode
from weightbook.clustering import _hints
from weightbook.clustering._grouped import GroupedWeight
from weightbook.clustering._weight import ClusteredWeight


def assign(variable: keras.Variable, content: _codebooks.Content) -> None:
    if isinstance(content, Codebook):
        variable.assign(dense_tensor(content))
        _hints.remember(variable, content)
        if clustered := _model.source_of(variable):
            clustered.assign(_codebooks.unpacked(content))
    else:
        variable.assign(content)


def _for_weight(
    weight: _model.Weight, content: _codebooks.Content, path: str
) -> _codebooks.Content:
    """`content`, as a codebook of the very shape that a clustered weight has."""
    clustered = _model.source_of(weight.variable)
    if clustered is None:
        return content
    if clustered.is_custom:
        raise ValueError(
            f"{path} cannot fill {weight.key}, whose own ClusteringAlgorithm needs the latent "
            "values. Fill the unclustered model, or use save_weights and load_weights."
        )
    if isinstance(clustered, GroupedWeight):
        if isinstance(content, Codebook) and clustered.fits(content):
            return content
        raise ValueError(
            f"{path} fits another model: {weight.key} has other groups there. Fill the "
            "unclustered model, or one that was compressed with the same plan and data."
        )
    if isinstance(content, Codebook) and _has_layout(content, clustered):
        return content
    codebook = _in_layout(_codebooks.dense(content), clustered)
    if codebook is None:
        where = "" if clustered.axis is None else " in a channel"
        k = clustered.settings.number_of_clusters
        raise _misfit(path, f"{weight.key} has more values{where} than the model's {k} clusters")
    return codebook


def _has_layout(codebook: Codebook, clustered: ClusteredWeight) -> bool:
    settings, centroids = clustered.settings, codebook.centroids
    zero_first = (centroids[..., 0] == 0).all() and (centroids[..., 1:] != 0).all()
    same_size = centroids.shape[-1] == settings.number_of_clusters
    return (
        codebook.axis == clustered.axis
        and codebook.grouping is None
        and same_size
        and (zero_first or not settings.preserve_sparsity)
    )


def _in_layout(values: np.ndarray, clustered: ClusteredWeight) -> Codebook | None:
    k, axis = clustered.settings.number_of_clusters, clustered.axis
    if not clustered.settings.preserve_sparsity:
        found = _codebooks.exact_codebook(values, axis, k)
        return found and Codebook(_codebooks.padded(found.centroids, k), found.indices, axis)
    # 0.0 has the lowest bit pattern, so it is first in each channel that has it.
    found = _codebooks.exact_codebook(np.where(values == 0, np.zeros_like(values), values), axis, k)
    if found is None:
        return None
    table = _codebooks.padded(found.centroids, k).reshape(-1, k)
    indices = found.indices.astype(np.uint16).reshape(_codebooks.layout(values.shape, axis))
    lacking = table[:, 0] != 0
    indices += lacking[:, None]
    if indices.max() >= k:
        return None
    table[lacking] = np.roll(table[lacking], 1, -1)
    table[:, 0] = 0
    table[:, 1:][table[:, 1:] == 0] = 1  # Unused: the channel is all zeros.
    return Codebook(table[0] if axis is None else table, indices.reshape(values.shape), axis)


def _misfit(path: str, cause: str) -> ValueError:
    return ValueError(f"{path} fits another model: {cause}. Give it the model that it came from.")


def dense_tensor(codebook: Codebook) -> tf.Tensor:
    """`codebook.dense()` as a tensor, without the second copy that converting it would make."""
    shape = codebook.indices.shape
    if codebook.indices.size <= BLOCK_SIZE:
        return tf.constant(unpacked(codebook).dense())
    width = shape[-1] if shape[-1] <= BLOCK_SIZE else 1
    height = codebook.indices.size // width
    # Assigning to slices of a variable instead would make each later read of it a copy.
    rows = tf.raw_ops.Empty(shape=[height, width], dtype=tf.as_dtype(codebook.centroids.dtype))
    for part in slices(height, width):
        block = decode(codebook, slice(part.start * width, part.stop * width)).reshape(-1, width)
        rows = tf.raw_ops.InplaceUpdate(x=rows, i=tf.range(part.start, part.stop), v=block)
    return tf.reshape(rows, shape)
