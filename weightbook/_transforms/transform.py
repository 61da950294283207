"""The interface of a weight transform.

While a wrapped model is called, a variable reads as a function of its own values, which are
called latent. Each transform takes its input from a source, which is the latent values or
another transform, and so transforms stack: a mask, then clustering, then quantization.
"""

import abc
import enum
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Protocol

import keras
import numpy as np
import tensorflow as tf

from weightbook._base import flags
from weightbook._codebooks import Codebook, Content
from weightbook._model import Weight


class Stage(enum.IntEnum):
    """The place of a transform in a stack. A later stage keeps what an earlier one made."""

    PRUNED = 1
    CLUSTERED = 2
    QUANTIZED = 3

    def __str__(self) -> str:
        return self.name.lower()

    @property
    def stripper(self) -> str:
        """The function that takes this stage off a model, for error messages."""
        return ("strip_pruning", "strip_clustering", "strip_quantization")[self - 1]


class StepListener(Protocol):
    """Something that changes with the optimizer's steps, and that many transforms may share."""

    def before_step(self) -> None:
        """Called once in each training call, before any weight is read."""

    def step(self, is_taken: Any) -> None:
        """Called at least once for each step. One that only accumulates is not taken."""


class Masked(NamedTuple):
    """What one transform passes to the next.

    Attributes:
        values: The whole weight, or some of its rows.
        mask: False where a value is zero and must stay zero, or None if no value must.
    """

    values: tf.Tensor
    mask: tf.Tensor | None = None


class OwnVariable(keras.Variable):
    """A variable that `==` compares with another of its kind by identity.

    Keras's .h5 writer looks for a variable in a list, and comparing values there would fail.
    """

    def __eq__(self, other: object) -> Any:
        return self is other if isinstance(other, OwnVariable) else super().__eq__(other)


class Source(abc.ABC):
    """Anything that a variable can read as.

    Attributes:
        weight: The variable, with its key and its layer.
        reads_rows: Whether to compute only the rows that a call looks up, as for an embedding.
        has_mask: Whether `read` gives a mask.
    """

    weight: Weight
    reads_rows = has_mask = False

    @abc.abstractmethod
    def read(self, rows: tf.Tensor | None = None, training: bool = False) -> Masked:
        """The whole weight or, if `reads_rows` is set, the rows with this vector of ids."""

    def variables(self) -> list[Any]:
        """The TensorFlow variables that `read` uses."""
        return []

    @flags.uncompiled()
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
       A transform that must count the steps has a `listener`.
    4. Stripping puts `final_values` into a plain variable, along with `hint`.
    5. `describe` gives the result to an exporter.
    """

    stage: Stage
    listener: StepListener | None = None

    def __init__(self, source: Source) -> None:
        self.source, self.weight = source, source.weight
        self.reads_rows, self.has_mask = source.reads_rows, source.has_mask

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


def stack(top: Source | None) -> Iterator[Transform]:
    """The transforms that make a source, from the last down to the first."""
    while isinstance(top, Transform):
        yield top
        top = top.source


def listeners(sources: Iterable[Source]) -> list[StepListener]:
    """Those of all the transforms that make these sources, once each."""
    found = (transform.listener for source in sources for transform in stack(source))
    return list(dict.fromkeys(filter(None, found)))
