"""The inputs that the kernels are checked and timed on."""

import dataclasses
import statistics
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np

from weightbook import _codebooks
from weightbook.kernels._selfcheck import reference

FLOATS = "float32", "float16", "bfloat16"

# A layout, k and type for each form of tile, with sizes that fill the tiles and sizes that do not.
_CASES = (
    ((1, 1, 2051), 16, "float32"),
    ((1, 1, 2048), 256, "float32"),
    ((1, 1, 700), 300, "float16"),
    ((1, 1, 1028), 2, "bfloat16"),
    ((1, 1, 0), 16, "float32"),
    ((37, 36, 1), 16, "float32"),
    ((70, 3, 1), 40, "bfloat16"),
    ((1, 19, 50), 5, "float16"),
    ((1, 2, 1100), 17, "float32"),
    ((3, 5, 7), 3, "float32"),
)

# The jobs whose public function has another name.
_PUBLIC_NAMES = {
    "snap": "snap_to_centroids",
    "gather_rows": "embedding_gather",
    "gather_packed_rows": "packed_embedding_gather",
}


@dataclasses.dataclass(frozen=True)
class Problem:
    """The arguments for the function named `job`, both in `_triton.jobs` and in `reference`."""

    job: str
    label: str
    operands: tuple[np.ndarray, ...]
    options: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def description(self) -> str:
        if not self.options.get("gather", True):
            return f"nearest_centroid, {self.label}"
        return f"{_PUBLIC_NAMES.get(self.job, self.job)}, {self.label}"

    def mismatch(self, results: list[np.ndarray]) -> str | None:
        """How `results` differ from NumPy's, or None if they do not."""
        expected = getattr(reference, self.job)(*self.operands, **self.options)
        for result, wanted in zip(results, expected, strict=True):
            if result.shape != wanted.shape:
                return f"the shape is {result.shape}, not {wanted.shape}"
            found, wanted = result.astype(np.float64), wanted.astype(np.float64)
            with np.errstate(invalid="ignore"):
                close = np.abs(found - wanted) <= self._tolerance(wanted)
            wrong = ~(close | (found == wanted) | (np.isnan(found) & np.isnan(wanted)))
            if wrong.any():
                at = tuple(map(int, np.argwhere(wrong)[0]))
                return f"{wrong.sum()} values differ; at {at} is {found[at]}, not {wanted[at]}"
        return None

    def _tolerance(self, sums: np.ndarray) -> Any:
        """The error to allow. Only sums have any: from adding in float32, and a last rounding."""
        gradient = self.operands[0]
        if self.job != "centroid_gradient" or gradient.dtype.kind == "i":
            return 0.0
        (total,) = reference.centroid_gradient(np.abs(gradient), self.operands[1], **self.options)
        bound = 1e-6 * total + float(ml_dtypes.finfo(gradient.dtype).eps) * np.abs(sums)
        return np.where(np.isfinite(bound), bound, 0.0)


def to_check() -> Iterator[Problem]:
    """Problems that are small enough for Triton's interpreter."""
    rng = np.random.default_rng(0)
    for layout, k, dtype in _CASES:
        label = f"{'x'.join(map(str, layout))} {dtype}, k={k}"
        values, codebooks = _normal(rng, layout, dtype), _normal(rng, (layout[1], k), dtype)
        indices = rng.integers(k, size=layout).astype(_codebooks.index_type(k))
        yield Problem("snap", label, (values, codebooks), {"gather": k != 5})
        yield Problem("gather_centroids", label, (indices, codebooks))
        yield Problem("centroid_gradient", label, (values, indices), {"k": k})
    yield from _edge_case_searches(rng)
    yield from _edge_case_sums(rng)
    yield from _row_lookups(rng)


def to_check_on_a_gpu() -> Iterator[Problem]:
    """Problems so large that each program takes several tiles. Interpreting them takes too long."""
    rng = np.random.default_rng(0)
    for layout in (1, 1, 17_000_001), (4201, 4100, 1):
        label = f"{'x'.join(map(str, layout))} float32, k=4"
        values, codebooks = _normal(rng, layout, "float32"), _normal(rng, (layout[1], 4), "float32")
        yield Problem("snap", label, (values, codebooks), {"gather": True})
        indices = rng.integers(4, size=layout, dtype=np.uint8)
        yield Problem("centroid_gradient", label, (values, indices), {"k": 4})
    for layout, k in ((1, 1, 3_000_001), 256), ((1501, 1000, 1), 300), ((1, 70_001, 40), 16):
        label = f"{'x'.join(map(str, layout))} float32, k={k}"
        indices = rng.integers(k, size=layout).astype(_codebooks.index_type(k))
        yield Problem("centroid_gradient", label, (_normal(rng, layout, "f4"), indices), {"k": k})
    table, ids = _normal(rng, (1000, 64), "float32"), rng.integers(-9, 1009, 300_001)
    yield Problem("gather_rows", "300,001 ids", (table, ids))


