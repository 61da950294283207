"""`DynamicEmbeddingOptimizer`."""

import dataclasses
import functools
import warnings
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from weightbook import distribute
from weightbook._compat import keras_optimizers, tf_checkpoints
from weightbook.embeddings._table.resources import HOST
from weightbook.embeddings._training import row_updates as _rules
from weightbook.embeddings._training.anchor import Anchor

_LossScale = keras.optimizers.LossScaleOptimizer


@dataclasses.dataclass(frozen=True)
class _Step:
    """What a replica brings to the tables' update."""

    rows: list[tuple[tf.Tensor, tf.Tensor]]  # Keys and their gradients, for each table.
    rate: tf.Tensor
    number: tf.Tensor
    dense_squares: Any  # What the other weights add to the square of the global norm.


@keras.saving.register_keras_serializable("weightbook")
class DynamicEmbeddingOptimizer(keras.Optimizer):
    """Trains a model that has dynamic tables. In those, a step touches only the keys that it saw.

    A key gets one step with the sum of its gradients, over all calls and replicas. Gradients are
    summed over the replicas before they are clipped.

    Args:
        optimizer: The optimizer of the ordinary weights and, by default, of the tables.
        table_optimizer: Another one for the tables. Tables take SGD, Adagrad, RMSprop, Adam, AdamW
            or Ftrl, with any schedule, clipping and weight decay.
        name: As for any Keras optimizer.
    """

    def __new__(cls, optimizer: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(optimizer, _LossScale):
            return super().__new__(cls)
        # Loss scaling must see the tables' gradients too, so it goes outside.
        inner = cls(optimizer.inner_optimizer, *args, **kwargs)
        return _LossScale(inner, optimizer.initial_scale, optimizer.dynamic_growth_steps)

    def __init__(
        self, optimizer: Any, table_optimizer: Any = None, name: str | None = None
    ) -> None:
        super().__init__(learning_rate=0.0, name=name)
        self.optimizer = _as_optimizer(optimizer, "optimizer")
        is_same = table_optimizer is None or table_optimizer is optimizer
        self.table_optimizer = (
            None if is_same else _as_optimizer(table_optimizer, "table_optimizer")
        )
        _rules.of(self._for_tables())
        for inner in self._inner():
            if inner.gradient_accumulation_steps or (
                inner.loss_scale_factor and inner is not self.optimizer
            ):
                raise ValueError(
                    "The tables and the other weights must step together, on one loss. Leave out "
                    "gradient_accumulation_steps, and set loss_scale_factor on `optimizer` alone."
                )
        self.loss_scale_factor = self.optimizer.loss_scale_factor
        owners: dict[Any, int] = {}
        self._owners = lambda: owners  # Hidden from Keras's tracking.

    def _for_tables(self) -> keras.Optimizer:
        return self.table_optimizer or self.optimizer

    def _inner(self) -> list[keras.Optimizer]:
        return [self.optimizer, *filter(None, [self.table_optimizer])]

    def build(self, variables: Sequence[Any]) -> None:
        # Keras adds loss scaling without telling the optimizer, except by building it.
        if (
            outer := next(tf_checkpoints.callers(_LossScale), None)
        ) and outer.inner_optimizer is self:
            tf_checkpoints.let_through(outer, Anchor, _all_finite)
            self.optimizer.loss_scale_factor = None
        if self.built:
            return
        self.optimizer.build([v for v in variables if not isinstance(v, Anchor)])
        if self.table_optimizer:
            self.table_optimizer.build([])
        for variable in variables:
            if isinstance(variable, Anchor):
                self._owner_of(variable)
        super().build(list(variables))

    def _owner_of(self, anchor: Anchor) -> int:
        if anchor.table not in self._owners():
            rule = _rules.of(self._for_tables())
            self._owners()[anchor.table] = anchor.table.attach(rule.name, rule.slots)
        return self._owners()[anchor.table]

    @tf.autograph.experimental.do_not_convert
    def apply(self, grads: Sequence[Any], trainable_variables: Any = None) -> None:
        if not len(grads):
            return
        variables = list(trainable_variables or keras_optimizers.built_with(self))
        if len(variables) != len(grads):
            raise ValueError(
                f"Got {len(grads)} gradients for {len(variables)} variables. Pass the variables."
            )
        if not self.built:
            self.build(variables)
        pairs = [(g, v) for g, v in zip(grads, variables, strict=True) if g is not None]
        if not pairs:
            raise ValueError("No gradients provided for any variable.")
        if missing := [v.path for g, v in zip(grads, variables, strict=True) if g is None]:
            warnings.warn(f"Gradients do not exist for variables {missing}.", stacklevel=2)
        tables = [(g, v) for g, v in pairs if isinstance(v, Anchor)]
        dense = [(g, v) for g, v in pairs if not isinstance(v, Anchor)]
        dense = keras_optimizers.reduced(self, dense) if dense else []

        # First, while the optimizer's count and schedule still stand at this step.
        factor = self._update_tables(tables, [g for g, _ in dense]) if tables else None
        if self.table_optimizer:
            self.table_optimizer.iterations.assign_add(1)
        if not dense:
            self.optimizer.iterations.assign_add(1)
            return
        gradients = [g if factor is None else _scaled(g, factor) for g, _ in dense]
        with keras_optimizers.without_reduction(self.optimizer):
            self.optimizer.apply(gradients, [v for _, v in dense])

    def _update_tables(self, tables: list[Any], dense: list[Any]) -> tf.Tensor | None:
        """Gives the factor for the other gradients, if they are clipped by one norm with these."""
        optimizer, anchors = self._for_tables(), [anchor for _, anchor in tables]
        world = distribute.world_of(tf.distribute.get_strategy())
        for anchor in anchors:
            if world.workers > anchor.table.partition.world.workers:
                raise ValueError(
                    f"{anchor.table.name} was created outside the strategy's scope, so each worker "
                    "would train its own. Create it in `with strategy.scope():`."
                )
        is_joint = optimizer.global_clipnorm and optimizer is self.optimizer
        step = _Step(
            [anchor.row_gradients(gradient) for gradient, anchor in tables],
            tf.convert_to_tensor(optimizer.learning_rate),
            tf.convert_to_tensor(optimizer.iterations) + 1,
            sum(map(_squares, dense)) / (self.loss_scale_factor or 1) ** 2 if is_joint else 0.0,
        )
        owners = [self._owner_of(anchor) for anchor in anchors]

        def update(steps: list[_Step]) -> list[Any]:
            with tf.device(HOST):
                batches = [
                    anchor.table.collect(*(tf.concat(list(x), 0) for x in zip(*rows, strict=True)))
                    for anchor, *rows in zip(anchors, *(s.rows for s in steps), strict=True)
                ]
                factor = self._clip(batches, anchors[0].table.partition, steps[0].dense_squares)
                for anchor, owner, batch in zip(anchors, owners, batches, strict=True):
                    anchor.table.learn(owner, batch, functools.partial(self._step, steps[0]))
            return [factor if is_joint else None] * len(world.devices)

        return distribute.on_worker(world, step, update)

    def _clip(self, batches: list[Any], partition: Any, dense_squares: Any) -> tf.Tensor | None:
        """Unscales and clips the batches' gradients. Gives the factor of a global norm."""
        optimizer, factors = self._for_tables(), None
        gradients = [batch["gradients"] for batch in batches]
        if self.loss_scale_factor:
            gradients = [gradient / self.loss_scale_factor for gradient in gradients]
        if limit := optimizer.clipnorm or optimizer.global_clipnorm:
            squares = partition.total(tf.stack([_squares(gradient) for gradient in gradients]))
            if optimizer.global_clipnorm:
                squares = tf.fill([len(batches)], tf.reduce_sum(squares) + dense_squares)
            factors = tf.unstack(limit / tf.maximum(tf.sqrt(squares), limit))
            gradients = list(map(_scaled, gradients, factors))
        elif limit := optimizer.clipvalue:
            gradients = [tf.clip_by_value(gradient, -limit, limit) for gradient in gradients]
        for batch, gradient in zip(batches, gradients, strict=True):
            batch["gradients"] = gradient
        return factors[0] if factors else None

    def _step(self, step: _Step, values: tf.Tensor, gradient: tf.Tensor, slots: Any) -> tf.Tensor:
        optimizer = self._for_tables()
        rate, number = tf.cast(step.rate, values.dtype), tf.cast(step.number, values.dtype)
        if optimizer.weight_decay:
            values -= values * (optimizer.weight_decay * rate)
        return _rules.of(optimizer).step(values, gradient, slots, rate, number)

    @property
    def variables(self) -> list[keras.Variable]:
        return [variable for inner in self._inner() for variable in inner.variables]

    @property
    def iterations(self) -> Any:
        return self.optimizer.iterations

    @property
    def learning_rate(self) -> Any:
        return self.optimizer.learning_rate

    @learning_rate.setter
    def learning_rate(self, learning_rate: Any) -> None:
        self.optimizer.learning_rate = learning_rate

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        if any(isinstance(variable, Anchor) for variable in var_list or ()):
            raise ValueError("To keep tables from decaying, pass a table_optimizer without decay.")
        self.optimizer.exclude_from_weight_decay(var_list, var_names)

    def finalize_variable_values(self, var_list: Sequence[Any]) -> None:
        self.optimizer.finalize_variable_values([v for v in var_list if not isinstance(v, Anchor)])

    def set_weights(self, weights: Sequence[Any]) -> None:
        count = len(self.optimizer.variables)
        for inner, own in zip(self._inner(), (weights[:count], weights[count:]), strict=False):
            inner.set_weights(own)

    def save_own_variables(self, store: Any) -> None:
        """The inner optimizers and the tables save all that there is."""

    def load_own_variables(self, store: Any) -> None:
        """See `save_own_variables`."""

    def get_config(self) -> dict[str, Any]:
        inner = zip(("optimizer", "table_optimizer"), self._inner(), strict=False)
        return {"name": self.name} | {k: keras.saving.serialize_keras_object(v) for k, v in inner}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        load = functools.partial(
            keras.saving.deserialize_keras_object, custom_objects=custom_objects
        )
        return cls(load(config["optimizer"]), load(config.get("table_optimizer")), config["name"])


def _as_optimizer(optimizer: Any, argument: str) -> keras.Optimizer:
    if not isinstance(optimizer, str | keras.Optimizer) or isinstance(
        optimizer, DynamicEmbeddingOptimizer | _LossScale
    ):
        raise ValueError(
            f"{argument} must be a plain Keras 3 optimizer or its name; got {optimizer!r}."
        )
    return keras.optimizers.get(optimizer)


def _values(gradient: Any) -> tf.Tensor:
    return gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient


def _squares(gradient: Any) -> tf.Tensor:
    if isinstance(gradient, tf.IndexedSlices):  # An ordinary embedding's, whose ids may repeat.
        ids, places = tf.unique(gradient.indices)
        gradient = tf.math.unsorted_segment_sum(gradient.values, places, tf.size(ids))
    return tf.cast(tf.reduce_sum(tf.square(gradient)), tf.float32)


def _scaled(gradient: Any, factor: tf.Tensor) -> Any:
    values = _values(gradient) * tf.cast(factor, gradient.dtype)
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
    return values


def _all_finite(grads: Sequence[Any]) -> tf.Tensor:
    """Whether every replica's gradients are finite. Keras's own check would make them dense."""
    finite = [tf.reduce_all(tf.math.is_finite(_values(g))) for g in grads if g is not None]
    faults = tf.cast(~tf.reduce_all(finite), tf.float32)
    return tf.distribute.get_replica_context().all_reduce("sum", faults) == 0
