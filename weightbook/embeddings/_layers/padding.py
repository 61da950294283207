"""`padding_id`: the id that fills the gaps of a dense batch, and the Keras mask that it gives."""

import numbers
from typing import Any

import keras
import tensorflow as tf

from weightbook._base import arguments
from weightbook.embeddings._layers import inputs
from weightbook.embeddings._table import hashing


def parse(padding_id: Any, key_dtype: str | None) -> tuple[int | str | None, str | None]:
    """The id as a JSON value, and the table's `key_dtype`, which the id decides if it is open."""
    if padding_id is None:
        return None, key_dtype
    if isinstance(padding_id, numbers.Integral) and key_dtype != "string":
        return arguments.integer("padding_id", padding_id, tf.int64.min, tf.int64.max), "int64"
    if isinstance(padding_id, str | bytes) and key_dtype != "int64":
        return tf.compat.as_text(padding_id), "string"
    raise ValueError(
        f"padding_id must be an integer or a string, like the ids; got {padding_id!r}."
    )


def key_of(padding_id: int | str | None) -> int | None:
    return int(hashing.to_key_array([padding_id])[0]) if isinstance(padding_id, str) else padding_id


def is_real(ids: tf.Tensor, padding_id: int | str) -> tf.Tensor:
    return tf.not_equal(ids if ids.dtype == tf.string else tf.cast(ids, tf.int64), padding_id)


def mask_of(ids: Any, padding_id: int | str | None, is_combined: bool) -> Any:
    """The mask of a lookup's result, or None if it has none."""
    # Floats are the queries of `top_k`, or integer ids whose type Keras has guessed for an export.
    may_be_ids = not isinstance(ids, keras.KerasTensor) and isinstance(padding_id, int)
    if padding_id is None or (tf.as_dtype(ids.dtype).is_floating and not may_be_ids):
        return None
    is_ragged = isinstance(ids, tf.RaggedTensor) or getattr(ids, "ragged", False)
    # With one bag for each example, a mask would leave whole examples out of the loss.
    if is_ragged or (is_combined and len(ids.shape) < 3):
        return None
    if isinstance(ids, keras.KerasTensor):
        return PaddingMask(padding_id, is_combined)(ids)
    return _mask(ids, padding_id, is_combined)


@keras.saving.register_keras_serializable("weightbook")
class PaddingMask(keras.Layer):
    """Computes the mask in a functional model. Keras's own ops cannot compare strings."""

    def __init__(self, padding_id: int | str, is_combined: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.padding_id, self.is_combined = padding_id, is_combined

    def compute_output_spec(self, ids: keras.KerasTensor) -> keras.KerasTensor:
        return keras.KerasTensor(ids.shape[:-1] if self.is_combined else ids.shape, "bool")

    @tf.autograph.experimental.do_not_convert
    def call(self, ids: Any) -> tf.Tensor:
        return _mask(ids, self.padding_id, self.is_combined)

    def get_config(self) -> dict[str, Any]:
        own = {"padding_id": self.padding_id, "is_combined": self.is_combined}
        return super().get_config() | own


def _mask(ids: Any, padding_id: int | str, is_combined: bool) -> tf.Tensor:
    """True for each id that is not padding, or for each bag that has one."""
    counts = tf.cast(is_real(inputs.values_of(ids), padding_id), tf.int32)[..., None]
    return inputs.arrange_like(ids, counts, is_combined)[..., 0] > 0