def to_time(size: int) -> Iterator[Problem]:
    """Problems of about `size` values each."""
    rng, side = np.random.default_rng(0), max(2, round(size**0.5))
    weights = rng.standard_normal(side * side, np.float32)
    for layout, suffix in ((1, 1, side * side), ""), ((side, side, 1), " per channel"):
        for k in 16, 256:
            # For normal weights, the quantiles of this wider normal are nearly optimal centroids.
            quantiles = [statistics.NormalDist(0, 3**0.5).inv_cdf((j + 0.5) / k) for j in range(k)]
            codebooks = np.tile(np.array(quantiles, np.float32), (layout[1], 1))
            values = weights.reshape(layout)
            midpoints = (codebooks[0, 1:] + codebooks[0, :-1]) / 2
            indices = np.searchsorted(midpoints, values).astype(np.uint8)
            label = f"k={k}{suffix}"
            yield Problem("snap", label, (values, codebooks), {"gather": True})
            yield Problem("gather_centroids", label, (indices, codebooks))
            yield Problem("centroid_gradient", label, (values, indices), {"k": k})

    rows = max(1, side * side // 64)
    ids = rng.permutation(rows)
    yield Problem("gather_rows", "width 64", (np.resize(weights, (rows, 64)), ids))
    packed = rng.integers(256, size=(rows, 32), dtype=np.uint8)
    codebooks, options = _normal(rng, (1, 16), "float32"), {"width": 64, "axis": None}
    yield Problem("gather_packed_rows", "width 64, k=16", (packed, codebooks, ids), options)


def _edge_case_sums(rng: np.random.Generator) -> Iterator[Problem]:
    indices = rng.integers(9, size=(1, 1, 18_000)).astype(np.uint8)
    gradient = _normal(rng, indices.shape, "float64")
    # These two must stay in their own clusters.
    gradient[..., :2], indices[..., :2] = (np.inf, np.nan), (0, 1)
    yield Problem("centroid_gradient", "infinity and NaN", (gradient, indices), {"k": 9})
    yield Problem("centroid_gradient", "counts", (np.ones_like(indices, "i8"), indices), {"k": 9})


def _row_lookups(rng: np.random.Generator) -> Iterator[Problem]:
    ids = np.concatenate([rng.integers(23, size=37), [-1, 23, 2**32, -(2**63), 2**63 - 1]])
    for width, dtype in zip((64, 3, 200), FLOATS, strict=True):
        table = _normal(rng, (23, width), dtype)
        yield Problem("gather_rows", f"width {width}, {dtype}", (table, ids))
    yield Problem(
        "gather_rows", "width 5, uint8", (rng.integers(256, size=(23, 5), dtype="u1"), ids)
    )
    yield Problem("gather_rows", "no ids", (table, ids[:0]))
    yield Problem("gather_rows", "no rows", (table[:0], ids))
    for i, (k, width) in enumerate([(16, 64), (2, 13), (5, 131), (256, 8), (64, 7), (2000, 9)]):
        axis, dtype = (None, 0, 1)[i % 3], FLOATS[i // 2]
        # Any bytes at all, so that some indices lie past their codebook.
        row_bytes = _codebooks.packed_size(width, _codebooks.index_bits(k))
        packed = rng.integers(256, size=(23, row_bytes)).astype(np.uint8)
        codebooks = _normal(rng, (1 if axis is None else (23, width)[axis], k), dtype)
        label, options = f"width {width}, {dtype}, k={k}", {"width": width, "axis": axis}
        yield Problem("gather_packed_rows", label, (packed, codebooks, ids), options)


def _edge_case_searches(rng: np.random.Generator) -> Iterator[Problem]:
    def search(label: str, values: Any, codebooks: Any) -> Problem:
        codebooks = np.atleast_2d(np.asarray(codebooks, np.float32))
        values = np.tile(np.asarray(values, np.float32).reshape(1, 1, -1), (1, len(codebooks), 1))
        return Problem("snap", label, (values, codebooks), {"gather": True})

    for k in 12, 100:
        codebooks = rng.integers(-k // 2, k // 2, (3, k)) / 2
        yield search(f"ties and repeats, k={k}", np.arange(-2 * k, 2 * k) / 4, codebooks)
    for scale in 1.0, 1e-20, 1e20:
        codebooks = _normal(rng, (64,), "float32") * np.float32(scale)
        ordered = np.sort(codebooks).astype(np.float64)
        middle = ((ordered[1:] + ordered[:-1]) / 2).astype(np.float32)
        beside = [middle, np.nextafter(middle, np.inf), np.nextafter(middle, -np.inf)]
        yield search(f"beside the midpoints, scale {scale:g}", beside, codebooks)
    odd_codebooks = [[1, np.nan, -1, np.inf], [np.nan] * 4, [-1, 1, 1, 3], [2, -0.0, 1e-40, 0.0]]
    values = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-40, -1e-40, 3e38, -3e38, 1, 2]
    yield search("NaN, infinity and zeros", values, odd_codebooks)


def _normal(rng: np.random.Generator, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    return rng.standard_normal(shape).astype(dtype)
