"""Puts the weights from a file into a model.

Calling `match` and `check` before `fill` makes sure that a bad file leaves the model as it was.
"""

from collections.abc import Sequence

import keras

from weightbook import _model, _stacking
from weightbook._base.names import unnumbered
from weightbook._packed_file import StoredWeight
from weightbook._transforms import hints

# Each stored weight, with the model's weight that it is for.
Pairs = list[tuple[StoredWeight, _model.Weight]]


def match(model: keras.Layer, stored: Sequence[StoredWeight], path: str) -> Pairs:
    weights = _model.weights(model)
    by_key = {weight.key: weight for weight in weights}
    keys = [item.key for item in stored]
    if sorted(keys) == sorted(by_key):
        weights = [by_key[key] for key in keys]
    # Keras numbers the names that it makes up, so the file's `dense` may be the model's `dense_3`.
    elif list(map(unnumbered, keys)) != list(map(unnumbered, by_key)):
        ours, theirs = set(map(unnumbered, by_key)), set(map(unnumbered, keys))
        causes = [f"the model has no {key}" for key in keys if unnumbered(key) not in ours]
        causes += [f"the file has no {key}" for key in by_key if unnumbered(key) not in theirs]
        causes.append(f"the file has {len(keys)} weights and the model {len(by_key)}, in order")
        raise _stacking.misfit(path, causes[0])
    pairs = list(zip(stored, weights, strict=True))
    for item, weight in pairs:
        shape, dtype = weight.shape, weight.variable.dtype
        if (item.shape, item.dtype) != (shape, dtype):
            raise _stacking.misfit(
                path, f"{item.key} is {item.dtype}{item.shape} there and {dtype}{shape} here"
            )
    return pairs


def check(pairs: Pairs, path: str) -> None:
    """Raises whatever `fill` would. It reads everything, but keeps nothing."""
    for item, weight in pairs:
        _stacking.adapted_to(weight, item.load(), path)


def fill(model: keras.Layer, pairs: Pairs, path: str) -> None:
    """Assigns to every replica. A clustered weight's latent values start at their centroids."""
    for item, weight in pairs:
        _stacking.assign_weight(weight.variable, _stacking.adapted_to(weight, item.load(), path))
    for layer in _model.layers(model):
        hints.save_with(layer)
