"""The private names of TensorFlow that start a worker, abort collectives and pass messages."""

import threading
from collections.abc import Callable

import tensorflow as tf
from tensorflow.python.eager import context  # noqa: TID251

from weightbook._compat import wrapping


def started_alone() -> bool:
    """Whether TensorFlow has started its devices outside a cluster, and so cannot join one."""
    return wrapping.attribute(context.context(), "_initialized") and not _is_in_cluster()


def before_starting_alone(function: Callable[[], None]) -> None:
    """Calls `function` just before TensorFlow would start its devices outside a cluster."""
    runtime, lock = context.context(), threading.Lock()
    start = wrapping.attribute(runtime, "ensure_initialized")

    def ensure_initialized() -> None:
        if not runtime._initialized and not _is_in_cluster():
            with lock:
                if not _is_in_cluster():  # Another thread may have been first.
                    function()
        start()
        vars(runtime).pop("ensure_initialized", None)

    runtime.ensure_initialized = tf.autograph.experimental.do_not_convert(ensure_initialized)


def _is_in_cluster() -> bool:
    return wrapping.attribute(context.context(), "_collective_ops_server_def") is not None


def abort_collectives(message: str) -> None:
    """Makes every collective of this process fail from now on, including those that are waiting."""
    context.context().abort_collective_ops(tf.errors.DEADLINE_EXCEEDED, message)


def post_message(key: str, text: str) -> None:
    """Stores a text in the cluster's coordination service. It does not wait for any reader."""
    context.context().set_config_key_value(key, text)


def wait_for_message(key: str, seconds: float) -> str:
    """The text that some worker has posted, or will post within `seconds`, under this key."""
    return context.context().get_config_key_value(key, int(seconds * 1000))
