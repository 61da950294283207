"""The private names of Keras's training loops, compiled losses and masks."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from weightbook._compat import wrapping


@contextlib.contextmanager
def overriding(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute of one object until the block ends, without Keras tracking the value."""
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)


def overriding_strategy(
    model: keras.Model, strategy: Any
) -> contextlib.AbstractContextManager[None]:
    """Makes `model.distribute_strategy` return `strategy`."""
    return overriding(model, "_distribute_strategy", strategy)


def overriding_length(
    dataset: tf.distribute.DistributedDataset, batches: int
) -> contextlib.AbstractContextManager[None]:
    """Sets the number of batches that Keras's loops read from a distributed data set."""
    return overriding(dataset, "_cardinality", batches)


def building_from_spec(model: keras.Model) -> contextlib.AbstractContextManager[None]:
    """Makes `fit` and `evaluate` build the model from the data set's `element_spec`.

    Under a strategy they would read a batch for that, which a generator does not give again.
    """
    keras_build = type(model)._maybe_symbolic_build

    def build(iterator: Any = None, data_batch: Any = None) -> None:
        dataset = None if iterator is None else iterator._distributed_dataset
        if isinstance(dataset, tf.data.Dataset):
            iterator, data_batch = None, dataset.element_spec
        keras_build(model, iterator, data_batch)

    return overriding(model, "_maybe_symbolic_build", build)


def before_each_loop(
    model: keras.Model, run: Callable[[int | None], None]
) -> contextlib.AbstractContextManager[None]:
    """Has `fit` and `evaluate` call `run` with their number of batches, or None if unknown."""
    keras_build = model._maybe_symbolic_build

    def build(iterator: Any = None, data_batch: Any = None) -> None:
        if iterator is not None:
            run(iterator.num_batches)
        keras_build(iterator, data_batch)

    return overriding(model, "_maybe_symbolic_build", build)


def wrapping_losses(
    model: keras.Model, wrap: Callable[[keras.Loss], Any]
) -> contextlib.AbstractContextManager[None]:
    """Replaces each loss that was given to `compile` by `wrap(loss)`."""
    compiled = getattr(model, "_compile_loss", None)
    if compiled is None or not compiled.built:
        return contextlib.nullcontext()
    losses = [entry._replace(loss=wrap(entry.loss)) for entry in compiled._flat_losses]
    return overriding(compiled, "_flat_losses", losses)


def output_loss_metrics(model: keras.Model) -> list[keras.Metric]:
    """The metrics that track the loss of each output, in a model that has several."""
    compiled = getattr(model, "_compile_loss", None)
    return [] if compiled is None else compiled.metrics


def before_each_save(callback: keras.callbacks.ModelCheckpoint, run: Callable[[str], None]) -> None:
    """Has this one callback call `run` with each path that it has decided to save to."""
    should_save = wrapping.attribute(type(callback), "_should_save_model")

    def decide(epoch: int, batch: Any, logs: Any, filepath: str) -> bool:
        if saves := should_save(callback, epoch, batch, logs, filepath):
            run(filepath)
        return saves

    vars(callback)["_should_save_model"] = decide


def never_jit_by_default(cls: type[keras.Model]) -> None:
    """Makes `jit_compile="auto"` mean False, as Keras itself does under a strategy."""
    wrapping.wrap_method(cls, "_resolve_auto_jit_compile", lambda original, model: False)


def layers_in(model: keras.Model) -> list[keras.Layer]:
    """The layers at every depth. The public `model.layers` has only those directly below it."""
    return model._flatten_layers()


def mask_of(tensor: Any) -> Any:
    """The mask that a layer attached to its output, or None."""
    return getattr(tensor, "_keras_mask", None)


def set_mask(tensor: Any, mask: Any) -> None:
    tensor._keras_mask = mask
