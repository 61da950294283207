"""`RowwiseAdagrad`, the optimizer that keeps one number for each row."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf
from keras import ops

from weightbook._compat import keras_optimizers


@keras.saving.register_keras_serializable("weightbook")
class RowwiseAdagrad(keras.Optimizer):
    """Adagrad with one accumulator for each row, to which a step adds the mean squared gradient.

    >>> table = wb.embeddings.DynamicEmbedding(2, initializer="zeros")
    >>> rowwise = wb.embeddings.RowwiseAdagrad(0.5, initial_accumulator_value=0, epsilon=0)
    >>> optimizer = wb.embeddings.DynamicEmbeddingOptimizer("adam", table_optimizer=rowwise)
    >>> with tf.GradientTape() as tape:
    ...     loss = 2 * tf.reduce_sum(table([7]))
    >>> optimizer.apply(tape.gradient(loss, table.weights), table.weights)
    >>> table([7]).numpy().tolist(), table.items("accumulator")[1].tolist()
    ([[-0.5, -0.5]], [[4.0]])

    A table takes a third of the memory that it takes with Adam. The rows of an ordinary weight lie
    along its last axis.

    Args:
        learning_rate: A number or a schedule.
        initial_accumulator_value: What each accumulator starts from.
        epsilon: Is added to it, under the root.
        **kwargs: As for any Keras optimizer.
    """

    def __init__(
        self,
        learning_rate: Any = 0.01,
        initial_accumulator_value: float = 0.1,
        epsilon: float = 1e-7,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate=learning_rate, **kwargs)
        self.initial_accumulator_value, self.epsilon = initial_accumulator_value, epsilon

    def build(self, variables: Sequence[Any]) -> None:
        if self.built:
            return
        super().build(variables)
        start = keras.initializers.Constant(self.initial_accumulator_value)
        self._accumulators = [
            self.add_variable(x.shape[:-1], start, x.dtype, name=f"accumulator_{i}")
            for i, x in enumerate(variables)
        ]

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        accumulator = self._accumulators[keras_optimizers.position_of(self, variable)]
        gradient = ops.cast(tf.convert_to_tensor(gradient), variable.dtype)
        is_scalar = not len(variable.shape)
        self.assign_add(accumulator, ops.mean(ops.square(gradient), None if is_scalar else -1))
        rates = ops.cast(learning_rate, variable.dtype) / ops.sqrt(accumulator + self.epsilon)
        self.assign_sub(variable, gradient * (rates if is_scalar else rates[..., None]))

    def get_config(self) -> dict[str, Any]:
        own = {"initial_accumulator_value": self.initial_accumulator_value, "epsilon": self.epsilon}
        return super().get_config() | own
