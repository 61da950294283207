"""Binary search in plain ops.

Some runtimes lack `tf.searchsorted`, and under XLA it compares each key with every value.
"""

from typing import Any

import tensorflow as tf


def last_not_above(known: tf.Tensor, length: Any, keys: tf.Tensor) -> tf.Tensor:
    """For each key, the place of the last of `length` sorted values that is no greater, or 0."""

    def halve(place: tf.Tensor, length: Any) -> list[Any]:
        # The answer is at `place`, or in the `length - 1` places after it.
        half = length // 2
        is_further = tf.gather(known, place + half) <= keys
        return [place + half * tf.cast(is_further, tf.int32), length - half]

    place = tf.zeros_like(keys, tf.int32)
    if tf.is_tensor(length):
        return tf.while_loop(lambda _, length: length > 1, halve, [place, length])[0]
    while length > 1:
        place, length = halve(place, length)
    return place
