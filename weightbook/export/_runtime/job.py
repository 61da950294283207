"""One try at writing a file: what is asked for, and what has become of each weight."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from weightbook._codebooks import Codebook
from weightbook.export._lowering.stand_ins import Role, Use
from weightbook.export._runtime.matrices import Matrix
from weightbook.export._runtime.report import WeightReport

if TYPE_CHECKING:
    from weightbook.export._lowering.program import Program
    from weightbook.export._runtime.target import Target

# A tensor with larger values holds masks, which would leave no step for its other values.
_MAX_RANGE = 1e7
_MIN_RANGE = 1e-6


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How a file stores its weights, and how it computes its activations.

    Attributes:
        encoding: "packed", "dense" or "int8", as in `save_litert`.
        activations: "float", "dynamic", "int8" or "int16".
        calibrates: Whether their ranges are measured, where the model has not learned them.
        rounds_weights: Whether a weight that is on no grid is rounded to int8.
        integer_ports: Whether the inputs and outputs are integers too.
        generates: Whether the same products take a prompt, and then one token at a time.
    """

    encoding: str = "packed"
    activations: str = "dynamic"
    calibrates: bool = False
    rounds_weights: bool = False
    integer_ports: bool = False
    generates: bool = False

    @property
    def is_static(self) -> bool:
        return self.activations in ("int8", "int16")


@dataclasses.dataclass
class Job:
    """The passes ask this which weights to use, and it keeps the account.

    Attributes:
        ranges: The lowest and highest value of each tensor in calibration, by its name.
        not_static: The places that must not have integer activations.
        floats: Those that must not have integer products either.
        static, dynamic: The places that have got the one, or the other.
        places_of_ops: For a runtime whose errors name only the type of an op, where each is.
    """

    target: "Target"
    recipe: Recipe
    program: "Program"
    path: str
    ranges: Mapping[str, tuple[float, float]] = dataclasses.field(default_factory=dict)
    not_static: frozenset[str] = frozenset()
    floats: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        self.static: set[str] = set()
        self.dynamic: set[str] = set()
        self.weights: dict[str, WeightReport] = {}
        self.oldest_version: str | None = None
        self.not_on_gpu: list[str] | None = None
        self.places_of_ops: dict[str, list[str]] = {}
        self._declined: dict[Use, str] = {}
        # If one use of a tied weight needs 8 bits, the other can share its bytes.
        uses = ((use, self.target.why_8_bits(use, self.recipe)) for use in self.program.uses)
        self._widened = {
            use.matrix.key: why for use, why in uses if why and use.role is Role.PRODUCT
        }

    def without(self, floats: Iterable[str] = (), not_static: Iterable[str] = ()) -> "Job":
        """A new try, in which these places too do without integers."""
        floats, not_static = self.floats.union(floats), self.not_static.union(not_static)
        return dataclasses.replace(self, floats=floats, not_static=not_static)

    @property
    def float_layers(self) -> list[str]:
        return sorted(place or "the converter's own ops" for place in self.floats | self.not_static)

    def write(self) -> None:
        self.target.write(self)

    def write_exposed(self) -> str:
        """Writes a file in floats whose outputs are all its tensors, and returns its path."""
        path = f"{self.path}.exposed"
        self.target.write_exposed(Job(self.target, Recipe(activations="float"), self.program, path))
        return path

    def may_be_static(self, place: str) -> bool:
        return place not in self.not_static and place not in self.floats

    def grid_for(self, use: Use, is_static: bool) -> Matrix | None:
        """The integers for a kernel to multiply with, if it may have any."""
        matrix, recipe, is_lookup = use.matrix, self.recipe, use.role is Role.LOOKUP
        if not (matrix.grid or recipe.rounds_weights):
            return None
        why = self.target.why_8_bits(use, recipe) or self._widened.get(matrix.key)
        if use.place in self.floats or recipe.activations == "float":
            if not (is_lookup and matrix.grid):  # Looking up rounds nothing.
                return None
        elif why or recipe.encoding == "int8" or not matrix.grid:
            matrix = self.target.to_int8(matrix, recipe)
        if not is_lookup or matrix is not use.matrix:
            (self.static if is_static else self.dynamic).add(use.place)
        self.note_integers(use, matrix.bits, why if matrix is not use.matrix else None)
        return matrix

    def floats_for(self, use: Use) -> Matrix:
        """What to store for an op that computes in floats."""
        is_clustered = isinstance(use.matrix.content, Codebook)
        is_int8 = self.recipe.encoding == "int8" and self.recipe.rounds_weights
        if not is_int8 or use.place in self.floats or use.matrix.grid:
            return use.matrix
        if not is_clustered and self.recipe.activations != "float":
            return use.matrix
        self.dynamic.add(use.place)
        return self.target.to_int8(use.matrix, self.recipe)

    def decline(self, use: Use, reason: str) -> bool:
        """For a pass that has no kernel for this use. It returns False."""
        self._declined[use] = reason
        return False

    def note_integers(self, use: Use, bits: int, why: str | None = None) -> None:
        """`why` says why it has 8 bits, where its grid has fewer."""
        why = why if self.recipe.encoding == "packed" else None
        if (key := use.matrix.key) and key not in self.weights:
            self.weights[key] = WeightReport("integer", bits, why or "")

    def note_floats(self, use: Use, bits: int | None = None) -> None:
        """`bits` are those of what is decoded, unless the file holds the floats themselves."""
        state = "decoded" if bits else "float"
        self.note(use, WeightReport(state, bits or 32, self._why_floats(use)))

    def note(self, use: Use, report: WeightReport) -> None:
        if use.matrix.key:
            self.weights[use.matrix.key] = report

    def _why_floats(self, use: Use) -> str:
        if self.recipe.encoding == "dense":
            return "the dense encoding"
        if use.place in self.floats:
            return "integers ruin its layer's result"
        if self.recipe.activations == "float":
            return "float activations"
        if not (use.matrix.grid or self.recipe.rounds_weights):
            if not isinstance(use.matrix.content, Codebook):
                return "not compressed"
            return (
                "a free codebook. For integers, give compress a runtime, or export with "
                'encoding="int8" and activations="dynamic"'
            )
        return self._declined.get(use, f"no integer kernel for its {use.role.value}")


def scale_and_zero_point(low: float, high: float, dtype: str = "int8") -> tuple[float, int] | None:
    """Those that cover a range, with zero exact. Kernels for int16 take no zero point."""
    low, high = min(float(low), 0), max(float(high), 0)
    if not high - low < _MAX_RANGE:
        return None
    if dtype == "int16":
        return max(-low, high, _MIN_RANGE) / 32767, 0
    scale = max(high - low, _MIN_RANGE) / 255
    return scale, int(np.rint(-low / scale)) - 128
