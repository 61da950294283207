"""Gives integer kernels to the matrix products that the converter leaves in floats.

A product of sequences becomes a FULLY_CONNECTED between reshapes, and its bias an ADD after them.
The converter then finds no range right after the product, though the model has one further on.
"""

import copy
from typing import Any

import numpy as np

from weightbook.export._litert.graph import PER_CHANNEL_VERSIONS, Graph, Op, Type
from weightbook.export._runtime.grids import Finder

_MOVES = Op.RESHAPE, Op.TRANSPOSE


def fuse_products(graph: Graph, finder: Finder) -> None:
    _Fuser(graph, finder).run()


class _Fuser:
    def __init__(self, graph: Graph, finder: Finder) -> None:
        self._graph, self._finder, self._code_of = graph, finder, graph.model.code_of
        self._readers = graph.readers()
        self._writers = {i: op for op in graph.subgraph.operators or [] for i in op.outputs or []}
        self._dropped: set[int] = set()

    def run(self) -> None:
        graph = self._graph
        for operator in graph.take_operators():
            if self._code_of(operator) == Op.FULLY_CONNECTED:
                operator = self._fused(operator) or self._in_floats(operator)
            if id(operator) not in self._dropped:
                graph.subgraph.operators.append(operator)
        # The floats that led up to a product may have no reader left.
        needed, kept = set(graph.subgraph.outputs), []
        for operator in reversed(graph.take_operators()):
            is_pure = self._code_of(operator) in (*_MOVES, Op.DEQUANTIZE)
            if not is_pure or operator.outputs[0] in needed:
                needed.update(operator.inputs or [])
                kept.append(operator)
        graph.subgraph.operators = kept[::-1]

    def _fused(self, product: Any) -> Any:
        """The product in integers, if its input is rounded and its output will be."""
        graph, (x, weight, bias) = self._graph, [*product.inputs, -1][:3]
        values, after = graph.values(weight), self._up_to_rounding(product)
        if values is None or not after or (source := self._source_of(x)) is None:
            return None
        if not (match := self._finder.find(values)) or not match.is_by_channel:
            return None
        options = copy.copy(product.builtinOptions)
        if (offsets := np.zeros(len(values)) if bias < 0 else graph.values(bias)) is None:
            return None
        for add in (each for each in after if self._code_of(each) == Op.ADD):
            addend, shape = graph.values(add.inputs[1]), graph.shape(add.outputs[0])
            if addend is None or options.fusedActivationFunction or addend.size != len(values):
                return None
            if list(addend.shape) != shape[-addend.ndim :]:
                return None
            offsets = offsets + addend.ravel()
            options.fusedActivationFunction = add.builtinOptions.fusedActivationFunction

        (step,) = graph.tensors[source].quantization.scale
        integers, scales, biases = match.with_bias(offsets, step)
        constants = graph.quantized(integers, scales), graph.quantized(biases, scales * step)
        inputs = [self._as_integers(x), *constants]
        version = PER_CHANNEL_VERSIONS[Op.FULLY_CONNECTED]
        fused = graph.model.operator(Op.FULLY_CONNECTED, inputs, product.outputs, options, version)
        last, (rounded,) = fused, after[-1].outputs
        for each in after:
            if self._code_of(each) == Op.RESHAPE:
                last.outputs = [self._like(last.outputs[0], rounded)]
                each.inputs, last = [*last.outputs, *each.inputs[1:]], each
            else:
                self._dropped.add(id(each))
        last.outputs = [rounded]
        return fused

    def _in_floats(self, product: Any) -> Any:
        """The converter may give a float product integers to read, which no runtime takes."""
        graph, (x, *others) = self._graph, product.inputs
        if graph.tensors[x].type != graph.tensors[product.outputs[0]].type:
            product.inputs = [
                graph.apply(Op.DEQUANTIZE, [x], graph.shape(x), Type.FLOAT32),
                *others,
            ]
        return product

    def _up_to_rounding(self, product: Any) -> list[Any]:
        """The operators after the product, if they only reshape and add up to a QUANTIZE."""
        after, (index,) = [], product.outputs
        while len(self._readers[index]) == 1 and index not in self._graph.subgraph.outputs:
            after += self._readers[index]
            if (code := self._code_of(after[-1])) not in (Op.RESHAPE, Op.ADD):
                return after if code == Op.QUANTIZE else []
            (index,) = after[-1].outputs
        return []

    def _source_of(self, index: int) -> int | None:
        """The int8 tensor whose values this one has."""
        while self._graph.tensors[index].type != Type.INT8:
            writer = self._writers.get(index)
            if writer is None or self._code_of(writer) not in (*_MOVES, Op.DEQUANTIZE):
                return None
            index = writer.inputs[0]
        return index

    def _as_integers(self, index: int) -> int:
        """Appends the operators that bring its source into this tensor's shape."""
        if self._graph.tensors[index].type == Type.INT8:
            return index
        move = copy.copy(self._writers[index])
        source = self._as_integers(move.inputs[0])
        if self._code_of(move) == Op.DEQUANTIZE:
            return source
        move.inputs, move.outputs = [source, *move.inputs[1:]], [self._like(index, source)]
        self._graph.subgraph.operators.append(move)
        return move.outputs[0]

    def _like(self, shaped: int, rounded: int) -> int:
        """A new tensor with the shape of the one and the integers of the other."""
        tensors, index = self._graph.tensors, self._graph.tensor_like(shaped)
        tensors[index].type, tensors[index].quantization = Type.INT8, tensors[rounded].quantization
        return index
