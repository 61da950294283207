"""Runs a model subclass's own `train_step`, `compute_loss` or `compile` on its wrapper.

Such a method expects `self` to be of its class. But it must also find the wrapper's optimizer,
and the wrapper's variables in `self.trainable_weights`. So it is given a view: an object with
the class of the model and the attributes of the wrapper.
"""

from typing import Any

import keras

from weightbook import _model

_TRAINING_METHODS = (
    *("compile", "get_compile_config", "compile_from_config"),
    *("fit", "evaluate", "predict", "train_on_batch", "test_on_batch", "predict_on_batch"),
    *("make_train_function", "make_test_function", "make_predict_function"),
    *("train_step", "test_step", "predict_step", "compute_loss"),
    *("compute_metrics", "get_metrics_result", "reset_metrics"),
)


def defines(model: keras.Model, name: str) -> bool:
    """Whether a class that is not Keras's gives `model` this attribute."""
    return any(name in vars(cls) for cls in type(model).__mro__ if not _model.is_stock(cls))


def custom_methods(source: keras.Model) -> list[str]:
    """The training methods that must run on the view."""
    names = [name for name in _TRAINING_METHODS if defines(source, name)]
    # On the view, Keras's compile_from_config sees that compile is custom, and does not call it.
    return [*names, "compile_from_config"] if "compile" in names else names


def view(source: keras.Model, wrapper: keras.Model) -> Any:
    """An instance of the class of `source` that reads and writes the wrapper's attributes."""
    custom = {"__class__", *custom_methods(source)}

    def get(self: Any, name: str) -> Any:
        if name in custom or (defines(source, name) and not hasattr(keras.Model, name)):
            return object.__getattribute__(self, name)
        try:
            return getattr(wrapper, name)
        except AttributeError:
            return getattr(source, name)

    def put(self: Any, name: str, value: Any) -> None:
        setattr(source if is_users_attribute(source, name) else wrapper, name, value)

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return wrapper(*args, **kwargs)

    members = {"__getattribute__": get, "__setattr__": put, "__call__": call}
    return object.__new__(type(type(source).__name__, (type(source),), members))


def is_users_attribute(model: keras.Model, name: str) -> bool:
    """Whether `model` has an attribute of this name that Keras does not give every model."""
    is_property = isinstance(getattr(type(model), name, None), property) and defines(model, name)
    is_keras = name in _model.base_attributes(keras.Model) or hasattr(keras.Model, name)
    return (name in vars(model) or is_property) and not is_keras
