"""Copies a model, with or without its wrappers.

A copy made from `get_config` needs every subclass to have one, and loses tied weights
and unmerged LoRA adapters. This one follows attributes instead. An object that refers to
one of the model's layers or variables, even indirectly, is copied. Everything else is shared.
"""

import collections
import contextlib
import copy
import functools
import types
from collections.abc import Callable, Collection, Sequence
from typing import Any

import keras
import tensorflow as tf

from weightbook import _model
from weightbook._compat import keras_layers
from weightbook._transforms import Transform, hints, shadowing, stack, substitution
from weightbook._wrappers import references
from weightbook.distribute._cluster.external_state import ExternalState, StandIn


class CopyError(ValueError):
    """A model holds something that a copy would go on sharing with it."""


# Says whether a copy is to have this wrapper.
Keeps = Callable[[Any], bool]


def copy_layers(layers: Sequence[keras.Layer], keeps: Keeps = lambda _: False) -> list[keras.Layer]:
    """Copies the layers, in the current strategy's scope. What they share, the copies share."""
    copier = _Copier(layers, keeps)
    return [copier.copy(layer) for layer in layers]


def copies(
    layers: list[keras.Layer], argument: str, keeps: Keeps = lambda _: True
) -> list[keras.Layer]:
    """`copy_layers` for a function that has the option `in_place`, which an error suggests."""
    try:
        return copy_layers(layers, keeps)
    except Exception as error:  # Copying runs the user's code, which may raise anything.
        raise ValueError(
            f"{argument} cannot be copied ({error}). Pass in_place=True to change it directly."
        ) from error


def copy_with_values(
    layer: keras.Layer,
    replacements: Sequence[tuple[Any, Any]] = (),
    keeps: Keeps = lambda _: False,
    kept: Collection[Transform] = (),
) -> keras.Layer:
    """Copies a layer, and gives each transformed variable's copy the transformed values.

    `replacements` pairs layers inside it with those that take their places, and variables with
    their copies' values. `kept` has the transforms of the wrappers that it `keeps`, which the copy
    goes on applying.
    """
    copier = _Copier([layer], keeps, is_baked=lambda transform: transform not in kept)
    for source, replacement in replacements:
        is_variable = isinstance(source, keras.Variable)
        copier.remember(
            source, copier.variable(source, replacement) if is_variable else replacement
        )
    return copier.copy(layer)


