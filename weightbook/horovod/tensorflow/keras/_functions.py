"""`load_model`, and the collectives whose arguments differ in Horovod's module for Keras."""

from collections.abc import Iterable
from typing import Any

import keras
import tensorflow as tf

from weightbook.distribute import Average, Compression
from weightbook.distribute._collectives.reduction import ReduceOp
from weightbook.horovod import _collectives, _ranks
from weightbook.horovod._optimizer import DistributedOptimizer


def load_model(
    filepath: Any,
    custom_optimizers: Iterable[type] | None = None,
    custom_objects: dict[str, Any] | None = None,
    compression: Any = Compression.none,
    legacy_opts: bool = False,
) -> keras.Model:
    """Loads a model, and makes its optimizer a `DistributedOptimizer`, with the saved state.

    >>> model.compile("adam", "mse")
    >>> model.save("model.keras")
    >>> hvd.keras.load_model("model.keras").optimizer.name
    'adam'

    Args:
        filepath: As for `keras.saving.load_model`.
        custom_optimizers: The classes of any optimizers that are not registered with Keras.
        custom_objects: As for `keras.saving.load_model`.
        compression: As for `DistributedOptimizer`.
        legacy_opts: Has no effect, since Keras 3 has no legacy optimizers.
    """
    optimizers = {cls.__name__: cls for cls in custom_optimizers or ()}
    model = keras.saving.load_model(filepath, optimizers | (custom_objects or {}))
    if getattr(model, "optimizer", None) is not None:
        DistributedOptimizer(model.optimizer, compression=compression)
    if _ranks.size() > 1:  # The file may be from one GPU, where Keras turns this on by itself.
        model.jit_compile = False
    return model


def allreduce(
    value: Any,
    name: str | None = None,
    average: bool | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: ReduceOp | None = None,
    compression: Any = Compression.none,
) -> tf.Tensor:
    """Combines the ranks' numbers or arrays, with the options of `horovod.tensorflow.allreduce`.

    >>> float(hvd.keras.allreduce(0.25, name="accuracy"))
    0.25
    """
    options = compression, op, prescale_factor, postscale_factor, name
    return _collectives.allreduce(value, average, "", "", *options)


def allgather(value: Any, name: str | None = None) -> tf.Tensor:
    """Joins the ranks' arrays along the first axis.

    >>> len(hvd.keras.allgather(y))
    64
    """
    return _collectives.allgather(value, name)


def broadcast(value: Any, root_rank: int, name: str | None = None) -> tf.Tensor:
    """The value of `root_rank`. Every rank passes one of that shape and type.

    >>> int(hvd.keras.broadcast(12, 0, name="last_epoch"))
    12
    """
    return _collectives.broadcast(value, root_rank, name)


def reducescatter(value: Any, name: str | None = None, op: ReduceOp = Average) -> tf.Tensor:
    """This rank's share of the rows of `allreduce`.

    >>> len(hvd.keras.reducescatter(x))  # 32 on two ranks.
    64
    """
    return _collectives.reducescatter(value, op=op, name=name)
