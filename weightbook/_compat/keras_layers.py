"""The private names that walking, copying and wrapping a Keras model rely on."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from weightbook._compat import wrapping

# How a layer takes its arguments.
_CALL_CONVENTIONS = "_convert_input_args", "_allow_non_tensor_positional_args", "_input_shape_arg"
# What Keras's base classes store about a layer, apart from its variables and sublayers.
LAYER_SETTINGS = (
    *_CALL_CONVENTIONS,
    *("activity_regularizer", "autocast", "built", "supports_jit", "output_names"),
    *("_dtype_policy", "_is_quantized", "quantization_config", "_remat_mode"),
    *("_trainable", "_input_spec", "_supports_masking", "_called"),
    *("_auto_config", "_build_shapes_dict", "_path", "_parent_path"),
    *("_call_context_args", "_call_has_context_arg"),
)
_CHECKPOINT_STATE = (
    *("_self_setattr_tracking", "_self_update_uid", "_self_name_based_restores"),
    *("_self_unconditional_checkpoint_dependencies", "_self_unconditional_dependency_names"),
    *("_self_unconditional_deferred_dependencies", "_self_saveable_object_factories"),
)
_TRAINING_STATE = (
    *("optimizer", "history", "stop_training", "stop_evaluating", "stop_predicting"),
    *("_compile_config", "_compiled_trainable_state", "_eval_epoch_iterator"),
)
VARIABLE_SETTINGS = (
    *("_path", "_autocast", "_trainable"),
    *("_regularizer", "_constraint", "_overwrite_with_gradient"),
)


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    """The layers directly below `layer`. Only a model has a public list of them."""
    return list(layer._layers)


def own_variables(layer: keras.Layer) -> list[keras.Variable]:
    """The weights that `layer` holds itself."""
    return layer._trainable_variables + layer._non_trainable_variables


def is_state(layer: keras.Layer, variable: keras.Variable) -> bool:
    """Whether `variable` was created untrainable, as opposed to frozen later."""
    return any(v is variable for v in layer._non_trainable_variables)


def own_metrics(layer: keras.Layer) -> list[keras.Metric]:
    """The metrics that `layer` holds itself, without those given to `compile`."""
    return list(layer._metrics)


def source_of(tensor: keras.KerasTensor) -> tuple[keras.Operation, int, int]:
    """The operation that made a symbolic tensor, in which call, and as which output."""
    return tensor._keras_history


def outputs_of_call(operation: keras.Operation, call: int) -> list[keras.KerasTensor]:
    return operation._inbound_nodes[call].outputs


def inputs_of_call(operation: keras.Operation, call: int) -> list[keras.KerasTensor]:
    return operation._inbound_nodes[call].input_tensors


def after_making_graphs(callback: Callable[[keras.Model], None]) -> None:
    """From now on, calls it with each functional or Sequential model that has got its layers."""

    def make(original: Any, model: keras.Model, *args: Any, **kwargs: Any) -> None:
        original(model, *args, **kwargs)
        callback(model)

    functional = next(c for c in keras.Model.__subclasses__() if issubclass(c, keras.Function))
    wrapping.wrap_method(functional, "__init__", make)
    wrapping.wrap_method(keras.Sequential, "_post_build", make)


def before_casting_inputs(model: keras.Model, check: Callable[[list[Any]], list[Any]]) -> None:
    """Has one functional model pass each batch, a list like its `inputs`, through `check`."""
    cast = wrapping.attribute(model, "_convert_inputs_to_tensors")
    vars(model)["_convert_inputs_to_tensors"] = lambda batch: cast(check(batch))


def after_build(layer: keras.Layer, callback: Callable[[], None]) -> None:
    """Calls it once, when the layer's `build` returns. That may be running already."""

    def post_build() -> None:
        del vars(layer)["_post_build"]
        layer._post_build()
        callback()

    vars(layer)["_post_build"] = post_build


def take_mask(tensor: tf.Tensor, source: tf.Tensor) -> None:
    """Gives `tensor` the mask of padded positions that Keras has attached to `source`, if any."""
    if (mask := getattr(source, "_keras_mask", None)) is not None:
        tensor._keras_mask = mask


def is_control_flow(graph: tf.Graph) -> bool:
    """Whether `graph` is a loop's body or a branch, which may use the tensors around it."""
    return getattr(graph, "is_control_flow_graph", False)


