"""Launches a Triton kernel from a TensorFlow graph, through XLA's custom call for PTX.

TensorFlow's own custom-call op needs every shape while tracing. So the call is wrapped in a small
StableHLO module, written here as text. A module may leave sizes unknown, and XLA fills them in
when it compiles for the inputs that it meets.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from weightbook._compat import tf_functions
from weightbook.kernels._triton import calls, ptx

_PLATFORMS = "CPU", "CUDA"
_TYPES = {
    **{"float16": "f16", "bfloat16": "bf16", "float32": "f32", "float64": "f64"},
    **{"uint8": "ui8", "uint16": "ui16", "int32": "i32", "int64": "i64"},
}
# With several platforms, a module's first argument is the index of the one it is compiled for.
_IS_CUDA = """
module {
  func.func public @main(%platform: tensor<i32>) -> tensor<i1> {
    %0 = stablehlo.convert %platform : (tensor<i32>) -> tensor<i1>
    return %0 : tensor<i1>
  }
}
"""


def is_cuda() -> tf.Tensor:
    """Whether XLA is compiling for a GPU. It is a constant there, so a branch on it is free."""
    result = tf.TensorSpec([], tf.bool)
    return tf_functions.call_module(_IS_CUDA, [], [result], _PLATFORMS)[0]


class Launcher:
    """A `calls.Launcher` for tensors, inside a jitted function.

    With `allow_cpu`, that function also compiles for a CPU, which must never reach the launches.
    """

    def __init__(self, architecture: int, allow_cpu: bool) -> None:
        self._architecture = architecture
        self._platforms = _PLATFORMS if allow_cpu else ("CUDA",)

    def shape_of(self, array: tf.Tensor) -> list[Any]:
        return [tf.shape(array, tf.int64)[i] if n is None else n for i, n in enumerate(array.shape)]

    def launch(self, call: calls.Call, *operands: tf.Tensor) -> list[tf.Tensor]:
        kernel = ptx.compiled(call.kernel, ptx.pointer_types(call, operands), self._architecture)
        inputs = [_vector([*call.sizes, calls.END_OF_SIZES]), *operands]
        results = [
            tf.TensorSpec([n if isinstance(n, int) else None for n in shape], dtype)
            for shape, dtype in call.results
        ]
        # A module can learn an unknown size only from the shape of an argument. So each result's
        # shape is passed in by a "carrier": a tensor of that shape and one more axis, of size 0.
        carriers = [tf.zeros(_vector([*shape, 0]), tf.int32) for shape, _ in call.results]
        module = _module(kernel.backend_config(call.grid), inputs, results, self._platforms)
        return tf_functions.call_module(module, inputs + carriers, results, self._platforms)


def _vector(sizes: Iterable[calls.Size]) -> tf.Tensor:
    return tf.stack([tf.convert_to_tensor(size, tf.int64) for size in sizes])


def _module(
    config: str,
    inputs: Sequence[tf.Tensor],
    results: Sequence[tf.TensorSpec],
    platforms: Sequence[str],
) -> str:
    """A module that reads the shapes of the results from the carriers, and makes the call."""
    operands = {f"%input{i}": _type(x.shape, x.dtype) for i, x in enumerate(inputs)}
    arguments = {"%platform": "tensor<i32>"} if len(platforms) > 1 else {}
    arguments |= operands
    lines = []
    for i, result in enumerate(results):
        arguments[f"%carrier{i}"] = carrier = _type([*result.shape, 0], tf.int32)
        operands[f"%shape{i}"] = _type([result.shape.rank], tf.int32)
        lines += _read_shape(f"%carrier{i}", carrier, result.shape.rank, f"%shape{i}")

    ranks = [x.shape.rank for x in inputs] + [1] * len(results)
    types = ", ".join(_type(result.shape, result.dtype) for result in results)
    names = ", ".join(f"%result{i}" for i in range(len(results)))
    shapes = list(range(len(inputs), len(operands)))
    body = "\n".join(lines)
    return f"""
module attributes {{jax.uses_shape_polymorphism = true}} {{
  func.func public @main({", ".join(map(": ".join, arguments.items()))}) -> ({types}) {{
    {body}
    {names} = stablehlo.custom_call @{ptx.quoted(ptx.TARGET)}({", ".join(operands)}) {{
      backend_config = {ptx.quoted(config)},
      indices_of_shape_operands = dense<{shapes}> : tensor<{len(shapes)}xi64>,
      operand_layouts = [{", ".join(map(_row_major, ranks))}],
      result_layouts = [{", ".join(_row_major(result.shape.rank) for result in results)}]
    }} : ({", ".join(operands.values())}) -> ({types})
    return {names} : {types}
  }}
}}
"""


def _read_shape(source: str, source_type: str, rank: int, name: str) -> list[str]:
    """The lines that put the first sizes of `source` into the vector `name`."""
    lines, sizes = [], [f"{name}_{axis}" for axis in range(rank)]
    for axis, size in enumerate(sizes):
        lines += [
            f"{size}_scalar = stablehlo.get_dimension_size {source}, dim = {axis}"
            f" : ({source_type}) -> tensor<i32>",
            f"{size} = stablehlo.reshape {size}_scalar : (tensor<i32>) -> tensor<1xi32>",
        ]
    types = ", ".join(["tensor<1xi32>"] * rank)
    joined = f"stablehlo.concatenate {', '.join(sizes)}, dim = 0 : ({types}) -> tensor<{rank}xi32>"
    return [*lines, f"{name} = {joined}"]


def _type(shape: Iterable[int | None], dtype: tf.DType) -> str:
    sizes = "".join("?x" if size is None else f"{size}x" for size in shape)
    return f"tensor<{sizes}{_TYPES[dtype.name]}>"


def _row_major(rank: int) -> str:
    """Without a layout, XLA is free to hand the kernel a transposed buffer."""
    return f"dense<{list(reversed(range(rank)))}> : tensor<{rank}xindex>"
