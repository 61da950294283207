"""Puts stored weights into a model, or leaves the model as it was."""

import dataclasses
from collections.abc import Callable, Sequence

import keras

from weightbook import _codebooks, _model
from weightbook._base.names import unnumbered
from weightbook.clustering import adapted_to as _for_weight
from weightbook.clustering import assign_weight as assign
from weightbook.clustering import misfit as _misfit


@dataclasses.dataclass(frozen=True)
class StoredWeight:
    """A weight in a file. `load` reads and checks it, each time it is called."""

    key: str
    shape: tuple[int, ...]
    dtype: str
    load: Callable[[], _codebooks.Content]


def match(model: keras.Layer, stored: Sequence[StoredWeight], path: str) -> list[_model.Weight]:
    """The model's weight for each stored one."""
    weights = _model.weights(model)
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
    for layer in _model.layers(model):
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()  # It computes with copies of its variables.
