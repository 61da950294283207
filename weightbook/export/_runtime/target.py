"""A target holds all that we know of one runtime. Nothing else compares a runtime's name."""

import abc
import importlib.util
import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from keras import layers

from weightbook import _codebooks, _isolated, _stacking
from weightbook._base import files
from weightbook._codebooks import Spec
from weightbook._model import Weight
from weightbook._report import Row
from weightbook.export._lowering.evaluator import Preferences
from weightbook.export._lowering.stand_ins import Use
from weightbook.export._runtime import rounding
from weightbook.export._runtime.matrices import MAX_SIGNED, Matrix

if TYPE_CHECKING:
    from weightbook.export._lowering.program import Program
    from weightbook.export._runtime.job import Job, Recipe

# The smallest block that XNNPACK takes. Its float16 scale adds half a bit to each value.
_BLOCK_SIZE = 32
# LiteRT has no fast convolution below 8 bits, so such a one becomes a product with copied patches
# of the image. With at least this many filters, the copying is a small part of the work.
_MIN_FILTERS_FOR_PATCHES = 256
# Patches are copied a pixel at a time, which ONNX Runtime does slowly with fewer channels.
MIN_PATCH_CHANNELS = 32
_CONVOLUTIONS = layers.Conv1D, layers.Conv2D
_CELLS = layers.LSTMCell, layers.GRUCell, layers.SimpleRNNCell


