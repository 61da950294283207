"""Puts stored weights into a model, or leaves the model as it was."""

import dataclasses
import re
from collections.abc import Callable, Sequence

import keras
import numpy as np

from weightbook.clustering import Codebook, _hints, _substitution, _walk
from weightbook.clustering._grouped import GroupedWeight
from weightbook.clustering._weight import ClusteredWeight
from weightbook.export import _blocks, _discover, _read


@dataclasses.dataclass(frozen=True)
class StoredWeight:
    """A weight in a file. `load` reads and checks it, each time it is called."""

    key: str
    shape: tuple[int, ...]
    dtype: str
    load: Callable[[], _read.Content]


def match(model: keras.Layer, stored: Sequence[StoredWeight], path: str) -> list[_walk.Weight]:
    """The model's weight for each stored one."""
    weights = _walk.weights(model)
    by_key = {weight.key: weight for weight in weights}
    keys = [item.key for item in stored]
    if sorted(keys) == sorted(by_key):
        weights = [by_key[key] for key in keys]
    # The same code, run again, makes `dense_3` where it made `dense`.
    elif list(map(unnumbered, keys)) != list(map(unnumbered, by_key)):
        ours, theirs = set(map(unnumbered, by_key)), set(map(unnumbered, keys))
        causes = [f"the model has no {key}" for key in keys if unnumbered(key) not in ours]
        causes += [f"the file has no {key}" for key in by_key if unnumbered(key) not in theirs]
        causes.append(f"the file has {len(keys)} weights and the model {len(by_key)}, in order")
        raise _misfit(path, causes[0])
    for item, weight in zip(stored, weights, strict=True):
        shape, dtype = tuple(weight.variable.shape), weight.variable.dtype
        if (item.shape, item.dtype) != (shape, dtype):
            raise _misfit(
                path, f"{item.key} is {item.dtype}{item.shape} there and {dtype}{shape} here"
            )
    return weights


def check(model: keras.Layer, stored: Sequence[StoredWeight], path: str) -> None:
    """Raises whatever `fill` would. It reads everything, but keeps nothing."""
    for item, weight in zip(stored, match(model, stored, path), strict=True):
        _for_weight(weight, item.load(), path)


def fill(model: keras.Layer, stored: Sequence[StoredWeight], path: str) -> None:
    """Assigns to every replica. A clustered weight's latent values start at their centroids."""
    for item, weight in zip(stored, match(model, stored, path), strict=True):
        assign(weight.variable, _for_weight(weight, item.load(), path))
    for layer in _walk.layers(model):
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()  # It computes with copies of its variables.


def assign(variable: keras.Variable, content: _read.Content) -> None:
    if isinstance(content, Codebook):
        variable.assign(_blocks.dense_tensor(content))
        _hints.remember(variable, content)
        if clustered := _substitution.source_of(variable):
            clustered.assign(_blocks.unpacked(content))
    else:
        variable.assign(content)


def _for_weight(weight: _walk.Weight, content: _read.Content, path: str) -> _read.Content:
    """`content`, as a codebook of the very shape that a clustered weight has."""
    clustered = _substitution.source_of(weight.variable)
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
    codebook = _in_layout(_read.dense(content), clustered)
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
        found = _discover.exact_codebook(values, axis, k)
        return found and Codebook(_discover.padded(found.centroids, k), found.indices, axis)
    # 0.0 has the lowest bit pattern, so it is first in each channel that has it.
    found = _discover.exact_codebook(np.where(values == 0, np.zeros_like(values), values), axis, k)
    if found is None:
        return None
    table = _discover.padded(found.centroids, k).reshape(-1, k)
    indices = found.indices.astype(np.uint16).reshape(_blocks.layout(values.shape, axis))
    lacking = table[:, 0] != 0
    indices += lacking[:, None]
    if indices.max() >= k:
        return None
    table[lacking] = np.roll(table[lacking], 1, -1)
    table[:, 0] = 0
    table[:, 1:][table[:, 1:] == 0] = 1  # Unused: the channel is all zeros.
    return Codebook(table[0] if axis is None else table, indices.reshape(values.shape), axis)


def unnumbered(key: str) -> str:
    return re.sub(r"_\d+(?=/|$)", "", key)


def _misfit(path: str, cause: str) -> ValueError:
    return ValueError(f"{path} fits another model: {cause}. Give it the model that it came from.")
