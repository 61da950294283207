"""Compiles a kernel to PTX that XLA can launch. This needs no GPU."""

import dataclasses
import functools
import hashlib
import importlib
import re
import textwrap
from collections.abc import Sequence
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from weightbook.kernels._triton import calls

# The name of XLA's custom call that launches PTX.
TARGET = "__gpu$xla.gpu.ptx"

_OPTIONS = {
    "num_stages": 1,  # No pipelining of loads, which would go through shared memory.
    "enable_fp_fusion": False,  # Round after each operation, as NumPy does.
    "ptx_version": 80,  # Every driver for CUDA 12 loads it.
}
_TYPES = {
    **{"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "float64": "fp64"},
    **{"uint8": "u8", "uint16": "u16", "int32": "i32", "int64": "i64"},
}


@dataclasses.dataclass(frozen=True)
class Compiled:
    name: str
    ptx: str
    threads: int
    shared_bytes: int

    def backend_config(self, grid: Sequence[int]) -> str:
        """The kernel and how to launch it, as the MLIR dictionary that the custom call reads."""
        numbers = dict(zip(("grid_x", "grid_y", "grid_z"), grid, strict=True))
        numbers |= {"block_x": self.threads, "block_y": 1, "block_z": 1}
        numbers["shared_mem_bytes"] = self.shared_bytes
        texts = {"name": self.name, "kernel_type": "ptx", "kernel_data": self.ptx}
        fields = [f"{key} = {quoted(text)}" for key, text in texts.items()]
        fields += [f"{key} = {number} : i32" for key, number in numbers.items()]
        return "{" + ", ".join(fields) + "}"


def quoted(text: str) -> str:
    """`text` as a string literal in MLIR."""
    return '"' + re.sub(r'["\\\n\t]', lambda match: f"\\{ord(match[0]):02X}", text) + '"'


def pointer_types(call: calls.Call, operands: Sequence[Any]) -> tuple[str, ...]:
    return "int64", *(x.dtype.name for x in operands), *(dtype for _, dtype in call.results)


def function_of(kernel: calls.Kernel) -> Any:
    """The `triton.jit` function that `kernel` names."""
    return getattr(importlib.import_module(f"{__package__}.device.{kernel.module}"), kernel.name)


def pointer_names(kernel: calls.Kernel) -> list[str]:
    constants = dict(kernel.constants)
    return [name for name in function_of(kernel).arg_names if name not in constants]


@functools.cache
def compiled(kernel: calls.Kernel, types: tuple[str, ...], architecture: int) -> Compiled:
    """Compiles the kernel for pointers to these types. Triton also caches the result on disk."""
    function, constants = function_of(kernel), dict(kernel.constants)
    names = pointer_names(kernel)
    pointers = {name: f"*{_TYPES[dtype]}" for name, dtype in zip(names, types, strict=True)}
    source = ASTSource(
        function,
        {name: pointers.get(name, "constexpr") for name in function.arg_names},
        constants,
        # XLA aligns every buffer at least this well.
        {(function.arg_names.index(name),): [["tt.divisibility", 16]] for name in names},
    )
    # A tile of several channels needs more registers, and so do 64-bit pointers into a table that
    # is not staged. Left to choose its own limit, the assembler spills a few of them to memory.
    needs_more = constants.get("CHANNELS", 1) > 1 or not constants.get("STAGED", True)
    options = {**_OPTIONS, "maxnreg": 255} if needs_more else _OPTIONS
    options = {**options, "num_warps": kernel.warps}
    try:
        result = triton.compile(source, GPUTarget("cuda", architecture, 32), options)
    except Exception as error:  # Its stages, its tools and its cache each have their own errors.
        cause = f"{type(error).__name__}: {textwrap.shorten(str(error), 200)}"
        raise calls.CompileError(f"Triton could not compile {kernel.name} ({cause})") from error
    ptx = _without_scratch_parameters(
        _without_debug_info(result.asm["ptx"]), kernel.name, len(names)
    )
    # Each version gets its own name, which tells them apart in a profile.
    name = f"weightbook_{kernel.name}_{hashlib.sha256(ptx.encode()).hexdigest()[:8]}"
    ptx = re.sub(rf"\b{kernel.name}(?=\(|_param_)", name, ptx)
    return Compiled(name, ptx, 32 * result.metadata.num_warps, result.metadata.shared)


def _without_debug_info(ptx: str) -> str:
    """Drops the debug information, which is half of the text and holds this machine's paths."""
    ptx = re.sub(r"\.section\s+\.debug.*?\}", "", ptx, flags=re.DOTALL)
    ptx = re.sub(r"//.*|^\s*\.(loc|file)\s.*", "", ptx, flags=re.MULTILINE)
    return re.sub(r"\s*\n\s*", "\n", ptx.replace(", debug", "")).lstrip()


def _without_scratch_parameters(ptx: str, name: str, count: int) -> str:
    """Drops the scratch pointers that Triton appends, since XLA passes only the buffers."""
    entry = re.search(rf"\.entry {name}\((.*?)\)", ptx, re.DOTALL)
    parameters = entry[1].split(",") if entry else []
    scratch = [parameter.split()[-1] for parameter in parameters[count:]]
    if not entry or len(parameters) < count or any(f"[{p}]" in ptx for p in scratch):
        raise calls.CompileError(
            f"Triton {triton.__version__} gave {name} parameters that XLA cannot pass; "
            "install Triton 3.6 to 3.9"
        )
    return ptx[: entry.start(1)] + ",".join(parameters[:count]) + ptx[entry.end(1) :]
