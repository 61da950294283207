"""Connects tables to TensorFlow's and Keras's saving and loading.

Neither library tells a layer which model holds it, or lets an object see a whole save or restore.
So a few of their methods are wrapped. Each wrapper leaves a model without tables as it was.
"""

import functools

from weightbook._compat import tf_checkpoints, tf_restore
from weightbook.embeddings._storage import keras_loading
from weightbook.embeddings._storage.checkpoints import nested_layers, restoring, saver


def install_on_import() -> None:
    """A checkpoint may be restored before the model has created its tables."""
    tf_checkpoints.register_saver(saver.NAME, saver.CLASSES, saver.save)
    tf_restore.wrap_restores(restoring.restore)


@functools.cache
def install_for_first_table() -> None:
    tf_checkpoints.before_listing_layers(nested_layers.track_if_it_holds_a_table)
    tf_checkpoints.choose_prefixes(saver.choose_prefix)
    keras_loading.install()
