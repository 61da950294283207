"""Calls a model with other tensors in place of some weights, and leaves the model as it was."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator

import keras
import tensorflow as tf

from weightbook._model import Weight
from weightbook._transforms import shadowing, substitution
from weightbook._transforms.transform import Masked, Source


@dataclasses.dataclass
class Replacement(Source):
    """A source that ignores the variable. `make` gives its tensor, in the graph being traced."""

    weight: Weight
    make: Callable[[], tf.Tensor]

    def read(self, rows: tf.Tensor | None = None, training: bool = False) -> Masked:
        return Masked(self.make())


@contextlib.contextmanager
def replaceable(model: keras.Layer, replacements: Iterable[Replacement]) -> Iterator[None]:
    """Lets `substituted(replacements)` work for a while, on a wrapped model or a plain one."""
    with contextlib.ExitStack() as stack, shadowing.fresh_traces(model):
        for replacement in replacements:
            if replacement.weight.transform is None:
                substitution.hook(replacement)
                stack.callback(substitution.unhook, replacement.weight.variable)
        yield
