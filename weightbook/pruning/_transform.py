"""The mask that a schedule changes, and the count of steps that all such masks follow."""

import functools
from typing import Any

import keras
import tensorflow as tf

from weightbook import _transforms
from weightbook.distribute._cluster.variables import replica_local_variable
from weightbook.pruning import _masks
from weightbook.pruning._settings import Settings


class Clock:
    """Counts the optimizer's steps, and prunes one wrapper's weights when that is due.

    The count belongs to the model, so it is saved with it, and a new optimizer does not reset it.
    Each replica counts and prunes for itself. They have the same values, and so get the same masks.

    Attributes:
        steps: The steps before the last training call, and then 1 if there has been one since.
    """

    def __init__(self) -> None:
        self.steps = replica_local_variable(
            _transforms.OwnVariable, keras.initializers.Zeros(), (2,), "int64", "pruning_steps"
        )
        self.weights: list[PrunedWeight] = []

    def before_step(self) -> None:
        done = tf.reduce_sum(self.steps)
        self.steps.assign(tf.stack([done, tf.zeros_like(done)]))
        by_schedule: dict[int | None, list[PrunedWeight]] = {}
        for each in self.weights:
            key = None if each.settings.sparsity_m_by_n else id(each.settings.pruning_schedule)
            by_schedule.setdefault(key, []).append(each)
        for weights in by_schedule.values():
            is_due, sparsity = _plan_for_step(weights[0].settings, done + 1)
            tf.cond(is_due, functools.partial(_prune, weights, sparsity), lambda: None)

    def step(self, is_taken: Any) -> None:
        # Each weight reports the step, and so this must not simply add one.
        stepped = tf.cast(is_taken, tf.int64)
        self.steps.assign(tf.maximum(self.steps, tf.stack([tf.zeros_like(stepped), stepped])))


class PrunedWeight(_transforms.Mask):
    """Zeroes the smallest values of a weight when its clock says so. They then stay zero."""

    def __init__(self, source: _transforms.Source, settings: Settings, clock: Clock) -> None:
        super().__init__(source)
        self.settings, self.listener = settings, clock
        clock.weights.append(self)

    def prune(self, sparsity: tf.Tensor) -> None:
        settings, (values, before) = self.settings, self.read()
        magnitudes = tf.abs(tf.cast(tf.stop_gradient(values), tf.float32))
        if settings.sparsity_m_by_n:
            axis = self.weight.input_axis
            kept = _masks.m_by_n(magnitudes, *settings.sparsity_m_by_n, axis)
        elif settings.block_size != (1, 1):
            blocks = settings.block_size, settings.block_pooling_type
            kept = _masks.by_block(magnitudes, sparsity, *blocks)
        else:
            kept = _masks.by_value(magnitudes, sparsity)
        # A weight that starts as zeros has nothing to tell its values apart by, until it trains.
        self.mask.assign(before & (kept | (tf.reduce_max(magnitudes) == 0)))


def _plan_for_step(settings: Settings, step: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Whether to prune before the nth step, and to what sparsity."""
    if settings.sparsity_m_by_n:
        return step == 1, tf.zeros([])
    is_due, sparsity = settings.pruning_schedule(step)
    was_due, first_sparsity = settings.pruning_schedule(tf.zeros_like(step))
    is_due, was_due = tf.cast(is_due, tf.bool), tf.cast(was_due, tf.bool) & (step == 1)
    sparsity = tf.where(is_due, tf.cast(sparsity, tf.float32), tf.cast(first_sparsity, tf.float32))
    return is_due | was_due, sparsity


def _prune(weights: list[PrunedWeight], sparsity: tf.Tensor) -> None:
    for each in weights:
        each.prune(sparsity)
