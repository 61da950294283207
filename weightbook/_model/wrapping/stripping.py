"""Turns a wrapped model back into a plain one, whose weights are the transformed values."""

import keras

from weightbook._model import checks
from weightbook._model.copying import copier
from weightbook._model.structure import walking
from weightbook._model.transforms import hints, shadowing, substitution
from weightbook._model.wrapping.layer import Wrapper, transforms_of, wrappers


def strip(model: keras.Layer) -> keras.Layer:
    """Strips a copy of `model` or, if it is a wrapper that cannot be copied, `model` itself."""
    checks.check_layer(model, "model")
    try:
        return copier.copy_with_values(model)
    except Exception as error:  # Copying runs the user's code, which may raise anything.
        if not isinstance(model, Wrapper) or wrappers(walking.unwrapped(model)):
            raise ValueError(
                f"{model.name} cannot be copied without its wrappers ({error}). Cluster the whole "
                "model with in_place=True, which can always be stripped."
            ) from error
    while isinstance(model, Wrapper):
        model = _strip_in_place(model)
    return model


def _strip_in_place(wrapper: Wrapper) -> keras.Layer:
    for transform in transforms_of(wrapper):
        variable = transform.weight.variable
        if substitution.source_of(variable) is transform:  # Or it was stripped before.
            values = transform.final_values()
            substitution.unhook(variable)
            variable.assign(values)
            hints.set_hint(variable, transform.hint())
    shadowing.restore_methods(wrapper.layer)
    return wrapper.layer
