"""Hooks into `tf.train.Checkpoint.restore`, and into how it sets Keras's variables."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from weightbook._compat import tf_checkpoints, wrapping


class NeverRestored:
    """A mixin for a Keras variable that ignores its value in a checkpoint, whatever the shape."""

    def _restore_from_tensors(self, restored_tensors: Any) -> None:
        pass


class RestoredByAssign:
    """A mixin for a Keras variable that takes its value in a checkpoint through `assign`."""

    def _restore_from_tensors(self, restored_tensors: Any) -> Any:
        return self.assign(restored_tensors["VARIABLE_VALUE"])  # type: ignore[attr-defined]


def force_assign(variable: keras.Variable, value: Any) -> None:
    """Sets every replica's copy of a variable, even during a symbolic call.

    In such a call Keras drops assignments, and a new variable has no storage until the call ends.
    """
    storage = wrapping.attribute(variable, "_value")
    if storage is None:
        variable._initializer = lambda shape, dtype: tf.convert_to_tensor(value, dtype)
        return
    is_distributed = isinstance(storage, tf.distribute.DistributedValues)
    for copy in storage.values if is_distributed else [storage]:
        copy.assign(value)


class ObjectGraph:
    """The objects in a checkpoint. A node is the number of one of them, and the root is node 0."""

    def __init__(self, proto: Any) -> None:
        self._nodes = proto.nodes

    @classmethod
    def read(cls, prefix: str) -> "ObjectGraph | None":
        """None if the checkpoint has no objects or cannot be read, which TensorFlow will report."""
        from tensorflow.core.protobuf import trackable_object_graph_pb2

        try:
            reader = tf.compat.v1.train.NewCheckpointReader(prefix)
            data = reader.get_tensor("_CHECKPOINTABLE_OBJECT_GRAPH")
        except (tf.errors.OpError, RuntimeError, IndexError):
            return None
        return cls(trackable_object_graph_pb2.TrackableObjectGraph.FromString(data))

    def children(self, node: int) -> dict[str, int]:
        """The nodes directly below `node`, by name."""
        return {child.local_name: child.node_id for child in self._nodes[node].children}

    def tensor_name(self, node: int) -> str | None:
        """The name under which a variable's value is stored. None if the node has no value."""
        return next((attribute.checkpoint_key for attribute in self._nodes[node].attributes), None)

    def saved_by(self, saver_name: str, child_name: str) -> dict[int, str]:
        """The path of each node that this registered saver wrote, and that has this name."""
        children = (child for node in self._nodes for child in node.children)
        savers = {
            child.node_id: self._nodes[child.node_id].registered_saver
            for child in children
            if child.local_name == child_name
        }
        name = tf_checkpoints.stored_name(saver_name)
        return {node: saver.object_name for node, saver in savers.items() if saver.name == name}


class Request(NamedTuple):
    """A restore that has not started.

    Attributes:
        prefix: The checkpoint's prefix.
        root: The object that stands for node 0.
        children: The objects directly below it, by name.
        run: Has TensorFlow carry the restore out.
    """

    prefix: str
    root: Any
    children: dict[str, Any]
    run: Callable[[], "Restore"]


def wrap_restores(wrapper: Callable[[ObjectGraph, Request], None]) -> None:
    """From now on, `wrapper` gets each restore of a checkpoint with objects, and must run it."""

    def restore(original: Any, saver: Any, save_path: Any, *args: Any, **kwargs: Any) -> Any:
        if save_path is None or (graph := ObjectGraph.read(save_path)) is None:
            return original(saver, save_path, *args, **kwargs)
        view, statuses = tf_checkpoints.graph_view_of(saver), []

        def run() -> Restore:
            statuses.append(original(saver, save_path, *args, **kwargs))
            return Restore(wrapping.attribute(statuses[0], "_checkpoint"))

        wrapper(graph, Request(save_path, view.root, view.children(view.root), run))
        return statuses[0]

    wrapping.wrap_method(tf_checkpoints.saver_class(), "restore", restore)


class Restore(ObjectGraph):
    """TensorFlow's record of one call to `restore`, which goes on as objects are created.

    TensorFlow matches each node with an object of the running program.

    Attributes:
        path: The checkpoint's prefix.
    """

    def __init__(self, coordinator: Any) -> None:
        super().__init__(wrapping.attribute(coordinator, "object_graph_proto"))
        self._coordinator = coordinator
        self.path: str = wrapping.attribute(coordinator, "save_path_string")

    def watch(self, callback: Callable[[dict[int, Any]], None]) -> None:
        """From now on, calls `callback` with the objects that TensorFlow newly matches, by node."""
        original = wrapping.attribute(self._coordinator, "restore_saveables")
        known = set(self.matched())

        def restore_saveables(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            new = {node: value for node, value in self.matched().items() if node not in known}
            known.update(new)
            callback(new)
            return result

        self._coordinator.restore_saveables = restore_saveables

    def matched(self) -> dict[int, Any]:
        """The objects that have been matched so far, by node."""
        return dict(wrapping.attribute(self._coordinator, "object_by_proto_id"))

    def cancel_deferred_variables(self, owner: keras.Layer | keras.Optimizer) -> None:
        """Keeps TensorFlow from restoring the variables that `owner` has not created yet."""
        # An optimizer creates nothing but variables, and it keeps them in lists.
        is_optimizer = isinstance(owner, keras.Optimizer)
        members = tf.train.TrackableView.children(owner).values() if is_optimizer else ()
        holders: list[Any] = [owner, *(member for member in members if isinstance(member, list))]
        for holder in holders:
            deferred = wrapping.attribute(holder, "_deferred_dependencies")
            for name, positions in list(deferred.items()):
                nodes = (p.proto_id for p in positions if p.checkpoint is self._coordinator)
                if any(is_optimizer or self.tensor_name(node) for node in nodes):
                    del deferred[name]

    def has_restored(self, variable: keras.Variable) -> bool:
        """Whether the variable has been given a value by this restore or by a later one."""
        return _last_restore(variable) >= wrapping.attribute(self._coordinator, "restore_uid")

    def mark_restored(self, node: int, value: Any) -> None:
        """Records that `value` was matched with `node`, so that `assert_consumed` accepts both."""
        record = functools.partial(wrapping.attribute, self._coordinator)
        value._update_uid = max(_last_restore(value), record("restore_uid"))
        record("matched_proto_ids").add(node)
        record("object_by_proto_id")[node] = value
        record("all_python_objects").add(value)


def running_restores() -> list[Restore]:
    """Those that may still be waiting for objects, the earliest first."""
    from tensorflow.python.checkpoint import checkpoint  # noqa: TID251

    found = wrapping.instances_of(wrapping.attribute(checkpoint, "_CheckpointRestoreCoordinator"))
    return [Restore(each) for each in sorted(found, key=lambda each: each.restore_uid)]


def _last_restore(value: Any) -> int:
    wrapping.attribute(value, "_maybe_initialize_trackable")()
    return wrapping.attribute(value, "_update_uid")
