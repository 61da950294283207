"""Takes wrappers off a model, and puts the values that they gave into its weights."""

import keras

from weightbook import _model
from weightbook._transforms import Stage, Transform, hints, shadowing, stack, substitution
from weightbook._wrappers import copier
from weightbook._wrappers.layer import Wrapper, stage_of, transforms_of, wrappers


def strip(model: keras.Layer, stage: Stage | None = None) -> keras.Layer:
    """Strips a copy of `model` or, if it is a wrapper that cannot be copied, `model` itself.

    With a `stage`, the wrappers of the other stages stay.
    """
    _model.check_layer(model, "model")

    def keeps(wrapper: Wrapper) -> bool:
        return stage not in (None, stage_of(wrapper))

    kept = {each for wrapper in filter(keeps, wrappers(model)) for each in transforms_of(wrapper)}
    try:
        return copier.copy_with_values(model, keeps=keeps, kept=kept)
    except Exception as error:  # Copying runs the user's code, which may raise anything.
        outer, rest = list[Wrapper](), model
        while isinstance(rest, Wrapper) and not keeps(rest):
            outer, rest = [*outer, rest], rest.layer
        if not outer or not all(map(keeps, wrappers(rest))):
            raise ValueError(
                f"{model.name} cannot be copied without its wrappers ({error}). Wrap the whole "
                "model with in_place=True, and strip its last step first, which always works."
            ) from error
    _strip_in_place({each for wrapper in outer for each in transforms_of(wrapper)})
    shadowing.restore_methods(rest)
    shadowing.shadow_methods(rest)
    for layer in _model.layers(rest):
        hints.save_with(layer)
    return rest


def _strip_in_place(transforms: set[Transform]) -> None:
    for top in transforms:
        variable = top.weight.variable
        if substitution.source_of(variable) is top:  # Or it is lower, or was stripped before.
            values, hint = top.final_values(), top.hint()
            substitution.unhook(variable)
            variable.assign(values)
            hints.set_hint(variable, hint)
            if remaining := next((each for each in stack(top) if each not in transforms), None):
                substitution.hook(remaining)