def outer_graph(graph: tf.Graph) -> tf.Graph | None:
    """The graph that was being traced when this one was begun."""
    return graph.outer_graph


def like_function(function: Any, python_function: Callable[..., Any]) -> Any:
    """A new `tf.function` with the options of `function`, and none of its traces."""
    return function._clone(python_function)


def object_sharing_scope() -> Any:
    """A scope in which a config keeps a layer that two nested models share as one layer."""
    return sys.modules[keras.saving.serialize_keras_object.__module__].ObjectSharingScope()


def deserialize_built(config: Any) -> Any:
    """Inside a `from_config`, Keras 3.16 would build the result only once that has returned."""
    module = sys.modules[keras.saving.serialize_keras_object.__module__]
    with contextlib.ExitStack() as stack:
        if scope := getattr(module, "DeferredBuildScope", None):
            stack.callback(scope.set_state, scope.get_state())
            scope.set_state(None)
        return keras.saving.deserialize_keras_object(config)


def allow_dispatch(cls: type) -> None:
    """Lets `tf.experimental.dispatch_for_api` act on `cls`, which is not an extension type."""
    # Only speed depends on this, so a TensorFlow without it must not stop the import.
    with contextlib.suppress(ImportError):
        from tensorflow.python.util.dispatch import register_dispatchable_type  # noqa: TID251

        register_dispatchable_type(cls)


class ManualAutocast:
    """A mixin that leaves the mixed-precision cast of a variable's `value` to `autocast`."""

    def _maybe_autocast(self, value: Any) -> Any:
        return value

    def autocast(self, value: Any) -> Any:
        return super()._maybe_autocast(value)  # type: ignore[misc]


def take_call_conventions(wrapper: keras.Layer, layer: keras.Layer) -> None:
    """Makes `wrapper` accept the arguments that `layer` accepts."""
    _take(wrapper, layer, _CALL_CONVENTIONS)


def set_input_shape(layer: keras.Layer, shape: tuple[int | None, ...]) -> None:
    """Does what `Layer(input_shape=shape)` does: a Sequential model can start with the layer."""
    layer._input_shape_arg = shape


def take_input_shapes(wrapper: keras.Layer, layer: keras.Layer, shape: Any = None) -> None:
    """Tells Keras's exporters that `wrapper` takes inputs of this shape, or as `layer` does."""
    wrapper._called = True
    wrapper._build_shapes_dict = {"input_shape": shape} if shape else layer._build_shapes_dict


def take_layer_settings(copy: keras.Operation, source: keras.Operation) -> None:
    """Gives `copy` what Keras's base classes store about `source`, apart from its members."""
    _take(copy, source, LAYER_SETTINGS)


def take_variable_settings(copy: keras.Variable, source: keras.Variable) -> None:
    _take(copy, source, VARIABLE_SETTINGS)


def take_members(copy: keras.Layer, source: keras.Layer, copy_of: Callable[[Any], Any]) -> None:
    """Makes `copy` track the copies of what `source` tracks, in the order that files rely on."""
    tracker = copy._tracker
    tracker.unlock()
    for _, members in tracker.config.values():
        for member in list(members):
            tracker.untrack(member)
    for store, (_, members) in source._tracker.config.items():
        for member in map(copy_of, members):
            if not tracker.is_in_store(store, member):
                tracker.add_to_store(store, member)
    if source._tracker.locked:
        copy._lock_state()


def is_bookkeeping(owner: Any, name: str) -> bool:
    """Whether TensorFlow's checkpoints, `compile` or `fit` put this attribute on `owner`."""
    return name in _CHECKPOINT_STATE or (isinstance(owner, keras.Model) and name in _TRAINING_STATE)


def _take(target: Any, source: Any, names: tuple[str, ...]) -> None:
    for name in names:
        if name in vars(source):
            value = vars(source)[name]
            # Keras's containers refer to the layer that holds them.
            value = dict(value) if isinstance(value, dict) else value
            setattr(target, name, set(value) if isinstance(value, set) else value)


class WithOwnMoments:
    """A mixin for a BatchNormalization whose method `moments` gives the statistics of a batch."""

    moments: Any

    def _moments(self, inputs: Any, mask: Any) -> Any:
        return self.moments(inputs, mask)
