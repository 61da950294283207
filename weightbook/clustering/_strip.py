"""`strip_clustering`."""

from typing import Any

import keras

from weightbook import _model
from weightbook.clustering import _copy, _hints, _wrapper


def strip_clustering(model: Any) -> Any:
    """Returns the original architecture, with the clustered values as its weights.

    The result is an uncompiled copy that needs nothing from weightbook, and `model` can
    go on training. It is distributed only if this is called in a strategy's scope.

    A model that was clustered in place because it cannot be copied is stripped in place.

    Args:
        model: A clustered model or layer, or a model with clustered layers in it.
    """
    _model.check_layer(model, "model")
    try:
        return _copy.copy_with_values(model)
    except Exception as error:  # Copying runs the user's code, which may raise anything.
        if not isinstance(model, _wrapper.ClusterWeights):
            raise ValueError(
                f"{model.name} cannot be copied without its wrappers ({error}). Cluster the whole "
                "model with in_place=True, which can always be stripped."
            ) from error
    return _strip_in_place(model)


def _strip_in_place(wrapper: _wrapper.ClusterWeights) -> keras.Layer:
    for weight in _wrapper.weights_of(wrapper):
        if _model.source_of(weight.variable) is weight:
            values = weight.final_values()
            _model.unhook(weight.variable)
            weight.variable.assign(values)
            _hints.remember(weight.variable, weight.hint())
    _model.restore_methods(wrapper.layer)
    return wrapper.layer
