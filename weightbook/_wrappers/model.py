"""The wrapper around a whole model."""

import inspect
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook import _model
from weightbook._base import flags
from weightbook._compat import keras_layers
from weightbook._transforms import Replacement, Transform, shadowing, substitution
from weightbook._wrappers import custom_steps, fused_updates
from weightbook._wrappers.layer import Wrapper
from weightbook.distribute._training.trainer import prepare_if_distributed


class ModelWrapper(Wrapper, keras.Model):
    """A wrapper that compiles, fits and saves, and otherwise looks like the model inside it."""

    def _wrap(self, layer: keras.Layer, options: Any, name: str | None) -> None:
        source = _model.unwrapped(layer)
        view = custom_steps.view(source, self)
        # This comes first because Keras's constructor reads the signature of compute_loss.
        self.__dict__.update({m: getattr(view, m) for m in custom_steps.custom_methods(source)})
        super()._wrap(layer, options, name)
        self._view = lambda: view  # The lambda hides it from Keras's tracking.
        # Keras does not look for metrics in a nested model.
        self._source_metrics = keras_layers.own_metrics(source)
        prepare_if_distributed(self)

    def _add_transforms(self) -> None:
        super()._add_transforms()
        inputs = _model.symbolic_inputs(self.layer)
        shape = None if inputs is None else keras.tree.map_structure(lambda x: x.shape, inputs)
        keras_layers.take_input_shapes(self, self.layer, shape)

    def __getattr__(self, name: str) -> Any:
        """Finds `inputs`, `output_names` and a subclass's own members in the model inside."""
        if not self._may_be_inside(name):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        member = getattr(source := _model.unwrapped(self), name)
        if inspect.ismethod(member) and custom_steps.defines(source, name):
            return shadowing.with_substitutes(member, self._state.applied)
        return member

    def __setattr__(self, name: str, value: Any) -> None:
        """Sets such a member where it is read from, as for `model.preprocessor = None`."""
        if isinstance(value, keras.Optimizer):  # From Keras's `compile`, or a subclass's.
            fused_updates.install(value)
        is_own = name in vars(self) or hasattr(type(self), name) or not self._may_be_inside(name)
        if not is_own and custom_steps.is_users_attribute(_model.unwrapped(self), name):
            setattr(_model.unwrapped(self), name, value)
        else:
            super().__setattr__(name, value)

    def _may_be_inside(self, name: str) -> bool:
        # Until the wrapper is set up, Keras would take the inner model's state for the wrapper's.
        is_set_up = "_view" in vars(self)
        return is_set_up and not (name.startswith("_") or keras_layers.is_bookkeeping(self, name))

    @property
    def layers(self) -> list[keras.Layer]:
        return self.layer.layers

    @property
    def input(self) -> Any:
        inputs = _model.symbolic_inputs(self.layer)
        return keras.Model.input.fget(self) if inputs is None else inputs

    @property
    def output(self) -> Any:
        # A new model made from the inner model's output would lack the wrapper's variables.
        if (inputs := _model.symbolic_inputs(self.layer)) is None:
            return keras.Model.output.fget(self)
        # Adding a layer to a Sequential model gives it another output.
        if vars(self).get("_inner_output") is not (inner := _model.unwrapped(self).outputs[0]):
            self.__dict__.update(_inner_output=inner, _output=self(inputs))
        return self._output

    @property
    def outputs(self) -> list[Any]:
        return keras.tree.flatten(self.output)

    @property
    def metrics(self) -> list[keras.Metric]:
        if custom_steps.defines(source := _model.unwrapped(self), "metrics"):
            return type(source).metrics.fget(self._view())
        return super().metrics

    def summary(self, *args: Any, **kwargs: Any) -> None:
        """Prints the summary of the model inside, and then what is done to its weights."""
        self.layer.summary(*args, **kwargs)
        arguments = inspect.signature(super().summary).bind(*args, **kwargs).arguments
        (arguments.get("print_fn") or print)(self._in_words())

    def _in_words(self) -> str:
        raise NotImplementedError

    def export(self, *args: Any, **kwargs: Any) -> Any:
        """`keras.Model.export`, with the inner model's inputs and without any GPU kernel."""
        bound = inspect.signature(super().export).bind(*args, **kwargs)
        inputs = _model.symbolic_inputs(self.layer)
        if bound.arguments.get("input_signature") is None and inputs is not None:
            specs = keras.tree.map_structure(
                lambda x: tf.TensorSpec(x.shape, x.dtype, x.name), inputs
            )
            bound.arguments["input_signature"] = [specs]
        # LiteRT's converter drops the activation after a product whose weight is computed, if the
        # bias is zero. So it gets constants.
        is_litert = bound.arguments.get("format") == "litert"
        constants = list(map(_as_constant, self._state.applied)) if is_litert else []
        with flags.portable(), substitution.substituted(constants):
            return super().export(*bound.args, **bound.kwargs)


def _as_constant(transform: Transform) -> Replacement:
    values = np.asarray(transform.weight.transform.final_values())
    return Replacement(transform.weight, lambda: tf.constant(values))
