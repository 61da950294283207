"""`fit`, `evaluate` and `predict` on many replicas, with the results of one device.

While one of them runs, Keras talks to a `_Conductor` in place of the strategy. Keras then
reads whole global batches, as on one device, and the conductor deals them out.
"""

import contextlib
import functools
import inspect
import itertools
import os
from collections.abc import Callable
from typing import Any, TypeVar

import keras
import tensorflow as tf

from weightbook._base import files
from weightbook._compat import keras_training
from weightbook.distribute import (
    _batches,
    _callbacks,
    _chief,
    _init,
    _logs,
    _replica_local,
    _watchdog,
    _weighting,
    _wire,
    _world,
)

Model = TypeVar("Model", bound=keras.Model)

_LOOPS = "fit", "evaluate", "predict", "train_on_batch", "test_on_batch", "predict_on_batch"
_SAVES = "save", "save_weights"


def prepare(model: Model) -> Model:
    """Makes `fit`, `evaluate` and `predict` work across workers, with the results of one device.

    A clustered model needs no such call. On one replica, this changes nothing.

    Args:
        model: Any Keras model that was created in the strategy's scope. Only it is changed.

    Returns:
        The same model.
    """
    if not isinstance(model, keras.Model):
        raise ValueError(f"model must be a keras.Model; got {type(model).__name__}.")
    if _world.known().workers > 1 and _world_of(model).workers == 1:
        raise ValueError(
            f"{model.name} was created outside the strategy's scope, so each worker would "
            "train its own. Create and compile it in `with strategy.scope():`."
        )
    conduct(model)
    return model


def conduct(model: keras.Model) -> None:
    """Takes over the loops of a model that has several replicas."""
    if _world_of(model).size > 1 and not _is_prepared(model):
        for names, function in (_LOOPS, _run), (_SAVES, _save):
            for name in names:
                vars(model)[name] = functools.partial(function, model, name, getattr(model, name))
        for kind in "train", "test":
            name = f"make_{kind}_function"
            vars(model)[name] = functools.partial(_make, model, kind, getattr(model, name))
        model.train_function = model.test_function = model.predict_function = None


def _is_prepared(model: keras.Model) -> bool:
    return getattr(vars(model).get("fit"), "func", None) is _run


def _world_of(model: keras.Model) -> _world.World:
    strategy = model.distribute_strategy
    if isinstance(strategy, _Conductor):
        return strategy.world
    if model.weights:
        return _world.of(_replica_local.strategy_of(model.weights))
    return _world.of(strategy if strategy.num_replicas_in_sync > 1 else None)


def _check_compiled_in_scope(model: keras.Model) -> None:
    optimizer = getattr(model, "optimizer", None)
    for variable in [*model.metrics_variables, *(optimizer.variables[:1] if optimizer else [])]:
        if _replica_local.strategy_of([variable]) is None:
            raise ValueError(
                f"{variable.path} was created outside the strategy's scope, so the replicas would "
                "not share it. Create the optimizer and the metrics, and call compile, in "
                "`with strategy.scope():`."
            )


