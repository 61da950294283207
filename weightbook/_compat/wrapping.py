"""Wraps a method of a TensorFlow or Keras class, where the library offers no hook."""

import functools
import importlib.metadata
from collections.abc import Callable
from typing import Any

import tensorflow as tf


def moved(name: str) -> ImportError:
    """The error for a private name that this TensorFlow or Keras does not have."""
    keras_version = importlib.metadata.version("keras")
    return ImportError(
        f"weightbook needs {name}, which TensorFlow {tf.__version__} with Keras {keras_version} "
        "does not have. Upgrade weightbook, or install the versions that `pip check` asks for."
    )


def attribute(owner: Any, name: str) -> Any:
    """`getattr` for a private name, with an error that says what to do if the name has moved."""
    try:
        return getattr(owner, name)
    except AttributeError:
        raise moved(f"{getattr(owner, '__name__', type(owner).__name__)}.{name}") from None


def wrap_method(cls: type, name: str, wrapper: Callable[..., Any]) -> None:
    """From now on, the method runs as `wrapper(original, self, *args, **kwargs)`."""
    original = attribute(cls, name)

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(cls, name, tf.autograph.experimental.do_not_convert(method))
