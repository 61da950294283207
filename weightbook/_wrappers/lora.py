"""Keeps LoRA adapters apart from a transformed kernel in Keras's files."""

from typing import Any

import keras

from weightbook import _model
from weightbook._compat import keras_layers


class UnmergedLora(keras.Layer):
    """Saves and loads the true values of the layers that have adapters.

    Keras saves `kernel + A @ B` as the kernel, and loads zeros into the adapters. Transforming
    that sum would give another model. Keras loads this layer last, and it overwrites both.
    """

    def __init__(self, root: keras.Layer) -> None:
        super().__init__(name="unmerged_lora")
        self._root = lambda: root  # The lambda hides it from Keras's tracking.

    def save_own_variables(self, store: Any) -> None:
        for i, variable in enumerate(self._variables()):
            store[str(i)] = variable

    def load_own_variables(self, store: Any) -> None:
        variables = self._variables()
        # A file saved before the adapters were added has none, and needs none.
        if len(store.keys()) == len(variables):
            for i, variable in enumerate(variables):
                variable.assign(store[str(i)])

    def _variables(self) -> list[keras.Variable]:
        adapted = (x for x in _model.layers(self._root()) if getattr(x, "lora_enabled", False))
        return [v for layer in adapted for v in keras_layers.own_variables(layer)]
