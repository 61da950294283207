"""Horovod's callbacks for `fit`."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook import _assets
from weightbook._compat import keras_training
from weightbook.horovod import _collectives, _gradients, _ranks

__all__ = [
    "BroadcastGlobalVariablesCallback",
    "LearningRateScheduleCallback",
    "LearningRateWarmupCallback",
    "MetricAverageCallback",
]


class BroadcastGlobalVariablesCallback(keras.callbacks.Callback):
    """Gives every rank the weights and the optimizer's state of `root_rank`, as training starts.

    >>> model.compile(hvd.DistributedOptimizer(keras.optimizers.Adam()), "mse")
    >>> callback = hvd.keras.callbacks.BroadcastGlobalVariablesCallback(root_rank=0)
    >>> history = model.fit(x, x[:, :4], callbacks=[callback], verbose=0)

    It does so after the first batch, when all variables exist. The weights of a model that is
    built are also sent before it, so that no rank computes a gradient from weights of its own.

    Args:
        root_rank: The rank whose values count.
        device: Has no effect.
        local_variables: Variables that each rank keeps as they are, with their optimizer's state.
    """

    def __init__(self, root_rank: int, device: str = "", local_variables: Any = None) -> None:
        super().__init__()
        self.root_rank, self.broadcast_done = root_rank, False
        self._local: dict[int, Any] = {}
        for variable in keras.tree.flatten([] if local_variables is None else local_variables):
            self.register_local_var(variable)

    def register_local_var(self, var: Any) -> None:
        """Adds to `local_variables`."""
        if not isinstance(var, keras.Variable | tf.Variable):
            raise ValueError(f"local_variables must be variables; got {type(var).__name__}.")
        self._local[_gradients.key_of(var)] = var

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        # Not `on_train_begin`, in which a later callback may still restore the root's weights.
        if not self.broadcast_done:
            counts = _collectives.allgather_object(len(self.model.weights))
            if len(set(counts)) == 1:  # Loading the weights may have built only the root's model.
                self._broadcast(self.model.weights)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if not self.broadcast_done:
            # Keras names a slot after its variable.
            local = [v.path.replace("/", "_") for v in self._local.values() if hasattr(v, "path")]
            optimizers = keras_training.optimizers_of(self.model)
            state = [v for optimizer in optimizers for v in optimizer.variables]
            state = [v for v in state if not v.name.startswith(tuple(f"{x}_" for x in local))]
            # The states of random seeds are not weights, so each rank keeps its own dropout masks.
            self._broadcast([*self.model.weights, *state])
            self.broadcast_done = True

    def _broadcast(self, variables: list[keras.Variable]) -> None:
        shared = [v for v in variables if _gradients.key_of(v) not in self._local]
        _collectives.broadcast_variables(shared, self.root_rank)
        _assets.refresh(self.model)


class MetricAverageCallback(keras.callbacks.Callback):
    """Replaces each epoch's logs by their mean over the ranks.

    >>> callbacks = [hvd.keras.callbacks.MetricAverageCallback(), keras.callbacks.EarlyStopping()]

    Put it before the callbacks that act on the logs, so that all ranks decide alike. A value that
    only some ranks log is averaged over those.
    """

    def __init__(self, device: str = "") -> None:
        super().__init__()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        arrays = {name: np.asarray(value) for name, value in (logs or {}).items()}
        own = {name: array for name, array in arrays.items() if array.dtype.kind in "biuf"}
        of_ranks = _collectives.allgather_object(own)
        for name in own:
            mean = np.mean([each[name] for each in of_ranks if name in each], 0, np.float64)
            logs[name] = mean if mean.ndim else float(mean)


class LearningRateScheduleCallback(keras.callbacks.Callback):
    """Sets the learning rate to `initial_lr * multiplier(epoch)`, and logs it as "lr".

    >>> model.compile(keras.optimizers.SGD(), "mse")
    >>> halving = hvd.keras.callbacks.LearningRateScheduleCallback(0.125, multiplier=0.5)
    >>> model.fit(x, x[:, :4], epochs=3, callbacks=[halving], verbose=0).history["lr"]
    [0.125, 0.0625, 0.03125]

    Args:
        initial_lr: The rate that is multiplied.
        multiplier: A function of the epoch. A number m stands for `m ** (epoch - start_epoch)`.
        start_epoch: The first epoch in which to set the rate.
        end_epoch: The first epoch in which to leave it alone again.
        staircase: Whether to set it once an epoch, or for each batch with a fractional epoch.
        momentum_correction: Whether to scale the momentum of SGD or RMSprop with the rate.
        steps_per_epoch: Needed without `staircase`, if `fit` does not know the number.
    """

    def __init__(
        self,
        initial_lr: float,
        multiplier: float | Callable[[float], float],
        start_epoch: int = 0,
        end_epoch: int | None = None,
        staircase: bool = True,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
    ) -> None:
        super().__init__()
        if initial_lr is None:
            raise ValueError("initial_lr is required. Pass the optimizer's learning rate.")
        self.initial_lr, self.start_epoch, self.end_epoch = initial_lr, start_epoch, end_epoch
        self.staircase, self.momentum_correction = staircase, momentum_correction
        self.steps_per_epoch, self.current_epoch = steps_per_epoch, 0
        self.multiplier = (
            multiplier
            if callable(multiplier)
            else lambda epoch: multiplier ** (epoch - start_epoch)
        )

    def on_train_begin(self, logs: Any = None) -> None:
        self._steps = self.steps_per_epoch or self.params.get("steps")
        if not self.staircase and not self._steps:
            raise ValueError(
                f"The number of batches is unknown. Pass steps_per_epoch to {type(self).__name__}."
            )
        self._scale = tf.function(_scale, autograph=False)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.current_epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        epoch, optimizer = self.current_epoch, self.model.optimizer
        has_ended = self.end_epoch is not None and epoch >= self.end_epoch
        if epoch < self.start_epoch or has_ended or (self.staircase and batch):
            return
        old = self._rate()
        fraction = 0 if self.staircase else batch / self._steps
        optimizer.learning_rate = new = float(self.initial_lr * self.multiplier(epoch + fraction))
        # Keras keeps the rate inside the momentum, which would otherwise lag behind it.
        is_due = self.momentum_correction and old not in (0, self._rate())
        if is_due and (momentums := _momentums(optimizer)):
            self._scale(momentums, tf.constant(new / old, tf.float64))

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if logs is not None:
            logs["lr"] = self._rate()

    def _rate(self) -> float:
        return float(np.asarray(self.model.optimizer.learning_rate))


class LearningRateWarmupCallback(LearningRateScheduleCallback):
    """Raises the learning rate evenly from `initial_lr / size()` to `initial_lr`, batch by batch.

    >>> rate = 0.001 * hvd.size()
    >>> warmup = hvd.keras.callbacks.LearningRateWarmupCallback(rate, warmup_epochs=3)

    Args:
        initial_lr: The rate at the end of the warmup.
        warmup_epochs: How long that takes.
        momentum_correction: As for `LearningRateScheduleCallback`.
        steps_per_epoch: Needed if `fit` does not know the number.
        verbose: Whether rank 0 prints a line at the end of the warmup.
    """

    def __init__(
        self,
        initial_lr: float,
        warmup_epochs: int = 5,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        verbose: int = 0,
    ) -> None:
        def multiplier(epoch: float) -> float:
            done = (epoch + 1 / self._steps) / warmup_epochs  # The last batch has the full rate.
            return (1 + done * (_ranks.size() - 1)) / _ranks.size()

        options = 0, warmup_epochs, False, momentum_correction, steps_per_epoch
        super().__init__(initial_lr, multiplier, *options)
        self.verbose = verbose

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        super().on_epoch_end(epoch, logs)
        if epoch + 1 == self.end_epoch and self.verbose and _ranks.rank() == 0:
            print(f"\nEpoch {epoch + 1}: the learning rate has warmed up to {self._rate():g}.")


def _momentums(optimizer: keras.Optimizer) -> list[tf.Variable]:
    """The slots that hold past updates, learning rate included, in this or any inner optimizer."""
    if isinstance(optimizer, keras.optimizers.SGD | keras.optimizers.RMSprop):
        return [v.value for v in optimizer.variables if v.name.endswith("_momentum")]
    return [v for inner in keras_training.optimizers_of(optimizer) for v in _momentums(inner)]


def _scale(variables: list[tf.Variable], factor: tf.Tensor) -> None:
    for variable in variables:
        variable.assign(variable * tf.cast(factor, variable.dtype))
