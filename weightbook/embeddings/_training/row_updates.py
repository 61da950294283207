"""Applies an optimizer to some rows of a table.

Keras's own `update_step` needs a variable of fixed size for the weight and for each slot, so it
cannot be used. To support another optimizer, write its loop in `_loops.formulas` and list it here.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import ml_dtypes
import numpy as np
from keras import optimizers

from weightbook.embeddings import _loops
from weightbook.embeddings._table import threads
from weightbook.embeddings._table.store import Columns
from weightbook.embeddings._table.table import SLOT, Slot, Table
from weightbook.embeddings._training.rowwise_adagrad import RowwiseAdagrad


class _Formula(NamedTuple):
    """How one class of optimizer updates rows. The functions take such an optimizer.

    Attributes:
        loop: The name of its loop.
        settings: Gives the numbers that the loop takes after the learning rate.
        slots: Gives the initial value of each slot that it has, in the loop's order.
    """

    loop: str
    settings: Callable[[Any], list[float]]
    slots: Callable[[Any], dict[str, float]]


class RowUpdate:
    """The formula and the settings of one optimizer, which it does not hold on to.

    Attributes:
        name: That of the class whose formula it uses.
    """

    def __init__(self, optimizer: keras.Optimizer) -> None:
        """Raises ValueError if the optimizer cannot update single rows."""
        if optimizer.use_ema:
            raise ValueError(
                "use_ema would touch every row of a table in each step. Pass a table_optimizer "
                "without it."
            )
        # This accepts a subclass, such as AdamW, only if it has kept the formula.
        classes = [cls for cls in _FORMULAS if type(optimizer).update_step is cls.update_step]
        if not classes:
            raise ValueError(
                f"{type(optimizer).__name__} cannot update single rows of a table. Pass SGD, "
                "Adagrad, RowwiseAdagrad, RMSprop, Adam, AdamW or Ftrl as table_optimizer."
            )
        self.name, formula = classes[0].__name__, _FORMULAS[classes[0]]
        self._loop, self._slots = formula.loop, formula.slots(optimizer)
        self._settings = list(map(float, formula.settings(optimizer)))
        self._weight_decay = float(optimizer.weight_decay or 0)
        self._names = ["values", *(SLOT + name for name in self._slots)]

    def slots(self, width: int) -> dict[str, Slot]:
        width = 1 if self.name == RowwiseAdagrad.__name__ else width
        return {name: Slot(value, width) for name, value in self._slots.items()}

    def _numbers(self, learning_rate: float, step: int, dtype: np.dtype) -> np.ndarray:
        decay = self._weight_decay * learning_rate
        if self.name == "Adam":  # In the rows' own precision, as Keras has it.
            betas = 1 - np.array(self._settings[:2])
            share_1, share_2 = 1 - betas.astype(dtype) ** np.array(step, dtype)
            learning_rate *= math.sqrt(share_2) / share_1
        return np.array([decay, learning_rate, *self._settings], dtype)

    def apply(
        self, tables: list[Table], batches: list[Columns], learning_rate: float, step: int
    ) -> None:
        """Takes the optimizer's step of this number, which counts from 1.

        A table's batch has "keys", their "gradients", and the "places" of their rows.
        """
        settings = functools.cache(functools.partial(self._numbers, learning_rate, step))
        jobs, narrow = [], []
        for table, batch in zip(tables, batches, strict=True):
            grads, places = batch["gradients"], batch["places"]
            arrays = [table.rows[name] for name in self._names]
            if arrays[0].dtype != grads.dtype:  # The loop then works on wider copies.
                arrays = [array[places].astype(grads.dtype, copy=False) for array in arrays]
                places = np.arange(len(places))
                narrow.append((table, batch, arrays))
            jobs += threads.split((grads, places, settings(grads.dtype), *arrays))
        threads.run(getattr(_loops.formulas, self._loop), jobs)
        for table, batch, arrays in narrow:
            if table.rows["values"].itemsize == 2:
                arrays[0] = _rounded(table, arrays[0].astype(np.float32, copy=False), batch["keys"])
            for name, array in zip(self._names, arrays, strict=True):
                table.rows[name][batch["places"]] = array


def _rounded(table: Table, values: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Rounds to half floats up or down at random, in proportion, so that small steps add up.

    The noise is a hash of the key and the step, so it is the same on any number of workers.
    """
    limits = ml_dtypes.finfo(table.options.row_dtype)
    # TensorFlow takes anything below the smallest normal float32 for zero.
    least = max(float(limits.smallest_subnormal), float(np.finfo(np.float32).tiny))
    salt = _loops.index.hashes(np.array([table.step]), 0).view(np.int64)[0]
    hashes, factors = _loops.index.hashes(keys, salt), table.initial.factors
    _loops.rows.round_at_random(values, hashes, factors, float(limits.eps), least)
    return values


def _zeros(**is_needed: Any) -> dict[str, float]:
    return {name: 0.0 for name in is_needed if is_needed[name]}


def _accumulator(opt: Any) -> dict[str, float]:
    return {"accumulator": opt.initial_accumulator_value}


_FORMULAS: dict[Any, _Formula] = {
    optimizers.SGD: _Formula(
        "sgd", lambda opt: [opt.momentum, opt.nesterov], lambda opt: _zeros(momentum=opt.momentum)
    ),
    optimizers.Adagrad: _Formula("adagrad", lambda opt: [opt.epsilon], _accumulator),
    RowwiseAdagrad: _Formula("rowwise_adagrad", lambda opt: [opt.epsilon], _accumulator),
    optimizers.RMSprop: _Formula(
        "rmsprop",
        lambda opt: [opt.rho, 1 - opt.rho, opt.centered, opt.momentum, opt.epsilon],
        lambda opt: _zeros(velocity=True, momentum=opt.momentum > 0, average_gradient=opt.centered),
    ),
    optimizers.Adam: _Formula(
        "adam",
        lambda opt: [1 - opt.beta_1, 1 - opt.beta_2, opt.epsilon],
        lambda opt: _zeros(momentum=True, velocity=True, velocity_hat=opt.amsgrad),
    ),
    optimizers.Ftrl: _Formula(
        "ftrl",
        lambda opt: [
            *(-opt.learning_rate_power, opt.beta, opt.l1_regularization_strength),
            *(2 * opt.l2_regularization_strength, 2 * opt.l2_shrinkage_regularization_strength),
        ],
        lambda opt: _accumulator(opt) | {"linear": 0.0},
    ),
}
