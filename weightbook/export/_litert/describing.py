"""The weights in a LiteRT file, for `weightbook inspect`."""

from weightbook._report import Row
from weightbook.export._litert import flatbuffer, floats, sparse, versions
from weightbook.export._litert.graph import Tensor


def describe(path: str) -> tuple[list[Row], str]:
    """A weight is a matrix that comes from constants alone, and that the inputs then meet."""
    graphs = flatbuffer.read(path)
    # The constants that each such tensor, or each variable, is made from.
    behind: dict[Tensor | bytes, list[Tensor]] = {}
    variables: dict[Tensor, bytes] = {}
    rows, counted = list[Row](), set[int]()
    for graph in sorted(graphs, key=lambda graph: graph.name != floats.DECODER):
        behind |= {x: [x] for x in graph.tensors() if x.data is not None}
        for node in graph.nodes:
            inputs = [variables.get(x, x) for x in node.inputs if x]
            if node.op == "VAR_HANDLE":
                variables[node.outputs[0]] = node.options.sharedName
            elif node.op == "ASSIGN_VARIABLE" and inputs[1] in behind:
                behind[inputs[0]] = behind[inputs[1]]
            elif all(x in behind for x in inputs):
                behind |= {y: [c for x in inputs for c in behind[x]] for y in node.outputs}
            else:
                for x in (x for x in node.inputs if x in behind and _is_matrix(x)):
                    if size := sum(_new_bytes(each, counted) for each in behind[x]):
                        names = (each.name for each in (*behind[x], x) if each.name)
                        name = next(names, f"{node.op} {len(rows)}")
                        rows.append(Row.in_runtime(name, x.shape, size))
    return rows, versions.oldest(graphs)


def _is_matrix(tensor: Tensor) -> bool:
    return len(tensor.shape or ()) > 1 and tensor.dtype not in ("INT32", "INT64", "BOOL")


def _new_bytes(constant: Tensor, counted: set[int]) -> int:
    """Several tensors may share a buffer, as the two uses of a tied weight do."""
    assert constant.data is not None
    if (address := constant.data.ctypes.data) in counted:
        return 0
    counted.add(address)
    scales = constant.rounding.scales.nbytes if constant.rounding else 0
    return constant.data.nbytes + scales + sparse.bytes_of_indices(constant)
