"""Refuses Keras's own loops on several replicas, whose results are not those of one device."""

import keras

from weightbook._compat import keras_training
from weightbook.distribute._cluster import steps
from weightbook.distribute._cluster.world import World, known_world


def check_prepared(layer: keras.Layer) -> None:
    """For a layer's `call`. It could not prepare its model: a layer first meets that in a step."""
    if not World().in_replica or steps.is_running():
        return
    if (replicas := known_world().size) > 1 and keras_training.is_in_keras_step(layer):
        raise ValueError(
            f"{layer.name} is in a model that was not prepared for {replicas} replicas, "
            "so fit and evaluate would not give the results of one device. Call "
            "weightbook.distribute.prepare(model) on the outermost model first."
        )
