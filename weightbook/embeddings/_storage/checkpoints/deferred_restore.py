"""Restores the Keras variables that are created after `tf.train.Checkpoint.restore` has returned.

TensorFlow tries to do this itself, and with Keras 3 it goes wrong in two ways:

- When Keras builds a model by a symbolic call, TensorFlow's assignment fails. Keras hides the
  error and builds the layer again, with a fresh kernel.
- When a variable is created inside a replica, as an optimizer's slot is, TensorFlow restores only
  that replica's copy.

This module takes the job over. It does so only for a checkpoint that has a table, and it changes
only the objects which that restore has matched.
"""

import functools
from collections.abc import Callable, Collection
from typing import Any

import keras
import tensorflow as tf

from weightbook._compat import keras_layers, keras_scopes, tf_restore
from weightbook._compat.tf_restore import Restore
from weightbook.distribute._cluster.chief import outside_scope
from weightbook.embeddings._storage.checkpoints import walking

# Is told of objects that have just been matched or built.
Listener = Callable[[Collection[Any]], None]


def take_over(restore: Restore, listener: Listener) -> None:
    """Makes `restore` also fill the variables that are created later."""

    def on_match(roots: dict[int, Any]) -> None:
        _restore_below(restore, roots, listener)
        listener(roots.values())

    restore.watch(on_match)
    _restore_below(restore, restore.matched(), listener)


def _restore_below(restore: Restore, roots: dict[int, Any], listener: Listener) -> None:
    """Gives the variables that have not been restored their values.

    Layers and optimizers that are not built get theirs when they are.
    """
    reader = None
    roots = {node: x for node, x in roots.items() if not isinstance(x, keras.Variable)}
    for node, value in walking.pairs_below(restore, roots):
        if isinstance(value, keras.Variable):
            if (name := restore.tensor_name(node)) and not restore.has_restored(value):
                reader = reader or tf.train.load_checkpoint(restore.path)
                _assign(value, reader.get_tensor(name), restore.path)
                restore.mark_restored(node, value)
        elif isinstance(value, list):
            restore.mark_restored(node, value)
        elif isinstance(value, keras.Layer | keras.Optimizer) and not value.built:
            _restore_after_build(restore, node, value, listener)


def _assign(variable: keras.Variable, value: Any, path: str) -> None:
    if tuple(variable.shape) != value.shape:
        raise ValueError(
            f"{path} has {variable.path} in the shape {value.shape}, and the "
            f"model has {tuple(variable.shape)}. Restore into the model that was saved."
        )
    with tf.init_scope():
        outside_scope(tf_restore.force_assign, variable, value)


def _restore_after_build(
    restore: Restore, node: int, owner: keras.Layer | keras.Optimizer, listener: Listener
) -> None:
    """Wraps the `build` of this one object until it has run."""
    # If an earlier restore has wrapped it, this one replaces that wrapper.
    original = getattr(owner.build, "original_build", owner.build)
    errors: list[Exception] = []

    def finish() -> None:
        try:
            _restore_below(restore, {node: owner}, listener)
            listener([owner])
        except (ValueError, OSError) as error:
            errors.append(error)
            owner.built = False
            raise
        vars(owner)["build"] = original

    @functools.wraps(original)
    def build(*args: Any, **kwargs: Any) -> Any:
        if errors:  # Keras may have hidden it, and is trying again.
            raise errors[0]
        restore.cancel_deferred_variables(owner)
        result = original(*args, **kwargs)
        finish()
        return result

    if owner in keras_scopes.owners(keras.Layer):  # Its `build` is creating the first table.
        restore.cancel_deferred_variables(owner)
        keras_layers.after_build(owner, finish)
    vars(build)["original_build"] = original
    vars(owner)["build"] = build
