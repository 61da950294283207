"""Finds, in a traced graph, which channels can be removed only together.

Each position on each axis of a weight gets a number, and each op passes numbers on from its inputs
to its outputs. Where two meet, as in a sum, they are joined. The number 0 is for what is fixed.
These rules are hopeful about what a layer does with other sizes, which `pruning` then tries.
"""

import math
import string
from collections.abc import Callable, Iterable, Sequence
from typing import ClassVar, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from weightbook._model import Weight
from weightbook.compression._channels.tracing import Trace

# For each axis of a tensor, the number at each of its positions.
Axes = list[np.ndarray]

# A value that an op writes takes about as long as so many multiplications of a matrix product, and
# a depthwise convolution's multiplication as long as so many.
_VALUE_TIME, _DEPTHWISE_TIME = 4, 4
_VIEWS = "Identity", "Cast", "Reshape", "ExpandDims", "Squeeze", "Transpose"


class Work(NamedTuple):
    """What an op costs. It shrinks with each of the `axes`."""

    multiplications: float
    time: float
    axes: Axes


class Coupling:
    """The numbers in one trace.

    Attributes:
        readers: The weights whose columns are multiplied with channels, and summed.
        norms: The layers that normalize over their last axis, with its numbers.
    """

    def __init__(self, trace: Trace) -> None:
        self._trace, self._parents, self._reasons = trace, [0], dict[int, str]()
        self._axes: dict[str, Axes] = {}
        self._views = {tensor.name: weight for weight, tensor in trace.weights.items()}
        self.readers: dict[Weight, None] = {}
        self.norms: dict[keras.Layer, np.ndarray] = {}
        self.work: list[Work] = []
        for weight, tensor in trace.weights.items():
            self._axes[tensor.name] = axes = list(map(self._new, weight.shape))
            for axis in (weight.channel_axes or ())[1:]:  # Whole heads go, and not parts of each.
                self._fix([axes[axis]], "")
        for self._op in trace.ops:
            self._follow(self._op)
        needed = set(trace.ops)
        for unused in (each for each in trace.weights.values() if each.op not in needed):
            self._fix(self.of(unused), "no output depends on them")
        for y in trace.outputs:
            self._fix(self.of(y), "they are the model's outputs")

    def of(self, tensor: tf.Tensor) -> Axes:
        if tensor.name not in self._axes:
            return [np.zeros(n or 1, int) for n in tensor.shape] if tensor.shape.rank else []
        return self._axes[tensor.name]

    def channels(self) -> tuple[np.ndarray, dict[int, str]]:
        """For each number, the lowest that it is joined with; and why some of those must stay."""
        roots = np.array([self._root(i) for i in range(len(self._parents))])
        return roots, {int(roots[i]): why for i, why in reversed(self._reasons.items())}

    def _follow(self, op: tf.Operation) -> None:
        if op.type in ("Shape", "ShapeN", "Size", "Rank") or not op.outputs:
            return
        if (y := op.outputs[0]).name in self._axes:
            return
        inputs, rule = [self.of(x) for x in op.inputs], self._RULES.get(op.type)
        if op.type == "IdentityN":  # A custom gradient leaves one, as that of swish does.
            self._axes |= {each.name: own for each, own in zip(op.outputs, inputs, strict=True)}
            return
        is_known = all(x.shape.is_fully_defined() for x in (*op.inputs, y))
        if (axes := rule(self, op, inputs) if rule and is_known else None) is None:
            self._fix([ids for x in inputs for ids in x], f"{self._place} has the op {op.type}")
            return
        self._axes |= {each.name: axes for each in op.outputs}
        if op.type in _VIEWS and op.inputs[0].name in self._views:
            self._views[y.name] = self._views[op.inputs[0].name]
        elif op.inputs and op.type not in _VIEWS:
            self.work.append(Work(0, _VALUE_TIME * y.shape.num_elements(), axes))

    @property
    def _place(self) -> str:
        return self._trace.place_of(self._op)

    # The numbers.

    def _new(self, count: int) -> np.ndarray:
        self._parents += (numbers := range(len(self._parents), len(self._parents) + count))
        return np.array(numbers, int)

    def _root(self, i: int) -> int:
        while self._parents[i] != i:
            self._parents[i] = i = self._parents[self._parents[i]]
        return i

    def _fix(self, axes: Iterable[np.ndarray], why: str) -> None:
        for ids in axes:
            self._reasons |= {i: why for i in ids[ids > 0].tolist() if i not in self._reasons}

    def _join(self, axes: Sequence[np.ndarray]) -> np.ndarray:
        """An axis of size 1 is broadcast, and joins nothing."""
        first, *others = (ids for ids in axes if len(ids) == max(map(len, axes)))
        for ids in (each for each in others if each is not first):
            are_free = (first > 0) & (ids > 0)
            if not are_free.all():
                why = f"they meet values of a fixed width in {self._place}"
                self._fix([first[~are_free], ids[~are_free]], why)
            for pair in zip(first[are_free].tolist(), ids[are_free].tolist(), strict=True):
                low, high = sorted(map(self._root, pair))
                self._parents[high] = low
        return first

    def _changed(self, axes: Iterable[np.ndarray]) -> None:
        self._fix(axes, f"{self._place} mixes or cuts them, with the op {self._op.type}")

    # The rules. Each gives the axes of its op's outputs, or None.

    def _elementwise(self, op: tf.Operation, inputs: list[Axes]) -> Axes:
        rank = op.outputs[0].shape.rank
        if op.type == "BiasAdd" and _channel_axis(op) == 1:
            inputs[1] = inputs[1] + [np.zeros(1, int)] * (rank - 2)
        return [self._join([x[-i] for x in inputs if len(x) >= i]) for i in range(rank, 0, -1)]

    def _made(self, op: tf.Operation, inputs: list[Axes]) -> Axes:
        """Its sizes are usually those of the tensor that it is to meet."""
        return list(map(self._new, op.outputs[0].shape))

    def _constant(self, op: tf.Operation, inputs: list[Axes]) -> Axes | None:
        """`ones_like` and the like give a constant, if it is small."""
        values = np.ravel(tf.get_static_value(op.outputs[0]))
        return self._made(op, inputs) if (values == values[:1]).all() else None

    def _resized(self, op: tf.Operation, inputs: list[Axes]) -> Axes:
        """It leaves alone each axis that keeps its size. If the rank changes, only the last."""
        before, after = inputs[0], self.of(op.outputs[0])
        count = len(after) if len(before) == len(after) else min(1, len(before), len(after))
        kept = [i for i in range(-count, 0) if len(before[i]) == len(after[i])]
        self._changed(before[i] for i in range(-len(before), 0) if i not in kept)
        return [before[i] if i in kept else after[i] for i in range(-len(after), 0)]

    def _transposed(self, op: tf.Operation, inputs: list[Axes]) -> Axes | None:
        order = tf.get_static_value(op.inputs[1])
        return None if order is None else [inputs[0][i] for i in order]

    def _reshaped(self, op: tf.Operation, inputs: list[Axes]) -> Axes | None:
        result, waiting = self.of(op.outputs[0]), [ids for ids in inputs[0] if len(ids) != 1]
        places = [i for i, ids in enumerate(result) if len(ids) != 1]
        if not op.outputs[0].shape.num_elements():
            return None
        while waiting:  # Each time, the fewest axes on both sides that hold the same values.
            old, new = [waiting.pop(0)], [places.pop(0)]
            while more := math.prod(map(len, old)) - math.prod(len(result[i]) for i in new):
                new.append(places.pop(0)) if more > 0 else old.append(waiting.pop(0))
            if not (free := [i for i, ids in enumerate(old) if ids.any()]):
                continue
            self._changed(old[i] for i in free[1:])
            numbers = old[free[0]][np.indices(list(map(len, old)), sparse=True)[free[0]]]
            numbers = np.broadcast_to(numbers, list(map(len, old)))
            # Two new axes are heads and their values. More are an image and its channels.
            axis, shape = (0 if len(new) == 2 else -1), [len(result[i]) for i in new]
            rows = np.moveaxis(numbers.reshape(shape), axis, -1).reshape(-1, shape[axis])
            result[new[axis]] = self._join(list(np.unique(rows, axis=0)))
        return result

    def _reduced(self, op: tf.Operation, inputs: list[Axes]) -> Axes | None:
        x, layer = inputs[0], self._trace.layer_of(op)
        if (given := tf.get_static_value(op.inputs[1])) is None:
            return None
        over = {int(axis) % len(x) for axis in np.ravel(given)}
        is_norm = type(layer) is keras.layers.LayerNormalization
        if layer and is_norm and over == {len(x) - 1} and not layer.rms_scaling:
            self.norms[layer] = x[-1]
        else:
            self._changed(x[axis] for axis in over)
        kept = [np.zeros(1, int) if axis in over else ids for axis, ids in enumerate(x)]
        return [ids for i, ids in enumerate(kept) if i not in over or op.get_attr("keep_dims")]

    def _softmax(self, op: tf.Operation, inputs: list[Axes]) -> Axes:
        self._changed(inputs[0][-1:])
        return inputs[0]

    def _concatenated(self, op: tf.Operation, inputs: list[Axes]) -> Axes:
        axis = int(tf.get_static_value(op.inputs[-1])) % len(inputs[0])
        parts = enumerate(zip(*inputs[:-1], strict=True))
        return [np.concatenate(each) if i == axis else self._join(each) for i, each in parts]

    def _stacked(self, op: tf.Operation, inputs: list[Axes]) -> Axes:
        axes = list(map(self._join, zip(*inputs, strict=True)))
        axes.insert(op.get_attr("axis") % (len(axes) + 1), np.zeros(len(inputs), int))
        return axes

    def _split(self, op: tf.Operation, inputs: list[Axes]) -> Axes:
        """The parts must stay equal, as the two halves of a gate do."""
        axes, axis = list(inputs[1]), int(tf.get_static_value(op.inputs[0]))
        axes[axis] = self._join(np.split(axes[axis], len(op.outputs)))
        return axes

    def _gathered(self, op: tf.Operation, inputs: list[Axes]) -> Axes | None:
        (table, ids, _), axis = inputs, tf.get_static_value(op.inputs[2])
        if axis is None or op.get_attr("batch_dims"):
            return None
        axis = int(axis) % len(table)
        self._changed([table[axis]])
        return [*table[:axis], *ids, *table[axis + 1 :]]

    def _product(self, op: tf.Operation, inputs: list[Axes]) -> Axes:
        *operands, result = _letters(op)
        found: dict[str, Axes] = {}
        for letters, axes in zip(operands, inputs, strict=True):
            for letter, ids in zip(letters, axes, strict=True):
                found.setdefault(letter, []).append(ids)
        self._sum_over(op, [ids for c in found if c not in result for ids in found[c]])
        joined = {letter: self._join(axes) for letter, axes in found.items()}
        count = math.prod(map(len, joined.values()))
        self.work.append(Work(count, count, list(joined.values())))
        return [joined[letter] for letter in result]

    def _convolution(self, op: tf.Operation, inputs: list[Axes]) -> Axes | None:
        is_transposed, axis = "Backprop" in op.type, _channel_axis(op)
        image, (*window, depth, filters) = list(inputs[2 * is_transposed]), inputs[1]
        depth, filters = (filters, depth) if is_transposed else (depth, filters)
        if len(channels := image.pop(axis)) != len(depth):
            return None
        self._changed([*image, *window])
        result, channels = self.of(op.outputs[0]), self._join([channels, depth])
        places = (op.inputs[2] if is_transposed else op.outputs[0]).shape.as_list()
        count = math.prod(places) // places[axis] * op.inputs[1].shape.num_elements()
        if op.type == "DepthwiseConv2dNative":
            self._changed([filters])
            self.work.append(Work(count, _DEPTHWISE_TIME * count, [channels]))
            result[axis] = channels.repeat(len(filters))
        else:
            self._sum_over(op, [depth])
            self.work.append(Work(count, count, [channels, filters]))
            result[axis] = filters
        return result

    def _sum_over(self, op: tf.Operation, axes: Axes) -> None:
        """A channel can leave a sum only where a kernel's columns can be set to zero for it."""
        weights = [self._views[x.name] for x in op.inputs if x.name in self._views]
        if len(weights) == 1 and weights[0].channel_axes and not weights[0].is_looked_up:
            own = self.of(self._trace.weights[weights[0]])
            outputs = np.concatenate([own[axis] for axis in weights[0].channel_axes])
            if not any(np.isin(ids, outputs).any() for ids in axes):
                self.readers[weights[0]] = None
                return
        self._fix(axes, f"{self._place} sums over them, and not with a kernel of its own")

    _RULES: ClassVar[dict[str, Callable[..., Axes | None]]] = {
        op: rule
        for rule, ops in {
            _elementwise: "Abs Add AddN AddV2 BiasAdd Cast ClipByValue Cos DivNoNan Elu Equal "
            "Erf Erfc Exp Expm1 Greater GreaterEqual Identity IsFinite IsNan LeakyRelu Less "
            "LessEqual Log Log1p LogicalAnd LogicalNot LogicalOr Maximum Minimum Mul Neg "
            "NotEqual OnesLike Pow RealDiv Reciprocal Relu Relu6 Rsqrt SelectV2 Selu Sigmoid "
            "Sign Sin Softplus Softsign Sqrt Square SquaredDifference StopGradient Sub Tanh "
            "ZerosLike",
            _made: "Fill RandomStandardNormal RandomUniform StatelessRandomNormalV2 "
            "StatelessRandomUniformV2",
            _constant: "Const",
            _resized: "AvgPool AvgPool3D BatchToSpaceND BroadcastTo EnsureShape MaxPool "
            "MaxPool3D MirrorPad Pad PadV2 ResizeBicubic ResizeBilinear ResizeNearestNeighbor "
            "Slice SpaceToBatchND StridedSlice Tile",
            _transposed: "Transpose",
            _reshaped: "ExpandDims Reshape Squeeze",
            _reduced: "All Any Max Mean Min Prod Sum",
            _softmax: "LogSoftmax Softmax",
            _concatenated: "ConcatV2",
            _stacked: "Pack",
            _split: "Split",
            _gathered: "GatherV2",
            _product: "BatchMatMul BatchMatMulV2 BatchMatMulV3 Einsum MatMul",
            _convolution: "Conv2D Conv2DBackpropInput Conv3D Conv3DBackpropInputV2 "
            "DepthwiseConv2dNative",
        }.items()
        for op in ops.split()
    }


def _channel_axis(op: tf.Operation) -> int:
    return 1 if op.get_attr("data_format").startswith(b"NC") else -1


def _letters(op: tf.Operation) -> list[str]:
    """For the operands and the result of a product, a letter for each axis."""
    if op.type == "Einsum":
        terms = op.get_attr("equation").decode().replace("->", ",").split(",")
    else:
        flags = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
        flips = zip(("ij", "jk"), map(op.get_attr, flags), strict=True)
        terms = [*("..." + (text[::-1] if flip else text) for text, flip in flips), "...ik"]
    ranks = (x.shape.rank for x in (*op.inputs, *op.outputs))
    return [
        term.replace("...", string.digits[: rank - len(term) + 3][::-1])
        for term, rank in zip(terms, ranks, strict=True)
    ]
