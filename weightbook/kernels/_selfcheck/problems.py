"""The inputs that the kernels are checked and timed on."""

import dataclasses
import statistics
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np

from weightbook._base import packing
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
    ((170, 20, 1), 6, "float16"),
)
# A layout, the number of groups and k.
_GROUPED_CASES = ((37, 36, 1), 3, 4), ((1, 19, 52), 4, 256), ((1, 3, 1100), 2, 8), ((3, 5, 7), 1, 2)

# The jobs whose public function has another name.
_PUBLIC_NAMES = {
    "snap": "snap_to_centroids",
    "centroid_gradient_in_groups": "centroid_gradient",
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
        if not self.job.startswith("centroid_gradient") or gradient.dtype.kind == "i":
            return 0.0
        (total,) = getattr(reference, self.job)(*map(np.abs, self.operands), **self.options)
        bound = 1e-6 * total + float(ml_dtypes.finfo(gradient.dtype).eps) * np.abs(sums)
        return np.where(np.isfinite(bound), bound, 0.0)


def to_check() -> Iterator[Problem]:
    """Problems that are small enough for Triton's interpreter."""
    rng = np.random.default_rng(0)
    for layout, k, dtype in _CASES:
        label = f"{'x'.join(map(str, layout))} {dtype}, k={k}"
        values, codebooks = _normal(rng, layout, dtype), _normal(rng, (layout[1], k), dtype)
        indices = rng.integers(k, size=layout).astype(packing.index_type(k))
        yield Problem("snap", label, (values, codebooks), {"gather": k != 5})
        yield Problem("gather_centroids", label, (indices, codebooks))
        yield Problem("centroid_gradient", label, (values, indices), {"k": k})
    for layout, count, k in _GROUPED_CASES:
        yield from _in_groups(rng, layout, count, k)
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
    yield from _in_groups(rng, (1, 70_001, 40), 8, 16)
    yield from _in_groups(rng, (2100, 1000, 1), 4, 32)
    yield from _in_groups(rng, (2100, 333, 1), 7, 256)
    for layout, k in (
        ((1, 1, 3_000_001), 256),
        ((1, 1, 3_000_000), 256),
        ((1, 1, 3_000_000), 2**16),
        ((1501, 1000, 1), 300),
        ((1, 70_001, 40), 16),
    ):
        label = f"{'x'.join(map(str, layout))} float32, k={k}"
        indices = rng.integers(k, size=layout).astype(packing.index_type(k))
        yield Problem("centroid_gradient", label, (_normal(rng, layout, "f4"), indices), {"k": k})
    table, ids = _normal(rng, (1000, 64), "float32"), rng.integers(-9, 1009, 300_001)
    yield Problem("gather_rows", "300,001 ids", (table, ids))


def to_time(size: int) -> Iterator[Problem]:
    """Problems of about `size` values each."""
    rng, side = np.random.default_rng(0), max(2, round(size**0.5))
    weights = rng.standard_normal(side * side, np.float32)
    whole, by_channel = (1, 1, side * side), (side, side, 1)
    for k in 16, 256, 1024:
        # For normal weights, the quantiles of this wider normal are nearly optimal centroids.
        normal = statistics.NormalDist(0, 3**0.5)
        codebook = np.array([normal.inv_cdf((j + 0.5) / k) for j in range(k)], np.float32)
        nearest = np.searchsorted((codebook[1:] + codebook[:-1]) / 2, weights)
        nearest = nearest.astype(packing.index_type(k))
        for layout in (whole, by_channel) if k <= 256 else (whole,):
            label = f"k={k}" if layout is whole else f"k={k} per channel"
            values, indices = weights.reshape(layout), nearest.reshape(layout)
            codebooks = np.tile(codebook, (layout[1], 1))
            yield Problem("snap", label, (values, codebooks), {"gather": True})
            yield Problem("gather_centroids", label, (indices, codebooks))
            yield Problem("centroid_gradient", label, (values, indices), {"k": k})
        if k <= 256:
            label = f"k={k} in 8 groups"
            grouping = rng.integers(8, size=side), np.ones(side, "f4")
            operands = values, np.tile(codebook, (8, 1)), *grouping
            yield Problem("snap", label, operands, {"gather": True})
            operands = values, indices, *grouping
            yield Problem("centroid_gradient_in_groups", label, operands, {"count": 8, "k": k})

    rows = max(1, side * side // 64)
    ids = rng.permutation(rows)
    yield Problem("gather_rows", "width 64", (np.resize(weights, (rows, 64)), ids))
    packed = rng.integers(256, size=(rows, 32), dtype=np.uint8)
    codebooks, options = _normal(rng, (1, 16), "float32"), {"width": 64, "axis": None}
    yield Problem("gather_packed_rows", "width 64, k=16", (packed, codebooks, ids), options)


def _in_groups(
    rng: np.random.Generator, layout: tuple[int, int, int], count: int, k: int
) -> Iterator[Problem]:
    label = f"{'x'.join(map(str, layout))} in {count} groups, k={k}"
    values, codebooks = _normal(rng, layout, "float32"), _normal(rng, (count, k), "float32")
    groups, scales = rng.integers(count, size=layout[1]), _normal(rng, layout[1:2], "float32")
    scales[1] = 0  # A channel of zeros has this scale.
    yield Problem("snap", label, (values, codebooks, groups, scales), {"gather": k > 2})
    operands = values, rng.integers(k, size=layout).astype(np.uint8), groups, scales
    yield Problem("centroid_gradient_in_groups", label, operands, {"count": count, "k": k})


def _edge_case_sums(rng: np.random.Generator) -> Iterator[Problem]:
    indices = rng.integers(9, size=(1, 1, 18_000)).astype(np.uint8)
    gradient = _normal(rng, indices.shape, "float64")
    # These two must stay in their own clusters.
    gradient[..., :2], indices[..., :2] = (np.inf, np.nan), (0, 1)
    for k, size in (9, None), (200, 500):  # Sums of 64 bits leave shared memory at 129 clusters.
        values, members = gradient[..., :size], indices[..., :size]
        yield Problem("centroid_gradient", f"infinity and NaN, k={k}", (values, members), {"k": k})
        operands = np.ones_like(members, "i8"), members
        yield Problem("centroid_gradient", f"counts, k={k}", operands, {"k": k})
    for layout in (45, 5, 1), (1, 5, 44), (3, 5, 7):
        # Threads often need the same sum, and so take turns.
        operands = _normal(rng, layout, "float32"), rng.choice(np.array([0, 7, 299], "u2"), layout)
        label = f"{'x'.join(map(str, layout))} in 3 of 300 clusters"
        yield Problem("centroid_gradient", label, operands, {"k": 300})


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
        row_bytes = packing.packed_size(width, packing.index_bits(k))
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
