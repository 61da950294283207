"""What each weight of a model or packed file costs, and how far clustering moved it."""

import dataclasses
import math
import os
from typing import Any

import keras
import numpy as np

from weightbook import _codebooks, clustering
from weightbook._codebooks import Codebook
from weightbook.export import _container, _manifest, _read, _statistics

_UNITS = {None: "relative RMS error of the weights", "values": "relative RMS error of the outputs"}


@dataclasses.dataclass(frozen=True)
class Row:
    """One weight.

    Attributes:
        clusters: k, or None for a weight that is stored as it is.
        bits: The width of a value, or of an index: the mean, where they differ.
        bytes: What the weight takes in a packed file.
        dense_bytes: What it takes in its own type.
        error: The RMS difference from the latent values, relative to their RMS, if known.
        sensitivity: The output error that `compress` estimated for this weight alone at 4 bits.
        centroids: For the page: those of the one codebook, or of a sample of the channels.
    """

    key: str
    shape: tuple[int, ...]
    dtype: str
    clusters: int | None
    codebooks: int
    bits: float
    bytes: int
    dense_bytes: int
    error: float | None
    histogram: tuple[float, float, list[int]] | None = dataclasses.field(repr=False)
    centroids: np.ndarray | None = dataclasses.field(repr=False)
    sensitivity: float | None = None


@dataclasses.dataclass(frozen=True)
class Curve:
    """What `compress` found for the whole model.

    Attributes:
        unit: What the errors and the sensitivities measure.
        points: File sizes, and the error that it estimated for each.
        size: The size that it chose.
        error: The error there.
        is_measured: Whether there was calibration data to measure that on.
    """

    unit: str
    points: list[tuple[int, float]]
    size: int
    error: float
    is_measured: bool

    @classmethod
    def of(cls, summary: dict[str, Any] | None) -> "Curve | None":
        if summary is None:
            return None
        points = [(int(_number(size)), _number(error)) for size, error in summary["curve"]]
        unit = _UNITS.get(summary["outputs"], "KL divergence of the outputs")
        size, error = int(_number(summary["size"])), _number(summary["error"])
        return cls(unit, points, size, error, summary["outputs"] is not None)


@dataclasses.dataclass(frozen=True)
class Summary:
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
        """The cells of a table: its head, a row for each weight, and the total."""
        cells = [["weight", "shape", "clusters", "bits", "bytes", "error", "sensitivity"]]
        for row in self.rows:
            clusters = f"{row.codebooks} x " * (row.codebooks > 1) + str(row.clusters or "-")
            error = "-" if row.error is None else f"{row.error:.1%}"
            shape = "x".join(map(str, row.shape)) or "scalar"
            sensitivity = "-" if row.sensitivity is None else f"{row.sensitivity:.2g}"
            size = f"{row.bytes:,}"
            cells.append([row.key, shape, clusters, f"{row.bits:g}", size, error, sensitivity])
        count = sum(math.prod(row.shape) for row in self.rows)
        bits = f"{8 * self.bytes / count:.2f}" if count else "-"
        cells.append(["total", f"{count:,}", "", bits, f"{self.bytes:,}", "", ""])
        return cells if self.curve else [row[:-1] for row in cells]


def of_packed_file(path: str, file_bytes: int) -> Summary:
    """Checks the whole file, but builds nothing."""
    rows = []
    with _container.opened(path) as file:
        file.architecture(), file.assets()
        for entry, weight in zip(file.entries, file.weights, strict=True):
            content, size = weight.load(), sum(t.nbytes for t in file.tensors(entry).values())
            with _manifest.reading(path, ValueError):
                rows.append(_row(weight.key, content, size, entry))
        with _manifest.reading(path, ValueError):
            curve = Curve.of(file.compression)
    return Summary(os.path.basename(path), file_bytes, rows, curve)


def of_model(model: keras.Layer, name: str, file_bytes: int) -> Summary:
    rows = []
    for item in _read.read(model, warn=False):
        statistics = item.notes
        if isinstance(item.content, Codebook):
            statistics = _statistics.of_weight(item, item.content)
        rows.append(_row(item.weight.key, item.content, item.content.nbytes, statistics))
    record = clustering.record_of(model)
    with _manifest.reading(name, ValueError):
        return Summary(name, file_bytes, rows, Curve.of(record["summary"] if record else None))


def _row(key: str, content: _codebooks.Content, size: int, statistics: dict[str, Any]) -> Row:
    sensitivity = _number(statistics["sensitivity"]) if "sensitivity" in statistics else None
    if not isinstance(content, Codebook):
        described = key, content.shape, content.dtype.name, None, 0, 8 * content.itemsize
        return Row(*described, size, size, None, None, None, sensitivity)
    table = content.centroids.reshape(-1, content.centroids.shape[-1])
    error, bins = statistics.get("error"), statistics.get("histogram")
    bits: float = content.bits
    shown = table[:: math.ceil(len(table) / 8)].astype(np.float64)
    if (grouping := content.grouping) is not None:
        bits = round(float(np.take(grouping.bits, grouping.groups).mean()), 2)
        sample = slice(None, None, math.ceil(len(grouping.groups) / 8))
        shown = table[grouping.groups[sample]].astype(np.float64) * grouping.scales[sample, None]
    return Row(
        key=key,
        shape=content.indices.shape,
        dtype=table.dtype.name,
        clusters=table.shape[1],
        codebooks=len(table),
        bits=bits,
        bytes=size,
        dense_bytes=content.indices.size * table.itemsize,
        error=None if error is None else float(error),
        histogram=bins and (float(bins["low"]), float(bins["high"]), [*map(int, bins["counts"])]),
        centroids=shown,
        sensitivity=sensitivity,
    )


def _number(value: Any) -> float:
    _manifest.require(0 <= float(value) < math.inf, f"it claims a measurement of {value}")
    return float(value)
