"""Makes the model without some channels, and checks it against the masked original."""

import functools
import gc
import re
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook import _data, _model
from weightbook._compat import keras_layers
from weightbook._model import Weight
from weightbook._wrappers import narrowing
from weightbook.compression import _outputs
from weightbook.compression._channels import masking
from weightbook.compression._channels.groups import Channels, Group
from weightbook.compression._measure.calibration import Curvature
from weightbook.compression._objective import RelativeError
from weightbook.compression._running import Runner

# The two models add in another order, and so differ by rounding.
_LIMIT, _LIMIT_IN_16_BITS = 1e-3, 3e-2
# The copies of a model with fewer weights are not worth the half second of a collection.
_LARGE = 2e7


class CannotNarrow(ValueError):
    """The text says what went wrong."""


def without(
    runner: Runner,
    channels: Channels,
    removed: Mapping[Group, np.ndarray],
    curvatures: Mapping[Weight, Curvature],
) -> tuple[keras.Model, narrowing.Widths]:
    model, is_kept, x = runner.model, channels.as_mask(removed), runner.batches[0]
    free_copies(model)
    values = masking.refitted(channels, is_kept, curvatures)
    masked = functools.partial(masking.outputs, runner, channels, x, is_kept, values)
    expected, _ = runner.state.call(masked, runner.state.initial, 0)
    widths, error = _widths(model, channels, is_kept), RelativeError()
    try:
        narrow = narrowing.narrowed(model, widths)
        if not all(layer.built for layer in _model.layers(narrow)):
            _data.State(narrow, x, "calibration_data")
        for old, new in zip(channels.trace.all_weights, _model.weights(narrow), strict=True):
            whole = values.get(old, old.values())
            axes = channels.of(channels.trace.weights[old]) if old in channels.trace.weights else []
            new.variable.assign(whole[np.ix_(*(is_kept[own] for own in axes))])
        state = _data.State(narrow, x, "calibration_data")
        actual = state.call(lambda: narrow(x, training=False), runner.state.start_for(state), 0)[0]
        if [y.shape for y in _outputs.floats(actual)] != [y.shape for y in expected]:
            raise ValueError("its outputs have other shapes")
        error.add(expected, _outputs.floats(actual))
        if runner.is_language_model:  # Its cache may have the old number of heads.
            tokens = tf.ones([1, 2], tf.int32)
            narrow.generate_step(
                {"token_ids": tokens, "padding_mask": tf.constant([[True, False]])}
            )
    except Exception as cause:  # A layer's code may raise anything.
        lines = map(str.strip, re.sub(r"\x1b\[1m|\{\{.*?\}\}", "", str(cause)).splitlines())
        line = next((each for each in lines if each and "Exception encountered" not in each), "")
        raise CannotNarrow(f"the model does not run with fewer: {line[:160]}") from cause
    is_exact = all(layer.compute_dtype[-2:] != "16" for layer in _model.layers(model))
    if not error.result() <= (_LIMIT if is_exact else _LIMIT_IN_16_BITS):
        raise CannotNarrow(
            f"with fewer, the model differs from its masked self by {error.result():.1%}"
        )
    return narrow, widths


def free_copies(model: keras.Model) -> None:
    """Layers and graphs are in cycles, so their weights stay until Python collects them."""
    if model.count_params() > _LARGE:
        gc.collect()


def failures(runner: Runner, channels: Channels, groups: list[Group]) -> dict[Group, str]:
    """Tries the model with a few channels less in each group, and finds those that it must keep."""

    def among(kinds: list[list[Group]]) -> dict[Group, str]:
        tried = {g: g.channels[: g.widths[0] - g.widths[1]] for kind in kinds for g in kind}
        try:
            without(runner, channels, tried, {})
        except CannotNarrow as error:
            if len(kinds) == 1:
                return dict.fromkeys(tried, str(error))
            return among(kinds[: len(kinds) // 2]) | among(kinds[len(kinds) // 2 :])
        return {}

    alike: dict[Any, list[Group]] = {}
    for group in groups:
        alike.setdefault(_kind(group), []).append(group)
    return among(list(alike.values())) if groups else {}


def _kind(group: Group) -> Any:
    """Groups at the same place in blocks of one class meet the same code, and are tried at once."""
    blocks = (layer for layer in group.weights[0].ancestors[1:-1] if not _model.is_graph(layer))
    block = next(blocks, None)
    if block is None or not all(block in weight.ancestors for weight in group.weights):
        return group
    keys = {id(weight.variable): weight.key for weight in _model.weights(block)}
    return type(block), *(keys[id(weight.variable)] for weight in group.weights)


def _widths(model: keras.Model, channels: Channels, is_kept: np.ndarray) -> narrowing.Widths:
    def shape(tensor: tf.Tensor) -> narrowing.Shape:
        return tuple(int(is_kept[own].sum()) for own in channels.of(tensor))

    def shrinks(tensor: tf.Tensor) -> bool:
        return not all(is_kept[own].all() for own in channels.of(tensor))

    trace, by_key = channels.trace, _model.layers_by_key(model)
    keys = {layer: key for key, layer in by_key.items()}
    tensors = {id(weight.variable): tensor for weight, tensor in trace.weights.items()}
    outputs, shapes = dict[keras.Layer, narrowing.Shape](), {}
    for weight in (w for w, tensor in trace.weights.items() if shrinks(tensor)):
        if layer := next(filter(narrowing.is_made_anew, weight.ancestors), None):
            outputs[layer] = shape(trace.calls[layer].outputs[0])
        else:
            shapes[weight.key] = shape(trace.weights[weight])
    for layer, call in trace.calls.items():
        if isinstance(layer, keras.layers.Reshape) and shrinks(call.outputs[0]):
            outputs[layer] = shape(call.outputs[0])
        elif _model.is_graph(layer) and any(map(shrinks, call.inputs)):
            pairs = zip(layer.inputs, call.inputs, strict=False)
            outputs |= {keras_layers.source_of(own)[0]: shape(x) for own, x in pairs if shrinks(x)}
    configs = {
        keys[layer]: narrowing.changes(
            layer, [shape(tensors[id(v)]) for v in layer.weights], output
        )
        for layer, output in outputs.items()
    }
    return narrowing.Widths(configs, shapes)
