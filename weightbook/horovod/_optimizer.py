"""`DistributedOptimizer`, which combines the ranks' gradients before it applies them.

It overrides `apply` on the optimizer itself, and leaves its class alone. So files hold a plain
optimizer, and code that knows Adam by its class still does.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras.optimizers import LossScaleOptimizer

from weightbook._base import arguments
from weightbook._compat import keras_loss_scaling, keras_optimizers
from weightbook.distribute import Average, Compression, Min, Sum
from weightbook.distribute._collectives.reduction import ReduceOp
from weightbook.horovod import _collectives, _gradients, _ranks
from weightbook.horovod._accumulation import Accumulator
from weightbook.horovod._ranks import global_process_set

# The attributes that `_Distribution.install` sets on an optimizer.
_OVERRIDES = "apply", "build", "from_config", "register_local_var"


def DistributedOptimizer(
    optimizer: keras.Optimizer,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: ReduceOp = Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Any = None,
    process_set: Any = global_process_set,
    scale_local_gradients: bool = True,
) -> keras.Optimizer:
    """Makes an optimizer combine the gradients of all ranks, before it clips and applies them.

    >>> optimizer = hvd.DistributedOptimizer(keras.optimizers.Adam(0.01 * hvd.size()))
    >>> model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    >>> callbacks = [hvd.keras.callbacks.BroadcastGlobalVariablesCallback(0)]
    >>> history = model.fit(x, y, epochs=3, callbacks=callbacks, verbose=0).history
    >>> history["loss"][-1] < history["loss"][0]
    True

    Args:
        optimizer: A Keras 3 optimizer, which may scale the loss or train dynamic tables.
        name: Has no effect.
        device_dense: The device for the combined dense gradients.
        device_sparse: The device for the combined sparse gradients.
        compression: `Compression.fp16` sends dense gradients as float16.
        sparse_as_dense: Whether to sum sparse gradients as dense ones, and not to gather them.
        gradient_predivide_factor: Divides the gradients before they are summed, and multiplies
            their average, so that float16 does not overflow.
        op: Average or Sum.
        backward_passes_per_step: How many batches' gradients a rank adds up for each update.
            `iterations` counts the batches.
        average_aggregated_gradients: Whether to divide by `backward_passes_per_step`.
        num_groups, groups: Have no effect, since all gradients of a type travel together.
        process_set: Must be `global_process_set`.
        scale_local_gradients: Whether to divide by `size()` the gradients that stay on their rank.
            `optimizer.register_local_var(variable)` makes one stay.

    Returns:
        The same optimizer, with its state. One that is already distributed is copied first.
    """
    if not isinstance(optimizer, keras.Optimizer):
        cls = type(optimizer)
        raise ValueError(
            f"optimizer must be one of Keras 3's keras.optimizers; got {cls.__module__}."
            f"{cls.__name__}. For any other, use DistributedGradientTape."
        )
    if op not in (Average, Sum):
        raise ValueError(f"op must be Average or Sum; got {op}. Adasum needs the gradient tape.")
    exchange = _gradients.Exchange(
        device_dense,
        device_sparse,
        compression,
        sparse_as_dense,
        op,
        gradient_predivide_factor,
        process_set,
        scale_local_gradients,
    )
    passes = arguments.integer("backward_passes_per_step", backward_passes_per_step, 1)
    if _distribution_of(_without_loss_scaling(optimizer)):
        optimizer = type(optimizer).from_config(optimizer.get_config())
    _Distribution(exchange, Accumulator(passes, average_aggregated_gradients)).install(optimizer)
    return optimizer


def PartialDistributedOptimizer(
    optimizer: keras.Optimizer, *args: Any, local_layers: Any = None, **kwargs: Any
) -> keras.Optimizer:
    """A `DistributedOptimizer` that keeps the gradients of `local_layers` on their own rank.

    >>> optimizer = keras.optimizers.SGD(0.1)
    >>> optimizer = hvd.keras.PartialDistributedOptimizer(optimizer, local_layers=model.layers[0])
    """
    variables = _gradients.weights_of(local_layers)
    optimizer = DistributedOptimizer(optimizer, *args, **kwargs)
    for variable in variables:
        optimizer.register_local_var(variable)
    return optimizer


def take_over_exchange(outer: keras.Optimizer, inner: keras.Optimizer) -> None:
    """If `inner` is distributed, makes `outer` so in its place: it gets all the gradients."""
    if distribution := _distribution_of(inner):
        for name in _OVERRIDES:
            del vars(inner)[name]
        if not _distribution_of(outer):
            distribution.install(outer)


@dataclasses.dataclass
class _Distribution:
    """The methods that an optimizer gets. Each takes it as its first argument."""

    exchange: _gradients.Exchange
    accumulator: Accumulator

    def install(self, given: keras.Optimizer) -> None:
        optimizer = _without_loss_scaling(given)
        for name in "apply", "build":
            vars(optimizer)[name] = functools.partial(getattr(self, name), optimizer)
        for each in optimizer, given:
            vars(each)["from_config"] = functools.partial(self.from_config, each)
            vars(each)["register_local_var"] = self.exchange.register_local
        if given is not optimizer and given.built:
            _skip_steps_together(given)

    @tf.autograph.experimental.do_not_convert
    def apply(
        self, optimizer: keras.Optimizer, grads: Sequence[Any], trainable_variables: Any = None
    ) -> None:
        apply = functools.partial(type(optimizer).apply, optimizer)
        given = keras_optimizers.built_with(optimizer)
        variables = given if trainable_variables is None else list(trainable_variables)
        if len(variables) != len(grads := list(grads)) or not grads:
            return apply(grads, trainable_variables)  # Keras says what is wrong.

        def step(own: list[Any]) -> None:
            apply(self.exchange.combine(own, variables), variables)

        if self.accumulator.passes == 1:
            return step(grads)
        if not optimizer.built:  # A checkpoint may be restored or broadcast before the first step.
            optimizer.build(variables)
        self.accumulator.add(grads, variables, step, lambda: _count_a_pass(optimizer))

    def build(self, optimizer: keras.Optimizer, variables: Any) -> None:
        type(optimizer).build(optimizer, variables)
        for wrapper in keras_loss_scaling.wrappers_of(optimizer):
            _skip_steps_together(wrapper)

    def from_config(self, optimizer: keras.Optimizer, *args: Any, **kwargs: Any) -> keras.Optimizer:
        copy = type(optimizer).from_config(*args, **kwargs)
        accumulator = Accumulator(self.accumulator.passes, self.accumulator.average)
        _Distribution(dataclasses.replace(self.exchange), accumulator).install(copy)
        return copy


def _distribution_of(optimizer: keras.Optimizer) -> _Distribution | None:
    method = getattr(vars(optimizer).get("build"), "func", None)
    owner = getattr(method, "__self__", None)
    return owner if isinstance(owner, _Distribution) else None


def _without_loss_scaling(optimizer: keras.Optimizer) -> keras.Optimizer:
    return optimizer.inner_optimizer if isinstance(optimizer, LossScaleOptimizer) else optimizer


def _count_a_pass(optimizer: keras.Optimizer) -> None:
    if not optimizer.gradient_accumulation_steps:  # With that, Keras computes `iterations`.
        optimizer.iterations.assign_add(1)


def _skip_steps_together(wrapper: LossScaleOptimizer) -> None:
    """Loss scaling skips a step that overflows. A rank must not skip its collective alone."""

    @tf.autograph.experimental.do_not_convert
    def on_all_ranks(check_finite: Callable[..., Any], grads: Any) -> tf.Tensor:
        if _ranks.size() == 1:
            return check_finite(grads)
        return _collectives.allreduce(tf.cast(check_finite(grads), tf.int32), op=Min) > 0

    vars(wrapper)["check_finite"] = functools.partial(on_all_ranks, wrapper.check_finite)
