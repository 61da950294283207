"""Wraps a method of a TensorFlow or Keras class, where the library offers no hook."""

import functools
import importlib.metadata
from collections.abc import Callable
from typing import Any

import tensorflow as tf


def attribute(owner: Any, name: str) -> Any:
    """`getattr` for a private name, with an error that says what to do if the name has moved."""
    try:
        return getattr(owner, name)
    except AttributeError:
        owner_name = getattr(owner, "__name__", type(owner).__name__)
        raise ImportError(
            f"weightbook needs {owner_name}.{name}, which TensorFlow {tf.__version__} with Keras "
            f"{importlib.metadata.version('keras')} does not have. Upgrade weightbook, or install "
            "the versions that `pip check` asks for."
        ) from None


def wrap_method(cls: type, name: str, wrapper: Callable[..., Any]) -> None:
    """From now on, the method runs as `wrapper(original, self, *args, **kwargs)`."""
    original = attribute(cls, name)

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(cls, name, tf.autograph.experimental.do_not_convert(method))
