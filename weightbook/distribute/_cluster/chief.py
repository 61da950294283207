"""Lets every worker call a function that writes a file, while only the chief's file is kept."""

import atexit
import collections
import contextlib
import contextvars
import functools
import inspect
import json
import os
import time
from collections.abc import Callable
from concurrent import futures
from typing import Any, TypeVar, cast

import tensorflow as tf

from weightbook._base import files, leftovers
from weightbook._compat import tf_collectives
from weightbook.distribute._cluster import watchdog
from weightbook.distribute._cluster.discovery import sockets
from weightbook.distribute._cluster.world import (
    World,
    known_world,
    lost_worker_message,
    worker_timeout,
    world_of_variables,
)
from weightbook.distribute._collectives import collective_ops

Function = TypeVar("Function", bound=Callable[..., Any])

# How many writes have followed each collective. The two numbers name a write on all workers.
_writes_after: collections.Counter[int] = collections.Counter()
_POLL_SECONDS = 0.5


def chief_writes(function: Function) -> Function:
    """Decorates an exporter `function(model, path, ...)`, so that it runs through `write`."""
    signature = inspect.signature(function)
    model_name, path_name = list(signature.parameters)[:2]

    @functools.wraps(function)
    def decorated(*args: Any, **kwargs: Any) -> Any:
        arguments = signature.bind(*args, **kwargs).arguments
        weights = getattr(arguments[model_name], "weights", [])
        # The workers may also export a model that is not distributed, such as a stripped copy.
        world = max(world_of_variables(weights), known_world(), key=lambda world: world.workers)
        if world.workers == 1 or world.strategy is None:  # Horovod's ranks have their own models.
            return function(*args, **kwargs)
        path = files.as_path(arguments[path_name], path_name)
        return write(world, path, lambda to: function(**{**arguments, path_name: to}))

    return cast(Function, decorated)


def write(world: World, path: str, save: Callable[[str], Any]) -> Any:
    """Calls `save(path)` on the chief. The other workers return once that is done.

    They call `save` too, with a temporary path, so that whatever it does to the model happens to
    every copy. The chief waits for nobody until it exits, and so it may also call this alone.
    """
    # Counting from the last collective brings a chief that wrote alone back into step.
    position = collective_ops.position(world)
    _writes_after[position] += 1
    key = f"weightbook/write/{position}-{_writes_after[position]}"
    if world.worker == 0:
        atexit.unregister(_stay_until_read)
        atexit.register(_stay_until_read, key, world.addresses)
        try:
            result = outside_scope(save, path)
        except Exception as error:
            tf_collectives.post_message(key, json.dumps({"error": str(error)}))
            raise
        tf_collectives.post_message(key, json.dumps({}))
        return result

    with leftovers.temporary_folder() as folder:
        temporary = os.path.join(folder, os.path.basename(path))
        result = outside_scope(save, temporary)
    with watchdog.reporting_lost_workers(world):
        outcome = json.loads(tf_collectives.wait_for_message(key, worker_timeout()))
        with contextlib.suppress(tf.errors.OpError):  # The chief may be gone before it answers.
            tf_collectives.post_message(f"{key}/read/{world.worker}", "read")
    if "error" in outcome:
        raise OSError(f"The chief's write of {path} failed: {outcome['error']}")
    return path if result == temporary else result


def _stay_until_read(key: str, addresses: list[str]) -> None:
    """Keeps the chief, which holds the messages, until each worker has read this one or ended."""
    deadline = time.monotonic() + worker_timeout()
    for worker, address in list(enumerate(addresses))[1:]:
        while time.monotonic() < deadline and sockets.answers(address):
            try:
                tf_collectives.wait_for_message(f"{key}/read/{worker}", _POLL_SECONDS)
                break
            except tf.errors.DeadlineExceededError:
                # If the chief wrote alone, the worker may be waiting for it in a collective.
                tf_collectives.abort_collectives(lost_worker_message())
            except tf.errors.OpError:  # The service has ended, since a worker has died.
                return


def outside_scope(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a function outside the strategy's scope, where new variables need no other worker."""
    if not tf.distribute.has_strategy():
        return function(*arguments)
    # A scope cannot be left temporarily, but it applies only to the thread that entered it.
    with futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(contextvars.copy_context().run, function, *arguments).result()
