"""Traces an LSTM or a GRU as one op of ONNX, which is several times faster than a loop."""

import functools
import json
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from weightbook.kernels._layout import shape_of

# A larger layer spends its time in reading its weights, and a loop can read them as integers.
_MAX_UNITS = 384
# For each layer, its cell, and which of Keras's gates comes at each of ONNX's places.
_KINDS = {
    keras.layers.LSTM: (keras.layers.LSTMCell, [0, 3, 1, 2]),
    keras.layers.GRU: (keras.layers.GRUCell, [0, 1, 2]),
}


def plainer_loop(layer: Any) -> Callable[..., Any] | None:
    """What can take the place of the layer's `inner_loop`."""
    if type(layer) not in _KINDS or type(layer.cell) is not _KINDS[type(layer)][0]:
        return None
    cell, usual = layer.cell, (keras.activations.tanh, keras.activations.sigmoid)
    is_usual = (cell.activation, cell.recurrent_activation) == usual and not layer.unroll
    return functools.partial(_loop, layer) if is_usual and cell.units <= _MAX_UNITS else None


def _loop(layer: Any, sequences: Any, initial_state: Any, mask: Any, training: Any = False) -> Any:
    if training or sequences.dtype != tf.float32:
        return type(layer).inner_loop(layer, sequences, initial_state, mask, training)
    firsts = keras.tree.flatten(initial_state)
    x = tf.reverse(sequences, [1]) if layer.go_backwards else sequences
    batch, length, _ = shape_of(x)
    if (mask := keras.tree.flatten(mask)[0]) is None:
        outputs, states = _run(layer, x, tf.fill([batch], length), firsts)
    else:
        # The op takes only padding at the end, so the steps that count are moved to the front.
        counts = tf.reshape(tf.cast(mask, tf.int32), [batch, length])
        counts = tf.reverse(counts, [1]) if layer.go_backwards else counts
        order = tf.math.top_k(tf.cast(counts * length - tf.range(length), tf.float32), length)[1]
        lengths = tf.reduce_sum(counts, 1)
        outputs, states = _run(layer, _steps(x, order), lengths, firsts)
        states = [tf.where(lengths[:, None] > 0, *two) for two in zip(states, firsts, strict=True)]
        # A masked step gives zeros, or else what the step before it gave.
        sources = tf.cumsum(counts, 1) * (counts if layer.zero_output_for_mask else 1)
        outputs = _steps(tf.pad(outputs, [(0, 0), (1, 0), (0, 0)]), sources)
    return outputs[:, -1], outputs, states


def _steps(x: tf.Tensor, positions: tf.Tensor) -> tf.Tensor:
    """For each sequence, its steps at these positions."""
    batch, length, width = shape_of(x)
    return tf.gather(tf.reshape(x, [-1, width]), positions + length * tf.range(batch)[:, None])


def _run(layer: Any, x: tf.Tensor, lengths: tf.Tensor, firsts: list[Any]) -> tuple[Any, list[Any]]:
    """The output of each step, and the last states."""
    cell, gates, (batch, length, _) = layer.cell, _KINDS[type(layer)][1], shape_of(x)

    def by_gate(matrix: Any) -> tf.Tensor:
        rows = tf.reshape(tf.transpose(matrix), [len(gates), cell.units, -1])
        return tf.reshape(tf.gather(rows, gates), [1, len(gates) * cell.units, -1])

    # ONNX has one bias for the inputs, and one for the state.
    biases = tf.zeros([2, len(gates) * cell.units])
    if cell.use_bias:
        own = tf.reshape(cell.bias, [-1, biases.shape[1]])
        biases = tf.concat([own, biases[own.shape[0] :]], 0)
    biases = tf.reshape(tf.transpose(by_gate(biases), [0, 2, 1]), [1, -1])
    inputs = [tf.transpose(x, [1, 0, 2]), by_gate(cell.kernel), by_gate(cell.recurrent_kernel)]
    inputs += [biases, lengths, *(first[None] for first in firsts)]
    node = {"op": type(layer).__name__, "hidden_size": cell.units}
    node |= {"linear_before_reset": 1} if getattr(cell, "reset_after", False) else {}
    # This op never runs. It carries the node to `OnnxConverter`.
    outputs, *states = tf.raw_ops.PyFuncStateless(
        input=inputs, token=json.dumps(node), Tout=[tf.float32] * (1 + len(firsts))
    )
    outputs = tf.transpose(tf.reshape(outputs, [length, batch, cell.units]), [1, 0, 2])
    return outputs, [tf.reshape(state, [batch, cell.units]) for state in states]
