"""`fit`, `evaluate` and `predict` on many replicas, with the results of one device.

Keras's own loops still run, so callbacks, data adapters and custom steps work as usual. They read
whole global batches, as on one device, and `DistributedTrainer` spreads each step over replicas.
"""

import contextlib
import dataclasses
import functools
import inspect
import itertools
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import keras
import tensorflow as tf

from weightbook._base import files
from weightbook._compat import keras_training
from weightbook._compat.keras_training import overriding
from weightbook.distribute._cluster import chief, join, watchdog
from weightbook.distribute._cluster.world import (
    World,
    entered,
    known_world,
    world_of,
    world_of_variables,
)
from weightbook.distribute._collectives.transfer import broadcast_variables
from weightbook.distribute._training import callbacks, logs, shared_step
from weightbook.distribute._training.coupling.sharing import Sharing, decide_sharing
from weightbook.distribute._training.guards.guard import Guard
from weightbook.distribute._training.guards.lengths import check_lengths, padding_to_longest

Model = TypeVar("Model", bound=keras.Model)
Method = Callable[..., Any]
_FUNCTION_MAKERS = "make_train_function", "make_test_function", "make_predict_function"
_MADE_IN_PYTHON = keras.utils.PyDataset, Iterator


def prepare(model: Model) -> Model:
    """Makes `fit`, `evaluate` and `predict` work across workers, with the results of one device.

    >>> with tf.distribute.get_strategy().scope():  # On workers, the strategy from `init()`.
    ...     model = wb.distribute.prepare(keras.models.clone_model(model))
    ...     model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    >>> losses = model.fit(x, y, batch_size=16, epochs=3, verbose=0).history["loss"]
    >>> losses[-1] < losses[0]
    True

    A clustered model needs no such call. On one replica, this changes nothing.

    Args:
        model: Any Keras model that was created in the strategy's scope. No other model is changed.

    Returns:
        The same model.
    """
    if not isinstance(model, keras.Model):
        raise ValueError(f"model must be a keras.Model; got {type(model).__name__}.")
    if known_world().workers > 1 and DistributedTrainer(model).world().workers == 1:
        raise ValueError(
            f"{model.name} was created outside the strategy's scope, so each worker would "
            "train its own. Create and compile it in `with strategy.scope():`."
        )
    prepare_if_distributed(model)
    return model


def prepare_if_distributed(model: keras.Model) -> None:
    """`prepare` for a model that may or may not have several replicas. It raises no error."""
    trainer = DistributedTrainer(model)
    if trainer.world().size > 1 and not trainer.is_installed():
        trainer.install()


