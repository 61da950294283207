"""Lets threads read a table while another changes it."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from weightbook.embeddings._table.resources import Resource, Scalar
from weightbook.embeddings._table.tracing import Traceable


class Lock(Traceable):
    """A writer holds a mutex. A reader needs it only if a write overlapped its first attempt.

    So lookups run in parallel. The lock is made of TensorFlow's resources, so that it also
    covers graphs, which run outside Python.

    Attributes:
        version: Is odd during a write, and greater after it than before.
    """

    traced_fields = "mutex", "version"

    def __init__(self) -> None:
        self.mutex, self.version = Resource(tf.raw_ops.MutexV2), Scalar()
        self._holder: int | None = None

    def read(self, function: Callable[[], Any]) -> Any:
        """The result of `function` at a moment when nothing was being written.

        The function must not fail on a table that is half changed. That result is thrown away.
        """
        before = self.version.read()
        with tf.control_dependencies([before]):
            result = function()
        with tf.control_dependencies(tf.nest.flatten(result)):
            after = self.version.read()

        def again() -> Any:
            with self.held():
                return function()

        # They are equal only if `before` was even, and has not changed.
        return tf.cond((before & ~1) == after, lambda: result, again)

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """For a block that changes the table. Outside a graph, such blocks may be nested."""
        if self._is_held_by_caller():
            yield
            return
        with self.held():
            odd = self.version.read() | 1  # It already is odd if the last write failed.
            with _in_between(self.version.assign(odd), lambda: self.version.assign(odd + 1)):
                yield

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Keeps writers out."""
        if self._is_held_by_caller():
            yield
            return
        # TensorFlow releases the mutex when this tensor is freed, and so also after an error.
        token = tf.raw_ops.MutexLock(mutex=self.mutex.handle)
        if not tf.executing_eagerly():
            with _in_between(token, lambda: tf.raw_ops.ConsumeMutexLock(mutex_lock=token)):  # noqa: F821
                yield
            return
        self._holder = threading.get_ident()
        try:
            yield
        finally:
            self._holder = None
            del token  # A traceback would keep it alive.

    def _is_held_by_caller(self) -> bool:
        return tf.executing_eagerly() and self._holder == threading.get_ident()


@contextlib.contextmanager
def _in_between(first: Any, last: Callable[[], Any]) -> Iterator[None]:
    """Runs the block's ops after `first`, and those of `last` after them."""
    if tf.executing_eagerly():
        yield
        last()
        return
    graph = tf.compat.v1.get_default_graph()
    start = len(graph.get_operations())
    with tf.control_dependencies([first]):
        yield
    with tf.control_dependencies(
        [x for x in graph.get_operations()[start:] if x.op_def.is_stateful]
    ):
        last()
