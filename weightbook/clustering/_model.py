"""The wrapper around a whole model."""

import inspect
from typing import Any

import keras
import tensorflow as tf

from weightbook import _model, distribute, kernels
from weightbook._compat import keras_layers
from weightbook.clustering import _custom_steps, _inspect, _options, _plan, _wrapper


@keras.saving.register_keras_serializable("weightbook")
class ClusteredModel(_wrapper.ClusterWeights, keras.Model):
    """A wrapper that compiles, fits and saves, and otherwise looks like the model inside it."""

    def _set_up(self, layer: keras.Layer, *arguments: Any) -> None:
        view = _custom_steps.view(layer, self)
        # Before the base class, which reads the signature of compute_loss.
        self.__dict__.update({m: getattr(view, m) for m in _custom_steps.custom_methods(layer)})
        super()._set_up(layer, *arguments)
        self._view = lambda: view  # Hidden from Keras's tracking.
        # Keras does not look for metrics in a nested model.
        self._source_metrics = keras_layers.own_metrics(layer)
        distribute.prepare_if_distributed(self)

    def _add_codebooks(self) -> None:
        super()._add_codebooks()
        inputs = self._symbolic_inputs()
        shape = None if inputs is None else keras.tree.map_structure(lambda x: x.shape, inputs)
        keras_layers.take_input_shapes(self, self.layer, shape)

    def __getattr__(self, name: str) -> Any:
        """Finds `inputs`, `output_names` and a subclass's own members in the model inside."""
        # While it is being set up, or Keras would take the source's state for the wrapper's.
        if (
            "_view" not in vars(self)
            or name.startswith("_")
            or keras_layers.is_bookkeeping(self, name)
        ):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        member = getattr(self.layer, name)
        if inspect.ismethod(member) and _custom_steps.defines(self.layer, name):
            return _model.with_substitutes(member, _wrapper.weights_of(self))
        return member

    @property
    def layers(self) -> list[keras.Layer]:
        return self.layer.layers

    @property
    def input(self) -> Any:
        inputs = self._symbolic_inputs()
        return keras.Model.input.fget(self) if inputs is None else inputs

    @property
    def output(self) -> Any:
        # The source's own output would give a new model the latent weights and no centroids.
        if (inputs := self._symbolic_inputs()) is None:
            return keras.Model.output.fget(self)
        if "_output" not in vars(self):
            self.__dict__["_output"] = self(inputs)
        return self._output

    @property
    def outputs(self) -> list[Any]:
        return keras.tree.flatten(self.output)

    @property
    def metrics(self) -> list[keras.Metric]:
        if _custom_steps.defines(self.layer, "metrics"):
            return type(self.layer).metrics.fget(self._view())
        return super().metrics

    def summary(self, *args: Any, **kwargs: Any) -> None:
        """Prints the source's summary, and then what is clustered."""
        self.layer.summary(*args, **kwargs)
        arguments = inspect.signature(super().summary).bind(*args, **kwargs).arguments
        (arguments.get("print_fn") or print)(str(_inspect.report(self)))

    def export(self, *args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(super().export).bind(*args, **kwargs)
        inputs = self._symbolic_inputs()
        if bound.arguments.get("input_signature") is None and inputs is not None:
            specs = keras.tree.map_structure(
                lambda x: tf.TensorSpec(x.shape, x.dtype, x.name), inputs
            )
            bound.arguments["input_signature"] = [specs]
        with kernels.portable():
            return super().export(*bound.args, **bound.kwargs)

    def _symbolic_inputs(self) -> Any:
        if _model.is_functional(self.layer):
            return self.layer.input
        inputs = getattr(self.layer, "inputs", None) if _model.is_graph(self.layer) else None
        return inputs[0] if inputs else None


def wrapper_class(layer: keras.Layer) -> type[_wrapper.ClusterWeights]:
    return ClusteredModel if isinstance(layer, keras.Model) else _wrapper.ClusterWeights


def wrap_with_settings(layer: keras.Layer, plan: _plan.Plan) -> _wrapper.ClusterWeights:
    """Wraps `layer` itself, with placeholder codebooks for `assign_weight` to fill."""
    return _wrapper.wrap(wrapper_class(layer), layer, _options.Settings(2), [], None, plan)
