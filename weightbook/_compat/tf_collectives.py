"""The private names of TensorFlow that abort collectives and pass messages between workers."""

import tensorflow as tf
from tensorflow.python.eager import context  # noqa: TID251


def abort_collectives(message: str) -> None:
    """Makes every collective of this process fail from now on, including those that are waiting."""
    context.context().abort_collective_ops(tf.errors.DEADLINE_EXCEEDED, message)


def post_message(key: str, text: str) -> None:
    """Stores a text in the cluster's coordination service. It does not wait for any reader."""
    context.context().set_config_key_value(key, text)


def wait_for_message(key: str, seconds: float) -> str:
    """The text that some worker has posted, or will post within `seconds`, under this key."""
    return context.context().get_config_key_value(key, int(seconds * 1000))
