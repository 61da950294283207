"""Combines the ranks' gradients, for both the optimizer and the tape."""

import dataclasses
import numbers
from collections.abc import Iterable, Sequence
from typing import Any

import keras
import tensorflow as tf

from weightbook.distribute import Average
from weightbook.distribute._cluster.external_state import StandIn
from weightbook.distribute._collectives.reduction import ReduceOp, divided
from weightbook.horovod import _collectives, _ranks


@dataclasses.dataclass
class Exchange:
    """The arguments of `DistributedOptimizer` and `DistributedGradientTape` that both share."""

    device_dense: str
    device_sparse: str
    compression: Any
    sparse_as_dense: bool
    op: ReduceOp
    gradient_predivide_factor: float
    process_set: Any
    scale_local_gradients: bool

    def __post_init__(self) -> None:
        _ranks.check_process_set(self.process_set)
        factor = self.gradient_predivide_factor
        if not isinstance(factor, numbers.Real) or not 0 < factor < float("inf"):
            raise ValueError(f"gradient_predivide_factor must be a number above 0; got {factor!r}.")
        if factor != 1 and self.op is not Average:
            raise ValueError("gradient_predivide_factor needs op=Average. Leave one of them out.")
        self._local: dict[int, Any] = {}

    def register_local(self, variable: Any) -> None:
        """Keeps this variable's gradient on its own rank."""
        self._local[key_of(variable)] = variable

    def is_local(self, variable: Any) -> bool:
        return key_of(variable) in self._local

    @tf.autograph.experimental.do_not_convert
    def combine(self, grads: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        """The gradients over all ranks. They travel fused, whatever their number."""
        world = _ranks.world()
        if tf.distribute.get_strategy().num_replicas_in_sync > 1:
            raise ValueError(
                "Horovod's optimizer and tape combine the gradients of processes, and a strategy "
                "would combine them again. Use either, without the other."
            )
        shared = [self._as_sent(*pair) for pair in zip(grads, variables, strict=True)]
        if world.workers == 1:
            return [g if x is None else x for g, x in zip(grads, shared, strict=True)]

        for gradient, variable in zip(shared, variables, strict=True):
            if gradient is not None and isinstance(variable, StandIn):
                variable.share_keys(world, gradient)
        divisor = world.workers if self.scale_local_gradients else 1
        triples = zip(grads, self._allreduce(shared), variables, strict=True)
        return [divided(own, divisor) if self.is_local(v) else total for own, total, v in triples]

    def _as_sent(self, gradient: Any, variable: Any) -> Any:
        if gradient is None or self.is_local(variable):
            return None
        # A dynamic table has no dense form.
        if self.sparse_as_dense and not isinstance(variable, StandIn):
            return tf.convert_to_tensor(gradient)
        return gradient

    def _allreduce(self, grads: list[Any]) -> list[Any]:
        def allreduce(tensors: list[Any], factor: float) -> list[Any]:
            options = self.device_dense, self.device_sparse, self.compression, self.op
            return _collectives.grouped_allreduce(tensors, None, *options, 1 / factor, factor)

        is_sparse = [isinstance(gradient, tf.IndexedSlices) for gradient in grads]
        if self.gradient_predivide_factor == 1 or not any(is_sparse):
            return allreduce(grads, self.gradient_predivide_factor)
        # The factor keeps a sum from overflowing. Sparse gradients are joined and not summed.
        pairs = list(zip(grads, is_sparse, strict=True))
        dense = allreduce([None if s else g for g, s in pairs], self.gradient_predivide_factor)
        sparse = allreduce([g if s else None for g, s in pairs], 1)
        return [slices if x is None else x for x, slices in zip(dense, sparse, strict=True)]


def key_of(variable: Any) -> int:
    """The same for a Keras variable and for the TensorFlow variable inside it."""
    return id(variable.value if isinstance(variable, keras.Variable) else variable)


def weights_of(local_layers: keras.Layer | Iterable[keras.Layer] | None) -> list[keras.Variable]:
    layers = keras.tree.flatten([] if local_layers is None else local_layers)
    if others := [layer for layer in layers if not isinstance(layer, keras.Layer)]:
        raise ValueError(f"local_layers must be Keras layers; got {others[0]!r}.")
    if unbuilt := [layer.name for layer in layers if not layer.built]:
        raise ValueError(f"{unbuilt[0]} has no weights yet, to keep local. Build the model first.")
    return [variable for layer in layers for variable in layer.trainable_weights]
