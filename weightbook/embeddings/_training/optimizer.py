"""`DynamicEmbeddingOptimizer`, which trains a model's tables beside its ordinary weights."""

import functools
import uuid
import warnings
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf
from keras.optimizers import LossScaleOptimizer

from weightbook._compat import keras_loss_scaling, keras_optimizers
from weightbook.distribute._cluster.world import world_of
from weightbook.distribute._collectives.rendezvous import on_worker
from weightbook.embeddings._table.host import HOST
from weightbook.embeddings._table.table import Table
from weightbook.embeddings._training import gradients, table_step
from weightbook.embeddings._training.row_updates import RowUpdate
from weightbook.embeddings._training.table_variable import TableVariable
from weightbook.horovod._optimizer import take_over_exchange


@keras.saving.register_keras_serializable("weightbook")
class DynamicEmbeddingOptimizer(keras.Optimizer):
    """Trains a model that has dynamic tables. A step changes only the rows that were looked up.

    >>> table = wb.embeddings.DynamicEmbedding(1, initializer="zeros")
    >>> optimizer = wb.embeddings.DynamicEmbeddingOptimizer(keras.optimizers.SGD(0.5))
    >>> with tf.GradientTape() as tape:
    ...     loss = tf.reduce_sum(table([7, 7, 42]))
    >>> optimizer.apply(tape.gradient(loss, table.weights), table.weights)
    >>> table([7, 42, 99]).numpy().tolist()
    [[-1.0], [-0.5], [0.0]]

    It also works in `compile`. A key gets one step with the sum of its gradients, over all calls
    and replicas. Gradients are summed over the replicas before they are clipped.

    Args:
        optimizer: The optimizer of the ordinary weights and, by default, of the tables.
        table_optimizer: A separate optimizer for the tables. Tables take SGD, Adagrad,
            RowwiseAdagrad, RMSprop, Adam, AdamW or Ftrl, with any schedule, clipping and weight
            decay. They accumulate gradients if `optimizer` does.
        name: As for any Keras optimizer.
    """

    def __new__(cls, optimizer: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(optimizer, LossScaleOptimizer):
            return super().__new__(cls)
        # Loss scaling must see the tables' gradients too, so it has to be the outer optimizer.
        inner = cls(optimizer.inner_optimizer, *args, **kwargs)
        return LossScaleOptimizer(inner, optimizer.initial_scale, optimizer.dynamic_growth_steps)

    def __init__(
        self, optimizer: Any, table_optimizer: Any = None, name: str | None = None
    ) -> None:
        super().__init__(learning_rate=0.0, name=name)
        self.optimizer = _as_optimizer(optimizer, "optimizer")
        is_same = table_optimizer is None or table_optimizer is optimizer
        self.table_optimizer = (
            None if is_same else _as_optimizer(table_optimizer, "table_optimizer")
        )
        RowUpdate(of_tables := self._optimizer_of_tables())  # Refuses what a table cannot take.
        steps = self.optimizer.gradient_accumulation_steps
        has_own_scale = self.table_optimizer and of_tables.loss_scale_factor
        if has_own_scale or of_tables.gradient_accumulation_steps not in (None, steps):
            raise ValueError(
                "The tables and the other weights must step together, on one loss. Set "
                "gradient_accumulation_steps and loss_scale_factor on `optimizer` alone."
            )
        if steps and of_tables is self.optimizer and of_tables.global_clipnorm:
            raise ValueError(
                "Accumulated gradients of tables and of other weights cannot share a "
                "global_clipnorm. Pass a table_optimizer, which may have its own."
            )
        self.loss_scale_factor = self.optimizer.loss_scale_factor
        self._id = uuid.uuid4().int
        for inner in self._inner_optimizers():
            take_over_exchange(self, inner)

    def _optimizer_of_tables(self) -> keras.Optimizer:
        return self.table_optimizer or self.optimizer

    def _inner_optimizers(self) -> list[keras.Optimizer]:
        return [self.optimizer, self.table_optimizer] if self.table_optimizer else [self.optimizer]

    def build(self, variables: Sequence[Any]) -> None:
        for wrapper in keras_loss_scaling.wrappers_of(self):
            keras_loss_scaling.accept_variables(wrapper, TableVariable, gradients.all_finite)
            self.optimizer.loss_scale_factor = None  # The wrapper unscales the gradients.
        if self.built:
            return
        self.optimizer.build(_ordinary(variables))
        if self.table_optimizer:
            self.table_optimizer.build([])
        self._attach_to([v.table for v in variables if isinstance(v, TableVariable)])
        super().build(list(variables))

    def _attach_to(self, tables: list[Table]) -> RowUpdate:
        """Gives each table this optimizer's slots, once. Returns what updates them."""
        update = RowUpdate(self._optimizer_of_tables())
        for table in tables:
            table.attach_optimizer(self._id, update.name, update.slots(table.options.width))
        return update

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
        table_pairs = [(g, v) for g, v in pairs if isinstance(v, TableVariable)]
        dense_pairs = [(g, v) for g, v in pairs if not isinstance(v, TableVariable)]
        # A global norm is that of the gradients after they are summed over the replicas.
        dense_pairs = keras_optimizers.reduced(self, dense_pairs) if dense_pairs else []
        dense_grads = [g for g, _ in dense_pairs]

        # The tables go first, while the optimizer's count and schedule still stand at this step.
        clip_factor = self._update_tables(table_pairs, dense_grads) if table_pairs else None
        if (own := self.table_optimizer) and own.gradient_accumulation_steps:
            keras_optimizers.count_call(own)
        elif own:
            is_updating = keras_optimizers.is_updating(self.optimizer)
            own.iterations.assign_add(tf.cast(is_updating, own.iterations.dtype))
        if not dense_pairs:
            keras_optimizers.count_call(self.optimizer)
            return
        if clip_factor is not None:
            dense_grads = [tf.scalar_mul(tf.cast(clip_factor, g.dtype), g) for g in dense_grads]
        with keras_optimizers.without_reduction(self.optimizer):
            self.optimizer.apply(dense_grads, [v for _, v in dense_pairs])

    def _update_tables(self, pairs: list[Any], dense_grads: list[Any]) -> tf.Tensor | None:
        """Takes one step on each table, given pairs of a gradient and a `TableVariable`.

        Returns:
            The factor by which to scale `dense_grads`, if one global norm clips them together with
            the tables' gradients. Otherwise None.
        """
        optimizer, tables = self._optimizer_of_tables(), [variable.table for _, variable in pairs]
        world = world_of(tf.distribute.get_strategy())
        workers = max(world.workers, *(table.partition.world.workers for table in tables))
        for table in tables:
            if workers > table.partition.world.workers:
                raise ValueError(
                    f"{table.name} was created outside the strategy's scope, so each worker "
                    "would train its own. Create it in `with strategy.scope():`."
                )
        shares_norm = optimizer.global_clipnorm and optimizer is self.optimizer
        loss_scale = self.loss_scale_factor or 1
        numbers = (
            optimizer.learning_rate,
            optimizer.iterations + 1,
            keras_optimizers.is_updating(self.optimizer),
            sum(map(gradients.squared_norm, dense_grads if shares_norm else [])) / loss_scale**2,
        )
        vector = tf.stack([tf.cast(tf.convert_to_tensor(x), tf.float64) for x in numbers])
        step = table_step.Step(
            self._attach_to(tables),
            self._id,
            loss_scale * (self.optimizer.gradient_accumulation_steps or 1),
            *(optimizer.clipnorm, optimizer.global_clipnorm, optimizer.clipvalue),
        )

        def update_on_worker(replicas_grads: list[Any]) -> list[Any]:
            with tf.device(HOST):  # The replicas differ only in their gradients.
                factor = step.run(tables, list(zip(*replicas_grads, strict=True)), vector)
            return [factor if shares_norm else None] * len(world.devices)

        grads = [variable.check_gradient(gradient) for gradient, variable in pairs]
        return on_worker(world, grads, update_on_worker)

    # The rest of Keras's interface is passed on to the inner optimizers.

    @property
    def variables(self) -> list[keras.Variable]:
        return [variable for inner in self._inner_optimizers() for variable in inner.variables]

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
        if any(isinstance(variable, TableVariable) for variable in var_list or ()):
            raise ValueError("To keep tables from decaying, pass a table_optimizer without decay.")
        self.optimizer.exclude_from_weight_decay(var_list, var_names)

    def finalize_variable_values(self, var_list: Sequence[Any]) -> None:
        self.optimizer.finalize_variable_values(_ordinary(var_list))

    def set_weights(self, weights: Sequence[Any]) -> None:
        count = len(self.optimizer.variables)
        self.optimizer.set_weights(weights[:count])
        if self.table_optimizer:
            self.table_optimizer.set_weights(weights[count:])

    def save_own_variables(self, store: Any) -> None:
        """Saves nothing. The inner optimizers save their variables, and each table its slots."""

    def load_own_variables(self, store: Any) -> None:
        """Loads nothing, since `save_own_variables` saves nothing."""

    def get_config(self) -> dict[str, Any]:
        inner = zip(("optimizer", "table_optimizer"), self._inner_optimizers(), strict=False)
        return {"name": self.name} | {k: keras.saving.serialize_keras_object(v) for k, v in inner}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        load = functools.partial(
            keras.saving.deserialize_keras_object, custom_objects=custom_objects
        )
        return cls(load(config["optimizer"]), load(config.get("table_optimizer")), config["name"])


def _as_optimizer(optimizer: Any, argument: str) -> keras.Optimizer:
    if not isinstance(optimizer, str | keras.Optimizer) or isinstance(
        optimizer, DynamicEmbeddingOptimizer | LossScaleOptimizer
    ):
        raise ValueError(
            f"{argument} must be a plain Keras 3 optimizer or its name; got {optimizer!r}."
        )
    return keras.optimizers.get(optimizer)


def _ordinary(variables: Sequence[Any]) -> list[Any]:
    """The variables that do not stand for a table."""
    return [variable for variable in variables if not isinstance(variable, TableVariable)]
