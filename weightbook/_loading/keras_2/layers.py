"""Keras 3 layers that compute what Keras 2's did, where no stock layer does.

Saved models name these, so their registered names must stay.
"""

import inspect
from typing import Any

import keras
import tensorflow as tf

from weightbook._compat import keras_attention

_register = keras.saving.register_keras_serializable("weightbook")


@_register
def keras_2_hard_sigmoid(x: Any) -> Any:
    """Keras 3's has a slope of 1/6."""
    return keras.ops.clip(x * 0.2 + 0.5, 0.0, 1.0)


@_register
class TimeMajor(keras.layers.Wrapper):
    """Runs a recurrent layer on sequences whose first axis is time."""

    def build(self, sequences_shape: Any) -> None:
        steps, batch, *rest = sequences_shape
        self.layer.build((batch, steps, *rest))

    def call(
        self, sequences: Any, initial_state: Any = None, mask: Any = None, training: Any = None
    ) -> Any:
        outputs = self.layer(
            _swapped(sequences), initial_state=initial_state, mask=_swapped(mask), training=training
        )
        first, *states = keras.tree.flatten(outputs)
        first = _swapped(first) if self.layer.return_sequences else first
        return [first, *states] if states else first

    def compute_mask(self, sequences: Any, previous_mask: Any) -> Any:
        return self.layer.compute_mask(sequences, previous_mask)


def _swapped(x: Any) -> Any:
    return None if x is None else keras.ops.swapaxes(x, 0, 1)


@_register
class Shared(keras.layers.Wrapper):
    """Calls a layer of another model. Keras 3 cannot load two models that both call it directly."""

    def build(self, input_shape: Any = None) -> None:
        pass  # The call builds the layer, which may need more shapes than one.

    def call(self, inputs: Any, **kwargs: Any) -> Any:
        return self.layer(inputs, **kwargs)


@_register
class Keras2TextVectorization(keras.layers.TextVectorization):
    """For a column of texts, Keras 3's foretells one axis too many unless it gives ids."""

    def compute_output_shape(self, input_shape: Any) -> Any:
        is_column = tuple(input_shape[1:]) == (1,)
        return super().compute_output_shape(input_shape[:1] if is_column else input_shape)


class _Merge(keras.Layer):
    """Keras 3 leaves masked values out of the result, and keeps a step that any input has."""

    def call(self, inputs: Any) -> Any:
        return super().call([tf.identity(x) for x in inputs])  # A copy has no mask.

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        masks = [each for each in mask or () if each is not None]
        for other in masks[1:]:
            masks[0] = keras.ops.logical_and(masks[0], other)
        return masks[0] if masks else None


class _Concatenate(_Merge):
    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        rank, mask = len(inputs[0].shape), mask or [None]
        if self.axis % rank == rank - 1 or all(each is None for each in mask):
            return super().compute_mask(inputs, mask)
        masks = [
            keras.ops.all(keras.ops.ones_like(x, "bool"), -1) if each is None else each
            for x, each in zip(inputs, mask, strict=True)
        ]
        return keras.ops.concatenate(masks, self.axis % rank)


class _Softmax(keras.Layer):
    """Where all is masked, Keras 3 gives zeros in place of equal shares."""

    def call(self, inputs: Any, mask: Any = None) -> Any:
        return super().call(keras_attention.lowered(inputs, mask))


class _EndsMask(keras.Layer):
    """Keras 3 passes the mask on."""

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        return None


class _KeepsMask(keras.Layer):
    """Keras 3.16 ends a mask at a recurrent or distributed layer."""

    @property
    def supports_masking(self) -> bool:
        return True

    @supports_masking.setter
    def supports_masking(self, value: bool) -> None:
        pass


class _Recurrent(_KeepsMask):
    """Beside a second tensor, Keras 3 gives the mask only to an argument of this other name."""

    def call(
        self,
        sequences: Any,
        initial_state: Any = None,
        mask: Any = None,
        training: Any = False,
        sequences_mask: Any = None,
    ) -> Any:
        mask = sequences_mask if mask is None else mask
        return super().call(sequences, initial_state=initial_state, mask=mask, training=training)


class _MultiHeadAttention(keras_attention.EvenMultiHeadAttention):
    """Keras 3 takes the masks off its inputs, which later layers may need, so it gets copies."""

    def call(
        self,
        query: Any,
        value: Any,
        key: Any = None,
        query_mask: Any = None,
        attention_mask: Any = None,
        value_mask: Any = None,
        key_mask: Any = None,
        training: Any = None,
        **kwargs: Any,
    ) -> Any:
        if query_mask is not None:
            others = True if attention_mask is None else tf.cast(attention_mask, tf.bool)
            attention_mask = query_mask[:, :, None] & others
        copies = (tf.identity(x) for x in (query, value, value if key is None else key))
        masks = {"attention_mask": attention_mask, "value_mask": value_mask, "key_mask": key_mask}
        return super().call(*copies, training=training, **masks, **kwargs)


class _TimeDistributed(_KeepsMask):
    """Keras 3 passes on the mask that it was given, whatever its layer makes of that."""

    def call(self, inputs: Any, training: Any = None, mask: Any = None) -> Any:
        takes_mask = mask is not None and "mask" in inspect.signature(self.layer.call).parameters
        options = {"mask": _merged(mask)} if takes_mask else {}
        outputs = self.layer(_merged(inputs), training=training, **options)
        shape = tf.concat([tf.shape(inputs)[:2], tf.shape(outputs)[1:]], 0)
        return tf.ensure_shape(tf.reshape(outputs, shape), [*inputs.shape[:2], *outputs.shape[1:]])

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        if isinstance(self.layer, keras.layers.Embedding | keras.layers.Masking):
            return self.layer.compute_mask(inputs)  # These treat all the leading axes alike.
        if mask is None or len(mask.shape) == 2:
            return mask
        keeps_steps = getattr(self.layer, "return_sequences", self.layer.supports_masking)
        if keeps_steps and not isinstance(self.layer, keras.layers.GlobalAveragePooling1D):
            return mask
        return keras.ops.any(mask, list(range(2, len(mask.shape))))


def _merged(x: Any) -> Any:
    """With the batch and the steps as one axis."""
    shape = tf.concat([[-1], tf.shape(x)[2:]], 0)
    return tf.ensure_shape(tf.reshape(x, shape), [None, *x.shape[2:]])


_MIXINS = {
    **dict.fromkeys(["Add", "Average", "Maximum", "Minimum", "Multiply", "Subtract"], _Merge),
    **dict.fromkeys(["Identity", "Normalization", "Rescaling"], _EndsMask),
    **dict.fromkeys(["AdditiveAttention", "Attention"], keras_attention.EvenAttention),
    **dict.fromkeys(["Bidirectional", "GRU", "LSTM", "RNN", "SimpleRNN"], _Recurrent),
    **dict.fromkeys(["ConvLSTM1D", "ConvLSTM2D", "ConvLSTM3D"], _Recurrent),
    "Concatenate": _Concatenate,
    "MultiHeadAttention": _MultiHeadAttention,
    "Softmax": _Softmax,
    "TimeDistributed": _TimeDistributed,
}
# What takes the place of each stock class in a model that has masks. Any other model keeps the
# stock classes, and so opens without weightbook.
WITH_MASKS = {
    name: _register(type(f"Keras2{name}", (mixin, getattr(keras.layers, name)), {}))
    for name, mixin in _MIXINS.items()
}
