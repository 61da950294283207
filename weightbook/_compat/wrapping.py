"""The last resorts for what TensorFlow and Keras offer no hook for."""

import functools
import gc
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


def instances_of(cls: type) -> list[Any]:
    """The living objects of a class or its subclasses. It reads the whole heap, so it is slow."""
    classes = [cls]
    for each in classes:
        classes += each.__subclasses__()
    return [each for each in gc.get_referrers(*classes) if type(each) in classes]


def wrap_method(cls: type, name: str, wrapper: Callable[..., Any]) -> None:
    """From now on, the method runs as `wrapper(original, self, *args, **kwargs)`."""
    original = attribute(cls, name)

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(cls, name, tf.autograph.experimental.do_not_convert(method))
