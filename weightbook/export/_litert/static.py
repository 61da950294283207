"""Gives ops integer activations, whose ranges the model has learned or calibration has measured.

An op gets them if it has such a kernel, and its inputs and its output have ranges. Any other stays
in floats, between the conversions that this adds. What the model has learned to round is rounded in
either case.
"""

import dataclasses

import numpy as np

from weightbook.export._litert import fusing, integer_ops, layouts
from weightbook.export._litert.graph import Graph, Node, Rounding, Tensor
from weightbook.export._litert.integer_ops import Kernel, Kind
from weightbook.export._lowering.stand_ins import Role, Use
from weightbook.export._runtime import rounding as weights
from weightbook.export._runtime.job import Job, scale_and_zero_point


def run(graph: Graph, job: Job) -> None:
    _Pass(graph, job).run()


class _Pass:
    """Builds the graph again, node by node."""

    def __init__(self, graph: Graph, job: Job) -> None:
        self._graph, self._job, self._dtype = graph, job, job.recipe.activations.upper()
        # For each float tensor whose values are now computed as integers, their tensor.
        self._integers: dict[Tensor, Tensor] = {}
        self._dequantized: set[Tensor] = set()
        self._converted: dict[Tensor, list[Tensor]] = {}
        # The converter writes the model's own rounding with uint8 tensors.
        self._learned: dict[Tensor, Rounding] = {}
        for x in graph.tensors():
            if x.rounding and x.dtype == "UINT8":
                self._learned[x] = Rounding(x.rounding.scales, x.rounding.zero_point - 128)
                x.dtype, x.rounding = "FLOAT32", None
        self._wanted: dict[Tensor, Rounding] = {}
        self._read_as_integers: set[Tensor] = set()
        self._look_ahead()

    def run(self) -> None:
        graph, is_port = self._graph, self._graph.endpoint and self._job.recipe.integer_ports
        for i, x in enumerate(graph.inputs if is_port else []):
            if x.dtype == "FLOAT32":
                graph.inputs[i] = self._integers[x] = self._integer_like(x, self._of_port(x))
        for node in graph.take_nodes():
            if not (self._is_conversion(node) or self._in_integers(node)):
                node.inputs = [x and self._as_floats(x) for x in node.inputs]
                graph.nodes.append(node)
        for i, y in enumerate(graph.outputs):
            if is_port and y.dtype == "FLOAT32":
                graph.outputs[i] = self._integers.get(y) or self._as_integers(y, self._of_port(y))
            else:
                self._as_floats(y)

    def _look_ahead(self) -> None:
        """Finds the roundings that tensors will get further on, so that they get no other first."""
        readers = self._graph.readers()
        takers: set[Node | None] = {None} if self._job.recipe.integer_ports else set()
        for node in reversed(self._graph.nodes):
            self._read_as_integers.update(y for y in node.outputs if takers.issuperset(readers[y]))
            kernel, wanted = self._kernel(node), None
            if node.op == "QUANTIZE":
                wanted = self._learned.get(node.outputs[0])
            elif kernel and kernel.kind is Kind.JOIN:
                wanted = self._rounding_of(node.outputs[0])
            elif kernel and kernel.kind is Kind.MOVE and len(node.outputs) == 1:
                wanted = self._wanted.get(node.outputs[0])
            is_move = kernel and kernel.kind is Kind.MOVE
            if (kernel or wanted) and (not is_move or self._all_read_as_integers(node.outputs)):
                takers.add(node)
            if wanted:
                self._wanted |= {x: wanted for x in _floats(node.inputs) if len(readers[x]) == 1}

    def _all_read_as_integers(self, tensors: list[Tensor]) -> bool:
        return bool(tensors) and self._read_as_integers.issuperset(tensors)

    def _is_conversion(self, node: Node) -> bool:
        """Takes over one that the model has: its own rounding, or a cast of its pixels."""
        if node.op in ("QUANTIZE", "DEQUANTIZE"):
            (x,), (y,) = node.inputs, node.outputs
            self._integers[y] = self._as_integers(x, self._learned.get(y) or self._learned[x])
            return True
        is_cast = node.op == "CAST" and node.outputs[0].dtype == "FLOAT32"
        if is_cast and (node.inputs[0].dtype, self._dtype) == ("UINT8", "INT8"):
            (x,), (y,) = node.inputs, node.outputs
            if x in self._graph.inputs and y in self._read_as_integers:
                x.rounding, signed = Rounding.of(1), self._integer_like(y, Rounding.of(1, -128))
                self._integers[y] = self._graph.apply("QUANTIZE", [x], signed)
                return True
        return False

    def _in_integers(self, node: Node) -> bool:
        """Appends the node with integer activations, if it can have them."""
        if node.use and node.use.role in (Role.LOOKUP, Role.OTHER):
            return self._with_one_scale(node, node.use)
        inputs, outputs = _floats(node.inputs), _floats(node.outputs)
        if not (kernel := self._kernel(node)) or not inputs:
            return False
        if node.use:  # It has its bias as a further input.
            inputs = [node.inputs[2 if node.use.role is Role.TRANSPOSED else 0]]
        is_wanted = inputs[0] in self._integers or self._all_read_as_integers(outputs)
        if kernel.kind is Kind.MOVE and not is_wanted:
            return False
        found = list(filter(None, map(self._current_rounding, inputs)))
        if len(found) < len(inputs) or not (result := self._result_rounding(node, kernel, found)):
            return False
        if node.use and not self._give_weight(node, found[0]):
            return False
        own = [result] * len(inputs) if kernel.kind is Kind.JOIN else found
        new = {x: self._as_integers(x, each) for x, each in zip(inputs, own, strict=True)}
        node.inputs = [new.get(x, x) for x in node.inputs]
        self._append(node, result, max(node.version, getattr(kernel, self._dtype.lower())))
        return True

    def _result_rounding(
        self, node: Node, kernel: Kernel, inputs: list[Rounding]
    ) -> Rounding | None:
        if kernel.kind is not Kind.FREE and all(map(inputs[0].is_like, inputs)):
            return inputs[0]
        wanted = self._rounding_of(node.outputs[0])
        if not kernel.fixed or not (wanted or self._job.recipe.integer_ports):
            return wanted
        return Rounding.of(*kernel.fixed) if self._dtype == "INT8" else Rounding.of(2**-15)

    def _give_weight(self, node: Node, of_input: Rounding) -> bool:
        """Its bias becomes integers too, in steps of the input's scale times the weight's."""
        use, (step,), is_wide = node.use, of_input.scales, self._dtype == "INT16"
        if not use or not (matrix := self._job.grid_for(use, is_static=True)):
            return False
        at = 3 if use.role is Role.TRANSPOSED else 2
        bias = node.inputs[at] if at < len(node.inputs) else None
        matrix = matrix.with_bias(bias.data, step, 2**46 if is_wide else 2**30) if bias else matrix
        node.inputs[1], node.use = (weight := layouts.tensor_of(use, matrix)), None
        assert weight.rounding
        scales = weight.rounding.scales
        if matrix.bits < 8:
            node.version = integer_ops.NARROW_VERSIONS[matrix.bits, self._dtype]
        elif np.ptp(scales) <= 1e-5 * scales.max():  # Some accelerators take only one.
            scales = scales.max(keepdims=True)
            weight.rounding = Rounding(scales)
        if bias:
            integers = np.rint(bias.data / (steps := scales.astype(float) * step))
            node.inputs[at] = Tensor.of(integers.astype("i8" if is_wide else "i4"), Rounding(steps))
        return True

    def _with_one_scale(self, node: Node, use: Use) -> bool:
        """For a table that is looked up, or a weight that an op takes as it would an activation."""
        (y,), recipe = node.outputs, self._job.recipe
        keeps_grid = recipe.encoding == "packed" and use.matrix.grid
        if keeps_grid or self._dtype != "INT8" or not recipe.rounds_weights:
            return False
        is_lookup = node.op != fusing.STAND_IN
        if not self._job.may_be_static(use.place) or not (is_lookup or y in self._read_as_integers):
            return False
        integers, scale = weights.with_one_scale(use.matrix)
        self._job.note_integers(use, 8)
        self._job.static.add(use.place)
        table = Tensor.of(integers.reshape(use.shape), Rounding(scale), use.matrix.key or "")
        if is_lookup:
            node.inputs[0], node.use = table, None
            self._append(node, Rounding(scale), integer_ops.KERNELS[node.op].int8)
        else:
            self._integers[y] = table
        return True

    def _append(self, node: Node, rounding: Rounding, version: int) -> None:
        self._integers |= {y: self._integer_like(y, rounding) for y in _floats(node.outputs)}
        node.outputs, node.version = [self._integers.get(y, y) for y in node.outputs], version
        if node.op in ("ADD", "SUB"):  # By default, their int16 scales must be powers of two.
            node.options.potScaleInt16 = False
        self._job.static.add(node.place)
        self._graph.nodes.append(node)

    def _kernel(self, node: Node) -> Kernel | None:
        kernel = integer_ops.KERNELS.get(node.op)
        has_kernel = kernel and getattr(kernel, self._dtype.lower())
        return kernel if has_kernel and self._job.may_be_static(node.place) else None

    def _rounding_of(self, x: Tensor) -> Rounding | None:
        """That which the tensor is to get, if it is known."""
        if x.data is not None:
            extremes = (x.data.min(), x.data.max()) if x.data.size else None
        elif x in self._wanted:
            return self._wanted[x]
        else:
            extremes = self._job.ranges.get(x.name)
        found = extremes and scale_and_zero_point(*extremes, self._dtype.lower())
        return Rounding.of(*found) if found else None

    def _current_rounding(self, x: Tensor) -> Rounding | None:
        return self._integers[x].rounding if x in self._integers else self._rounding_of(x)

    def _of_port(self, x: Tensor) -> Rounding:
        if not (rounding := self._rounding_of(x)):
            raise ValueError(
                "int8_io needs a range for each input and output, and one has none. Pass "
                "calibration_data, or leave out int8_io."
            )
        return rounding

    def _as_integers(self, x: Tensor, rounding: Rounding) -> Tensor:
        """Appends the op that rounds it so, unless one has."""
        made = self._converted.setdefault(x, [self._integers[x]] if x in self._integers else [])
        if y := next((each for each in made if rounding.is_like(each.rounding)), None):
            return y
        made.append(y := self._integer_like(x, rounding))
        if x.data is None:
            version = 2 if self._dtype == "INT16" else 1
            return self._graph.apply("QUANTIZE", [self._integers.get(x, x)], y, None, version)
        limits = np.iinfo(self._dtype.lower())
        integers = np.rint(x.data / rounding.scales[0]) + rounding.zero_point
        y.data = np.asarray(integers.clip(limits.min, limits.max), limits.dtype)
        return y

    def _as_floats(self, x: Tensor) -> Tensor:
        if x in self._integers and x not in self._dequantized:
            version = 3 if self._dtype == "INT16" else 2
            self._graph.apply("DEQUANTIZE", [self._integers[x]], x, None, version)
            self._dequantized.add(x)
        return x

    def _integer_like(self, x: Tensor, rounding: Rounding) -> Tensor:
        return dataclasses.replace(x, dtype=self._dtype, rounding=rounding, data=None)


def _floats(tensors: list[Tensor]) -> list[Tensor]:
    return [x for x in tensors if x and x.dtype == "FLOAT32"]
