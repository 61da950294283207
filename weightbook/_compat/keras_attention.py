"""Attention that treats masks as Keras 2's did. Keras has no public hook for its softmax.

Where a query may attend to nothing, Keras 2 gave each value an equal share. Keras 3 gives zeros.
"""

from typing import Any

import keras


def lowered(scores: Any, mask: Any) -> Any:
    """The scores, with those that are masked so low that a softmax gives them nothing."""
    if mask is None:
        return scores
    is_half = keras.backend.standardize_dtype(scores.dtype) == "float16"
    lowest = keras.ops.cast(-65504.0 if is_half else -1e9, scores.dtype)
    return keras.ops.where(keras.ops.cast(mask, "bool"), scores, lowest)


class EvenAttention(keras.Layer):
    """A mixin for `Attention` and `AdditiveAttention`."""

    def _apply_scores(
        self, scores: Any, value: Any, scores_mask: Any = None, training: bool = False
    ) -> Any:
        if scores_mask is not None and len(scores_mask.shape) == 2:
            scores_mask = scores_mask[:, None]
        return super()._apply_scores(lowered(scores, scores_mask), value, None, training)


class EvenMultiHeadAttention(keras.Layer):
    """A mixin for `MultiHeadAttention`."""

    def _masked_softmax(self, attention_scores: Any, attention_mask: Any = None) -> Any:
        while attention_mask is not None and len(attention_mask.shape) < len(
            attention_scores.shape
        ):
            heads_axis = -2 * len(self._attention_axes) - 1
            attention_mask = keras.ops.expand_dims(attention_mask, heads_axis)
        return super()._masked_softmax(lowered(attention_scores, attention_mask))
