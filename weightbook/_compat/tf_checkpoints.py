"""Hooks into how TensorFlow finds the objects of a checkpoint or a SavedModel, and saves them.

`tf_restore` has the hooks into a running restore.
"""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import keras
import tensorflow as tf

from weightbook._base.flags import Flag
from weightbook._compat import wrapping

_Trackable: Any = tf.__internal__.tracking.Trackable  # noqa: TID251
_PACKAGE = "weightbook"

_is_writing = Flag("is_writing")
# Set while an export asks a layer for its children, which traces the layer's default signature.
listing_for_export = Flag("listing_for_export")


class Trackable(_Trackable):
    """An object that checkpoints and SavedModels find. A subclass may override either method."""

    def before_listing_children(self) -> None:
        """Runs, on the caller's thread, whenever TensorFlow asks for this object's children."""

    def saved_model_children(self) -> dict[str, Any]:
        """The children that a SavedModel holds and a checkpoint does not, by name."""
        return {}

    def _trackable_children(self, save_type: Any = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        self.before_listing_children()
        children = super()._trackable_children(save_type, **kwargs)
        if save_type == "savedmodel":
            return children | self.saved_model_children()
        if _is_writing.is_set():
            return children
        # Before 3.14, Keras searches a checkpoint's children for the resources to export.
        resource = tf.saved_model.experimental.TrackableResource
        exported = self.saved_model_children().items()
        return children | {name: x for name, x in exported if isinstance(x, resource)}


class NotAsynchronous:
    """A mixin for a `Trackable` that refuses `enable_async`, before the other thread starts."""

    asynchronous_error: str

    def _copy_trackable_to_cpu(self, object_map: Any) -> None:
        raise ValueError(self.asynchronous_error)


def with_more_children(layer: keras.Layer, more: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Returns `{name: method}` to set on the layer, so that its checkpoints also hold `more()`."""

    def list_children(*args: Any, **kwargs: Any) -> dict[str, Any]:
        children = wrapping.attribute(type(layer), "_trackable_children")(layer, *args, **kwargs)
        return {**children, **more()}

    return {"_trackable_children": list_children}


def before_listing_layers(callback: Callable[[keras.Layer], None]) -> None:
    """From now on, calls `callback` whenever TensorFlow asks any layer for its children."""

    def list_children(original: Any, layer: Any, save_type: Any = "checkpoint", **more: Any) -> Any:
        callback(layer)
        with listing_for_export() if save_type == "savedmodel" else contextlib.nullcontext():
            return original(layer, save_type, **more)

    wrapping.wrap_method(keras.Layer, "_trackable_children", list_children)


def choose_prefixes(choose: Callable[[Callable[[], list[Any]], Any], Any]) -> None:
    """From now on, `choose(objects, prefix)` says where a checkpoint is written.

    `objects()` lists what it will hold. The caller of the save is still told its own prefix.
    """

    def save(original: Any, saver: Any, file_prefix: Any, *args: Any, **kwargs: Any) -> Any:
        with _is_writing():
            chosen = choose(graph_view_of(saver).descendants, file_prefix)
            written = original(saver, chosen, *args, **kwargs)
        if chosen is file_prefix:
            return written
        with tf.control_dependencies([written]):
            return tf.identity(file_prefix)

    wrapping.wrap_method(saver_class(), "save", save)


def saver_class() -> type:
    """Every save and restore of a checkpoint or a SavedModel goes through this class."""
    from tensorflow.python.checkpoint import checkpoint  # noqa: TID251

    return wrapping.attribute(checkpoint, "TrackableSaver")


def graph_view_of(saver: Any) -> Any:
    """It has the `root` object, and can list the `children` of any object."""
    return wrapping.attribute(saver, "_graph_view")


def add_child(parent: Any, name: str, child: Any) -> None:
    """Puts `child` into the checkpoints of `parent`, without making it an attribute."""
    if get_child(parent, name) is not child:
        wrapping.attribute(parent, "_track_trackable")(child, name, overwrite=True)


def set_empty_child(parent: Any, name: str, is_outdated: Callable[[str], Any]) -> None:
    """Gives `parent` a child that holds nothing, in the place of those with outdated names."""
    if get_child(parent, name) is None:
        for old, _ in list(wrapping.attribute(parent, "_checkpoint_dependencies")):
            if is_outdated(old):
                wrapping.attribute(parent, "_delete_tracking")(old)
        add_child(parent, name, Trackable())


def get_child(parent: Any, name: str) -> Any:
    """The child of this name in the checkpoints of `parent`, or None."""
    wrapping.attribute(parent, "_maybe_initialize_trackable")()
    children = wrapping.attribute(parent, "_checkpoint_dependencies")
    return next((child for key, child in children if key == name), None)


def register_saver(
    name: str,
    classes: tuple[type, ...],
    save: Callable[[Mapping[str, Any], tf.Tensor], list[tf.Tensor]],
) -> None:
    """Has a function save all instances of `classes`, as `weightbook.NAME`.

    No public hook is told the checkpoint's path, which is needed to write files into it. Reading
    them is left to a wrapper of the whole restore: see `tf_restore.wrap_restores`.

    Args:
        name: The saver's name, which is stored in checkpoints.
        classes: The classes that it handles.
        save: Takes the instances, by their paths in the checkpoint, and a prefix to pass to
            `checkpoint_prefix`. Returns the prefixes of the files that it wrote, which TensorFlow
            merges with its own.
    """
    from tensorflow.python.saved_model import registration  # noqa: TID251

    registration.register_checkpoint_saver(
        _PACKAGE,
        name,
        predicate=lambda value: isinstance(value, classes),
        save_fn=lambda trackables, file_prefix: save(trackables, file_prefix),
        restore_fn=lambda trackables, merged_prefix: None,
        strict_predicate_restore=False,  # The objects of a loaded SavedModel have other classes.
    )


def stored_name(saver_name: str) -> str:
    return f"{_PACKAGE}.{saver_name}"


def checkpoint_prefix(saver_prefix: str, saver_name: str) -> str:
    """The prefix that the user gave, from the one that TensorFlow gives a registered saver."""
    return saver_prefix.removesuffix(f"-{stored_name(saver_name)}")


def temporary_prefix(prefix: str) -> str:
    """How the names of a checkpoint's files start until TensorFlow merges them.

    Except on S3, this is a folder, which TensorFlow removes after the merge.
    """
    return f"{prefix}." if prefix.startswith("s3://") else f"{prefix}_temp/"