def _arguments(name: str, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """The call, bound to the method's signature or, where that hides them, to Keras's names."""
    signature = inspect.signature(method)
    if any(p.kind is p.VAR_POSITIONAL for p in signature.parameters.values()):
        signature = inspect.signature(functools.partial(getattr(keras.Model, name), None))
    try:
        return signature.bind(*args, **kwargs)
    except TypeError:
        return inspect.signature(method).bind(*args, **kwargs)


def _run(
    model: keras.Model, name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    world = _world_of(model)
    if world.size == 1:  # A copy of a prepared model.
        return method(*args, **kwargs)
    if not name.startswith("predict"):
        _check_compiled_in_scope(model)
    call = _arguments(name, method, args, kwargs)
    if world.workers > 1 and isinstance(call.arguments.get("callbacks"), list | tuple):
        call.arguments["callbacks"] = _callbacks.for_worker(world, call.arguments["callbacks"])
    talks = "verbose" in call.signature.parameters and call.arguments.get("verbose", "auto")
    if world.worker and talks == "auto":
        call.arguments["verbose"] = 0

    def summed_metrics(read: Callable[[], Any] = model.get_metrics_result) -> Any:
        with _watched(world):
            return read()

    conductor = _Conductor(model, world, predicting=name.startswith("predict"))
    with (
        _world.entered(world),
        _wire.reporting_lost_workers(world),
        keras_training.with_strategy(model, conductor),
        keras_training.overriding(model, "get_metrics_result", summed_metrics),
        keras_training.with_first_batch(model, conductor.batch_spec),
    ):
        if name == "fit":
            _init.share_seed()
        result = method(*call.args, **call.kwargs)
        return _logs.exact(model, result) if name in ("train_on_batch", "test_on_batch") else result


def _make(model: keras.Model, kind: str, method: Callable[..., Any], /, force: bool = False) -> Any:
    """Watches each step, and keeps Keras's loop in Python: collectives fail in its graph."""

    def run(iterator: Any) -> Any:
        with _watched(world):
            return function(itertools.chain([next(iterator)], iterator))

    world, before = _world_of(model), getattr(model, f"{kind}_function")
    result = method(force=True) if force else method()
    function = getattr(model, f"{kind}_function")
    if function is not before:
        setattr(model, f"{kind}_function", run)
    return result


def _watched(world: _world.World) -> contextlib.AbstractContextManager[None]:
    return _watchdog.waiting() if world.workers > 1 else contextlib.nullcontext()


def _save(
    model: keras.Model,
    name: str,
    method: Callable[..., Any],
    /,
    filepath: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    world = _world_of(model)
    call = _arguments(name, method, (filepath, *args), kwargs).arguments
    one_file = call.get("zipped") is not False and call.get("max_shard_size") is None
    if world.workers == 1:
        return method(filepath, *args, **kwargs)

    def save(path: str) -> None:
        if not one_file or not call.get("overwrite", True):
            return method(path, *args, **kwargs)
        with files.staging(path) as staged:
            named = f"{staged}-{os.path.basename(path)}"  # Keras chooses the format by the name.
            method(named, *args, **kwargs)
            files.move_file(named, path)

    return _chief.write(world, files.as_path(filepath, "filepath"), save)


class _Conductor:
    """Looks like the strategy, but for what Keras's loops ask of it."""

    def __init__(self, model: keras.Model, world: _world.World, predicting: bool) -> None:
        self.world, self.predicting, self._model, self._dataset = world, predicting, model, None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.world.strategy, name)

    def experimental_distribute_dataset(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        self._dataset = dataset
        return dataset

    def batch_spec(self) -> Any:
        dataset, self._dataset = self._dataset, None
        return None if dataset is None else dataset.element_spec

    def reduce(self, op: Any, value: Any, axis: Any) -> Any:
        """Keras averages the replicas' first batches, only to learn their shapes."""
        return self.experimental_local_results(value)[0]

    def run(self, step: Callable[..., Any], args: Any = (), *others: Any, **options: Any) -> Any:
        model, dealt_out = self._model, _batches.is_dealt_out(args)
        if step not in (model.train_step, model.test_step):
            if self.predicting:
                return _batches.joined(self.world, step, args[0], dealt_out)
            return self.__getattr__("run")(step, args, *others, **options)
        _check_compiled_in_scope(model)  # Again, now that its metrics are built.
        if isinstance(step, tf.types.experimental.PolymorphicFunction):
            # The replicas cannot meet inside a function of their own.
            step = functools.partial(tf.autograph.to_graph(_call), step.python_function)
        batch = None if dealt_out or self.world.workers == 1 else args[0]

        def on_replica(share: _batches.Share) -> Any:
            return _logs.averaged(_weighting.step(model, step, share), share, batch)

        # A synchronized BatchNorm would count an example that stands in for none.
        synchronized = any(
            getattr(x, "synchronized", False) for x in keras_training.layers_in(model)
        )
        with _weighting.hooks(model):
            logs = _batches.run(self.world, on_replica, args[0], dealt_out, synchronized)
        return self.experimental_local_results(logs)[0]


def _call(function: Callable[[Any], Any], data: Any) -> Any:
    return function(data)
