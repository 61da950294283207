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
from weightbook._compat import keras_optimizers, keras_training
from weightbook._compat.keras_training import overriding
from weightbook.distribute._cluster import chief, join, watchdog
from weightbook.distribute._cluster.external_state import StandIn
from weightbook.distribute._cluster.variables import strategy_of
from weightbook.distribute._cluster.world import (
    World,
    entered,
    known_world,
    world_of,
    world_of_variables,
)
from weightbook.distribute._training import callbacks, logs, losses, shares
from weightbook.distribute._training.guards import Guard, check_lengths, padding_to_longest
from weightbook.distribute._training.optimizers import optimizers_of
from weightbook.distribute._training.shares import ReplicaStep, Share

Model = TypeVar("Model", bound=keras.Model)
Method = Callable[..., Any]
_FUNCTION_MAKERS = "make_train_function", "make_test_function", "make_predict_function"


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

        run_loop            the whole call, during which Keras sees a `_StrategyProxy`
          run_step          one global batch, which is split into a share for each replica
            run_on_replica  the model's own `train_step` on one share
              scale_loss_gradient, sum_and_apply      what that step calls

    Keras has no hooks for this, so attributes of the model are overridden. The first three
    methods list every override, with its reason. No class is changed.
    """

    def __init__(self, model: keras.Model) -> None:
        self.model, self.guard = model, Guard(model)
        # While a step runs or is traced, the state of each replica, by its replica context.
        self.replica_steps: dict[tf.distribute.ReplicaContext, ReplicaStep] = {}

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
            # Keras would use up a batch to build the model, which it does not do on one device.
            keras_training.building_from_spec(model),
            # Nothing else tells how many batches a loop is going to read.
            keras_training.before_each_loop(model, functools.partial(check_lengths, proxy.world)),
            # Reading a metric sums it over the workers, and would wait for a stalled one for ever.
            overriding(model, "get_metrics_result", read_metrics),
        ):
            yield

    @contextlib.contextmanager
    def step_overrides(self) -> Iterator[None]:
        """The overrides for as long as a training or test step runs, or is traced."""
        model, optimizers = self.model, optimizers_of(self.model)
        with contextlib.ExitStack() as stack:

            def wrap(owner: Any, name: str, wrapper: Method) -> None:
                wrapped = functools.partial(wrapper, getattr(owner, name))
                stack.enter_context(overriding(owner, name, wrapped))

            # Keras counts each replica's loss equally, however many examples it has.
            wrap(model, "compute_loss", self.scale_loss_gradient)
            # Keras divides a masked or weighted loss by one replica's total, not by that of all.
            stack.enter_context(keras_training.wrapping_losses(model, self.over_global_batch))
            # Keras weighs an output's logged loss by the batch size only if a graph knows that.
            for metric in keras_training.output_loss_metrics(model):
                wrap(metric, "update_state", self.log_output_loss)
            # Keras clips each replica's gradient, and checks it for overflow, before summing.
            for optimizer in optimizers:
                wrap(optimizer, "apply", functools.partial(self.sum_and_apply, optimizer))
            # Neither these optimizers nor those inside them may then sum a second time.
            while optimizers:
                optimizer = optimizers.pop()
                stack.enter_context(keras_optimizers.without_reduction(optimizer))
                optimizers += optimizers_of(optimizer)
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

    # A whole call.

    def run_loop(self, name: str, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        """Calls the model's own `fit`, `evaluate`, `predict` or `..._on_batch`."""
        world, predicting = self.world(), name.startswith("predict")
        if world.size == 1:
            return method(*args, **kwargs)
        if not predicting:
            self.check_compiled_in_scope()

        call = _bind(name, method, args, kwargs)
        if world.workers > 1 and isinstance(call.arguments.get("callbacks"), list | tuple):
            call.arguments["callbacks"] = callbacks.for_worker(world, call.arguments["callbacks"])
        takes_verbose = "verbose" in call.signature.parameters
        if world.worker and takes_verbose and call.arguments.get("verbose", "auto") == "auto":
            call.arguments["verbose"] = 0  # By default only the chief shows progress.

        proxy = _StrategyProxy(self, world, predicting)
        with (
            entered(world),
            watchdog.reporting_lost_workers(world),
            self.guarded(name, call, world),
            padding_to_longest(world, call.arguments.values()),
            self.loop_overrides(proxy),
        ):
            if name == "fit":
                join.share_seed()
            result = method(*call.args, **call.kwargs)
            if name in ("train_on_batch", "test_on_batch"):
                return logs.from_metrics(self.model, result)
            return result

    @contextlib.contextmanager
    def guarded(self, name: str, call: inspect.BoundArguments, world: World) -> Iterator[None]:
        """Makes a call one run of the guard, unless it is only a part of one."""
        if name.endswith("on_batch") or isinstance(self.model.distribute_strategy, _StrategyProxy):
            yield
            return
        given = call.arguments.get("callbacks") or []
        if name == "fit" and "callbacks" in call.signature.parameters and isinstance(given, list):
            # It goes first. After training, a callback may change the weights of the chief alone.
            end = keras.callbacks.LambdaCallback(on_train_end=lambda _: self.guard.end_run(world))
            call.arguments["callbacks"] = [end, *given]
        self.guard.forget_run()
        try:
            yield
            self.guard.end_run(world)
        finally:
            self.guard.forget_run()

    def make_function(self, name: str, method: Method, /, force: bool = False) -> Any:
        """Calls the model's own `make_train_function` or its like, and wraps what that made."""
        attribute, world = name.removeprefix("make_"), self.world()
        before = getattr(self.model, attribute)
        result = method(force=True) if force else method()
        function = getattr(self.model, attribute)

        def run_from_python(batches: Any) -> Any:
            is_list = isinstance(batches, list)  # That is what `predict` passes.
            # Keras loops in Python over an iterator that is not TensorFlow's. It does not expect
            # that one to be empty, so the first batch is read here.
            with watchdog.time_limit(world):
                batches = batches if is_list else itertools.chain([next(batches)], batches)
            if world.workers == 1:
                return function(batches)
            self.guard.before_step(world, trains=attribute == "train_function")
            batches = map(self.guard.record, batches)
            with watchdog.time_limit(world):
                result = function(list(batches) if is_list else batches)
            self.guard.after_step(world)
            return result

        if function is not before:
            setattr(self.model, attribute, run_from_python)
        return result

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

    def check_compiled_in_scope(self) -> None:
        optimizer = getattr(self.model, "optimizer", None)
        optimizer_variables = optimizer.variables[:1] if optimizer else []
        for variable in [*self.model.metrics_variables, *optimizer_variables]:
            if strategy_of([variable]) is None:
                raise ValueError(
                    f"{variable.path} was created outside the strategy's scope, so the replicas "
                    "would not share it. Create the optimizer and the metrics, and call compile, "
                    "in `with strategy.scope():`."
                )

    # One global batch.

    def run_step(self, world: World, step: Method, batch: Any) -> Any:
        """Runs `train_step` or `test_step` on all replicas, and returns the logs of the batch."""
        self.check_compiled_in_scope()  # Again, now that Keras has built the metrics.
        if isinstance(step, tf.types.experimental.PolymorphicFunction):
            # Replicas cannot communicate from inside a tf.function of their own. So the step runs
            # as Python, converted by AutoGraph as its tf.function would have done.
            step = functools.partial(tf.autograph.to_graph(_call), step.python_function)
        # A synchronized BatchNormalization would count a filler example in its statistics.
        layers = keras_training.layers_in(self.model)
        use_filler = not any(getattr(layer, "synchronized", False) for layer in layers)

        def on_replica(share: Share) -> Any:
            return logs.average(self.run_on_replica(step, share), share)

        with self.step_overrides():
            return shares.run_on_shares(world, on_replica, batch, use_filler)[0]

    # One replica's share.

    def run_on_replica(self, step: Method, share: Share) -> Any:
        """Calls `step` on a share. A replica that has no example leaves its metrics unchanged."""
        variables = self.model.metrics_variables
        before = [tf.identity(variable.value) for variable in variables]
        replica = tf.distribute.get_replica_context()
        weight = share.fraction * replica.num_replicas_in_sync
        self.replica_steps[replica] = ReplicaStep(tf.cast(share.count, tf.float32), weight)
        try:
            result = step(share.data)
        finally:
            del self.replica_steps[replica]
        for variable, value in zip(variables, before, strict=True):
            variable.assign(tf.where(share.count > 0, variable.value, value))
        return result

    def replica_step(self) -> ReplicaStep:
        return self.replica_steps[tf.distribute.get_replica_context()]

    def scale_loss_gradient(self, compute_loss: Method, /, *args: Any, **kwargs: Any) -> Any:
        """The model's own loss, whose gradient is weighted by the size of the replica's share.

        Weighting in `sum_and_apply` would be too late for a synchronized BatchNormalization, which
        mixes the replicas' gradients during the backward pass.
        """
        loss, step = compute_loss(*args, **kwargs), self.replica_step()
        step.gradients_are_weighted = True
        return losses.with_gradient(loss, of=loss, factor=step.weight)

    def over_global_batch(self, loss: keras.Loss) -> losses.GlobalBatchLoss:
        return losses.GlobalBatchLoss(loss, self.replica_step)

    def log_output_loss(self, update_state: Method, loss: tf.Tensor, sample_weight: Any) -> None:
        update_state(loss, self.replica_step().examples)

    def sum_and_apply(
        self, optimizer: keras.Optimizer, apply: Method, grads: Any, trainable_variables: Any = None
    ) -> Any:
        """Calls the optimizer's own `apply` with the gradients of the global batch."""
        step, grads = self.replica_step(), list(grads)
        if not step.gradients_are_weighted:  # A custom step need not call `compute_loss`.
            grads = [None if g is None else _scaled(g, step.weight) for g in grads]
        variables = list(trainable_variables or keras_optimizers.built_with(optimizer))
        stand_ins = {i for i, variable in enumerate(variables) if isinstance(variable, StandIn)}
        summed = [i for i, g in enumerate(grads) if g is not None and i not in stand_ins]
        if summed:
            sums = tf.distribute.get_replica_context().all_reduce("sum", [grads[i] for i in summed])
            for i, total in zip(summed, sums, strict=True):
                grads[i] = total
        return apply(grads, variables or None)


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
        if step in (self.trainer.model.train_step, self.trainer.model.test_step):
            return self.trainer.run_step(self.world, step, args[0])
        if self.predicting:
            return shares.run_and_join(self.world, step, args[0])
        return self.__getattr__("run")(step, args, *others, **options)  # A callback's own use.

    def reduce(self, op: Any, value: Any, axis: Any) -> Any:
        """Keras averages a distributed data set's first batches, only to learn their shapes."""
        return self.experimental_local_results(value)[0]


def _bind(name: str, method: Method, args: Any, kwargs: Any) -> inspect.BoundArguments:
    """Names the arguments of a call. A subclass that takes `*args` is assumed to take Keras's."""
    signature = inspect.signature(method)
    if any(p.kind is p.VAR_POSITIONAL for p in signature.parameters.values()):
        signature = inspect.signature(functools.partial(getattr(keras.Model, name), None))
    try:
        return signature.bind(*args, **kwargs)
    except TypeError:
        return inspect.signature(method).bind(*args, **kwargs)


def _scaled(gradient: Any, factor: tf.Tensor) -> Any:
    if isinstance(gradient, tf.IndexedSlices):
        values = _scaled(gradient.values, factor)
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
    return gradient * tf.cast(factor, gradient.dtype)


def _call(function: Method, data: Any) -> Any:
    return function(data)
