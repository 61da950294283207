"""Hooks into `tf.train.Checkpoint.restore`, and into how it sets Keras's variables."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from weightbook._compat import call_stack


class NeverRestored:
    """A mixin for a Keras variable that ignores its value in a checkpoint, whatever the shape."""

    def _restore_from_tensors(self, restored_tensors: Any) -> None:
        pass


def force_assign(variable: keras.Variable, value: Any) -> None:
    """Sets every replica's copy of a variable, even during a symbolic call.

    In such a call Keras drops assignments, and a new variable has no storage until the call ends.
    """
    storage = variable._value
    if storage is None:
        variable._initializer = lambda shape, dtype: tf.convert_to_tensor(value, dtype)
        return
    is_distributed = isinstance(storage, tf.distribute.DistributedValues)
    for copy in storage.values if is_distributed else [storage]:
        copy.assign(value)


class Restore:
    """TensorFlow's record of one call to `restore`, which goes on as objects are created.

    A checkpoint holds a graph of objects. A node is the number of an object in that graph, and
    TensorFlow matches each node with an object of the running program.

    Attributes:
        path: The checkpoint's prefix.
    """

    def __init__(self, coordinator: Any) -> None:
        self._coordinator, self._nodes = coordinator, coordinator.object_graph_proto.nodes
        self.path: str = coordinator.save_path_string

    @classmethod
    def running(cls) -> "Restore | None":
        """The restore that is calling. None if there is none, or if it already has a watcher."""
        from tensorflow.python.checkpoint import checkpoint  # noqa: TID251

        found = next(call_stack.callers(checkpoint._CheckpointRestoreCoordinator), None)
        return None if found is None or "restore_saveables" in vars(found) else cls(found)

    def watch(self, callback: Callable[[dict[int, Any]], None]) -> None:
        """From now on, calls `callback` with the objects that TensorFlow newly matches, by node."""
        original, known = self._coordinator.restore_saveables, set(self.matched())

        def restore_saveables(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            new = {node: value for node, value in self.matched().items() if node not in known}
            known.update(new)
            callback(new)
            return result

        self._coordinator.restore_saveables = restore_saveables

    def matched(self) -> dict[int, Any]:
        """The objects that have been matched so far, by node."""
        return dict(self._coordinator.object_by_proto_id)

    def children(self, node: int) -> dict[str, int]:
        """The nodes directly below `node`, by name."""
        return {child.local_name: child.node_id for child in self._nodes[node].children}

    def tensor_name(self, node: int) -> str | None:
        """The name under which a variable's value is stored. None if the node has no value."""
        return next((attribute.checkpoint_key for attribute in self._nodes[node].attributes), None)

    def cancel_deferred_variables(self, owner: keras.Layer | keras.Optimizer) -> None:
        """Keeps TensorFlow from restoring the variables that `owner` has not created yet."""
        # An optimizer creates nothing but variables, and it keeps them in lists.
        is_optimizer = isinstance(owner, keras.Optimizer)
        members = tf.train.TrackableView.children(owner).values() if is_optimizer else ()
        holders: list[Any] = [owner, *(member for member in members if isinstance(member, list))]
        for holder in holders:
            for name, positions in list(holder._deferred_dependencies.items()):
                nodes = (p.proto_id for p in positions if p.checkpoint is self._coordinator)
                if any(is_optimizer or self.tensor_name(node) for node in nodes):
                    del holder._deferred_dependencies[name]

    def has_restored(self, variable: keras.Variable) -> bool:
        """Whether the variable has been given a value by this restore or by a later one."""
        variable._maybe_initialize_trackable()
        return variable._update_uid >= self._coordinator.restore_uid

    def mark_restored(self, node: int, value: Any) -> None:
        """Records that `value` was matched with `node`, so that `assert_consumed` accepts both."""
        value._maybe_initialize_trackable()
        value._update_uid = max(value._update_uid, self._coordinator.restore_uid)
        self._coordinator.matched_proto_ids.add(node)
        self._coordinator.object_by_proto_id[node] = value
        self._coordinator.all_python_objects.add(value)
