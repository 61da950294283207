"""Runs the passes over a converted graph, and writes the file."""

from weightbook.export._litert import (
    dynamic,
    flatbuffer,
    floats,
    fusing,
    micro_ops,
    slow_ops,
    sparse,
    static,
    tables,
    versions,
)
from weightbook.export._litert.graph import Graph
from weightbook.export._lowering import program as names
from weightbook.export._lowering.program import Program
from weightbook.export._runtime.job import Job


def write(job: Job) -> None:
    graphs = _read(job.program)
    for graph in graphs:
        if job.recipe.is_static:
            static.run(graph, job)
        slow_ops.run(graph)
        sparse.run(graph, job)
        dynamic.run(graph, job)
    floats.run(graphs, job, can_decode=True)
    _finish(graphs, job)
    job.oldest_version, job.not_on_gpu = versions.oldest(graphs), versions.not_on_gpu(graphs)
    flatbuffer.write(graphs, job.path, versions.refused_before(job.oldest_version))


def write_for_micro(job: Job) -> None:
    graphs = _read(job.program)
    for graph in graphs:
        micro_ops.run(graph)
        if job.recipe.is_static:
            static.run(graph, job)
        micro_ops.cast_bytes(graph)
    floats.run(graphs, job, can_decode=False)
    _finish(graphs, job)
    tables.write(graphs, job.path)


def write_exposed(job: Job) -> None:
    """A file in floats, whose outputs are all the float tensors that it computes."""
    graphs = _read(job.program)
    for graph in (each for each in graphs if each.endpoint):
        computed = (y for node in graph.nodes if node.op != fusing.STAND_IN for y in node.outputs)
        exposed = [x for x in (*graph.inputs, *computed) if x.dtype == "FLOAT32"]
        graph.outputs, graph.output_names = exposed, [x.name for x in exposed]
    floats.run(graphs, job, can_decode=False)
    flatbuffer.write(graphs, job.path)


def _read(program: Program) -> list[Graph]:
    """With the user's names for the ports, a place for each node, and a name for each tensor."""
    graphs = flatbuffer.read(program.converted)
    endpoints = dict(zip(program.signatures, program.ports, strict=True))
    for position, graph in enumerate(graphs):
        places = {y: program.places.of_converted(y.name) for y in graph.tensors()}
        if graph.endpoint:
            graph.name = graph.endpoint = endpoints[graph.endpoint]
            ports = program.ports[graph.endpoint]
            inputs = dict(zip(graph.input_names, graph.inputs, strict=True))
            outputs = dict(zip(graph.output_names, graph.outputs, strict=True))
            graph.input_names, graph.output_names = ports.inputs, list(ports.outputs)
            graph.inputs = [inputs[names.input_name(i)] for i in range(len(inputs))]
            graph.outputs = [outputs[names.output_name(i)] for i in range(len(outputs))]
            places |= zip(graph.outputs, ports.outputs.values(), strict=True)
        for node in reversed(graph.nodes):  # One that the converter added goes with its reader.
            node.place = next(filter(None, map(places.get, node.outputs)), "")
            places |= {x: node.place for x in node.inputs if x and not places[x]}
        for number, x in enumerate(graph.tensors()):
            x.name = "" if x.data is not None else f"{position}:{number}"
        fusing.run(graph, program.uses)
    return graphs


def _finish(graphs: list[Graph], job: Job) -> None:
    """A port keeps the name that a converter gives it, and a weight has its key."""
    for graph in graphs:
        graph.drop_unused()
        graph.merge_constants()
        for node in graph.nodes:
            job.places_of_ops.setdefault(node.op, []).append(node.place)
            for y in node.outputs if node.op != "READ_VARIABLE" else []:
                y.name = node.place
        for x, name in zip(graph.outputs, graph.output_names, strict=False):
            x.name = name
        for x, name in zip(graph.inputs, graph.input_names, strict=False):
            x.name = f"{graph.endpoint}_{name}:0"
