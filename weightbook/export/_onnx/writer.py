"""Runs the passes over each converted graph, and writes the file or the folder."""

import os
import shutil
from typing import Any

from weightbook._codebooks import Codebook
from weightbook.export._lowering import program as names
from weightbook.export._lowering import stand_ins
from weightbook.export._lowering.stand_ins import Role, Use
from weightbook.export._onnx import decoding, dynamic, fusing, mending, static, versions
from weightbook.export._onnx.graph import Graph, SharedWeights, attributes_of, with_nested
from weightbook.export._onnx.target import WEIGHTS_FILE
from weightbook.export._runtime.job import Job

# For each op, the roles of its weight, and the weight's position among its inputs.
_READERS = {
    "MatMul": ([Role.PRODUCT], 1),
    "Gemm": ([Role.PRODUCT], 1),
    "Conv": ([Role.CONVOLUTION, Role.DEPTHWISE], 1),
    "ConvTranspose": ([Role.TRANSPOSED], 1),
    "Gather": ([Role.LOOKUP], 0),
}


def write(job: Job, is_exposed: bool = False) -> None:
    """An exposed file is in floats. Its outputs are all the tensors that depend on its inputs."""
    if len(job.program.ports) == 1:
        (endpoint,) = job.program.ports
        return _graph(job, endpoint, is_exposed).write(job.path)
    shutil.rmtree(job.path, ignore_errors=True)
    os.mkdir(job.path)
    with open(os.path.join(job.path, WEIGHTS_FILE), "wb") as file:
        shared = SharedWeights(file)
        for endpoint in job.program.ports:
            path = os.path.join(job.path, f"{endpoint}.onnx")
            _graph(job, endpoint, is_exposed).write(path, shared)


def _graph(job: Job, endpoint: str, is_exposed: bool) -> Graph:
    ports = job.program.ports[endpoint]
    graph = Graph(f"{job.program.converted}.{ports.saved_name}")
    mending.run(graph, {node.output[0] for node in graph.nodes if _stood_for(node, job)})
    if is_exposed:
        outputs = {name: f"{endpoint}:{name}" for name in _from_inputs(graph)}
    else:
        _optimize(graph, job, endpoint)
        own = (f"{name}_output" if name in ports.inputs else name for name in ports.layer_names)
        outputs = {names.output_name(i): name for i, name in enumerate(own)}
    graph.rename_ports({names.input_name(i): name for i, name in enumerate(ports.inputs)}, outputs)
    graph.drop_unused()
    graph.rebuild(lambda node: _add_with_floats(graph, node, job))
    return graph


def _optimize(graph: Graph, job: Job, endpoint: str) -> None:
    uses, prefix = _readers(graph, job), f"{endpoint}:"
    if job.recipe.is_static:
        own = {k.removeprefix(prefix): v for k, v in job.ranges.items() if k.startswith(prefix)}
        static.run(graph, uses, own, job)
    dynamic.run(graph, uses, job)
    fusing.run(graph)
    job.oldest_version = max(job.oldest_version or versions.OLDEST, versions.oldest(graph.nodes))


def _from_inputs(graph: Graph) -> list[str]:
    """The inputs, and the tensors that are computed from them."""
    derived = dict.fromkeys(port.name for port in graph.model.graph.input)
    for node in graph.nodes:
        if any(x in derived for each in with_nested([node]) for x in each.input):
            derived |= dict.fromkeys(filter(None, node.output))
    return list(derived)


def _readers(graph: Graph, job: Job) -> dict[str, Use]:
    """For each node that reads a stand-in in its role, by the name of its output."""
    weights: dict[str, Use] = {}
    found = {}
    for node in with_nested(graph.nodes):
        if use := _stood_for(node, job):
            weights[node.output[0]] = use
        elif node.op_type in ("Identity", "Reshape", "Transpose") and node.input[0] in weights:
            # However the converter has come there, the reader's own layout is known.
            weights[node.output[0]] = weights[node.input[0]]
        elif node.op_type in _READERS:
            (roles, position), attributes = _READERS[node.op_type], attributes_of(node)
            is_usual = all(attributes.get(name, 1) == 1 for name in ("alpha", "beta"))
            is_usual &= not (attributes.get("transA") or attributes.get("axis"))
            if (use := weights.get(node.input[position])) and use.role in roles and is_usual:
                found[node.output[0]] = use
    return found


def _stood_for(node: Any, job: Job) -> Use | None:
    is_stand_in = node.op_type == "RandomUniform" and stand_ins.NAME in node.name
    return job.program.uses[int(attributes_of(node)["seed"])] if is_stand_in else None


def _add_with_floats(graph: Graph, node: Any, job: Job) -> None:
    if not (use := _stood_for(node, job)):
        graph.nodes.append(node)
        return
    matrix = job.floats_for(use)
    job.note_floats(use, matrix.bits if isinstance(matrix.content, Codebook) else None)
    values = decoding.OnnxOps(graph).floats(matrix)
    if matrix.shape == use.shape and not isinstance(matrix.content, Codebook):
        graph.apply("Identity", [values], node.output[0])
    else:
        graph.reshape(values, use.shape, node.output[0])
    graph.label(use)
