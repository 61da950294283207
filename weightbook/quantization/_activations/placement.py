"""Finds the tensors that an int8 file of a model will round, by reading a trace of the model.

A converter fuses a product, its bias, a BatchNorm and a ReLU into one op, and so rounds nothing
between them. The rules here are about TensorFlow's ops, and hold for any layer that uses them.
"""

import contextlib
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from weightbook import _data, _model, _transforms
from weightbook._base import flags
from weightbook._model import Weight
from weightbook._transforms import shadowing, substitution
from weightbook.quantization._activations import sites
from weightbook.quantization._activations.sites import Site

_PRODUCTS = {
    *("MatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum"),
    *("Conv2D", "Conv3D", "DepthwiseConv2dNative", "Conv2DBackpropInput"),
    "PartitionedCall",  # Keras runs a grouped convolution in a function of its own.
}
# With a constant as their other operand, these fold into the product before them.
_AFFINE = {"BiasAdd", "AddV2", "Sub", "Mul", "RealDiv"}
_CLIPS = {"Relu", "Relu6"}
# Each output value of these is one of the input's, or zero. So it needs no rounding of its own.
_COPIES = {"Identity", "IdentityN", "Cast", "StopGradient", "EnsureShape"}
_MOVES = {
    *("Reshape", "Squeeze", "ExpandDims", "Transpose", "Pad", "MaxPool"),
    *("SpaceToBatchND", "BatchToSpaceND", "DepthToSpace", "ResizeNearestNeighbor"),
}
_SLICES = {"StridedSlice", "Slice", "Split", "SplitV"}
# These have integer kernels, which are used if all their inputs are integers.
_ARITHMETIC = {"AddV2", "Sub", "Mul", "ConcatV2", "Mean", "AvgPool", "LeakyRelu", "ResizeBilinear"}
# LiteRT has a fixed range for the outputs of these: so far below zero, and so far above it.
_BOUNDED = {"Sigmoid": (0, 255 / 256), "Softmax": (0, 255 / 256), "Tanh": (1, 127 / 128)}
# A layer norm squares its input. Where that is a transformer's residual, a few values are so large
# that 8 bits would erase the rest, and the norm computes in floats in any case.
_SQUARES = {"Square", "SquaredDifference"}
_SHAPE_READERS = {"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"}


class Placement(NamedTuple):
    """The result of `place`.

    Attributes:
        sites: The tensors to round.
        norms: For the key of each weight that a BatchNormalization folds into, that layer's key.
    """

    sites: list[Site]
    norms: dict[str, str]


def place(model: keras.Model, weights: Sequence[Weight], skipped: Collection[str]) -> Placement:
    """For a model in which `weights` are quantized. The `skipped` layers get no site."""
    layers = {key: x for key, x in _model.layers_by_key(model).items() if key not in skipped}
    graph, norms = _Graph(model, layers, weights), {}
    for op in graph.data_ops:
        if op.type in _PRODUCTS and (key := graph.weight_of(op)) is not None:
            graph.round_input(op)
            for site in graph.round_output(op, _AFFINE | _CLIPS):
                if isinstance(layers[site.layer], keras.layers.BatchNormalization):
                    norms[key] = site.layer
        elif op.type in _ARITHMETIC and all(map(graph.is_rounded, graph.producers(op))):
            for producer in graph.producers(op):
                graph.round_if_bounded(producer)
            graph.round_output(op, _CLIPS)
    # A layer that is called twice has two markers for each of its sites.
    chosen = {graph.markers[marker]: extents for marker, extents in graph.rounded.items()}
    return Placement([site._replace(extents=fixed) for site, fixed in chosen.items()], norms)


