"""ONNX Runtime. What needs its packages is imported only when it is used."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager

from weightbook import _isolated
from weightbook._base import files
from weightbook._report import Row
from weightbook.export._lowering.program import Program
from weightbook.export._lowering.stand_ins import Role, Use
from weightbook.export._runtime import rounding
from weightbook.export._runtime.job import Job, Recipe
from weightbook.export._runtime.matrices import MAX_SIGNED, Matrix
from weightbook.export._runtime.target import MIN_PATCH_CHANNELS, NotConverted, Target

# In a folder with a model for each endpoint, this has the weights of all.
WEIGHTS_FILE = "weights.bin"
# The newest that tf2onnx writes.
_OPSET = 18
# So few clusters lose next to nothing if their integers stay within `MAX_SIGNED`.
_MAX_SIGNED_CLUSTERS = 32
# The float convolution is fast, and has a layout of its own. As a product of integers, one gains
# only with so many multiplications for each value that it reads, and for each that it writes.
_MIN_WORK_PER_VALUE = 512
# With fewer multiplications, its twenty extra ops take longer than integers save.
_MIN_WORK = 10**7


class Onnx(Target):
    name = "onnx"
    packages: Mapping[str, str] = {name: name for name in ("onnx", "onnxruntime", "tf2onnx")}
    runners = (_isolated.OnnxRunner,)
    exposing_runner, converter = _isolated.OnnxRunner, _isolated.OnnxConverter
    activations = "float", "dynamic", "int8"
    sizes_lists, has_recurrent_ops, updates_slices = False, True, False
    input_noise = 0.3 * Target.input_noise  # It rounds each block of inputs on its own.

    def takes_patches(self, use: Use, recipe: Recipe) -> bool:
        matrix, (filters, patch_size) = use.matrix, use.matrix.shape
        is_large = min(filters * math.prod(use.shape[1:3]), patch_size) >= _MIN_WORK_PER_VALUE
        is_large = is_large and use.rows * matrix.size >= _MIN_WORK
        if recipe.activations != "dynamic" or not is_large or use.shape[-1] < MIN_PATCH_CHANNELS:
            return False
        # With so many patches, the kernels for blocks and unsigned weights are no faster.
        if matrix.grid:
            return matrix.is_by_channel and matrix.can_be_signed
        return recipe.rounds_weights and self.largest_integer(matrix) <= MAX_SIGNED

    def row_multiple(self, use: Use) -> int:
        return block_size(use.matrix) if use.matrix.grid and use.role is Role.LOOKUP else 1

    def largest_integer(self, matrix: Matrix) -> int:
        return MAX_SIGNED if rounding.has_few_clusters(matrix, _MAX_SIGNED_CLUSTERS) else 127

    def staging(self, path: str, endpoints: Sequence[str]) -> AbstractContextManager[str]:
        if len(endpoints) == 1:
            return super().staging(path, endpoints)
        own = {WEIGHTS_FILE, *(f"{name}.onnx" for name in endpoints)}
        return files.replacing_folder(path, own, "an export with these endpoints")

    def convert(self, converter: _isolated.Child, program: Program) -> None:
        for signature in program.signatures:
            path, failure = f"{program.converted}.{signature}", ""
            try:
                converter.call("convert", program.folder, path, signature, _OPSET)
            except _isolated.ChildError as error:
                failure = str(error)
            missing = re.findall(r"Tensorflow op \[(.*): (\w+)\] is not supported", converter.log)
            if missing or failure:
                raise NotConverted(failure, {op: name for name, op in missing})

    def write(self, job: Job) -> None:
        from weightbook.export._onnx import writer

        writer.write(job)

    def write_exposed(self, job: Job) -> None:
        from weightbook.export._onnx import writer

        writer.write(job, is_exposed=True)

    def owns(self, path: str) -> bool:
        with open(path, "rb") as file:
            start = file.read(9)
        # ONNX has no mark of its own. Its first field is the version of the format.
        return start[:1] == b"\x08" and start[8:] != b"{"

    def describe(self, path: str) -> tuple[list[Row], str | None]:
        from weightbook.export._onnx import describing

        return describing.describe(path)


def block_size(grid: Matrix) -> int:
    """One that the fast kernels take. A grid with a scale for each channel repeats that scale."""
    return grid.block_size or next((n for n in (128, 64, 32) if not grid.shape[1] % n), 16)
