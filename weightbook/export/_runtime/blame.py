"""Finds the op at which a file starts to differ from its model."""

from typing import Any

import numpy as np
import tensorflow as tf

from weightbook import _isolated
from weightbook._isolated import Arrays
from weightbook.export._endpoints import Endpoint


def first_wrong_op(endpoint: Endpoint, batch: Arrays, output: str, found: list[list[float]]) -> str:
    """The name and type of that op, given the profiles of all that the file computes.

    A converter fuses and renames ops, so many right tensors are missing from the file. The search
    therefore goes back from the wrong output, and stops at each tensor that the file does have.
    Use it within `ExportedModel.running`.
    """
    # The floats that depend on the inputs, in the graph's order.
    derived: dict[str, tf.Tensor] = {}
    ends: list[tf.Tensor] = []

    def all_tensors(inputs: dict[str, tf.Tensor]) -> Any:
        ends.append(endpoint.call(inputs)[output])
        reached = {tensor.name for tensor in inputs.values()}
        for op in ends[0].graph.get_operations():
            if any(tensor.name in reached for tensor in op.inputs):
                reached.update(tensor.name for tensor in op.outputs)
                derived.update({t.name: t for t in op.outputs if t.dtype.is_floating})
        return dict(derived)

    tensors = {name: tf.constant(batch[name], spec.dtype) for name, spec in endpoint.specs.items()}
    values = tf.function(all_tensors, autograph=False)(tensors)

    suspects, unvisited = {ends[0].name}, [ends[0]]
    while unvisited:
        for tensor in unvisited.pop().op.inputs:
            if tensor.name in derived and tensor.name not in suspects:
                wanted = _isolated.profile(np.asarray(values[tensor.name]))
                if wanted and not _isolated.has_match(wanted, found):
                    suspects.add(tensor.name)
                    unvisited.append(tensor)
    op = next((derived[name] for name in derived if name in suspects), ends[0]).op
    return f"{op.name} ({op.type})"
