"""Hooks into how TensorFlow finds the objects of a checkpoint or a SavedModel, and saves them.

`tf_restore` has the hooks into a running restore.
"""

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from weightbook._compat import call_stack

_Trackable: Any = tf.__internal__.tracking.Trackable  # noqa: TID251
_PACKAGE = "weightbook"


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
        if save_type == "savedmodel" or call_stack.keras_is_collecting_resources_to_export():
            return children | self.saved_model_children()
        return children


def add_child(parent: Any, name: str, child: Any) -> None:
    """Puts `child` into the checkpoints of `parent`, without making it an attribute."""
    if get_child(parent, name) is not child:
        parent._track_trackable(child, name, overwrite=True)


def get_child(parent: Any, name: str) -> Any:
    """The child of this name in the checkpoints of `parent`, or None."""
    parent._maybe_initialize_trackable()
    return next((child for key, child in parent._checkpoint_dependencies if key == name), None)


def is_saving_asynchronously() -> bool:
    """Whether the caller is part of a save with `CheckpointOptions(enable_async=True)`."""
    files = (frame.f_code.co_filename for frame in call_stack.frames())
    return any(file.endswith("async_checkpoint_helper.py") for file in files)


def register_saver(
    name: str,
    classes: tuple[type, ...],
    save: Callable[[Mapping[str, Any], tf.Tensor], list[tf.Tensor]],
    restore: Callable[[Mapping[str, Any], tf.Tensor], None],
) -> None:
    """Has two functions save and restore all instances of `classes`, as `weightbook.NAME`.

    No public hook is told the checkpoint's path, which is needed to write files into it.

    Args:
        name: The saver's name, which is stored in checkpoints.
        classes: The classes that it handles.
        save: Takes the instances, by their paths in the checkpoint, and a prefix to pass to
            `checkpoint_prefix`. Returns the prefixes of the files that it wrote, which TensorFlow
            merges with its own.
        restore: Takes the instances in the same way, and the checkpoint's prefix.
    """
    from tensorflow.python.saved_model import registration  # noqa: TID251

    registration.register_checkpoint_saver(
        _PACKAGE,
        name,
        predicate=lambda value: isinstance(value, classes),
        save_fn=lambda trackables, file_prefix: save(trackables, file_prefix),
        restore_fn=lambda trackables, merged_prefix: restore(trackables, merged_prefix),
        strict_predicate_restore=False,  # The objects of a loaded SavedModel have other classes.
    )


def checkpoint_prefix(saver_prefix: str, saver_name: str) -> str:
    """The prefix that the user gave, from the one that TensorFlow gives a registered saver."""
    return saver_prefix.removesuffix(f"-{_PACKAGE}.{saver_name}")


def temporary_prefix(prefix: str) -> str:
    """How the names of a checkpoint's files start until TensorFlow merges them.

    Except on S3, this is a folder, which TensorFlow removes after the merge.
    """
    return f"{prefix}." if prefix.startswith("s3://") else f"{prefix}_temp/"


def redirect_save(prefix: tf.Tensor) -> None:
    """From inside a registered saver, makes the rest of the running save write to `prefix`."""
    save = next(f for f in call_stack.frames() if "tmp_checkpoint_prefix" in f.f_code.co_cellvars)
    function = save.f_locals["save_fn"]
    cells = dict(zip(function.__code__.co_freevars, function.__closure__, strict=True))
    cells["file_prefix"].cell_contents = prefix
    cells["tmp_checkpoint_prefix"].cell_contents = prefix + "_temp/part"
