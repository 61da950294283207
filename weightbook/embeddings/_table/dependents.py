"""Finds the ops of a graph that must wait for some earlier ones, while the graph is traced."""

import contextlib
from collections.abc import Hashable, Iterator

import tensorflow as tf


class Dependents:
    """Follows a graph as ops are added. Those that are created inside `own_ops` are the sources.

    An op waits for its inputs. Once the trace ends, TensorFlow also makes each stateful op wait
    for the earlier ones that use one of its resources, or that use none if it uses none.
    """

    def __init__(self, graph: tf.Graph) -> None:
        self._graph, self._seen = graph, len(graph.get_operations())
        self._ops: set[tf.Operation] = set()
        self._own_resources: set[Hashable] = set()
        self._other_resources: set[Hashable] = set()  # Those that a dependent has used.

    @contextlib.contextmanager
    def own_ops(self) -> Iterator[None]:
        self._catch_up()
        yield
        for op in self._new_ops():
            self._ops.add(op)
            self._own_resources |= _resources(op)

    def include(self, tensor: tf.Tensor, handle: tf.Tensor) -> bool:
        """Whether `tensor`, or a new op on the resource `handle`, would wait for the sources."""
        resource = self._graph.capture(handle).ref()
        self._catch_up()
        return tensor.op in self._ops or resource in self._other_resources

    def _catch_up(self) -> None:
        for op in self._new_ops():
            resources, earlier = _resources(op), (*(x.op for x in op.inputs), *op.control_inputs)
            shares = resources & self._own_resources or resources & self._other_resources
            if shares or not self._ops.isdisjoint(earlier):
                self._ops.add(op)
                self._other_resources |= resources

    def _new_ops(self) -> list[tf.Operation]:
        new = self._graph.get_operations()[self._seen :]
        self._seen += len(new)
        return new


def _resources(op: tf.Operation) -> set[Hashable]:
    """The resources by which TensorFlow orders this op. None stands for having none."""
    handles = {_origin(x).ref() for x in op.inputs if x.dtype == tf.resource}
    return handles or ({None} if op.op_def.is_stateful else set())


def _origin(handle: tf.Tensor) -> tf.Tensor:
    return _origin(handle.op.inputs[0]) if handle.op.type == "Identity" else handle