class DistributedTrainer:
    """Runs one model's Keras loops on all of its replicas.

    The methods follow a call of `fit` from the outside in:

        run_loop           the whole call, during which Keras sees a `_StrategyProxy`
          run_from_python  one call of the function that Keras has made of the model's step
            run_step       one global batch, which `shared_step` splits among the replicas

    Keras has no hooks for this, so attributes of the model are overridden. `install`,
    `loop_overrides` and `shared_step` list every override, with its reason. No class is changed.
    """

    def __init__(self, model: keras.Model) -> None:
        self.model, self.guard = model, Guard(model)
        # How the replicas share each step, by the name of the model's method.
        self.sharings: dict[str, Sharing] = {}
        self.last_step = ""

    def install(self) -> None:
        """The overrides that stay. Each calls the model's own method, which may be a subclass's."""
        wrappers: dict[str, Method] = {
            # These are the ways into Keras's loops, which need `loop_overrides`.
            **dict.fromkeys(("fit", "evaluate", "predict"), self.run_loop),
            **dict.fromkeys(("train_on_batch", "test_on_batch", "predict_on_batch"), self.run_loop),
            # A step needs the timeout and the guard, and collectives fail in Keras's graph loop.
            **dict.fromkeys(_FUNCTION_MAKERS, self.make_function),
            # Every worker would write to the same file, also from ModelCheckpoint.
            **dict.fromkeys(("save", "save_weights"), self.save),
        }
        model = self.model
        for name, wrapper in wrappers.items():
            vars(model)[name] = functools.partial(wrapper, name, getattr(model, name))
        model.train_function = model.test_function = model.predict_function = None

    @contextlib.contextmanager
    def loop_overrides(self, proxy: "_StrategyProxy") -> Iterator[None]:
        """The overrides for as long as one of Keras's loops runs."""
        model = self.model
        read_metrics = watchdog.time_limit(proxy.world)(model.get_metrics_result)
        with (
            # Keras's handling of batches and logs fails under MultiWorkerMirroredStrategy.
            keras_training.overriding_strategy(model, proxy),
            # Nothing else tells how many batches a loop is going to read. And Keras would use up
            # a batch to build the model, which it does not do on one device.
            keras_training.starting_loops(model, functools.partial(check_lengths, proxy.world)),
            # Reading a metric sums it over the workers, and would wait for a stalled one for ever.
            overriding(model, "get_metrics_result", read_metrics),
            # An epoch of a custom step could end with a mean of the replicas' own results.
            keras_training.wrapping_last_logs(model, self.last_logs),
        ):
            yield

    def is_installed(self) -> bool:
        wrapper = getattr(vars(self.model).get("fit"), "func", None)
        return isinstance(getattr(wrapper, "__self__", None), DistributedTrainer)

    def world(self) -> World:
        """The model's replicas.

        This is not stored, because a copy of the model gets a copy of this object, and may have
        been made under another strategy or none.
        """
        strategy = self.model.distribute_strategy
        if isinstance(strategy, _StrategyProxy):
            return strategy.world
        if weights := self.model.weights:
            return world_of_variables(weights)
        return world_of(strategy if strategy.num_replicas_in_sync > 1 else None)

    def run_loop(self, name: str, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        """Calls the model's own `fit`, `evaluate`, `predict` or `..._on_batch`."""
        world, predicting = self.world(), name.startswith("predict")
        if world.size == 1:
            return method(*args, **kwargs)
        if not predicting:
            shared_step.check_compiled_in_scope(self.model)

        call = _bind(name, method, args, kwargs)
        _adapt_to_worker(world, call)
        data = [call.arguments.get("x"), call.arguments.get("validation_data")]
        with (
            entered(world),
            watchdog.reporting_lost_workers(world),
            self.guarded(name, call, world, data),
            keras_training.all_of(padding_to_longest(world, call.arguments.values())),
            self.loop_overrides(_StrategyProxy(self, world, predicting)),
        ):
            if name == "fit":
                join.share_seed()
            if world.workers > 1 and any(isinstance(x, _MADE_IN_PYTHON) for x in data):
                join.share_random_states()
            result = method(*call.args, **call.kwargs)
            if name in ("train_on_batch", "test_on_batch"):
                return logs.from_metrics(self.model, result)
            return result

    def guarded(
        self, name: str, call: inspect.BoundArguments, world: World, data: list[Any]
    ) -> Any:
        """A context that makes a call one run of the guard, unless it is only a part of one."""
        if name.endswith("on_batch") or isinstance(self.model.distribute_strategy, _StrategyProxy):
            return contextlib.nullcontext()
        given = call.arguments.get("callbacks") or []
        if name == "fit" and "callbacks" in call.signature.parameters and isinstance(given, list):
            # It goes first. After training, a callback may change the weights of the chief alone.
            end = keras.callbacks.LambdaCallback(on_train_end=lambda _: self.guard.end_run(world))
            call.arguments["callbacks"] = [end, *given]
        return self.guard.one_run(world, data)

    def make_function(self, name: str, method: Method, /, force: bool = False) -> Any:
        """Calls the model's own `make_train_function` or its like, and wraps what that made."""
        attribute, world = name.removeprefix("make_"), self.world()
        step = attribute.replace("function", "step")
        before = getattr(self.model, attribute)
        result = method(force=True) if force else method()
        function = getattr(self.model, attribute)
        if function is not before:
            self.sharings.pop(step, None)
            setattr(self.model, attribute, lambda x: self.run_from_python(world, step, function, x))
        return result

    def run_from_python(self, world: World, step: str, function: Method, batches: Any) -> Any:
        """Calls Keras's `function`, which runs the model's method `step` on one or more batches."""
        is_list = isinstance(batches, list)  # That is what `predict` passes.
        # Keras loops in Python over an iterator that is not TensorFlow's. It does not expect
        # that one to be empty, so the first batch is read here.
        with watchdog.time_limit(world):
            first = batches[0] if is_list else next(batches)
        batches = batches if is_list else itertools.chain([first], batches)
        if world.workers > 1:
            self.guard.before_step(world, first, trains=step == "train_step")
            batches = map(self.guard.record, batches)
        if world.size > 1:
            self.before_step(world, step, first)
        with watchdog.time_limit(world):
            result = function(list(batches) if is_list else batches)
        if world.workers > 1:
            self.guard.after_step(world)
        return result

    def before_step(self, world: World, step: str, batch: Any) -> None:
        if self.last_step == "train_step" and step != "train_step":
            _take_first_statistics(self.model, world)
        self.last_step = step
        if step not in self.sharings:
            self.sharings[step] = decide_sharing(self.model, step, world, batch)

    def run_step(self, world: World, name: str, step: Method, batch: Any) -> Any:
        sharing = self.sharings.get(name, Sharing())
        return shared_step.run(self.model, world, name, step, sharing, batch)

    def last_logs(self, method: Method, last: Any) -> Any:
        """An epoch's logs. Keras gives those of the `last` step if it cannot read them anew."""
        result = method(last)
        if result is not last or not last or self.last_step not in self.sharings:
            return result
        with watchdog.time_limit(self.world()):
            return logs.with_exact_metrics(self.model, self.sharings[self.last_step], last)

    def save(self, name: str, method: Method, /, filepath: Any, *args: Any, **kwargs: Any) -> Any:
        """Calls the model's own `save` or `save_weights`, and keeps only the chief's file."""
        world = self.world()
        if world.workers == 1:
            return method(filepath, *args, **kwargs)
        options = _bind(name, method, (filepath, *args), kwargs).arguments
        is_one_file = options.get("zipped") is not False and options.get("max_shard_size") is None

        def write(path: str) -> None:
            if not is_one_file or not options.get("overwrite", True):
                return method(path, *args, **kwargs)
            # Keras chooses the format by the end of the name.
            with files.replacing(path, suffix=f"-{os.path.basename(path)}") as staged:
                method(staged, *args, **kwargs)

        return chief.write(world, files.as_path(filepath, "filepath"), write)


@dataclasses.dataclass(eq=False)
class _StrategyProxy:
    """What Keras's loops take for the strategy. All but three methods are the real strategy's."""

    trainer: DistributedTrainer
    world: World
    predicting: bool

    def __getattr__(self, name: str) -> Any:
        return getattr(self.world.strategy, name)

    def experimental_distribute_dataset(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        """Leaves the batches whole, so that `run` can split them and weigh the shares."""
        return dataset

    def run(self, step: Method, args: Any = (), *others: Any, **options: Any) -> Any:
        """Returns one result for the global batch, which leaves Keras nothing to reduce."""
        for name in "train_step", "test_step":
            if step == getattr(self.trainer.model, name):
                return self.trainer.run_step(self.world, name, step, args[0])
        if self.predicting:
            return self.trainer.run_step(self.world, "predict_step", step, args[0])
        return self.__getattr__("run")(step, args, *others, **options)  # A callback's own use.

    def reduce(self, op: Any, value: Any, axis: Any) -> Any:
        """Keras averages a distributed data set's first batches, only to learn their shapes."""
        return self.experimental_local_results(value)[0]


def _take_first_statistics(model: keras.Model, world: World) -> None:
    """Each replica has its own statistics of BatchNorm, and a saved model has the first one's."""
    layers = keras_training.layers_in(model)
    norms = [x for x in layers if isinstance(x, keras.layers.BatchNormalization)]
    if statistics := [v for x in norms if x.trainable for v in x.non_trainable_weights]:
        with entered(world):
            broadcast_variables(statistics, 0)


def _adapt_to_worker(world: World, call: inspect.BoundArguments) -> None:
    """Changes a call's arguments, so that the workers do not all write files and show progress."""
    if world.workers > 1 and isinstance(call.arguments.get("callbacks"), list | tuple):
        call.arguments["callbacks"] = callbacks.for_worker(world, call.arguments["callbacks"])
    takes_verbose = "verbose" in call.signature.parameters
    if world.worker and takes_verbose and call.arguments.get("verbose", "auto") == "auto":
        call.arguments["verbose"] = 0  # By default only the chief shows progress.


def _bind(name: str, method: Method, args: Any, kwargs: Any) -> inspect.BoundArguments:
    """Names the arguments of a call. A subclass that takes `*args` is assumed to take Keras's."""
    signature = inspect.signature(method)
    if any(p.kind is p.VAR_POSITIONAL for p in signature.parameters.values()):
        signature = inspect.signature(functools.partial(getattr(keras.Model, name), None))
    try:
        return signature.bind(*args, **kwargs)
    except TypeError:
        return inspect.signature(method).bind(*args, **kwargs)
