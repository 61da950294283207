"""Builds a traced graph again, op by op, and lets the passes replace what they recognize.

Besides tensors, ops get and give constants, as NumPy arrays, and `Deferred` values. An op whose
inputs are all constants is computed at once.
"""

import abc
import collections
import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from weightbook._compat import tf_functions
from weightbook.export._lowering import stand_ins
from weightbook.export._lowering.places import Places
from weightbook.export._lowering.stand_ins import Role, Use
from weightbook.export._runtime.matrices import Matrix

# A converter takes many times the memory of a constant. So it sees none with more values than this.
MAX_CONSTANT_SIZE = 2**16
# These have state, and yet nothing is lost without them.
_DISPENSABLE = "Assert", "PrintV2"

# It gives the op's outputs, or None to leave the op to the next rule.
Rule = Callable[["Evaluator", tf.Operation, list[Any]], Sequence[Any] | None]


class Deferred(abc.ABC):
    """A value whose ops are not built yet, as the op that reads it may change them.

    Attributes:
        is_shareable: Whether several ops can read it without any work being done twice.
    """

    is_shareable = False

    @abc.abstractmethod
    def tensor(self, evaluator: "Evaluator") -> tf.Tensor: ...

    def constant(self) -> np.ndarray | None:
        return None


class Preferences(NamedTuple):
    """What the passes need to know of the file that is to be written.

    Attributes:
        sizes_lists: Whether the converter must be told the shape of what a loop collects.
        has_recurrent_ops: Whether ONNX's LSTM and GRU may stand for a loop.
        updates_slices: Whether the runtime has an op that writes into a part of a tensor.
        takes_patches: Whether a convolution should become a matrix product.
        row_multiple: The kernel's rows must have a multiple of so many values.
    """

    unrolls_loops: bool
    sizes_lists: bool
    has_recurrent_ops: bool
    updates_slices: bool
    takes_patches: Callable[[Use], bool]
    row_multiple: Callable[[Use], int]


