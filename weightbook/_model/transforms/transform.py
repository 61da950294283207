"""The interface of a weight transform.

While a wrapped model is called, a variable reads as a function of its own values, which are
called latent. Each transform takes its input from a source, which is the latent values or
another transform, and so transforms stack: a mask, say, and clustering on top of it.
"""

import abc
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from weightbook import kernels
from weightbook._codebooks import Codebook, Content
from weightbook._model.structure.walking import Weight


class Masked(NamedTuple):
    """What one transform passes to the next.

    Attributes:
        values: The whole weight, or some of its rows.
        mask: False where a value is zero and must stay zero, or None if no value must.
    """

    values: tf.Tensor
    mask: tf.Tensor | None = None


class Source(abc.ABC):
    """Anything that a variable can read as.

    Attributes:
        weight: The variable, with its key and its layer.
        reads_rows: Whether to compute only the rows that a call looks up, as for an embedding.
    """

    weight: Weight
    reads_rows = False

    @abc.abstractmethod
    def read(self, rows: tf.Tensor | None = None, training: bool = False) -> Masked:
        """The whole weight or, if `reads_rows` is set, the rows with this vector of ids."""

    def variables(self) -> list[Any]:
        """The TensorFlow variables that `read` uses."""
        return []

    @kernels.uncompiled()
    def final_values(self) -> tf.Tensor:
        """The whole weight, for a caller that reads it once and should not wait for XLA."""
        return self.read().values


class Transform(Source):
    """A function of a weight, with the variables that it needs.

    Every transform has the same life:

    1. `__init__` creates its variables and changes nothing else. `state` hands them to the
       wrapper, which trains and saves them, and then the wrapper calls `attach`.
    2. `apply` gives the values for each call.
    3. After an optimizer's step, `apply` brings its state up to date in the next training call.
    4. Stripping puts `final_values` into a plain variable, along with `hint`.
    5. `describe` gives the result to an exporter.
    """

    def __init__(self, source: Source) -> None:
        self.source, self.weight, self.reads_rows = source, source.weight, source.reads_rows

    def state(self) -> dict[str, keras.Variable]:
        """Its variables by role. Files store the nth weight's under the name `{role}_{n}`."""
        return {}

    def attach(self) -> None:
        """Called once nothing can fail any more, for changes that depend on the model."""

    @abc.abstractmethod
    def apply(self, inputs: Masked, rows: tf.Tensor | None, training: bool) -> Masked:
        """Transforms the source's values, which are only these `rows` unless that is None."""

    def read(self, rows: tf.Tensor | None = None, training: bool = False) -> Masked:
        return self.apply(self.source.read(rows, training), rows, training)

    def variables(self) -> list[Any]:
        return [*self.source.variables(), *(variable.value for variable in self.state().values())]

    def hint(self) -> Codebook | None:
        """What an exporter needs after stripping, and could not find from the values alone."""
        return None

    def describe(self) -> Content:
        """Replica 0's result in NumPy, as a codebook if the transform makes one."""
        return np.asarray(self.final_values())
