"""Runs a model on batches, and keeps the metrics' state as plain tensors.

The metrics' own variables are never read or written, so a metric may also be in use by `fit`,
or belong to a strategy. Every worker sees the outputs of the whole global batch. So the state
is that of one device, for any metric, and any number of workers can resume it.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook._compat import keras_training
from weightbook.distribute._cluster.world import World
from weightbook.distribute._training import shares
from weightbook.distribute._training.coupling.sharing import decide_sharing

Results = dict[str, Any]

# A prime, as is usual in a rolling hash. Stored states depend on its value.
_DIGEST_FACTOR = 1_000_003


@dataclasses.dataclass
class Progress:
    """How many batches are done, a digest of them, and the metrics' state after them."""

    batches: int
    digest: Any
    state: list[Any]


class MetricRunner:
    """The traced functions that advance one model's `Progress` by a batch."""

    def __init__(
        self, model: keras.Model, metrics: Any, dataset: tf.data.Dataset, world: World
    ) -> None:
        self.model, self._world = model, world
        # An empty model is compiled with the metrics, so that Keras's own rules decide what
        # "accuracy" means and which output a metric is for.
        self._metrics_model = keras.Model(name="metrics")
        if names := getattr(model, "output_names", None):
            self._metrics_model.output_names = names
        self._metrics_model.compile(None, weighted_metrics=metrics, jit_compile=False)

        first = dataset.take(1) if world.size > 1 else ()
        sharings = (decide_sharing(model, "predict_step", world, batch[0]) for batch in first)
        self._is_coupled = any(sharing.whole_batches for sharing in sharings)

        spec, digest = dataset.element_spec, tf.TensorSpec([2], tf.int64)
        compiled = getattr(model, "compiled", False)
        eager = compiled and model.run_eagerly
        jit = (compiled and world.size == 1 and model.jit_compile) or None
        self._forward = self._outputs if eager else _traced(self._outputs, [spec[0]], jit)
        # Some metrics create their variables only when they first see the outputs.
        with keras.StatelessScope():
            if eager:
                for batch in dataset.take(1):
                    self._update(batch)
            else:
                _traced(self._update, [spec])
        self._metrics = [m for m in self._metrics_model.metrics if m.name != "loss"]
        self._variables = list({id(v): v for m in self._metrics for v in m.variables}.values())
        state = [tf.TensorSpec(v.shape, v.dtype) for v in self._variables]
        self._step = self._next_state if eager else _traced(self._next_state, [spec, digest, state])
        self._next_digest = _traced(_add_to_digest, [spec, digest])

    def start(self) -> Progress:
        """The progress before the first batch."""
        with keras.StatelessScope() as scope:
            for metric in self._metrics:
                metric.reset_state()
        return Progress(0, tf.zeros([2], tf.int64), self._state_in(scope))

    def advance(self, progress: Progress, batch: Any) -> None:
        progress.digest, progress.state = self._step(batch, progress.digest, progress.state)
        progress.batches += 1

    def skip(self, progress: Progress, batch: Any) -> None:
        """Counts a batch without running the model."""
        progress.digest = self._next_digest(batch, progress.digest)
        progress.batches += 1

    def results(self, progress: Progress) -> Results:
        results: Results = {}
        with keras.StatelessScope(list(zip(self._variables, progress.state, strict=True))):
            for metric in self._metrics:
                result = metric.result()
                results |= result if isinstance(result, dict) else {metric.name: result}
            # In the scope, since a result may be a variable.
            return {name: np.asarray(value, np.float64).tolist() for name, value in results.items()}

    def _next_state(self, batch: Any, digest: tf.Tensor, state: list[tf.Tensor]) -> Any:
        outputs = self._forward(batch[0])
        with keras.StatelessScope(list(zip(self._variables, state, strict=True))) as scope:
            self._update(batch, outputs)
        return _add_to_digest(batch, digest), self._state_in(scope)

    def _outputs(self, x: Any) -> Any:
        """The model's outputs and their masks, which a tf.function would drop."""

        def call(inputs: Any) -> Any:
            outputs = self.model(inputs, training=False)
            masks = [keras_training.mask_of(output) for output in keras.tree.flatten(outputs)]
            return outputs, masks

        if self._world.size == 1:
            return call(x)
        return shares.run_and_join(self._world, call, x, whole=self._is_coupled)

    def _update(self, batch: Any, forward: Any = None) -> None:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
        outputs, masks = forward or self._forward(x)
        for output, mask in zip(keras.tree.flatten(outputs), masks, strict=True):
            if mask is not None:
                keras_training.set_mask(output, mask)
        self._metrics_model.compute_metrics(x, y, outputs, sample_weight)

    def _state_in(self, scope: keras.StatelessScope) -> list[tf.Tensor]:
        values = ((scope.get_current_value(v), v) for v in self._variables)
        # A variable that `reset_state` does not set is a constant, so its own value is used.
        return [tf.convert_to_tensor(v if value is None else value) for value, v in values]


def _traced(function: Callable[..., Any], specs: list[Any], jit: bool | None = None) -> Any:
    wrapped = tf.function(lambda *xs: function(*xs), jit_compile=jit, autograph=False)
    return wrapped.get_concrete_function(*specs)


def digest_of(dataset: tf.data.Dataset) -> tf.Tensor:
    """That of a `Progress` after all the batches."""
    return dataset.reduce(tf.zeros([2], tf.int64), lambda digest, x: _add_to_digest(x, digest))


def _add_to_digest(batch: Any, digest: tf.Tensor) -> tf.Tensor:
    """Two hashes: of each tensor's first and last row, which every stored state has, and of all."""
    for tensor in tf.nest.flatten(batch, expand_composites=True):
        if tensor is not None and tensor.shape.rank:
            parts = tf.concat([tensor[:1], tensor[-1:]], 0), tensor
            hashes = tf.concat([tf.fingerprint(tf.reshape(x, [1, -1])) for x in parts], 0)
            digest = digest * _DIGEST_FACTOR + tf.bitcast(hashes, tf.int64)
            digest += tf.size(tensor, tf.int64)
    return digest
