"""Tables live in host memory, wherever the model is."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any

import tensorflow as tf

HOST = "/device:CPU:0"


@contextlib.contextmanager
def eagerly_on_host() -> Iterator[None]:
    """Runs ops on the CPU right away, even while a function is being traced."""
    with tf.init_scope(), tf.device(HOST):
        yield


def in_new_thread(function: Callable[[], Any]) -> Any:
    """Calls `function` outside any strategy's scope, trace or export, which are a thread's own."""
    with futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()
