"""Carries a call's substitutions into the backward pass of `tf.recompute_grad` and `keras.remat`.

That pass calls a function again, when the layer that it belongs to has long returned. TensorFlow
restores one thing from the first call, the `tf.compat.v1` variable scope, and so the
substitutions travel there, as the scope's regularizer. Keras 3 makes no use of that scope.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

from weightbook._transforms.transform import Source


@dataclasses.dataclass
class _Carrier:
    """A regularizer that does what the one that it replaced did.

    Attributes:
        sources: By the id of their variables.
        scope: The scope of the first call. A recomputation runs in a copy of it.
    """

    sources: Mapping[int, Source]
    replaced: Any
    scope: Any

    def __call__(self, variable: tf.Variable) -> tf.Tensor | None:
        return self.replaced and self.replaced(variable)


@contextlib.contextmanager
def remembering(sources: Mapping[int, Source]) -> Iterator[None]:
    outer = tf.compat.v1.get_variable_scope()
    with tf.compat.v1.variable_scope(outer, auxiliary_name_scope=False) as scope:
        scope.set_regularizer(_Carrier(sources, outer.regularizer, scope))
        yield


def remembered() -> Mapping[int, Source] | None:
    """In a recomputation, the sources of the call that it repeats. Otherwise None."""
    scope = tf.compat.v1.get_variable_scope()
    carrier = scope.regularizer
    is_repeated = isinstance(carrier, _Carrier) and carrier.scope is not scope
    return carrier.sources if is_repeated else None
