"""The private names of Keras's training loops, compiled losses and masks."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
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


def wrapping_method(
    owner: Any, name: str, wrapper: Callable[..., Any]
) -> contextlib.AbstractContextManager[None]:
    """Until the block ends, one object's method runs as `wrapper(method, *args, **kwargs)`."""
    return overriding(owner, name, functools.partial(wrapper, wrapping.attribute(owner, name)))


@contextlib.contextmanager
def all_of(overrides: Iterable[contextlib.AbstractContextManager[None]]) -> Iterator[None]:
    """Enters each in turn, and leaves them all when the block ends."""
    with contextlib.ExitStack() as stack:
        for override in overrides:
            stack.enter_context(override)
        yield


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


def starting_loops(
    model: keras.Model, run: Callable[[int | None], None]
) -> contextlib.AbstractContextManager[None]:
    """Has `fit` and `evaluate` call `run` with their number of batches, or None if unknown.

    They then build the model from the data set's `element_spec`. Under a strategy they would read
    a batch for that, which a generator does not give again.
    """
    keras_build = type(model)._maybe_symbolic_build

    def build(iterator: Any = None, data_batch: Any = None) -> None:
        if iterator is not None:
            run(iterator.num_batches)
            if isinstance(iterator._distributed_dataset, tf.data.Dataset):
                iterator, data_batch = None, iterator._distributed_dataset.element_spec
        keras_build(model, iterator, data_batch)

    return overriding(model, "_maybe_symbolic_build", build)


def _loss_entries(model: keras.Model) -> list[Any]:
    compiled = getattr(model, "_compile_loss", None)
    return compiled._flat_losses if compiled is not None and compiled.built else []


def compiled_losses(model: keras.Model) -> list[keras.Loss]:
    """Each loss that was given to `compile`, once Keras has built them."""
    return [entry.loss for entry in _loss_entries(model)]


def wrapping_losses(
    model: keras.Model, wrapper: Callable[..., Any]
) -> contextlib.AbstractContextManager[None]:
    """Runs each compiled loss as `wrapper(position, loss, y_true, y_pred, sample_weight)`."""
    entries = [
        entry._replace(loss=functools.partial(wrapper, position, entry.loss))
        for position, entry in enumerate(_loss_entries(model))
    ]
    if not entries:
        return contextlib.nullcontext()
    return overriding(model._compile_loss, "_flat_losses", entries)


def reduced_and_unreduced(loss: keras.Loss, *arguments: Any) -> tuple[tf.Tensor, Any]:
    """`loss(*arguments)`, and what its `call` returned on the way, or None if it was not called."""
    unreduced = []

    def call(*arguments: Any) -> Any:
        unreduced.append(loss.call(*arguments))
        return unreduced[0]

    # A copy, because the replicas share the loss. `copy.copy` would go through the loss's config,
    # which fails for a function that is not registered.
    recording = object.__new__(type(loss))
    vars(recording).update(vars(loss), call=call)
    value = recording(*arguments)
    return value, unreduced[0] if unreduced else None


def wrapping_added_losses(
    model: keras.Model, wrapper: Callable[..., Any]
) -> contextlib.AbstractContextManager[None]:
    """Passes each of `model.losses` to `wrapper(aggregate, loss)`, in Keras's `compute_loss`.

    `aggregate(loss)` is Keras's term for it: its sum, divided by the number of replicas.
    """
    return wrapping_method(model, "_aggregate_additional_loss", wrapper)


@contextlib.contextmanager
def keeping_added_losses(model: keras.Model) -> Iterator[None]:
    """After the block, the layers again hold what `add_loss` had given them before it."""
    before = [(layer._losses, list(layer._losses)) for layer in layers_in(model)]
    yield
    for losses, kept in before:
        if losses or kept:
            losses[:] = kept


def compiled_metrics(model: keras.Model) -> list[keras.Metric]:
    """Each metric that was given to `compile`, once Keras has built them."""
    compiled = getattr(model, "_compile_metrics", None)
    return [] if compiled is None else compiled.metrics


def all_metrics(model: keras.Model) -> list[keras.Metric]:
    """`model.metrics`, which has the compiled ones as one, and then each of those."""
    return [*model.metrics, *compiled_metrics(model)]


def wrapping_last_logs(
    model: keras.Model, wrapper: Callable[..., Any]
) -> contextlib.AbstractContextManager[None]:
    """Gets an epoch's logs from `wrapper(method, logs)`, given those of its last step.

    Keras's method reads the metrics anew only if the step has logged exactly their names.
    """
    return wrapping_method(model, "_get_metrics_result_or_logs", wrapper)


def wrapping_metrics(
    model: keras.Model, wrapper: Callable[..., Any]
) -> contextlib.AbstractContextManager[None]:
    """Updates the compiled metrics through `wrapper(update, y_true, y_pred, sample_weight)`."""
    if (compiled := getattr(model, "_compile_metrics", None)) is None:
        return contextlib.nullcontext()

    def by_position(update: Any, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        return wrapper(update, y_true, y_pred, sample_weight)

    return wrapping_method(compiled, "update_state", by_position)


def is_in_keras_step(layer: keras.Layer) -> bool:
    """Within the layer's `call`: whether `fit` or `evaluate` runs it, and not a user's loop."""
    graph = tf.compat.v1.get_default_graph()
    while graph.building_function and graph.name != "one_step_on_data":
        graph = graph.outer_graph
    if graph.building_function:
        return True
    # Without a graph, the only sign is that the outermost model has been through those loops.
    model = layer._get_call_context().entry_layer
    is_eager = getattr(model, "run_eagerly", False)
    return is_eager and bool(model.train_function or model.test_function)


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


def optimizers_of(owner: Any) -> list[keras.Optimizer]:
    """The optimizers among the attributes of a model or an optimizer. A GAN has several."""
    members = (x if isinstance(x, list | tuple) else [x] for x in vars(owner).values())
    found = [x for xs in members for x in xs if isinstance(x, keras.Optimizer)]
    if isinstance(vars(owner).get("layer"), keras.Model):  # A wrapper, such as a clustered model.
        found += optimizers_of(owner.layer)
    return list({id(optimizer): optimizer for optimizer in found}.values())


def mask_of(tensor: Any) -> Any:
    """The mask that a layer attached to its output, or None."""
    return getattr(tensor, "_keras_mask", None)


def set_mask(tensor: Any, mask: Any) -> None:
    tensor._keras_mask = mask


def is_own_step(graph: Any) -> bool:
    """Whether this is the graph of a function that `fit`, `evaluate` or `predict` has made."""
    return graph.name.startswith(("one_step_on_data", "multi_step_on_"))
