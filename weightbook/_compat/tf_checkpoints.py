"""The private names of TensorFlow and Keras that dynamic tables rely on."""

import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

import keras
import tensorflow as tf

Kind = TypeVar("Kind")

Trackable = tf.__internal__.tracking.Trackable


class ExportsMore(Trackable):  # type: ignore[misc, valid-type]
    """Part of a table, which has more children in a SavedModel than in a checkpoint."""

    def exported(self) -> dict[str, Any]:
        raise NotImplementedError

    def _trackable_children(self, save_type: Any = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        # This is the last moment on the caller's thread. An error in the saver would be held back.
        if any(f.f_code.co_filename.endswith("async_checkpoint_helper.py") for f in _frames()):
            raise ValueError("A table cannot be saved while it trains on. Leave out enable_async.")
        children = super()._trackable_children(save_type, **kwargs)
        return children | self.exported() if save_type == "savedmodel" else children


class Refreshed(Trackable):  # type: ignore[misc, valid-type]
    """An object that looks for new children whenever a checkpoint asks for them."""

    def refresh(self) -> None:
        raise NotImplementedError

    def _trackable_children(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        self.refresh()
        return super()._trackable_children(*args, **kwargs)


class NeverRestored:
    """A mixin for a variable that ignores its value in a checkpoint, whatever the shape."""

    def _restore_from_tensors(self, restored_tensors: Any) -> None:
        pass


def register_saver(name: str, kinds: Any, save: Callable[..., Any], restore: Any) -> None:
    """Has `save` and `restore` handle all objects of these kinds. No other hook learns the path."""
    from tensorflow.python.saved_model import registration  # noqa: TID251

    registration.register_checkpoint_saver(
        "weightbook",
        name,
        predicate=lambda value: isinstance(value, kinds),
        save_fn=save,
        restore_fn=restore,
        strict_predicate_restore=False,  # A loaded SavedModel has objects of other kinds.
    )


def redirect_save(prefix: tf.Tensor) -> None:
    """Makes the save that is calling write to `prefix`, and not to the one that it was given."""
    save = next(f for f in _frames() if "tmp_checkpoint_prefix" in f.f_code.co_cellvars)
    function = save.f_locals["save_fn"]
    cells = dict(zip(function.__code__.co_freevars, function.__closure__, strict=True))
    cells["file_prefix"].cell_contents = prefix
    cells["tmp_checkpoint_prefix"].cell_contents = prefix + "_temp/part"


def track(owner: Any, child: Any, name: str) -> None:
    """Puts `child` into the checkpoints of `owner`."""
    if tracked(owner, name) is not child:
        owner._track_trackable(child, name, overwrite=True)


def tracked(owner: Any, name: str) -> Any:
    owner._maybe_initialize_trackable()
    return next((child for key, child in owner._checkpoint_dependencies if key == name), None)


def callers(kind: type[Kind]) -> Iterator[Kind]:
    """The objects of this kind whose methods are running, from the innermost out."""
    for frame in _frames():
        is_method = frame.f_code.co_varnames[:1] == ("self",)
        if is_method and isinstance(owner := frame.f_locals.get("self"), kind):
            yield owner


def has_made_up_inputs() -> bool:
    """Whether Keras is tracing a subclassed model on floats, to build it or in any export."""
    names = (frame.f_code.co_name for frame in _frames())
    return any("serving_default" in name or "_build_by_run" in name for name in names)


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def let_through(optimizer: keras.Optimizer, kind: type, check: Callable[..., Any]) -> None:
    """Makes one LossScaleOptimizer unscale the gradients of a kind of variable, and use `check`."""
    stock = optimizer._overwrite_variable_with_gradient
    vars(optimizer).update(
        check_finite=check,
        _overwrite_variable_with_gradient=lambda v: not isinstance(v, kind) and stock(v),
    )


def set_value(variable: keras.Variable, value: Any) -> None:
    """Assigns also in a symbolic call, where Keras would drop the value or has no variable yet."""
    if variable._value is None:
        variable._initializer = lambda shape, dtype: tf.convert_to_tensor(value, dtype)
    else:
        own = variable._value
        for copy in own.values if isinstance(own, tf.distribute.DistributedValues) else [own]:
            copy.assign(value)


class Restoration:
    """TensorFlow's record of one `Checkpoint.restore`, which goes on as objects are created."""

    def __init__(self, coordinator: Any) -> None:
        self._coordinator, self._nodes = coordinator, coordinator.object_graph_proto.nodes
        self.path: str = coordinator.save_path_string

    @classmethod
    def running(cls) -> "Restoration | None":
        """The one that is calling, unless it is already being watched."""
        from tensorflow.python.checkpoint import checkpoint  # noqa: TID251

        found = next(callers(checkpoint._CheckpointRestoreCoordinator), None)
        return None if found is None or "restore_saveables" in vars(found) else cls(found)

    def watch(self, callback: Callable[[dict[int, Any]], None]) -> None:
        """Calls back with the objects that TensorFlow matches from now on."""
        stock, known = self._coordinator.restore_saveables, set(self.matched())

        def restore_saveables(*args: Any, **kwargs: Any) -> Any:
            result = stock(*args, **kwargs)
            new = {node: value for node, value in self.matched().items() if node not in known}
            known.update(new)
            callback(new)
            return result

        self._coordinator.restore_saveables = restore_saveables

    def matched(self) -> dict[int, Any]:
        return dict(self._coordinator.object_by_proto_id)

    def children(self, node: int) -> dict[str, int]:
        return {child.local_name: child.node_id for child in self._nodes[node].children}

    def key(self, node: int) -> str | None:
        """The name of a variable's value in the checkpoint."""
        return next((attribute.checkpoint_key for attribute in self._nodes[node].attributes), None)

    def take_over_variables(self, owner: Any) -> None:
        """Keeps TensorFlow from restoring the variables that `owner` is yet to create."""
        # An optimizer creates nothing else, and keeps them in lists.
        is_optimizer = isinstance(owner, keras.Optimizer)
        members = tf.train.TrackableView.children(owner).values() if is_optimizer else ()
        holders: list[Any] = [owner, *(member for member in members if isinstance(member, list))]
        for holder in holders:
            for name, positions in list(holder._deferred_dependencies.items()):
                own = (p.proto_id for p in positions if p.checkpoint is self._coordinator)
                if any(is_optimizer or self.key(node) for node in own):
                    del holder._deferred_dependencies[name]

    def has_restored(self, variable: keras.Variable) -> bool:
        """Whether TensorFlow has given it a value from this checkpoint or a later one."""
        variable._maybe_initialize_trackable()
        return variable._update_uid >= self._coordinator.restore_uid

    def mark(self, node: int, value: Any) -> None:
        """Records a match, for `assert_consumed`."""
        value._maybe_initialize_trackable()
        value._update_uid = max(value._update_uid, self._coordinator.restore_uid)
        self._coordinator.matched_proto_ids.add(node)
        self._coordinator.object_by_proto_id[node] = value
        self._coordinator.all_python_objects.add(value)
