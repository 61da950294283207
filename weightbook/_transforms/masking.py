"""The transforms that hold some values of a weight at zero."""

import keras
import numpy as np
import tensorflow as tf

from weightbook import _codebooks, _model
from weightbook._model import Weight
from weightbook._transforms import gradients, substitution
from weightbook._transforms.transform import Masked, OwnVariable, Source, Stage, Transform
from weightbook.distribute._cluster.variables import replica_local_variable
from weightbook.kernels._xla.masks import masked


class Mask(Transform):
    """Keeps the zeros of a pruned weight. Pruning's subclass adds more of them.

    Each replica has its own copy of the mask. The latent values under the zeros get gradients like
    the others, which spares a pass over the weight, and are never read again.
    """

    stage = Stage.PRUNED

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.has_mask = True

        # Keras may put off creating a variable, so the first values come from a callable.
        @tf.init_scope()
        def first_mask(shape: tuple[int, ...], dtype: str) -> tf.Tensor:
            values = np.asarray(source.final_values())
            return tf.constant(
                values != 0 if _codebooks.is_pruned(values) else np.ones(shape, bool)
            )

        name = f"{self.weight.key.replace('/', '_')}_mask"
        self.mask = replica_local_variable(OwnVariable, first_mask, self.weight.shape, "bool", name)

    def state(self) -> dict[str, keras.Variable]:
        return {"mask": self.mask}

    def assign(self, values: np.ndarray) -> None:
        """Makes every replica keep the zeros of `values`, unless they are all zero."""
        self.mask.assign((values != 0) | (not values.any()))

    def apply(self, inputs: Masked, rows: tf.Tensor | None, training: bool) -> Masked:
        mask = tf.convert_to_tensor(self.mask)
        mask = mask if rows is None else tf.gather(mask, rows)
        values = masked(inputs.values, mask)
        return Masked(gradients.straight_through(inputs.values, values), mask)


class FrozenZeros(Transform):
    """Gives the zeros no gradient. It has no variable, so files are as they would be without it."""

    stage = Stage.PRUNED

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.has_mask = True

    def apply(self, inputs: Masked, rows: tf.Tensor | None, training: bool) -> Masked:
        mask = inputs.values != 0
        return Masked(tf.where(mask, inputs.values, tf.zeros_like(inputs.values)), mask)


@tf.init_scope()
def is_pruned(weight: Weight) -> bool:
    """Whether the weight has a mask, or the many zeros that it has once that is stripped."""
    source = substitution.top_of(weight)
    if source.has_mask or _model.classify(weight)[0] >= _model.Tier.STATE:
        return source.has_mask
    return _codebooks.is_pruned(np.asarray(source.final_values()))
