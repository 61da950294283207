"""Tunes all the weights of the narrow model against the original, on mixtures of the inputs.

The outputs alone say little for each input. So the values that the two models still share, such as
a transformer's hidden states, are compared too, as the hints of FitNets (Romero et al., 2015).
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook import _data, _model
from weightbook._base import terminal
from weightbook._model import Weight
from weightbook._transforms import shadowing
from weightbook.compression._channels.groups import Channels, Costs
from weightbook.compression._channels.tracing import Trace, tensors_in
from weightbook.compression._objective import Objective
from weightbook.compression._running import Runner
from weightbook.compression._solve import tuning

# By default, tuning costs as much as so many multiplications in the original, in so many steps.
_BUDGET, _MIN_STEPS, _MAX_STEPS = 9e12, 16, 4000
# Tuning takes about 50 bytes for each weight that it changes. By default, more than these get none.
_MAX_WEIGHTS = 2e8
# Ops other than products take so many times as long here as in a runtime, which fuses them.
_UNFUSED = 24
# With small inputs, tuning takes up to so many of them, within so many values.
_MAX_INPUTS, _MAX_VALUES = 2**15, 2**26
# Adam's peak rate in a run that sees so many inputs. More of them average out more noise.
_RATE, _RATE_INPUTS, _MAX_RATE = 0.01, 12_800, 0.03
# Hints speed up a short run and hold back a long one. In one of so many steps they count as much
# as the outputs.
_HINTED_STEPS, _MAX_HINT_WEIGHT = 600, 2
# Mixtures are less typical than real inputs, so they reach their full spread only with so many
# passes over the data.
_MIXED_EPOCHS = 16


def default_steps(costs: Costs, narrow: keras.Model) -> int:
    if sum(math.prod(weight.shape) for weight in _tuned(narrow)) > _MAX_WEIGHTS:
        return 0
    step = costs.multiplications + _UNFUSED * (costs.time - costs.multiplications)
    affordable = int(_BUDGET / max(step, 1))
    return min(affordable, _MAX_STEPS) if affordable >= _MIN_STEPS else 0


def more_batches(model: keras.Model, data: Any, batches: list[Any], steps: int) -> list[Any]:
    """More of the data than calibration has taken, if there is more and tuning can use it."""
    length, taken = _data.batch_length(batches[0]), sum(map(_data.batch_length, batches))
    values = sum(int(tf.size(x)) for x in tensors_in(batches[0])) / length
    count = int(min(steps * length, _MAX_INPUTS, _MAX_VALUES / max(values, 1)))
    if isinstance(data, Iterator) or not _data.MAX_CALIBRATION_INPUTS <= taken < count:
        return batches
    return _data.calibration_batches(model, data, length, limit=count)


def hinted_layers(model: keras.Model, channels: Channels, is_kept: np.ndarray) -> list[str]:
    """The keys of those through which everything passes at full width, after a narrower part."""
    trace, found, is_due = channels.trace, [], False
    layers = ((key, trace.calls.get(layer)) for key, layer in _model.layers_by_key(model).items())
    keys = {call.outputs[0].name: key for key, call in layers if call and call.outputs}
    for y, is_alone in _activations(trace):
        if not all(is_kept[own].all() for own in channels.of(y)):
            is_due = True
        elif is_due and is_alone and y.dtype.is_floating and keys.get(y.name):
            found.append(keys[y.name])
            is_due = False
    return found


def retrain(
    original: keras.Model,
    narrow: keras.Model,
    hinted: list[str],
    batches: list[Any],
    objective: Objective,
    steps: int,
    show: terminal.Show,
) -> None:
    teacher = _Hinting(original, batches, hinted)
    student = _Hinting(narrow, batches, hinted, teacher)
    teacher.mixing = student.mixing = min(1, steps / len(batches) / _MIXED_EPOCHS)
    hint_weight = min(_HINTED_STEPS / steps, _MAX_HINT_WEIGHT)
    objective = _WithHints(**vars(objective), hint_weight=hint_weight)
    rate = min(_RATE * math.sqrt(steps * _data.batch_length(batches[0]) / _RATE_INPUTS), _MAX_RATE)
    values: tuning.Contents = {weight: weight.values() for weight in _tuned(narrow)}
    tuned, _ = tuning.tune(student, values, objective, steps, show, rate=rate)
    for weight, new in tuned.items():
        weight.variable.assign(new)


def _tuned(model: keras.Model) -> list[Weight]:
    floats = (w for w in _model.weights(model) if "float" in w.variable.dtype)
    return [w for w in floats if w.variable.trainable and not w.is_looked_up]


def _activations(trace: Trace) -> Iterator[tuple[tf.Tensor, bool]]:
    """Each tensor that depends on inputs and weights, and whether no other is still needed."""
    readers = collections.Counter(x.name for op in trace.ops for x in op.inputs)
    readers.update(y.name for y in trace.outputs)
    of_inputs = {x.name for x in trace.inputs}
    of_weights, needed = {x.name for x in trace.weights.values()}, set[str]()
    for op in trace.ops:
        read = [x.name for x in op.inputs]
        readers.subtract(read)
        for names in of_inputs, of_weights:
            names.update(y.name for y in op.outputs if names.intersection(read))
        made = [y for y in op.outputs if y.name in of_inputs and y.name in of_weights]
        needed = {name for name in (*needed, *(y.name for y in made)) if readers[name]}
        yield from ((y, needed == {y.name}) for y in made)


class _Hinting(Runner):
    """After the model's outputs come those of some layers. A teacher gives the expected ones."""

    def __init__(
        self, model: keras.Model, batches: list[Any], keys: list[str], teacher: Runner | None = None
    ) -> None:
        by_key = _model.layers_by_key(model)
        self._layers, self._teacher = [by_key[key] for key in keys], teacher
        super().__init__(model, batches, holds_out=False)

    def expected(self, i: int) -> list[tf.Tensor]:
        return self._teacher.expected(i) if self._teacher else super().expected(i)

    def outputs(self, x: Any, values: Mapping[Weight, tf.Tensor]) -> list[tf.Tensor]:
        hints: dict[keras.Layer, tf.Tensor] = {}

        def recorded(
            layer: keras.Layer, call: Callable[..., Any], *given: Any, **named: Any
        ) -> Any:
            result = call(*given, **named)
            hints.setdefault(layer, tf.cast(tensors_in(result)[0], tf.float32))
            return result

        def recording(layer: keras.Layer) -> Callable[..., Any] | None:
            return functools.partial(recorded, layer, layer.call) if layer in self._layers else None

        with shadowing.shadowed(self.model, ("call", recording)):
            return [*super().outputs(x, values), *(hints[layer] for layer in self._layers)]


@dataclasses.dataclass(frozen=True)
class _WithHints(Objective):
    """The hints add to the gradient of the loss, and nothing to its value."""

    hint_weight: float

    def loss(self, expected: list[tf.Tensor], actual: list[tf.Tensor]) -> tf.Tensor:
        count = len(self.mean_squares)
        loss, errors = super().loss(expected[:count], actual[:count]), [tf.constant(1e-12)]
        for a, b in zip(expected[count:], actual[count:], strict=True):
            # A few channels may be hundreds of times larger than the rest.
            variances = tf.nn.moments(a, list(range(a.shape.rank - 1)))[1]
            variances += tf.reduce_mean(variances)
            errors.append(tf.reduce_mean(tf.math.divide_no_nan(tf.square(a - b), variances)))
        change = tf.math.log(tf.add_n(errors))
        return loss + self.hint_weight * tf.stop_gradient(loss) * (
            change - tf.stop_gradient(change)
        )
