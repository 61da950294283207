"""What each weight of a model or packed file costs, and how far clustering moved it."""

import dataclasses
import itertools
import math
import os
from typing import Any

import numpy as np

from weightbook import _codebooks, _packed_file
from weightbook._base.damage import reporting_damage, require

# What an error measures, by the `outputs` that `compress` recorded. None is for no calibration.
_UNIT_OF_OUTPUTS = {
    None: "relative RMS error of the weights",
    "values": "relative RMS error of the outputs",
}
# The page draws a line of centroids for each of these, in a strip 16 pixels high.
_CHANNELS_SHOWN = 8


@dataclasses.dataclass(frozen=True)
class Row:
    """One weight.

    Attributes:
        clusters: The centroids in a codebook, or None for a weight that is not clustered.
        codebooks: How many codebooks the weight has.
        bits: The width of a value, or of an index. It is the mean, if they differ.
        bytes: What the weight takes in a packed file.
        dense_bytes: What it takes in its own type.
        error: The RMS difference from the latent values, relative to their RMS, if known.
        histogram: For the page: the lowest and highest latent value, and the count in each bin.
        centroids: For the page: those of the one codebook, or of a sample of the channels.
        sensitivity: The output error that `compress` estimated for this weight alone at 4 bits.
        sparsity: The share of its values that are zero, if it is pruned.
    """

    key: str
    shape: tuple[int, ...]
    dtype: str
    clusters: int | None
    codebooks: int
    bits: float
    bytes: int
    dense_bytes: int
    error: float | None = None
    histogram: tuple[float, float, list[int]] | None = dataclasses.field(default=None, repr=False)
    centroids: np.ndarray | None = dataclasses.field(default=None, repr=False)
    sensitivity: float | None = None
    sparsity: float | None = None

    @classmethod
    def in_runtime(cls, key: str, shape: Any, size: int) -> "Row":
        """A float32 weight that takes `size` bytes in a runtime's file."""
        shape = tuple(map(int, shape))
        count = max(math.prod(shape), 1)
        return cls(str(key), shape, "float32", None, 0, round(8 * size / count, 2), size, 4 * count)

    @classmethod
    def of(cls, key: str, content: _codebooks.Content, size: int, notes: dict[str, Any]) -> "Row":
        """`notes` has any `error`, `histogram` and `sensitivity`, as a packed file stores them."""
        sensitivity = _measurement(notes["sensitivity"]) if "sensitivity" in notes else None
        sparsity = round(_codebooks.sparsity(content), 4) or None
        if isinstance(content, np.ndarray):
            described = key, content.shape, content.dtype.name, None, 0, 8 * content.itemsize
            return cls(*described, size, content.nbytes, sensitivity=sensitivity, sparsity=sparsity)
        spec, error, bins = content.spec, notes.get("error"), notes.get("histogram")
        sample = np.arange(0, spec.channels, math.ceil(spec.channels / _CHANNELS_SHOWN))
        centroids = spec.channel_table(content.arrays, _codebooks.NUMPY, sample)
        return cls(
            key=key,
            shape=spec.shape,
            dtype=spec.dtype,
            clusters=spec.clusters,
            codebooks=math.prod(spec.table_shape[:-1]),
            bits=round(8 * size / spec.size if spec.is_coded else spec.mean_bits, 2),
            bytes=size,
            dense_bytes=spec.size * content.centroids.itemsize,
            error=None if error is None else float(error),
            histogram=bins
            and (float(bins["low"]), float(bins["high"]), [*map(int, bins["counts"])]),
            centroids=np.atleast_2d(centroids).astype(np.float64),
            sensitivity=sensitivity,
            sparsity=sparsity,
        )


@dataclasses.dataclass(frozen=True)
class Curve:
    """What `compress` found for the whole model.

    Attributes:
        unit: What the errors and the sensitivities measure.
        points: File sizes, and the error that it estimated for each.
        size: The size that it chose.
        error: The error there.
        is_measured: Whether that error was measured on calibration data, or only estimated.
    """

    unit: str
    points: list[tuple[int, float]]
    size: int
    error: float
    is_measured: bool

    @classmethod
    def of(cls, summary: dict[str, Any] | None) -> "Curve | None":
        """From the record that `compress` leaves in a model and in its packed file."""
        if summary is None:
            return None
        points = [
            (int(_measurement(size)), _measurement(error)) for size, error in summary["curve"]
        ]
        unit = _UNIT_OF_OUTPUTS.get(summary["outputs"], "KL divergence of the outputs")
        size, error = int(_measurement(summary["size"])), _measurement(summary["error"])
        is_measured = summary["outputs"] is not None and not summary.get("is_estimate")
        return cls(unit, points, size, error, is_measured)


@dataclasses.dataclass(frozen=True)
class Summary:
    """All the weights of one model, with the name and size of the file that it came from."""

    name: str
    file_bytes: int
    rows: list[Row]
    curve: Curve | None = None

    @property
    def bytes(self) -> int:
        return sum(row.bytes for row in self.rows)

    @property
    def dense_bytes(self) -> int:
        return sum(row.dense_bytes for row in self.rows)

    @property
    def ratio(self) -> float:
        return self.dense_bytes / self.bytes if self.bytes else 1.0

    def as_json(self) -> dict[str, Any]:
        shown = [field.name for field in dataclasses.fields(Row) if field.repr]
        totals = "name", "file_bytes", "bytes", "dense_bytes"
        weights = [{name: getattr(row, name) for name in shown} for row in self.rows]
        curve = self.curve and dataclasses.asdict(self.curve)
        return {name: getattr(self, name) for name in totals} | {"weights": weights, "curve": curve}

    def table(self) -> list[list[str]]:
        """The cells of a table: its header, a row for each weight, and the total."""
        cells = [["weight", "shape", "clusters", "bits", "bytes", "error", "zeros", "sensitivity"]]
        for row in self.rows:
            clusters = f"{row.codebooks} x " * (row.codebooks > 1) + str(row.clusters or "-")
            error = "-" if row.error is None else f"{row.error:.1%}"
            shape = "x".join(map(str, row.shape)) or "scalar"
            sensitivity = "-" if row.sensitivity is None else f"{row.sensitivity:.2g}"
            size, zeros = f"{row.bytes:,}", f"{row.sparsity:.1%}" if row.sparsity else "-"
            cells.append(
                [row.key, shape, clusters, f"{row.bits:g}", size, error, zeros, sensitivity]
            )
        count = sum(math.prod(row.shape) for row in self.rows)
        bits = f"{8 * self.bytes / count:.2f}" if count else "-"
        zero_count = sum(math.prod(row.shape) * (row.sparsity or 0) for row in self.rows)
        zeros = f"{zero_count / (count or 1):.1%}"
        cells.append(["total", f"{count:,}", "", bits, f"{self.bytes:,}", "", zeros, ""])
        shown = [*[True] * 6, zero_count, self.curve]
        return [list(itertools.compress(row, shown)) for row in cells]


def summary_of_packed_file(path: str) -> Summary:
    """Checks the whole file, and reads each tensor once. It builds no model."""
    rows = []
    with _packed_file.open_packed(path) as file:
        file.check_extras()
        for weight in file.weights:
            content, size = file.read(weight.entry)
            with reporting_damage(path, ValueError):
                rows.append(Row.of(weight.key, content, size, weight.entry))
        with reporting_damage(path, ValueError):
            return Summary(os.path.basename(path), file.size, rows, Curve.of(file.compression))


def _measurement(value: Any) -> float:
    require(0 <= float(value) < math.inf, f"it claims a measurement of {value}")
    return float(value)
