"""A base class for TensorFlow resources that a SavedModel creates and fills when it is loaded."""

import sys
import uuid
from typing import Any

import tensorflow as tf


class Resource(tf.saved_model.experimental.TrackableResource):
    """A variable or hash table that is in no checkpoint, and that is freed with this object.

    A subclass defines `create_handle`, and may define `initialize`. It must set the attributes
    that `create_handle` reads before it calls this constructor.

    Attributes:
        handle: The tensor to pass to the ops that read or write the resource.
        shared_name: A unique name, for the op that creates the handle.
    """

    def __init__(self, device: str = "") -> None:
        super().__init__(device)
        self.shared_name = f"weightbook_{uuid.uuid4().hex}"
        self.handle = self.resource_handle

    def create_handle(self) -> tf.Tensor:
        """Runs the op that creates the handle, such as `VarHandleOp`."""
        raise NotImplementedError

    def initialize(self) -> Any:
        """Fills the resource. TensorFlow and TensorFlow Serving run it when they load the model."""

    def _create_resource(self) -> tf.Tensor:
        return self.create_handle()

    def _initialize(self) -> Any:
        return self.initialize()

    def _destroy_resource(self) -> None:
        # An export traces this method for the loaded model. There it must do nothing, because a
        # program may keep a signature and drop the object that the signature came from.
        if not sys.is_finalizing() and tf.executing_eagerly():
            # An export also makes a short-lived copy of this object. The copy shares `handle`
            # with the original, but has its own `resource_handle`.
            tf.raw_ops.DestroyResourceOp(resource=self.resource_handle)
