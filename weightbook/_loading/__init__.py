"""Opens a model from whatever file a user has. Importing this registers the layers in keras_2/."""

from weightbook._loading.compiling import compile_as_stored
from weightbook._loading.opening import load_model

__all__ = ["compile_as_stored", "load_model"]
