"""`DistributedGradientTape`, for training loops of one's own."""

from typing import Any

import tensorflow as tf

from weightbook.distribute import Average, Compression
from weightbook.distribute._collectives.reduction import ReduceOp
from weightbook.horovod import _gradients
from weightbook.horovod._ranks import global_process_set


class DistributedGradientTape:
    """Wraps a `tf.GradientTape`, so that `gradient` gives the gradients over all ranks.

    >>> with tf.GradientTape() as tape:
    ...     loss = tf.reduce_mean(model(x) ** 2)  # On this rank's batch.
    >>> tape = hvd.DistributedGradientTape(tape)
    >>> gradients = tape.gradient(loss, model.trainable_variables)
    >>> [tuple(gradient.shape) for gradient in gradients]
    [(8, 16), (16,), (16, 4), (4,)]

    The other arguments are those of `DistributedOptimizer`. Here `op` may also be Adasum.
    """

    def __init__(
        self,
        gradtape: tf.GradientTape,
        device_dense: str = "",
        device_sparse: str = "",
        compression: Any = Compression.none,
        sparse_as_dense: bool = False,
        op: ReduceOp = Average,
        gradient_predivide_factor: float = 1.0,
        num_groups: int = 0,
        groups: Any = None,
        process_set: Any = global_process_set,
        scale_local_gradients: bool = True,
    ) -> None:
        if not isinstance(gradtape, tf.GradientTape):
            raise ValueError(f"gradtape must be a tf.GradientTape; got {type(gradtape).__name__}.")
        self._tape = gradtape
        self._exchange = _gradients.Exchange(
            device_dense,
            device_sparse,
            compression,
            sparse_as_dense,
            op,
            gradient_predivide_factor,
            process_set,
            scale_local_gradients,
        )

    @tf.autograph.experimental.do_not_convert
    def gradient(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        use_generic_names: bool = False,
        unconnected_gradients: Any = tf.UnconnectedGradients.NONE,
    ) -> Any:
        """The tape's gradients, combined. One that is None must be None on every rank."""
        own = self._tape.gradient(target, sources, output_gradients, unconnected_gradients)
        combined = self._exchange.combine(tf.nest.flatten(own), tf.nest.flatten(sources))
        return tf.nest.pack_sequence_as(own, combined)

    def register_local_source(self, source: Any) -> None:
        """Keeps this variable's gradient on its own rank."""
        self._exchange.register_local(source)

    @tf.autograph.experimental.do_not_convert
    def get_local_and_global_gradients(
        self, target: Any, sources: Any, *args: Any, **kwargs: Any
    ) -> tuple[list[Any], list[Any]]:
        """`gradient`, as pairs of a variable and its gradient: the local ones, and the others."""
        pairs = list(zip(sources, self.gradient(target, sources, *args, **kwargs), strict=True))
        local = [pair for pair in pairs if self._exchange.is_local(pair[0])]
        return local, [pair for pair in pairs if not self._exchange.is_local(pair[0])]

    def __enter__(self) -> "DistributedGradientTape":
        self._tape.__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._tape.__exit__(*exception)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tape, name)


@tf.autograph.experimental.do_not_convert
def PartialDistributedGradientTape(
    gradtape: tf.GradientTape, *args: Any, local_layers: Any = None, **kwargs: Any
) -> DistributedGradientTape:
    """A `DistributedGradientTape` that keeps the gradients of `local_layers` on their own rank.

    >>> with tf.GradientTape() as tape:
    ...     loss = tf.reduce_mean(model(x) ** 2)
    >>> tape = hvd.PartialDistributedGradientTape(tape, local_layers=model.layers[:1])
    >>> local, shared = tape.get_local_and_global_gradients(loss, model.trainable_variables)
    >>> [variable.path for variable, gradient in local]
    ['mlp/hidden/kernel', 'mlp/hidden/bias']
    """
    tape = DistributedGradientTape(gradtape, *args, **kwargs)
    for variable in _gradients.weights_of(local_layers):
        tape.register_local_source(variable)
    return tape
