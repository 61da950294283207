"""Builds a Keras 3 model that computes what a Keras 2 model did, without Keras 2.

Keras 3's own reader knows only .h5 files, refuses many configs, and gives others a new meaning.
"""

import contextlib

import keras

from weightbook._loading.keras_2.archive import Archive
from weightbook._loading.keras_2.hdf5 import Hdf5File
from weightbook._loading.keras_2.refusals import Refusal, unknown
from weightbook._loading.keras_2.saved_model import SavedModel
from weightbook._loading.keras_2.weights import Stored

__all__ = ["Archive", "Hdf5File", "Refusal", "SavedModel", "Stored", "load", "unknown"]


def load(reader: type[Stored], path: str) -> keras.Model:
    with contextlib.ExitStack() as stack:
        builder = reader(path, stack).build()
    builder.freeze()
    return builder.model
