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
from weightbook._compat import keras_optimizers, keras_training, tf_distribute
from weightbook._compat.keras_training import overriding, wrapping_method
from weightbook.distribute._cluster import chief, join, steps, watchdog
from weightbook.distribute._cluster.external_state import StandIn
from weightbook.distribute._cluster.steps import Combination
from weightbook.distribute._cluster.variables import strategy_of
from weightbook.distribute._cluster.world import (
    World,
    entered,
    known_world,
    world_of,
    world_of_variables,
)
from weightbook.distribute._collectives.transfer import broadcast_variables
from weightbook.distribute._training import callbacks, logs, losses, shares
from weightbook.distribute._training.coupling import Plan, make_plan
from weightbook.distribute._training.guards import Guard, check_lengths, padding_to_longest
from weightbook.distribute._training.optimizers import optimizers_of
from weightbook.distribute._training.shares import Share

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

        run_loop            the whole call, during which Keras sees a `_StrategyProxy`
          run_step          one global batch, which is split into a share for each replica
            run_on_replica  the model's own `train_step` on one share
              losses, sum_and_apply      what that step calls

    Keras has no hooks for this, so attributes of the model are overridden. The first three
    methods list every override, with its reason. No class is changed.
    """

    def __init__(self, model: keras.Model) -> None:
        self.model, self.guard = model, Guard(model)
        # How the replicas share each step, by the name of the model's method.
        self.plans: dict[str, Plan] = {}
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
            # Keras would use up a batch to build the model, which it does not do on one device.
            keras_training.building_from_spec(model),
            # Nothing else tells how many batches a loop is going to read.
            keras_training.before_each_loop(model, functools.partial(check_lengths, proxy.world)),
            # Reading a metric sums it over the workers, and would wait for a stalled one for ever.
            overriding(model, "get_metrics_result", read_metrics),
            # An epoch of a custom step could end with a mean of the replicas' own results.
            keras_training.wrapping_last_logs(model, self.last_logs),
        ):
            yield

    @contextlib.contextmanager
    def step_overrides(self, plan: Plan) -> Iterator[None]:
        """The overrides for as long as a training or test step runs, or is traced."""
        model, optimizers = self.model, optimizers_of(self.model)
        with contextlib.ExitStack() as stack:
            enter, partial = stack.enter_context, functools.partial
            # Keras counts each replica's loss equally, however many examples it has.
            enter(wrapping_method(model, "compute_loss", partial(losses.total, plan)))
            # Keras divides a masked or weighted loss by one replica's total, not by that of all.
            enter(keras_training.wrapping_losses(model, partial(losses.compiled, plan)))
            # Keras takes whatever `add_loss` was given for a mean.
            enter(keras_training.wrapping_added_losses(model, partial(losses.added, plan)))
            # A metric that compares examples must see them all.
            if plan.of("metrics") is Combination.NONE:
                enter(keras_training.wrapping_metrics(model, _update_with_all_examples))
            # Keras weighs an output's logged loss by the batch size only if a graph knows that.
            for metric in keras_training.output_loss_metrics(model):
                enter(wrapping_method(metric, "update_state", _log_output_loss))
            # Keras clips each replica's gradient, and checks it for overflow, before summing.
            for optimizer in optimizers:
                enter(wrapping_method(optimizer, "apply", partial(sum_and_apply, optimizer)))
            while optimizers:
                optimizer = optimizers.pop()
                # Neither these optimizers nor those inside them may then sum a second time.
                enter(keras_optimizers.without_reduction(optimizer))
                # Accumulating gradients takes a branch, in which the replicas cannot meet.
                enter(keras_optimizers.wrapping_accumulation(optimizer, _on_own_copies))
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
            data = call.arguments.get("x"), call.arguments.get("validation_data")
            if world.workers > 1 and any(isinstance(x, _MADE_IN_PYTHON) for x in data):
                join.share_random_states()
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
        self.guard.sources = [call.arguments.get(name) for name in ("x", "validation_data")]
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
        step = attribute.replace("function", "step")

        def run_from_python(batches: Any) -> Any:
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

        if function is not before:
            self.plans.pop(step, None)
            setattr(self.model, attribute, run_from_python)
        return result

    def before_step(self, world: World, step: str, batch: Any) -> None:
        if self.last_step == "train_step" and step != "train_step":
            # Each replica has its own statistics, and a saved model has the first one's.
            layers = keras_training.layers_in(self.model)
            norms = [x for x in layers if isinstance(x, keras.layers.BatchNormalization)]
            if statistics := [v for x in norms if x.trainable for v in x.non_trainable_weights]:
                with entered(world):
                    broadcast_variables(statistics, 0)
        self.last_step = step
        if step not in self.plans:
            self.plans[step] = make_plan(self.model, step, world, batch)

    def last_logs(self, method: Method, last: Any) -> Any:
        if (result := method(last)) is not last or not last or self.last_step not in self.plans:
            return result
        with watchdog.time_limit(self.world()):
            return logs.with_exact_metrics(self.model, self.plans[self.last_step], last)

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

    def run_step(self, world: World, name: str, step: Method, batch: Any) -> Any:
        """Runs one of the model's steps on all replicas, and returns its result for the batch."""
        step, plan = shares.as_python(step), self.plans.get(name, Plan())
        # A collective, as in a synchronized BatchNormalization, would pass a filler example on.
        layers = keras_training.layers_in(self.model) if name != "predict_step" else []
        communicates = plan.communicates or any(getattr(x, "synchronized", False) for x in layers)
        options = {"use_filler": not communicates, "whole": plan.whole_batches}
        if name == "predict_step":
            return shares.run_and_join(world, step, batch, **options)
        self.check_compiled_in_scope()  # Again, now that Keras has built the metrics.
        with self.step_overrides(plan):
            on_replica = functools.partial(self.run_on_replica, world, step, plan)
            return shares.run_on_shares(world, on_replica, batch, **options)[0]

    # One replica's share.

    def run_on_replica(self, world: World, step: Method, plan: Plan, share: Share) -> Any:
        """Calls `step` on a share, and leaves the share's part of the batch in the metrics."""
        variables, state = self.model.metrics_variables, steps.current()
        before = [tf.identity(variable.value) for variable in variables]
        state.weight = state.factor(plan.of("gradients"))
        # The replicas share the layers, and take turns wherever they meet. Each would otherwise go
        # on with the terms that another has given to `add_loss`.
        with wrapping_method(tf.distribute.get_replica_context(), "merge_call", self.take_turns):
            result = step(share.data)
        sees_all = plan.of("metrics") is Combination.NONE
        metrics = keras_training.compiled_metrics(self.model) if sees_all else []
        of_all_examples = {id(variable) for metric in metrics for variable in metric.variables}
        for i, (variable, old) in enumerate(zip(variables, before, strict=True)):
            new = variable.value
            if (combination := plan.of("state", i)) is not Combination.SUM:
                new = old + steps.scaled(new - old, state.factor(combination))
            counts = world.rank == 0 if id(variable) in of_all_examples else share.count > 0
            variable.assign(tf.where(counts, new, old))
        return logs.average(result, plan)

    def take_turns(self, merge_call: Method, /, *args: Any, **kwargs: Any) -> Any:
        with keras_training.keeping_added_losses(self.model):
            return merge_call(*args, **kwargs)


