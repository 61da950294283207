"""Finds the optimizers that a model trains with."""

from typing import Any

import keras


def optimizers_of(owner: Any) -> list[keras.Optimizer]:
    """The optimizers among the attributes of a model or an optimizer. A GAN has several."""
    members = (x if isinstance(x, list | tuple) else [x] for x in vars(owner).values())
    found = [x for xs in members for x in xs if isinstance(x, keras.Optimizer)]
    if isinstance(vars(owner).get("layer"), keras.Model):  # A wrapper, such as a clustered model.
        found += optimizers_of(owner.layer)
    return list({id(optimizer): optimizer for optimizer in found}.values())
