"""Keeps a transform's hint on a plain variable, for an exporter to use later."""

import keras

from weightbook._codebooks import Codebook
from weightbook._model.transforms import substitution

_ATTRIBUTE = "_weightbook_hint"


def set_hint(variable: keras.Variable, hint: Codebook | None) -> None:
    if hint is not None:
        vars(variable)[_ATTRIBUTE] = hint


def hint_of(variable: keras.Variable) -> Codebook | None:
    """The hint of the variable's transform, or else the one that was left on the variable."""
    transform = substitution.source_of(variable)
    return transform.hint() if transform else vars(variable).get(_ATTRIBUTE)