def sum_and_apply(
    optimizer: keras.Optimizer, apply: Method, grads: Any, trainable_variables: Any = None
) -> Any:
    """Calls the optimizer's own `apply` with the gradients of the global batch."""
    step, grads = steps.current(), list(grads)
    if not step.gradients_are_weighted:  # A custom step need not call `compute_loss`.
        grads = [steps.scaled(gradient, step.weight) for gradient in grads]
    variables = list(trainable_variables or keras_optimizers.built_with(optimizer))
    stand_ins = {i for i, variable in enumerate(variables) if isinstance(variable, StandIn)}
    summed = [i for i, g in enumerate(grads) if g is not None and i not in stand_ins]
    if summed:
        sums = tf.distribute.get_replica_context().all_reduce("sum", [grads[i] for i in summed])
        for i, total in zip(summed, sums, strict=True):
            grads[i] = total
    return apply(grads, variables or None)


def _on_own_copies(update: Method, *arguments: Any) -> None:
    with tf_distribute.updating_own_copy(tf.distribute.get_strategy()):
        update(*arguments)


def _update_with_all_examples(update_state: Method, *arguments: Any) -> None:
    arguments = shares.of_all_replicas(arguments)
    with steps.counting_replicas(tf.distribute.get_strategy(), lambda: 1):
        update_state(*arguments)


def _log_output_loss(update_state: Method, loss: tf.Tensor, sample_weight: Any) -> None:
    update_state(loss, tf.cast(steps.current().count, tf.float32))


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


def _bind(name: str, method: Method, args: Any, kwargs: Any) -> inspect.BoundArguments:
    """Names the arguments of a call. A subclass that takes `*args` is assumed to take Keras's."""
    signature = inspect.signature(method)
    if any(p.kind is p.VAR_POSITIONAL for p in signature.parameters.values()):
        signature = inspect.signature(functools.partial(getattr(keras.Model, name), None))
    try:
        return signature.bind(*args, **kwargs)
    except TypeError:
        return inspect.signature(method).bind(*args, **kwargs)
