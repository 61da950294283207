"""Tables live in host memory, wherever the model is."""

import contextlib
from collections.abc import Iterator

import tensorflow as tf

HOST = "/device:CPU:0"


@contextlib.contextmanager
def eagerly_on_host() -> Iterator[None]:
    """Runs ops on the CPU right away, even while a function is being traced."""
    with tf.init_scope(), tf.device(HOST):
        yield
