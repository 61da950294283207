"""LiteRT and LiteRT Micro. What needs their packages is imported only when it is used."""

import math
import mmap
import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager

from weightbook import _isolated, _stacking
from weightbook._codebooks import Spec
from weightbook._model import Weight
from weightbook._report import Row
from weightbook.export._lowering.program import Program
from weightbook.export._lowering.stand_ins import Role, Use
from weightbook.export._runtime import rounding
from weightbook.export._runtime.job import Job, Recipe
from weightbook.export._runtime.matrices import Matrix
from weightbook.export._runtime.target import NotConverted, Target

# Below 8 bits, some releases refuse a product with fewer outputs, and others give zeros.
_MIN_NARROW_CHANNELS = 4


class LiteRT(Target):
    name = "litert"
    packages: Mapping[str, str] = {"ai_edge_litert": "ai-edge-litert"}
    runners: tuple[type[_isolated.Runner], ...] = _isolated.LiteRTRunner, _isolated.BuiltInRunner
    exposing_runner, converter = _isolated.LiteRTRunner, _isolated.LiteRTConverter
    activations: tuple[str, ...] = "float", "dynamic", "int8", "int16"
    drops_zeros = True

    def takes_patches(self, use: Use, recipe: Recipe) -> bool:
        # Below 8 bits, CONV_2D is slow at best. With blocks or 2 bits, it is silently wrong.
        grid = use.matrix.grid
        is_narrow = grid and (grid.bits < 8 or grid.column_factors) and recipe.encoding == "packed"
        return bool(is_narrow and recipe.activations != "float" and not self._unfit(use, recipe))

    def row_multiple(self, use: Use) -> int:
        return 8 // use.matrix.bits if use.matrix.grid else 1  # Each starts on a whole byte.

    def why_8_bits(self, use: Use, recipe: Recipe) -> str | None:
        grid = use.matrix.grid
        if not grid or grid.bits == 8 or (use.role is Role.LOOKUP and not recipe.integer_ports):
            return None
        why = self._unfit(use, recipe)
        return why or (None if use.role is Role.PRODUCT else f"its {use.role.value} takes no fewer")

    def _unfit(self, use: Use, recipe: Recipe) -> str | None:
        """Why no matrix product can have this narrow grid."""
        matrix = use.matrix
        if matrix.shape[0] < _MIN_NARROW_CHANNELS:
            return "too few outputs for a narrower kernel"
        is_4_bits = matrix.grid and matrix.bits == 4 and not matrix.block_size
        if is_4_bits and matrix.integers.min() == -8:
            return "it holds -8, which LiteRT before 2.4 gets wrong. Compress the model again"
        return super().why_8_bits(use, recipe)

    def convert(self, converter: _isolated.Child, program: Program) -> None:
        try:
            converter.call("convert", program.folder, program.converted, program.signatures)
        except _isolated.ChildError as error:
            # Each such line starts with the nested names of the op.
            lines = re.findall(r"(.*)'tf\.(\w+)' op is neither a custom op nor a flex", str(error))
            causes = re.findall(r"error: (.*)", str(error)) or [str(error)]
            raise NotConverted(causes[0], {op: place for place, op in lines}) from None

    def write(self, job: Job) -> None:
        from weightbook.export._litert import writer

        writer.write(job)

    def write_exposed(self, job: Job) -> None:
        from weightbook.export._litert import writer

        writer.write_exposed(job)

    def owns(self, path: str) -> bool:
        return _is_litert(path) and not _is_micro(path)

    def describe(self, path: str) -> tuple[list[Row], str | None]:
        from weightbook.export._litert import describing

        return describing.describe(path)


class Micro(LiteRT):
    name = "micro"
    packages: Mapping[str, str] = {**LiteRT.packages, "tflite_micro": "tflite-micro"}
    runners = (_isolated.MicroRunner,)
    activations = "float", "int8", "int16"
    bits = tuple(range(1, 9))
    encoding, graph_bytes = "int8", 0
    has_grids, has_fixed_sizes, drops_zeros = False, True, False

    def codebooks(self, weight: Weight, is_static: bool) -> list[tuple[int, str]]:
        # One table for the weight, and the scale that int8 has for each channel in any case.
        granularities = ["group" if _stacking.can_be_grouped(weight) else "tensor"]
        granularities += ["channel"] if weight.channel_axes else []
        return [(bits, granularity) for granularity in granularities for bits in self.bits]

    def bytes_of(self, spec: Spec) -> int:
        # Each centroid takes a byte. At 8 bits there is no table, and the values are stored.
        tables = math.prod(spec.table_shape) if spec.bits < 8 else 0
        return math.ceil(spec.size * spec.bits / 8) + tables

    def row_multiple(self, use: Use) -> int:
        return 1

    def to_int8(self, matrix: Matrix, recipe: Recipe) -> Matrix:
        return rounding.to_int8(matrix, 127, math.inf)  # So that one table is enough.

    def staging(self, path: str, endpoints: Sequence[str]) -> AbstractContextManager[str]:
        if len(endpoints) > 1:
            raise ValueError(f"{self.title} runs one endpoint of a file. Write a file for each.")
        return super().staging(path, endpoints)

    def write(self, job: Job) -> None:
        from weightbook.export._litert import writer

        writer.write_for_micro(job)

    def owns(self, path: str) -> bool:
        return _is_litert(path) and _is_micro(path)

    def describe(self, path: str) -> tuple[list[Row], str | None]:
        return super().describe(path)[0], None


def _is_litert(path: str) -> bool:
    with open(path, "rb") as file:
        return file.read(8)[4:] == b"TFL3"


def _is_micro(path: str) -> bool:
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return data.find(_isolated.MicroRunner.OWN_OP) >= 0
