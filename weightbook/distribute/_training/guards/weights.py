"""Compares the workers' weights, which stay alike only if they start alike."""

import warnings
import zlib

import keras
import ml_dtypes
import numpy as np
import tensorflow as tf

from weightbook import _assets
from weightbook._compat import keras_training
from weightbook.distribute._cluster.external_state import StandIn
from weightbook.distribute._cluster.world import World
from weightbook.distribute._collectives import transfer
from weightbook.distribute._collectives.rows import of_each_worker

# Copies may differ by this part of their largest value. Another type of CPU rounds an update
# differently, and a GPU adds up sparse gradients in any order.
_ROUNDING = 2**-15


def take_chiefs_weights(model: keras.Model, world: World, has_trained: bool) -> None:
    """Gives every worker the chief's weights and optimizer state, with a warning if any differ."""
    trained, others = _variables_of(model)
    state = [v for optimizer in keras_training.optimizers_of(model) for v in optimizer.variables]
    # The slots are most of the bytes. They differ only if a weight or the step count does too.
    counters, slots = ([v for v in state if bool(v.ndim) == is_slot] for is_slot in (False, True))
    differing = _differing([*trained, *others, *counters], world)
    # Training leaves each worker with its own statistics of BatchNorm, for example.
    if has_trained and set(map(id, differing)) <= set(map(id, others)):
        return
    if serious := [variable for variable in differing if not _is_rounding(variable, world)]:
        warnings.warn(
            f"The workers had different weights ({_names(serious)}), so all have taken the "
            "chief's. To avoid this, load or set the same weights on every worker.",
            stacklevel=1,
        )
    if differing:
        transfer.broadcast_variables([*differing, *_differing(slots, world)], 0)
        _assets.refresh(model)


def check_alike(model: keras.Model, world: World) -> None:
    """Raises on every worker if their weights have drifted apart by more than rounding."""
    differing = _differing(_variables_of(model)[0], world)
    if serious := [variable for variable in differing if not _is_rounding(variable, world)]:
        raise ValueError(
            f"The workers' weights have drifted apart ({_names(serious)}), so they no longer train "
            "the same model. Whatever changes the weights or the learning rate, such as a "
            "callback, must do the same on every worker."
        )
    if differing:  # So that rounding does not add up.
        transfer.broadcast_variables(differing, 0)


def _variables_of(model: keras.Model) -> tuple[list[keras.Variable], list[keras.Variable]]:
    """The weights that every step leaves alike, and those that each replica may write itself."""
    layers = keras_training.layers_in(model)
    frozen = {id(v) for layer in layers if not layer.trainable for v in layer.weights}
    alike: list[keras.Variable] = []
    others: list[keras.Variable] = []
    for variable in model.weights:
        is_local = variable.value.synchronization is tf.VariableSynchronization.ON_READ
        is_a_sum = is_local and variable.value.aggregation.name != "ONLY_FIRST_REPLICA"
        if isinstance(variable, StandIn) or is_a_sum:  # Each worker has only a part of these.
            continue
        if variable.dtype == "string" or "complex" in variable.dtype:  # No collective takes them.
            continue
        is_alike = not is_local and (variable.trainable or id(variable) in frozen)
        (alike if is_alike else others).append(variable)
    return alike, others


def _differing(variables: list[keras.Variable], world: World) -> list[keras.Variable]:
    hashes = [zlib.crc32(_own_values(v).reshape(-1).view(np.uint8).data) for v in variables]
    rows = of_each_worker(world, hashes)
    return [variables[i] for i in np.flatnonzero((rows != rows[0]).any(0))]


def _is_rounding(variable: keras.Variable, world: World) -> bool:
    if not (dtype := tf.as_dtype(variable.dtype)).is_floating:
        return False
    own = _own_values(variable)
    chiefs = transfer.broadcast(own, 0).numpy()
    own, chiefs = (x.astype(np.promote_types(np.float32, f"f{dtype.size}")) for x in (own, chiefs))
    tolerance = max(_ROUNDING, 2 * float(ml_dtypes.finfo(dtype.as_numpy_dtype).eps))
    largest = np.abs(chiefs[np.isfinite(chiefs)]).max(initial=0)
    is_close = np.allclose(own, chiefs, rtol=0, atol=tolerance * largest, equal_nan=True)
    return bool(of_each_worker(world, int(is_close)).all())


def _own_values(variable: keras.Variable) -> np.ndarray:
    held = variable.value
    copy = held.values[0] if isinstance(held, tf.distribute.DistributedValues) else held
    return np.asarray(copy.value())  # On a CPU, this shares the variable's memory.


def _names(variables: list[keras.Variable]) -> str:
    more = f" and {len(variables) - 1} more" if len(variables) > 1 else ""
    return variables[0].path + more
