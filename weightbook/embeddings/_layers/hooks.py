"""Connects tables to TensorFlow and Keras, once the first table is created.

Neither library tells a layer which model holds it, or lets an object see a whole save or restore.
So a few of their methods are wrapped. Each wrapper leaves a model without tables as it was.
"""

import functools

import keras

from weightbook._compat import keras_layers, tf_checkpoints, tf_restore, wrapping
from weightbook.embeddings._layers import input_casts
from weightbook.embeddings._storage import keras_loading
from weightbook.embeddings._storage.checkpoints import restoring, saver, walking


@functools.cache
def install() -> None:
    tf_checkpoints.register_saver(saver.NAME, saver.CLASSES, saver.save)
    tf_checkpoints.before_listing_layers(walking.track_if_it_holds_a_table)
    tf_checkpoints.choose_prefixes(saver.choose_prefix)
    tf_restore.wrap_restores(restoring.restore)
    keras_layers.after_making_graphs(input_casts.protect)
    wrapping.wrap_method(keras.Model, "load_weights", keras_loading.load_weights)
    wrapping.wrap_method(keras.Layer, "set_weights", keras_loading.set_weights)
    # A model that creates its tables in `build` may have been restored before now.
    for running in tf_restore.running_restores():
        restoring.join(running)
