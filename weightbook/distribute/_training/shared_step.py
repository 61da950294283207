"""Runs one of a model's steps for one global batch, of which each replica takes a share."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from weightbook._compat import keras_optimizers, keras_training, tf_distribute
from weightbook._compat.keras_training import wrapping_method
from weightbook.distribute._cluster import steps
from weightbook.distribute._cluster.external_state import StandIn
from weightbook.distribute._cluster.steps import Combination
from weightbook.distribute._cluster.variables import strategy_of
from weightbook.distribute._cluster.world import World
from weightbook.distribute._training import logs, losses, shares
from weightbook.distribute._training.coupling.sharing import Sharing

Method = Callable[..., Any]


def run(
    model: keras.Model, world: World, name: str, step: Method, sharing: Sharing, batch: Any
) -> Any:
    """Calls `step`, the model's method `name`, on all replicas, and returns the batch's result."""
    step = shares.as_python(step)
    # A collective, as in a synchronized BatchNormalization, would pass a filler example on.
    layers = keras_training.layers_in(model) if name != "predict_step" else []
    communicates = sharing.communicates or any(getattr(x, "synchronized", False) for x in layers)
    options = {"use_filler": not communicates, "whole": sharing.whole_batches}
    if name == "predict_step":
        return shares.run_and_join(world, step, batch, **options)
    check_compiled_in_scope(model)  # Again, now that Keras has built the metrics.
    with keras_training.all_of(_overrides(model, sharing)):
        on_replica = functools.partial(_run_on_replica, model, world, step, sharing)
        return shares.run_on_shares(world, on_replica, batch, **options)[0]


def check_compiled_in_scope(model: keras.Model) -> None:
    optimizer = getattr(model, "optimizer", None)
    optimizer_variables = optimizer.variables[:1] if optimizer else []
    for variable in [*model.metrics_variables, *optimizer_variables]:
        if strategy_of([variable]) is None:
            raise ValueError(
                f"{variable.path} was created outside the strategy's scope, so the replicas "
                "would not share it. Create the optimizer and the metrics, and call compile, "
                "in `with strategy.scope():`."
            )


def _overrides(
    model: keras.Model, sharing: Sharing
) -> Iterator[contextlib.AbstractContextManager[None]]:
    """The overrides for as long as a training or test step runs, or is traced."""
    # Keras counts each replica's loss equally, however many examples it has.
    yield wrapping_method(model, "compute_loss", functools.partial(losses.total, sharing))
    # Keras divides a masked or weighted loss by one replica's total, not by that of all.
    yield keras_training.wrapping_losses(model, functools.partial(losses.compiled, sharing))
    # Keras takes whatever `add_loss` was given for a mean.
    yield keras_training.wrapping_added_losses(model, functools.partial(losses.added, sharing))
    # A metric that compares examples must see them all.
    if sharing.of("metrics") is Combination.NONE:
        yield keras_training.wrapping_metrics(model, shares.on_all_examples)
    # Keras weighs an output's logged loss by the batch size only if a graph knows that.
    for metric in keras_training.output_loss_metrics(model):
        yield wrapping_method(metric, "update_state", _log_output_loss)
    # Keras clips each replica's gradient, and checks it for overflow, before summing.
    optimizers = keras_training.optimizers_of(model)
    for optimizer in optimizers:
        yield wrapping_method(optimizer, "apply", functools.partial(_sum_and_apply, optimizer))
    while optimizers:
        optimizer = optimizers.pop()
        # Neither these optimizers nor those inside them may then sum a second time.
        yield keras_optimizers.without_reduction(optimizer)
        # Accumulating gradients takes a branch, in which the replicas cannot meet.
        yield keras_optimizers.wrapping_accumulation(optimizer, _on_own_copies)
        optimizers += keras_training.optimizers_of(optimizer)


def _run_on_replica(
    model: keras.Model, world: World, step: Method, sharing: Sharing, share: Any
) -> Any:
    """Calls `step` on a share, and leaves the share's part of the batch in the metrics."""

    def take_turns(merge_call: Method, /, *args: Any, **kwargs: Any) -> Any:
        with keras_training.keeping_added_losses(model):
            return merge_call(*args, **kwargs)

    variables, state = model.metrics_variables, steps.current()
    before = [tf.identity(variable.value) for variable in variables]
    state.weight = state.factor(sharing.of("gradients"))
    # The replicas share the layers, and take turns wherever they meet. Each would otherwise go
    # on with the terms that another has given to `add_loss`.
    with wrapping_method(tf.distribute.get_replica_context(), "merge_call", take_turns):
        result = step(share)

    # The metrics' variables are summed over the replicas, so each keeps only its term of that sum.
    sees_all = sharing.of("metrics") is Combination.NONE
    metrics = keras_training.compiled_metrics(model) if sees_all else []
    of_all_examples = {id(variable) for metric in metrics for variable in metric.variables}
    for i, (variable, old) in enumerate(zip(variables, before, strict=True)):
        new = variable.value
        if (combination := sharing.of("state", i)) is not Combination.SUM:
            new = old + steps.scaled(new - old, state.factor(combination))
        counts = world.rank == 0 if id(variable) in of_all_examples else state.count > 0
        variable.assign(tf.where(counts, new, old))
    return logs.average(result, sharing)


def _sum_and_apply(
    optimizer: keras.Optimizer, apply: Method, grads: Any, trainable_variables: Any = None
) -> Any:
    """Calls the optimizer's own `apply` with the gradients of the global batch."""
    step, grads = steps.current(), list(grads)
    if not step.gradients_are_weighted:  # A custom step need not call `compute_loss`.
        grads = [steps.scaled(gradient, step.weight) for gradient in grads]
    variables = list(trainable_variables or keras_optimizers.built_with(optimizer))
    stand_ins = {i for i, variable in enumerate(variables) if isinstance(variable, StandIn)}
    summed = [i for i, g in enumerate(grads) if g is not None and i not in stand_ins]
    if summed:
        sums = tf.distribute.get_replica_context().all_reduce("sum", [grads[i] for i in summed])
        for i, total in zip(summed, sums, strict=True):
            grads[i] = total
    return apply(grads, variables or None)


def _on_own_copies(update: Method, *arguments: Any) -> None:
    with tf_distribute.updating_own_copy(tf.distribute.get_strategy()):
        update(*arguments)


def _log_output_loss(update_state: Method, loss: tf.Tensor, sample_weight: Any) -> None:
    update_state(loss, tf.cast(steps.current().count, tf.float32))