class _Graph:
    """A trace of inference, with an Identity op as a marker at every site and weight.

    Attributes:
        markers: The site of each marker.
        data_ops: The ops between the inputs' values and the outputs, in order.
        rounded: The markers that have been chosen so far, each with its extents if they are fixed.
    """

    def __init__(
        self, model: keras.Model, layers: Mapping[str, keras.Layer], weights: Sequence[Weight]
    ) -> None:
        self.markers: dict[tf.Operation, Site] = {}
        self.rounded: dict[tf.Operation, tuple[float, float] | None] = {}
        self._weights: dict[tf.Operation, str] = {}
        inputs, graph = self._trace(model, layers, weights)
        # What a layer computes in a loop or a branch cannot be observed, so it has no range.
        inside = {site for marker, site in self.markers.items() if marker.graph is not graph}
        self.markers = {marker: s for marker, s in self.markers.items() if s not in inside}
        live = {tensor.op for tensor in graph.outputs}
        for op in reversed(graph.get_operations()):
            live.update(tensor.op for tensor in op.inputs if op in live)
        self.data_ops = dict.fromkeys(tensor.op for tensor in inputs)
        for op in filter(live.__contains__, graph.get_operations()):
            if self.producers(op) and op.type not in _SHAPE_READERS:
                self.data_ops[op] = None
            elif op not in self._weights and (key := self.weight_of(op)) is not None:
                self._weights[op] = key
        self._normalized = self._on_the_way_to_a_norm()

    def producers(self, op: tf.Operation) -> list[tf.Operation]:
        return [tensor.op for tensor in op.inputs if tensor.op in self.data_ops]

    def weight_of(self, op: tf.Operation) -> str | None:
        """The key of the quantized weight that one of the op's inputs is made from, if any."""
        floats = (tensor.op for tensor in op.inputs if tensor.dtype.is_floating)
        return next((self._weights[each] for each in floats if each in self._weights), None)

    def is_rounded(self, op: tf.Operation) -> bool:
        copies = self._copies_back_from(op)
        return copies[-1].type in _BOUNDED or any(each in self.rounded for each in copies)

    def round_if_bounded(self, op: tf.Operation) -> None:
        *copies, origin = self._copies_back_from(op)
        if origin.type in _BOUNDED and (markers := [x for x in copies if x in self.markers]):
            self.rounded[markers[-1]] = _BOUNDED[origin.type]

    def round_input(self, product: tf.Operation) -> None:
        """Rounds it as early as nothing else is affected, so that its producer can be int8 too."""
        start = self.producers(product)[0]
        if self.is_rounded(start):
            self.round_if_bounded(start)
            return
        self._round_last(self._used_only_by(start))
        # A Rescaling loses nothing by integers, and so the model's own input can be one.
        if not self.producers((behind := self._used_only_by(start, through_scalars=True))[-1]):
            self._round_last(behind)

    def round_output(self, op: tf.Operation, fusable: Collection[str]) -> list[Site]:
        """Rounds it after all that is fused into `op`. Returns the sites that this passes over."""
        passed: list[tf.Operation] = []
        chosen = 0  # The position of the first marker after the last op that is fused.
        best = None
        while len(consumers := self._consumers(op)) == 1:
            if (op := consumers[0]) in self.markers:
                passed.append(op)
                best = chosen
            elif op.type in fusable and len(self.producers(op)) == 1:
                chosen, fusable = len(passed), () if op.type in _CLIPS else fusable
            elif not (op.type in _COPIES or (op.type in _MOVES and not passed)):
                break
        if best is None or passed[best] in self._normalized:
            return []
        self.rounded[passed[best]] = None
        return [self.markers[marker] for marker in passed[:best]]

    def _consumers(self, op: tf.Operation) -> list[tf.Operation]:
        return [each for y in op.outputs for each in y.consumers() if each in self.data_ops]

    def _on_the_way_to_a_norm(self) -> set[tf.Operation]:
        found, between = set[tf.Operation](), _COPIES | _MOVES | {"AddV2", "Sub"}
        for op in reversed(self.data_ops):
            if op.type in _SQUARES or (op in found and op.type in between):
                found.update(self.producers(op))
        return found

    def _round_last(self, ops: list[tf.Operation]) -> None:
        self.rounded |= dict.fromkeys([op for op in ops if op in self.markers][-1:])

    def _copies_back_from(self, op: tf.Operation) -> list[tf.Operation]:
        """From `op` back to the op that computed its values."""
        ops = [op]
        while ops[-1].type in _COPIES | _MOVES | _SLICES and self.producers(ops[-1]):
            ops.append(self.producers(ops[-1])[0])
        return ops

    def _used_only_by(self, op: tf.Operation, through_scalars: bool = False) -> list[tf.Operation]:
        """Goes back until a tensor has another use, such as floats that are also read as ids."""
        ops = [op]
        while len(producers := self.producers(op := ops[-1])) == 1:
            is_scalar = op.type in _AFFINE and any(x.shape.rank == 0 for x in op.inputs)
            is_passed = op.type in _COPIES | _MOVES or (through_scalars and is_scalar)
            if not is_passed or len(self._consumers(producers[0])) > 1:
                break
            ops += producers
        return ops

    def _trace(
        self, model: keras.Model, layers: Mapping[str, keras.Layer], weights: Sequence[Weight]
    ) -> tuple[list[tf.Tensor], tf.Graph]:
        inputs: list[tf.Tensor] = []

        def mark_site(key: str, place: str, tensor: tf.Tensor) -> tf.Tensor:
            self.markers[(tensor := tf.identity(tensor)).op] = Site(key, place)
            return tensor

        def mark_weight(weight: Weight) -> tf.Tensor:
            self._weights[(tensor := tf.identity(weight.latent)).op] = weight.key
            return tensor

        def call(*arguments: Any) -> Any:
            inputs[:] = keras.tree.flatten(arguments)
            # The scope keeps the trace's losses and assignments out of the model.
            with keras.StatelessScope(), substitution.substituted(marked):
                return _model.unwrapped(model)(*arguments, training=False)

        marked = [_transforms.Replacement(w, functools.partial(mark_weight, w)) for w in weights]
        with (
            _transforms.replaceable(model, marked),
            flags.uncompiled(),
            contextlib.ExitStack() as stack,
        ):
            for key, layer in layers.items():
                sites.intercept(layer, functools.partial(mark_site, key))
                stack.callback(shadowing.unshadow, layer, "call")
            function = tf.function(call, _data.signature_of(model, None), autograph=False)
            graph = function.get_concrete_function().graph
        return [tensor for tensor in inputs if isinstance(tensor, tf.Tensor)], graph