class Target(abc.ABC):
    """The defaults are for a runtime whose kernels take grids.

    Attributes:
        name: That of `compress`'s `runtime`, and of the extra.
        packages: The modules that the extra brings, and the packages that they are in.
        runners: What checks a file. The first runs it as users do, and any other in another way.
        exposing_runner: What runs the file of `write_exposed`.
        converter: The class that a child process makes for `convert`.
        activations: Those that its kernels can compute.
        bits: The widths that its codebooks may have.
        encoding: That of its usual file.
        graph_bytes: About what a transformer's graph takes in a file, for each of its weights.
        input_noise: The mean square error of a product's rounded inputs, over the largest's square.
        drops_zeros: Whether pruning alone makes a file smaller.
        has_fixed_sizes: Whether a file's tensors can have no open size, and its graph no loop.
        sizes_lists, has_recurrent_ops, updates_slices: See `Preferences`.
    """

    name: str
    packages: Mapping[str, str]
    runners: tuple[type[_isolated.Runner], ...]
    exposing_runner: type[_isolated.Runner]
    converter: type
    activations: tuple[str, ...]
    bits: tuple[int, ...] = _codebooks.GRID_BITS
    encoding, graph_bytes = "packed", 1500
    has_grids, has_fixed_sizes, sizes_lists, has_recurrent_ops = True, False, True, False
    drops_zeros, updates_slices, input_noise = False, True, 2 / (12 * 255**2)

    @property
    def title(self) -> str:
        return self.runners[0].NAME

    def check_installed(self) -> None:
        missing = [p for name, p in self.packages.items() if importlib.util.find_spec(name) is None]
        if missing:
            raise ImportError(
                f"This file needs the extra `{self.name}`: pip install {' '.join(missing)}"
            )

    # What `compress` may choose.

    def why_no_codebook(self, weight: Weight) -> str | None:
        if self.has_grids and not _stacking.can_be_on_grid(weight):
            return f"not a float32 matrix, which {self.name} needs for a grid"
        return None

    def codebooks(self, weight: Weight, is_static: bool) -> list[tuple[int, str]]:
        """The bits and the granularity of each way in which the runtime can store the weight."""
        found, spec = [(bits, "channel") for bits in self.bits], self.grid(weight, 4, "channel")
        takes_blocks = _is_product_or_lookup(weight) and not is_static
        is_whole = not spec.shape[spec.block_axis] % _BLOCK_SIZE
        return [*found, (4, "block")] if takes_blocks and is_whole else found

    def grid(self, weight: Weight, bits: int, granularity: str | None) -> Spec:
        scheme = _codebooks.grid_scheme(bits, _BLOCK_SIZE if granularity == "block" else 0)
        return Spec.of(scheme, weight.shape, weight.variable.dtype, weight.channel_axes)

    def is_slow_below_8_bits(self, weight: Weight) -> bool:
        if not self.has_grids or not isinstance(weight.layer, _CONVOLUTIONS):
            return False
        *window, _, filters = weight.shape
        return math.prod(window) > 1 and filters < _MIN_FILTERS_FOR_PATCHES

    def integer_range(self, weight: Weight, spec: Spec) -> tuple[int, int]:
        """The integers that a grid should use. A wide convolution is faster without the largest."""
        lowest, highest = spec.integer_range
        if not isinstance(weight.layer, _CONVOLUTIONS):
            return lowest, highest
        *window, inputs, _ = weight.shape
        limit = MAX_SIGNED if math.prod(window) > 1 and inputs >= MIN_PATCH_CHANNELS else math.inf
        return int(max(lowest, -limit)), int(min(highest, limit))

    def bytes_of(self, spec: Spec) -> int:
        """What a weight takes in a file."""
        return spec.nbytes

    # What its kernels take.

    def preferences(self, recipe: "Recipe") -> Preferences:
        return Preferences(
            # A loop's tensors get ranges only if it is unrolled.
            unrolls_loops=self.has_fixed_sizes or recipe.integer_ports,
            sizes_lists=self.sizes_lists,
            has_recurrent_ops=self.has_recurrent_ops,
            updates_slices=self.updates_slices,
            takes_patches=lambda use: self.takes_patches(use, recipe),
            row_multiple=self.row_multiple,
        )

    @abc.abstractmethod
    def takes_patches(self, use: Use, recipe: "Recipe") -> bool:
        """Whether this convolution should become a matrix product."""

    @abc.abstractmethod
    def row_multiple(self, use: Use) -> int:
        """A grid's rows must have a multiple of so many values."""

    def why_8_bits(self, use: Use, recipe: "Recipe") -> str | None:
        """Why the kernel cannot take this grid as it is, if it cannot."""
        if use.matrix.block_size and recipe.is_static:
            return "blocks need float activations. Give compress the same `activations`"
        return None

    def largest_integer(self, matrix: Matrix) -> int:
        """For a weight that is rounded to int8."""
        return 127

    def to_int8(self, matrix: Matrix, recipe: "Recipe") -> Matrix:
        # Sharing costs a little accuracy, for which only a file of bytes that is zipped gains.
        spread = 2 if recipe.encoding == "int8" and not recipe.is_static else 1
        return rounding.to_int8(matrix, self.largest_integer(matrix), spread)

    # Its files.

    def staging(self, path: str, endpoints: Sequence[str]) -> AbstractContextManager[str]:
        """A path to write to, which takes the place of `path` if all goes well."""
        return files.replacing(path)

    @abc.abstractmethod
    def convert(self, converter: _isolated.Child, program: "Program") -> None:
        """Writes `program.converted`, or raises `NotConverted`."""

    @abc.abstractmethod
    def write(self, job: "Job") -> None: ...

    @abc.abstractmethod
    def write_exposed(self, job: "Job") -> None:
        """A file in floats whose outputs are all its tensors, by the names that `ranges` has."""

    @abc.abstractmethod
    def owns(self, path: str) -> bool:
        """Whether this local file is one of its own."""

    @abc.abstractmethod
    def describe(self, path: str) -> tuple[list[Row], str | None]:
        """The weights in a file, and the oldest release that runs it."""


class NotConverted(Exception):
    """A converter has failed.

    Attributes:
        missing: For each op that the runtime lacks, the name of one that the model has.
    """

    def __init__(self, cause: str, missing: Mapping[str, str]) -> None:
        super().__init__(" ".join(cause.split())[:300].rstrip("."))
        self.missing = missing


def _is_product_or_lookup(weight: Weight) -> bool:
    layer = weight.layer
    if isinstance(layer, _CONVOLUTIONS):
        return layer.groups == 1
    return isinstance(layer, (layers.Dense, layers.EinsumDense, layers.Embedding, *_CELLS))
