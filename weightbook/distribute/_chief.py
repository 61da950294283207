"""Lets every worker call a function that writes a file, and only the chief write it."""

import collections
import contextvars
import functools
import inspect
import os
import tempfile
from collections.abc import Callable
from concurrent import futures
from typing import Any, TypeVar, cast

import tensorflow as tf

from weightbook._base import files
from weightbook._compat import keras_training
from weightbook.distribute import _replica_local, _wire, _world

Function = TypeVar("Function", bound=Callable[..., Any])

_writes: collections.Counter[int] = collections.Counter()


def writes(function: Function) -> Function:
    """Decorates a `function(model, path, ...)`. See `write`."""
    signature = inspect.signature(function)
    model_name, path_name = list(signature.parameters)[:2]

    @functools.wraps(function)
    def decorated(*args: Any, **kwargs: Any) -> Any:
        arguments = signature.bind(*args, **kwargs).arguments
        weights = getattr(arguments[model_name], "weights", [])
        worlds = _world.of(_replica_local.strategy_of(weights)), _world.known()
        world = max(worlds, key=lambda world: world.workers)
        if world.workers == 1:
            return function(*args, **kwargs)
        path = files.as_path(arguments[path_name], path_name)
        return write(world, path, lambda to: function(**{**arguments, path_name: to}))

    return cast(Function, decorated)


def write(world: _world.World, path: str, save: Callable[[str], Any]) -> Any:
    """Calls `save(path)` on the chief. The other workers return once that is done.

    They call `save` too, with a path that is thrown away, so that whatever it does to the model
    happens to every copy. The chief waits for nobody, and so it may also call this alone.
    """
    # Counted from the last collective, which brings a chief that wrote alone back into step.
    _writes[since := _wire.progress(world)] += 1
    key = f"weightbook/write/{since}-{_writes[since]}"
    if world.worker == 0:
        try:
            result = outside_scope(save, path)
        except Exception as error:
            keras_training.post(key, f"failed: {error}")
            raise
        keras_training.post(key, "done")
        return result

    with tempfile.TemporaryDirectory() as folder:
        spare = os.path.join(folder, os.path.basename(path))
        result = outside_scope(save, spare)
    with _wire.reporting_lost_workers(world):
        outcome = keras_training.await_post(key, _world.timeout())
    if outcome != "done":
        raise OSError(f"The chief's write of {path} {outcome}")
    return path if result == spare else result


def outside_scope(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a function where a new variable is not distributed, and so needs no other worker."""
    if not tf.distribute.has_strategy():
        return function(*arguments)
    # A scope cannot be left for a while, but it belongs to one thread.
    with futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(contextvars.copy_context().run, function, *arguments).result()
