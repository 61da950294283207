"""Restores the Keras variables that are created after `tf.train.Checkpoint.restore`.

TensorFlow tries that itself, and fails where Keras builds a model by a symbolic call. Keras hides
the error and builds the layer again, with a fresh kernel. And of a variable that is created inside
a replica, such as an optimizer's slot, TensorFlow restores that replica's copy alone.

Only a restore that includes a table is mended, and only through the objects that it has matched.
"""

import collections
import functools
from typing import Any

import keras
import tensorflow as tf

from weightbook import distribute
from weightbook._compat import tf_checkpoints


def complete_running_restore() -> None:
    """Has the `restore` that is calling also fill the variables that are created later."""
    if restoration := tf_checkpoints.Restoration.running():
        follower = _Follower(restoration)
        restoration.watch(follower.catch_up)
        follower.catch_up(restoration.matched())


class _Follower:
    def __init__(self, restoration: tf_checkpoints.Restoration) -> None:
        self._restoration = restoration

    def catch_up(self, starts: dict[int, Any]) -> None:
        """Fills the variables below these nodes that have no value from the checkpoint yet."""
        restoration, reader = self._restoration, None
        queue = collections.deque(x for x in starts.items() if not isinstance(x[1], keras.Variable))
        seen = {node for node, _ in queue}
        while queue:
            node, value = queue.popleft()
            if isinstance(value, keras.Variable):
                if (key := restoration.key(node)) and not restoration.has_restored(value):
                    reader = reader or tf.train.load_checkpoint(restoration.path)
                    self._fill(value, reader.get_tensor(key))
                    restoration.mark(node, value)
                continue
            if isinstance(value, keras.Layer | keras.Optimizer) and not value.built:
                self._follow(node, value)
            own = tf.train.TrackableView.children(value)
            for name, child in restoration.children(node).items():
                if name in own and child not in seen:
                    if isinstance(own[name], list):
                        restoration.mark(child, own[name])
                    seen.add(child)
                    queue.append((child, own[name]))

    def _fill(self, variable: keras.Variable, value: Any) -> None:
        if tuple(variable.shape) != value.shape:
            raise ValueError(
                f"{self._restoration.path} has {variable.path} in the shape {value.shape}, and the "
                f"model has {tuple(variable.shape)}. Restore into the model that was saved."
            )
        with tf.init_scope():
            distribute.outside_scope(tf_checkpoints.set_value, variable, value)

    def _follow(self, node: int, owner: keras.Layer | keras.Optimizer) -> None:
        """Catches up after the `build` of this one object. A later restore takes over."""
        stock = getattr(owner.build, "stock", owner.build)

        @functools.wraps(stock)
        def build(*args: Any, **kwargs: Any) -> Any:
            self._restoration.take_over_variables(owner)
            result = stock(*args, **kwargs)
            vars(owner)["build"] = stock
            self.catch_up({node: owner})
            return result

        vars(build)["stock"] = stock
        vars(owner)["build"] = build
