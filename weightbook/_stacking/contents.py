"""Reads the codebooks out of a model, and puts stored ones into it."""

import keras
import numpy as np
import tensorflow as tf

from weightbook import _codebooks, _model, _transforms, _wrappers
from weightbook._codebooks import Codebook, Content, blockwise
from weightbook._stacking import suitability
from weightbook._stacking.transforms import coded
from weightbook._stacking.transforms.grid import GridWeight
from weightbook._stacking.transforms.weight import ClusteredWeight
from weightbook._transforms import hints, substitution

# The transforms that have a codebook.
Clustered = ClusteredWeight | GridWeight


def codebooks(model: keras.Layer) -> dict[str, Codebook]:
    """The codebook of each clustered weight, by its key.

    >>> books = wb.clustering.codebooks(wb.cluster_weights(model, 4))
    >>> {key: book.centroids.shape for key, book in books.items()}
    {'hidden/kernel': (4,), 'logits/kernel': (4,)}

    The indices are first brought up to date with the last training step. Under a
    strategy, the result is replica 0's.
    """
    return {key: weight.codebook() for key, weight in clustered_weights(model).items()}


def clustered_weights(model: keras.Layer) -> dict[str, Clustered]:
    _model.check_layer(model, "model")
    found = {w.key: clustering_in(w.transform) for w in _model.weights(model)}
    return {key: clustered for key, clustered in found.items() if clustered}


def clustering_in(source: _transforms.Source | None) -> Clustered | None:
    """The transform that clusters, among those that make `source`."""
    return next((each for each in _transforms.stack(source) if isinstance(each, Clustered)), None)


def keep_within_bytes(model: keras.Layer) -> None:
    """Undoes a slight growth of the entropy-coded weights, so that the file keeps its size."""
    for clustered in clustered_weights(model).values():
        if isinstance(clustered, GridWeight):
            coded.keep_within_bytes(clustered)


def strip(model: keras.Layer, stage: _transforms.Stage | None = None) -> keras.Layer:
    """`_model.strip`, for a `stage` that takes off the clustering, and so its limits on bytes."""
    keep_within_bytes(model)
    return _wrappers.strip(model, stage)


def read_weight(weight: _model.Weight) -> Content:
    """What the model computes with, as a codebook if the weight has one or its values show one."""
    transform = weight.transform
    content = transform.describe() if transform else weight.values()
    return content if isinstance(content, Codebook) else content_of(weight, content)


def content_of(weight: _model.Weight, values: np.ndarray) -> Content:
    """The codebook that gives exactly these values, as after stripping, or else the values."""
    if recalled := hints.recall(weight.variable, values):
        return recalled
    tier, _ = suitability.classify(weight)
    if tier >= _model.Tier.STATE:
        return values
    if tier is not _model.Tier.KERNEL and values.min() == values.max():
        return values  # A bias that is still all zeros has not been clustered.
    axes = [weight.channel_axes]
    if values.ndim == 4:
        axes.append((1,))  # tfmot takes this for the channels of a channels_first convolution.
    found = _codebooks.find_codebook(values, filter(None, axes))
    is_only_pruned = found and _codebooks.is_pruned(values) and not _codebooks.shares_values(found)
    return values if found is None or is_only_pruned else found


def assign_weight(variable: keras.Variable, content: Content) -> None:
    """Assigns to every replica. A clustered weight's latent values start at their centroids."""
    top = substitution.source_of(variable)
    for mask in (each for each in _transforms.stack(top) if isinstance(each, _transforms.Mask)):
        mask.assign(_codebooks.dense(content))
    if not isinstance(content, Codebook):
        variable.assign(content)
        return
    variable.assign(_dense_tensor(content))
    hints.set_hint(variable, content)
    if clustered := clustering_in(top):
        clustered.assign(_codebooks.unpacked(content))


def adapted_to(weight: _model.Weight, content: Content, path: str) -> Content:
    """`content` from the file `path`, in the form that `assign_weight` needs for this weight."""
    clustered = clustering_in(weight.transform)
    if clustered is None:
        return content
    if clustered.is_custom:
        raise ValueError(
            f"{path} cannot fill {weight.key}, whose own ClusteringAlgorithm needs the latent "
            "values. Fill the unclustered model, or use save_weights and load_weights."
        )
    if isinstance(content, Codebook) and clustered.takes(content):
        return content
    spec = clustered.spec
    if not spec.is_plain:
        raise ValueError(
            f"{path} fits another model: {weight.key} has other groups or another grid there. "
            "Fill the unclustered model, or one that was compressed with the same plan and data."
        )
    find = _codebook_with_zero_first if clustered.settings.preserve_sparsity else _exact_codebook
    if (codebook := find(_codebooks.dense(content), spec)) is None:
        where = "" if spec.axis is None else " in a channel"
        cause = f"{weight.key} has more values{where} than the model's {spec.clusters} clusters"
        raise misfit(path, cause)
    return codebook


def misfit(path: str, cause: str) -> ValueError:
    return ValueError(f"{path} fits another model: {cause}. Give it the model that it came from.")


def _exact_codebook(values: np.ndarray, spec: _codebooks.Spec) -> Codebook | None:
    """A codebook of this Spec that gives `values`, unless they have too many distinct ones."""
    if (found := _codebooks.exact_codebook(values, spec.axis, spec.clusters)) is None:
        return None
    return Codebook(_codebooks.padded(found.centroids, spec.clusters), found.indices, spec.axis)


def _codebook_with_zero_first(values: np.ndarray, spec: _codebooks.Spec) -> Codebook | None:
    """The same, where the first centroid of each channel is zero, and no other is."""
    # Once -0.0 is 0.0, zero has the lowest bit pattern, so it is first in each channel that has it.
    found = _exact_codebook(np.where(values == 0, np.zeros_like(values), values), spec)
    if found is None:
        return None
    table = found.centroids.reshape(-1, spec.clusters)
    indices = found.indices.astype(np.uint16).reshape(_codebooks.layout(spec.shape, spec.axis))
    lacks_zero = table[:, 0] != 0
    indices += lacks_zero[:, None]
    if indices.max() >= spec.clusters:
        return None
    table[lacks_zero] = np.roll(table[lacks_zero], 1, -1)
    table[:, 0] = 0
    table[:, 1:][table[:, 1:] == 0] = 1  # These are unused, in a channel that is all zeros.
    return Codebook(table.reshape(spec.table_shape), indices.reshape(spec.shape), spec.axis)


def _dense_tensor(codebook: Codebook) -> tf.Tensor:
    """`codebook.dense()` as a tensor, without the second copy that converting it would make."""
    shape, size = codebook.indices.shape, codebook.indices.size
    if size <= blockwise.BLOCK_SIZE:
        return tf.constant(codebook.dense())
    width = shape[-1] if shape[-1] <= blockwise.BLOCK_SIZE else 1
    # Assigning to slices of a variable instead would make each later read of it a copy.
    rows = tf.raw_ops.Empty(shape=[size // width, width], dtype=tf.as_dtype(codebook.spec.dtype))
    for block, values in _codebooks.decode_blocks(codebook):
        positions = tf.range(block.flat.start // width, block.flat.stop // width)
        rows = tf.raw_ops.InplaceUpdate(x=rows, i=positions, v=values.reshape(-1, width))
    return tf.reshape(rows, shape)
