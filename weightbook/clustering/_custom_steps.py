"""Runs a model subclass's own `train_step`, `compute_loss` or `compile` on its clustered model.

Such a method expects `self` to be of its class, and it must also find the centroids in
`self.trainable_weights` and the clustered model's optimizer. It gets a view, which has
the class of the one and the attributes of the other.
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
    # Keras's own version notices a custom compile, and does not call it with stock arguments.
    return [*names, "compile_from_config"] if "compile" in names else names


def view(source: keras.Model, clustered: keras.Model) -> Any:
    custom = {"__class__", *custom_methods(source)}

    def get(self: Any, name: str) -> Any:
        if name in custom or (defines(source, name) and not hasattr(keras.Model, name)):
            return object.__getattribute__(self, name)
        try:
            return getattr(clustered, name)
        except AttributeError:
            return getattr(source, name)

    def put(self: Any, name: str, value: Any) -> None:
        setattr(source if is_users(source, name) else clustered, name, value)

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return clustered(*args, **kwargs)

    members = {"__getattribute__": get, "__setattr__": put, "__call__": call}
    return object.__new__(type(type(source).__name__, (type(source),), members))


def is_users(model: keras.Model, name: str) -> bool:
    """Whether `model` has an attribute of this name that Keras does not give every model."""
    return name in vars(model) and name not in _model.base_attributes(keras.Model)
