"""Refuses a model that cannot be worked on, before anything is changed."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook._model.weight import Weight


def check_layer(layer: Any, argument: str) -> None:
    """Checks that `layer` is a Keras 3 layer or model on TensorFlow."""
    if keras.config.backend() != "tensorflow":
        raise ValueError(
            f"Keras is running on {keras.config.backend()}, and weightbook needs TensorFlow. "
            "Set KERAS_BACKEND=tensorflow before importing Keras."
        )
    if isinstance(layer, keras.Layer):
        return
    if any(cls.__module__.startswith("tf_keras") for cls in type(layer).__mro__):
        raise ValueError(
            f"{argument} was made with Keras 2 (tf_keras), and weightbook needs Keras 3. Save it "
            "as .h5 and open that with keras.saving.load_model, or build it with `import keras` "
            "and copy the weights. Importing tfmot turns tf.keras into Keras 2."
        )
    raise ValueError(f"{argument} must be a Keras model or layer; got {type(layer).__name__}.")


def is_built(layer: keras.Layer) -> bool:
    # A model with a train_step and no call, as many GANs are, is never marked as built.
    return layer.built or (type(layer).call is keras.Model.call and bool(layer.weights))


def check_weights(weights: list[Weight], chosen: set[str]) -> None:
    """Checks that training has not diverged, in the `chosen` keys or in any trained weight."""
    for weight in weights:
        is_chosen, variable = weight.key in chosen, weight.variable
        # Untrained state may hold infinities on purpose, as an attention mask does.
        if is_chosen or (variable.trainable and "float" in variable.dtype):
            with tf.init_scope():
                values = weight.values()
            if not np.isfinite(values).all():
                raise ValueError(
                    f"{weight.key} holds NaN or infinite values. Training has probably diverged: "
                    "start from an earlier checkpoint."
                )


def check_model(model: Any) -> None:
    check_layer(model, "model")
    if not is_built(model):
        raise ValueError(f"model ({model.name}) is not built. Call it on a batch first.")
