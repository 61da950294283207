"""When to prune, and how much."""

import abc
import inspect
import numbers
from typing import Any

import keras
import tensorflow as tf

from weightbook._base import arguments


class PruningSchedule(abc.ABC):
    """The base of a schedule. To be saved, a subclass must be registered with Keras.

    >>> class Stairs(wb.pruning.PruningSchedule):
    ...     def __call__(self, step):
    ...         return step % 2 == 0, tf.minimum(0.125 * tf.cast(step, "float32"), 0.75)
    ...     def get_config(self):
    ...         return {}
    >>> pruned = wb.pruning.prune_low_magnitude(model, Stairs())
    >>> pruned.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    >>> history = pruned.fit(x, y, batch_size=16, steps_per_epoch=2, verbose=0)
    >>> wb.pruning.sparsity(pruned)["hidden/kernel"]
    0.25
    """

    @abc.abstractmethod
    def __call__(self, step: Any) -> tuple[Any, Any]:
        """Returns whether to prune before the optimizer's nth step, and to what share of zeros.

        `step` is an int64 tensor. Before the first step, both 0 and 1 are asked for.
        """

    @abc.abstractmethod
    def get_config(self) -> dict[str, Any]:
        """Returns the constructor's arguments, as they are or under the key `"config"`."""

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "PruningSchedule":
        """Takes the constructor's arguments."""
        return cls(**config)


class _Periodic(PruningSchedule):
    """Prunes at regular steps from a first one on, and at the last one if there is one."""

    def __init__(self, begin_step: int, end_step: int, frequency: int, may_go_on: bool) -> None:
        self.begin_step = _steps("begin_step", begin_step, 0)
        self.frequency = _steps("frequency", frequency, 1)
        goes_on = may_go_on and end_step == -1
        self.end_step = -1 if goes_on else _steps("end_step", end_step, self.begin_step)

    def _is_due(self, step: Any) -> tf.Tensor:
        step = tf.cast(step, tf.int64)
        is_turn = (step >= self.begin_step) & ((step - self.begin_step) % self.frequency == 0)
        if self.end_step < 0:
            return is_turn
        return (is_turn & (step < self.end_step)) | (step == self.end_step)

    def get_config(self) -> dict[str, Any]:
        """Returns the class's name, and the constructor's arguments under `"config"`."""
        names = inspect.signature(type(self)).parameters
        return {"class_name": type(self).__name__, "config": {n: getattr(self, n) for n in names}}


@keras.saving.register_keras_serializable("weightbook")
class ConstantSparsity(_Periodic):
    """Prunes to one sparsity, at `begin_step`.

    >>> is_due, sparsity = wb.pruning.ConstantSparsity(0.5, begin_step=100)(100)
    >>> bool(is_due), float(sparsity)
    (True, 0.5)

    Args:
        target_sparsity: The share of each weight's values that is to be zero.
        begin_step: The first step that prunes.
        end_step: The last, or -1 for none.
        frequency: The steps from one pruning to the next.
    """

    def __init__(
        self, target_sparsity: float, begin_step: int, end_step: int = -1, frequency: int = 100
    ) -> None:
        super().__init__(begin_step, end_step, frequency, may_go_on=True)
        self.target_sparsity = arguments.share("target_sparsity", target_sparsity)

    def __call__(self, step: Any) -> tuple[Any, Any]:
        return self._is_due(step), tf.constant(self.target_sparsity)


@keras.saving.register_keras_serializable("weightbook")
class PolynomialDecay(_Periodic):
    """Prunes quickly at first, and ever more slowly as it nears the final sparsity.

    >>> schedule = wb.pruning.PolynomialDecay(0.0, 0.8, begin_step=0, end_step=1000)
    >>> [round(float(schedule(step)[1]), 2) for step in (0, 100, 500, 1000)]
    [0.0, 0.22, 0.7, 0.8]

    Args:
        initial_sparsity: The share of zeros at `begin_step`.
        final_sparsity: That at `end_step`, which cannot be lower.
        begin_step: The first step that prunes.
        end_step: The last.
        power: The sparsity that is yet to come falls with this power of the steps that are left.
        frequency: The steps from one pruning to the next.
    """

    def __init__(
        self,
        initial_sparsity: float,
        final_sparsity: float,
        begin_step: int,
        end_step: int,
        power: float = 3,
        frequency: int = 100,
    ) -> None:
        super().__init__(begin_step, end_step, frequency, may_go_on=False)
        self.initial_sparsity = arguments.share("initial_sparsity", initial_sparsity)
        self.final_sparsity = arguments.share("final_sparsity", final_sparsity)
        if self.final_sparsity < self.initial_sparsity:
            raise ValueError(
                "A pruned value stays zero, so final_sparsity must be at least the initial one, "
                f"{initial_sparsity}; got {final_sparsity}."
            )
        self.power = arguments.positive("power", power)

    def __call__(self, step: Any) -> tuple[Any, Any]:
        steps_left = tf.cast(self.end_step - step, tf.float32)
        left = tf.clip_by_value(steps_left / max(self.end_step - self.begin_step, 1), 0, 1)
        to_come = (self.final_sparsity - self.initial_sparsity) * left**self.power
        return self._is_due(step), self.final_sparsity - to_come


def to_config(schedule: PruningSchedule) -> dict[str, Any]:
    config = schedule.get_config()
    name = keras.saving.get_registered_name(type(schedule))
    return {"name": name, "arguments": config.get("config", config)}


def from_config(config: dict[str, Any]) -> PruningSchedule:
    cls = keras.saving.get_registered_object(config["name"])
    if not (isinstance(cls, type) and issubclass(cls, PruningSchedule)):
        raise ValueError(
            f"The pruning schedule {config['name']} is unknown. Register it with Keras, or give "
            "it in custom_objects."
        )
    return cls.from_config(config["arguments"])


def _steps(name: str, value: Any, least: int) -> int:
    """Scripts often compute a count of steps as a float, with `np.ceil`."""
    is_whole = isinstance(value, numbers.Real) and float(value).is_integer()
    return arguments.integer(name, int(value) if is_whole else value, least)
