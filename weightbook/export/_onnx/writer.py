"""Runs the passes over each converted graph, and writes the file or the folder."""

import os
import shutil
from collections.abc import Callable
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


def write(job: Job, path: str) -> None:
    def edit(graph: Graph, endpoint: str) -> dict[str, str]:
        uses, prefix = _readers(graph, job), f"{endpoint}:"
        if job.recipe.is_static:
            own = {k.removeprefix(prefix): v for k, v in job.ranges.items() if k.startswith(prefix)}
            static.run(graph, uses, own, job)
        dynamic.run(graph, uses, job)
        fusing.run(graph)
        needed = [job.oldest_version or versions.OLDEST, versions.oldest(graph.nodes)]
        job.oldest_version = max(needed)
        ports = job.program.ports[endpoint]
        return {
            names.output_name(i): name + "_output" * (name in ports.inputs)
            for i, name in enumerate(ports.layer_names)
        }

    _write(job, path, edit)


def write_exposed(job: Job, path: str) -> None:
    """A file in floats, whose outputs are all the tensors that it computes from its inputs."""

    def edit(graph: Graph, endpoint: str) -> dict[str, str]:
        derived = dict.fromkeys(port.name for port in graph.model.graph.input)
        for node in graph.nodes:
            if any(x in derived for each in with_nested([node]) for x in each.input):
                derived |= dict.fromkeys(filter(None, node.output))
        return {name: f"{endpoint}:{name}" for name in derived}

    _write(job, path, edit)


def _write(job: Job, path: str, edit: Callable[[Graph, str], dict[str, str]]) -> None:
    """`edit` returns the name that each output is to have."""
    program = job.program

    def write_one(position: int, endpoint: str, file: str, shared: SharedWeights | None) -> None:
        graph = Graph(f"{program.converted}{position}")
        mending.run(graph, {node.output[0] for node in graph.nodes if _stood_for(node, job)})
        outputs = edit(graph, endpoint)
        inputs = {names.input_name(i): n for i, n in enumerate(program.ports[endpoint].inputs)}
        graph.rename_ports(inputs, outputs)
        graph.drop_unused()
        graph.rebuild(lambda node: _add_with_floats(graph, node, job))
        graph.write(file, shared)

    if len(program.ports) == 1:
        return write_one(0, next(iter(program.ports)), path, None)
    shutil.rmtree(path, ignore_errors=True)
    os.mkdir(path)
    with open(os.path.join(path, WEIGHTS_FILE), "wb") as file:
        shared = SharedWeights(file)
        for position, endpoint in enumerate(program.ports):
            write_one(position, endpoint, os.path.join(path, f"{endpoint}.onnx"), shared)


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
    job.note_floats(use, matrix if isinstance(matrix.content, Codebook) else None)
    values = decoding.OnnxOps(graph).floats(matrix)
    if matrix.shape == use.shape and not isinstance(matrix.content, Codebook):
        graph.apply("Identity", [values], node.output[0])
    else:
        graph.reshape(values, use.shape, node.output[0])
    graph.label(use)
