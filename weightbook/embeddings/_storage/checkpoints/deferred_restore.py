"""Restores the Keras variables that are created after `tf.train.Checkpoint.restore` has returned.

TensorFlow tries to do this itself, and with Keras 3 it goes wrong in two ways:

- When Keras builds a model by a symbolic call, TensorFlow's assignment fails. Keras hides the
  error and builds the layer again, with a fresh kernel.
- When a variable is created inside a replica, as an optimizer's slot is, TensorFlow restores only
  that replica's copy.

This module takes the job over. It does so only for a restore that includes a table, and it changes
only the objects which that restore has matched.
"""

import collections
import functools
from typing import Any

import keras
import tensorflow as tf

from weightbook import distribute
from weightbook._compat import tf_restore
from weightbook._compat.tf_restore import Restore


def take_over_running_restore() -> None:
    """Makes the `restore` that is calling also fill the variables that are created later."""
    if restore := Restore.running():
        restore.watch(functools.partial(_restore_below, restore))
        _restore_below(restore, restore.matched())


def _restore_below(restore: Restore, roots: dict[int, Any]) -> None:
    """Walks the checkpoint and the program side by side, from `roots`, which maps nodes to objects.

    Variables that have not been restored get their values now. Layers and optimizers that are not
    built get theirs when they are.
    """
    reader = None
    queue = collections.deque(x for x in roots.items() if not isinstance(x[1], keras.Variable))
    seen = {node for node, _ in queue}
    while queue:
        node, value = queue.popleft()
        if isinstance(value, keras.Variable):
            if (name := restore.tensor_name(node)) and not restore.has_restored(value):
                reader = reader or tf.train.load_checkpoint(restore.path)
                _assign(value, reader.get_tensor(name), restore.path)
                restore.mark_restored(node, value)
            continue
        if isinstance(value, keras.Layer | keras.Optimizer) and not value.built:
            _restore_after_build(restore, node, value)
        members = tf.train.TrackableView.children(value)
        for name, child in restore.children(node).items():
            if name in members and child not in seen:
                if isinstance(members[name], list):
                    restore.mark_restored(child, members[name])
                seen.add(child)
                queue.append((child, members[name]))


def _assign(variable: keras.Variable, value: Any, path: str) -> None:
    if tuple(variable.shape) != value.shape:
        raise ValueError(
            f"{path} has {variable.path} in the shape {value.shape}, and the "
            f"model has {tuple(variable.shape)}. Restore into the model that was saved."
        )
    with tf.init_scope():
        distribute.outside_scope(tf_restore.force_assign, variable, value)


def _restore_after_build(restore: Restore, node: int, owner: keras.Layer | keras.Optimizer) -> None:
    """Wraps the `build` of this one object until it has run."""
    # If an earlier restore has wrapped it, this one replaces that wrapper.
    original = getattr(owner.build, "original_build", owner.build)

    @functools.wraps(original)
    def build(*args: Any, **kwargs: Any) -> Any:
        restore.cancel_deferred_variables(owner)
        result = original(*args, **kwargs)
        vars(owner)["build"] = original
        _restore_below(restore, {node: owner})
        return result

    vars(build)["original_build"] = original
    vars(owner)["build"] = build
