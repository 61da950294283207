"""The private names of TensorFlow and Keras that training across workers relies on."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf


@contextlib.contextmanager
def overriding(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Gives one object another attribute for a while, unseen by Keras's tracking."""
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)


def with_strategy(model: keras.Model, strategy: Any) -> contextlib.AbstractContextManager[None]:
    """Makes `model.distribute_strategy` give this for a while."""
    return overriding(model, "_distribute_strategy", strategy)


def with_first_batch(
    model: keras.Model, batch_spec: Callable[[], Any]
) -> contextlib.AbstractContextManager[None]:
    """Makes `fit` and `evaluate` build from a batch's spec, where they would use up a batch."""
    build = functools.partial(type(model)._maybe_symbolic_build, model)

    def from_spec(iterator: Any = None, data_batch: Any = None) -> None:
        spec = None if iterator is None else batch_spec()
        build(iterator, data_batch) if spec is None else build(None, spec)

    return overriding(model, "_maybe_symbolic_build", from_spec)


@contextlib.contextmanager
def with_losses(model: keras.Model, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Replaces each compiled loss by `wrap(loss)` for a while."""
    compiled = getattr(model, "_compile_loss", None)
    if compiled is None or not compiled.built:
        yield
        return
    losses = [entry._replace(loss=wrap(entry.loss)) for entry in compiled._flat_losses]
    with overriding(compiled, "_flat_losses", losses):
        yield


def output_loss_metrics(model: keras.Model) -> list[keras.Metric]:
    """The metrics that follow the loss of each output, in a model that has several."""
    compiled = getattr(model, "_compile_loss", None)
    return [] if compiled is None else compiled.metrics


def layers_in(model: keras.Model) -> list[keras.Layer]:
    """The layers at every depth. Only a model has a public list, of those directly below it."""
    return model._flatten_layers()


def mask_of(tensor: Any) -> Any:
    return getattr(tensor, "_keras_mask", None)


def set_mask(tensor: Any, mask: Any) -> None:
    tensor._keras_mask = mask


def abort_collectives(message: str) -> None:
    """Makes every collective of this process fail, those that are waiting too."""
    _context().abort_collective_ops(tf.errors.DEADLINE_EXCEEDED, message)


def post(key: str, text: str) -> None:
    """Leaves a message with the cluster, whether or not any worker waits for it."""
    _context().set_config_key_value(key, text)


def await_post(key: str, seconds: float) -> str:
    return _context().get_config_key_value(key, int(seconds * 1000))


def _context() -> Any:
    from tensorflow.python.eager import context  # noqa: TID251

    return context.context()
