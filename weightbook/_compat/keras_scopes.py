"""What Keras records about the work that this thread is doing."""

from typing import TypeVar

import keras
from keras.src.backend.common import global_state, symbolic_scope  # noqa: TID251

T = TypeVar("T")


def owners(cls: type[T]) -> list[T]:
    """The layers or optimizers of this class whose name scopes are open, the innermost first."""
    scopes = global_state.get_global_attribute("name_scope_stack") or []
    return [scope.caller for scope in reversed(scopes) if isinstance(scope.caller, cls)]


def is_symbolic_call() -> bool:
    """Whether layers are called only to build them, and what they are given binds no later call.

    It does bind in a Sequential model's `build`, which makes an Input of it.
    """
    is_binding = any(not model.built for model in owners(keras.Sequential))
    return symbolic_scope.in_symbolic_scope() and not is_binding


def is_using_h5() -> bool:
    """Whether this thread is saving or loading a model in Keras 2's .h5 format."""
    return bool(global_state.get_global_attribute("use_legacy_config"))