class Evaluator:
    """Adds ops to the graph that is being traced.

    Attributes:
        weights: What each stand-in of the original trace reads as.
        read: The numbers of those that the outputs depend on.
        uses: What each stand-in of the new graph stands for.
        place: That of the op at hand.
    """

    def __init__(
        self,
        passes: Sequence[Mapping[str, Rule]],
        weights: Sequence[Any],
        places: Places,
        preferences: Preferences,
    ) -> None:
        self._passes, self.weights = passes, weights
        self.places, self.preferences = places, preferences
        self.read: set[int] = set()
        self.uses: list[Use] = []
        self.place = ""

    def run(self, graph: tf.Graph, inputs: Sequence[Any]) -> list[Any]:
        """The outputs of a function's graph."""
        ops, outer = _needed(graph), self.place
        readers = collections.Counter(
            x.name for x in (*graph.outputs, *(x for op in ops for x in op.inputs))
        )
        values = {x.name: value for x, value in zip(graph.inputs, inputs, strict=True)}
        for op in ops:
            with self.at(self.places.of_traced(op, outer)):
                results = self.evaluate(op, [values[x.name] for x in _inputs(op)])
                for y, value in zip(op.outputs, results, strict=True):
                    value = self.shared(value) if readers[y.name] > 1 else value
                    if isinstance(value, tf.Tensor) and value.shape.is_compatible_with(y.shape):
                        value.set_shape(y.shape)
                    values[y.name] = value
        return [values[y.name] for y in graph.outputs]

    def call(self, op: tf.Operation, function: Any, first: int = 0) -> tf.Graph:
        """The graph of one of the op's functions, which takes its inputs from `first` on."""
        is_loop = op.type.endswith("While")  # Its variables may change their shapes.
        shapes = [x.shape for x in (op.outputs if is_loop else op.inputs[first:])]
        return tf_functions.called_graph(op, function.name, shapes)

    @contextlib.contextmanager
    def at(self, place: str) -> Iterator[None]:
        before, self.place = self.place, place
        try:
            with self.places.scope(place):
                yield
        finally:
            self.place = before

    def tensor(self, value: Any) -> tf.Tensor:
        if isinstance(value, Deferred):
            return value.tensor(self)
        if not isinstance(value, np.ndarray):
            return value
        if value.dtype == np.float32 and value.size > MAX_CONSTANT_SIZE:
            matrix = Matrix(None, value.reshape(len(value), -1))
            return tf.reshape(self.values_of(matrix), value.shape)
        return tf.constant(value)

    def shared(self, value: Any) -> Any:
        """The value in a form that several ops can read, also from inside a loop."""
        is_for_one = isinstance(value, Deferred) and not value.is_shareable
        return self.tensor(value) if is_for_one else value

    def stand_in(self, use: Use) -> tf.Tensor:
        self.uses.append(use)
        return stand_ins.stand_in(len(self.uses) - 1, use.shape)

    def values_of(self, matrix: Matrix) -> tf.Tensor:
        """A stand-in for a weight that no kernel takes, of the shape `[1, channels, columns]`."""
        # The caller's reshape keeps tf2onnx from taking a later scaling for the range of a draw.
        return self.stand_in(Use(matrix, Role.OTHER, (1, *matrix.shape), self.place))

    def emit(self, op: tf.Operation, inputs: Sequence[Any]) -> list[tf.Tensor]:
        """The same op in the new graph."""
        attributes = {k: v for k, v in op.node_def.attr.items() if not k.startswith("_")}
        tensors, dtypes = list(map(self.tensor, inputs)), [y.dtype for y in op.outputs]
        graph = tf.compat.v1.get_default_graph()
        return graph.create_op(op.type, tensors, dtypes, attrs=attributes).outputs

    def evaluate(self, op: tf.Operation, inputs: list[Any]) -> Sequence[Any]:
        if (number := stand_ins.number_in_trace(op)) is not None:
            self.read.add(number)
            return [self.weights[number]]
        if op.type == "Const":
            return [tf.make_ndarray(op.get_attr("value"))]
        for rules in self._passes:
            if op.type in rules and (results := rules[op.type](self, op, inputs)) is not None:
                return results
        return self._folded(op, inputs) or self.emit(op, inputs)

    def _folded(self, op: tf.Operation, inputs: list[Any]) -> list[np.ndarray] | None:
        is_pure = inputs and not op.op_def.is_stateful and hasattr(tf.raw_ops, op.type)
        if not is_pure or not all(y.dtype.is_numeric or y.dtype.is_bool for y in op.outputs):
            return None
        constants = []
        for value in inputs:
            if (known := constant(value)) is None:
                return None
            constants.append(known)
        results = compute(op, constants)
        room = max(4 * MAX_CONSTANT_SIZE, *(each.nbytes for each in constants))
        return results if all(each.nbytes <= room for each in results) else None


def constant(value: Any) -> np.ndarray | None:
    if isinstance(value, Deferred):
        return value.constant()
    return value if isinstance(value, np.ndarray) else None


def compute(op: tf.Operation, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Runs the op at once."""
    function, rest, arguments = getattr(tf.raw_ops, op.type), list(inputs), {}
    parameters = list(inspect.signature(function).parameters)
    with tf.init_scope(), tf.device("CPU:0"):
        for name, each in zip(parameters, op.op_def.input_arg, strict=False):
            if each.number_attr or each.type_list_attr:
                count = op.get_attr(each.number_attr or each.type_list_attr)
                count = count if each.number_attr else len(count)
                arguments[name] = [tf.constant(rest.pop(0)) for _ in range(count)]
            else:
                arguments[name] = tf.constant(rest.pop(0))
        names = set(parameters).intersection(op.node_def.attr)
        results = function(**arguments, **{name: op.get_attr(name) for name in names})
    return [np.asarray(each) for each in tf.nest.flatten(results)]


def _inputs(op: tf.Operation) -> Sequence[tf.Tensor]:
    return op.inputs if stand_ins.number_in_trace(op) is None else ()


def _needed(graph: tf.Graph) -> list[tf.Operation]:
    """The ops that the outputs depend on or that have an effect, in order, without the inputs."""
    ops, needed = [], {y.op for y in graph.outputs}
    for op in reversed(graph.get_operations()):
        if op in needed or (op.op_def.is_stateful and op.type not in _DISPENSABLE):
            needed.update(x.op for x in _inputs(op))
            ops.append(op)
    given = {x.op for x in graph.inputs}
    return [op for op in reversed(ops) if op not in given]