class _Copier:
    """Copies each object once, so that what the originals share, the copies share."""

    def __init__(
        self,
        roots: Sequence[keras.Layer],
        keeps: Keeps,
        is_baked: Callable[[Transform], bool] = lambda _: False,
    ) -> None:
        self._keeps, self._is_baked = keeps, is_baked
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._model_ids = {id(layer) for root in roots for layer in _model.layers(root)}
        for variable in (v for root in roots for v in root.variables):
            self._model_ids |= {id(variable), id(substitution.latent(variable))}

    def copy(self, value: Any) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)][1]
        return self.remember(value, self._make(value))

    def remember(self, source: Any, copied: Any) -> Any:
        self._copies[id(source)] = source, copied  # Holding the source keeps its id unique.
        return copied

    def _make(self, value: Any) -> Any:
        if isinstance(value, keras.Metric | keras.Optimizer):
            return type(value).from_config(value.get_config())
        if isinstance(value, dict):
            items = {key: self.copy(item) for key, item in value.items()}
            ordered = isinstance(value, collections.OrderedDict)
            return collections.OrderedDict(items) if ordered else items
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return value._make(map(self.copy, value))  # type: ignore[attr-defined]
        for container in list, tuple, set:
            if isinstance(value, container):
                return container(map(self.copy, value))
        if isinstance(value, keras.Variable):
            return self.variable(value)
        if isinstance(value, ExternalState):
            return value.copy()
        if isinstance(value, tf.Variable):
            return _copy_tf_variable(value)
        if not references.reaches(value, self._model_ids):
            return value
        if isinstance(value, _model.Transparent):
            layer = self.copy(value.layer)
            return value._copy_around(layer) if self._keeps(value) else layer  # noqa: SLF001
        if isinstance(value, keras.Operation):
            return self._operation(value)
        if isinstance(value, keras.KerasTensor):
            return self._symbolic_tensor(value)
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, self.copy(value.__self__))
        if isinstance(value, functools.partial):
            function, args, keywords = self.copy((value.func, value.args, value.keywords))
            return functools.partial(function, *args, **keywords)
        if isinstance(value, references.TfFunction):
            return keras_layers.like_function(value, self.copy(value.python_function))
        if isinstance(value, tf.types.experimental.ConcreteFunction):
            raise CopyError("it holds a traced TensorFlow graph that reads its variables")
        holder = self.remember(value, copy.copy(value))
        for name, member in vars(value).items():
            if keras_layers.is_bookkeeping(value, name):
                del vars(holder)[name]
            else:
                vars(holder)[name] = self.copy(member)
        return holder

    def variable(self, source: keras.Variable, values: Any = None) -> keras.Variable:
        latent = substitution.latent(source)
        baked = next(filter(self._is_baked, stack(substitution.source_of(source))), None)
        if values is None:
            values = baked.final_values() if baked else latent
        copied = keras.Variable(
            tf.convert_to_tensor(values),
            # Not `source.trainable`: a frozen variable must get gradients once it is thawed.
            trainable=latent.trainable,
            aggregation=source.aggregation,
            synchronization=source.synchronization,
            name=source.name,
        )
        copied.__class__ = substitution.plain_class(source)
        keras_layers.take_variable_settings(copied, source)
        if isinstance(source, StandIn):
            copied.state = self.copy(source.state)
        hints.set_hint(copied, hints.hint_of(source))
        return copied

    def _operation(self, source: keras.Operation) -> keras.Operation:
        """Copies a layer, or a `keras.ops` call in a functional model."""
        cls = type(source)
        self._check_methods(cls)
        base = next(c for c in (keras.Model, keras.Layer, keras.Operation) if issubclass(cls, c))
        copied = self.remember(source, base.__new__(cls))
        if _model.is_functional(source):
            functional: Any = next(
                c for c in cls.__mro__ if _model.is_stock(c) and issubclass(c, keras.Function)
            )
            functional.__init__(copied, *self._graph(source), name=source.name)
        elif isinstance(source, keras.Sequential):
            keras.Sequential.__init__(copied, name=source.name)
        elif type(source) is keras.layers.InputLayer:
            keras.layers.InputLayer.__init__(copied, **source.get_config())
        else:
            base.__init__(copied, name=source.name)

        # Keras's constructor has made its own attributes. Copy those that the subclass added.
        own = set(vars(copied))
        for name, value in shadowing.plain_attributes(source).items():
            if name not in own and not keras_layers.is_bookkeeping(source, name):
                try:
                    base.__setattr__(copied, name, self.copy(value))
                except CopyError as error:
                    raise CopyError(f"{source.name}.{name}: {error}") from None
        if isinstance(source, keras.Sequential):
            self._fill_sequential(copied, source)
        keras_layers.take_layer_settings(copied, source)
        if isinstance(source, keras.Layer):
            keras_layers.take_members(copied, source, self.copy)
            hints.save_with(copied)
        return copied

    def _check_methods(self, cls: type) -> None:
        """The copy shares its class, so a method must reach the model through `self` alone."""
        for owner in (c for c in cls.__mro__ if not _model.is_stock(c)):
            for name, method in vars(owner).items():
                runs_again = name not in ("__init__", "build")
                if runs_again and callable(method) and references.reaches(method, self._model_ids):
                    raise CopyError(f"{owner.__name__}.{name} uses a layer from an outer scope")

    def _graph(self, source: keras.Model) -> tuple[Any, Any]:
        """The inputs and outputs of a copy of a functional model."""
        inputs = keras.tree.map_structure(self._symbolic_tensor, source.input)
        graph = keras.models.clone_model(
            keras.Model(source.input, source.output, name=source.name),
            input_tensors=inputs,
            clone_function=self._node,
        )
        return graph.input, graph.output

    def _node(self, operation: keras.Operation) -> keras.Operation:
        self._model_ids.add(id(operation))
        return self.copy(operation)

    def _fill_sequential(self, copied: keras.Sequential, source: keras.Sequential) -> None:
        layers = [self.copy(layer) for layer in keras_layers.sublayers(source)]
        for layer in layers:
            keras.Sequential.add(copied, layer, rebuild=layer is layers[-1] and source.built)

    def _symbolic_tensor(self, tensor: keras.KerasTensor) -> keras.KerasTensor:
        operation, call, position = keras_layers.source_of(tensor)
        with contextlib.suppress(IndexError):
            return keras_layers.outputs_of_call(self._node(operation), call)[position]
        return tensor  # It belongs to another model that shares this layer.

    def _function(self, source: types.FunctionType) -> types.FunctionType:
        for name, value in references.used_globals(source).items():
            if references.reaches(value, self._model_ids):
                raise CopyError(f"a function reaches the model through the global `{name}`")
        cells = tuple(types.CellType() for _ in source.__closure__ or ())
        copied = types.FunctionType(source.__code__, source.__globals__, closure=cells)
        self.remember(source, copied)
        for cell, source_cell in zip(cells, source.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The cell is empty.
                contents = source_cell.cell_contents
                cell.cell_contents = contents
            if references.reaches(source_cell, self._model_ids):
                cell.cell_contents = self.copy(contents)
        copied.__defaults__ = self.copy(source.__defaults__)
        copied.__kwdefaults__ = self.copy(source.__kwdefaults__)
        copied.__name__, copied.__qualname__ = source.__name__, source.__qualname__
        vars(copied).update(self.copy(vars(source)))
        return copied


def _copy_tf_variable(source: tf.Variable) -> tf.Variable:
    return tf.Variable(
        tf.convert_to_tensor(source),
        shape=source.shape,
        trainable=source.trainable,
        aggregation=source.aggregation,
        synchronization=source.synchronization,
    )
