"""What each weight of a model or packed file costs, and how far clustering moved it."""

import dataclasses
import math
import os
from typing import Any

import keras
import numpy as np

from weightbook.clustering import Codebook
from weightbook.export import _container, _manifest, _read, _statistics


@dataclasses.dataclass(frozen=True)
class Row:
    """One weight.

    Attributes:
        clusters: k, or None for a weight that is stored as it is.
        bits: The width of an index, or of a value.
        bytes: What the weight takes in a packed file.
        dense_bytes: What it takes in its own type.
        error: The RMS difference from the latent values, relative to their RMS, if known.
        centroids: For the page: those of the one codebook, or of a sample of the channels.
    """

    key: str
    shape: tuple[int, ...]
    dtype: str
    clusters: int | None
    codebooks: int
    bits: int
    bytes: int
    dense_bytes: int
    error: float | None
    histogram: tuple[float, float, list[int]] | None = dataclasses.field(repr=False)
    centroids: np.ndarray | None = dataclasses.field(repr=False)


@dataclasses.dataclass(frozen=True)
class Summary:
    name: str
    file_bytes: int
    rows: list[Row]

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
        return {name: getattr(self, name) for name in totals} | {"weights": weights}

    def table(self) -> list[list[str]]:
        """The cells of a table: its head, a row for each weight, and the total."""
        cells = [["weight", "shape", "clusters", "bits", "bytes", "error"]]
        for row in self.rows:
            clusters = f"{row.codebooks} x " * (row.codebooks > 1) + str(row.clusters or "-")
            error = "-" if row.error is None else f"{row.error:.1%}"
            shape = "x".join(map(str, row.shape)) or "scalar"
            cells.append([row.key, shape, clusters, str(row.bits), f"{row.bytes:,}", error])
        count = sum(math.prod(row.shape) for row in self.rows)
        bits = f"{8 * self.bytes / count:.2f}" if count else "-"
        return [*cells, ["total", f"{count:,}", "", bits, f"{self.bytes:,}", ""]]


def of_packed_file(path: str, file_bytes: int) -> Summary:
    """Checks the whole file, but builds nothing."""
    rows = []
    with _container.opened(path) as file:
        file.architecture(), file.assets()
        for entry, weight in zip(file.entries, file.weights, strict=True):
            content, size = weight.load(), sum(t.nbytes for t in file.tensors(entry).values())
            with _manifest.reading(path, ValueError):
                rows.append(_row(weight.key, content, size, entry))
    return Summary(os.path.basename(path), file_bytes, rows)


def of_model(model: keras.Layer, name: str, file_bytes: int) -> Summary:
    rows = []
    for item in _read.read(model, warn=False):
        statistics = {}
        if isinstance(item.content, Codebook):
            statistics = _statistics.statistics(item.latent, item.content, bool(item.clustered))
        rows.append(_row(item.weight.key, item.content, item.content.nbytes, statistics))
    return Summary(name, file_bytes, rows)


def _row(key: str, content: _read.Content, size: int, statistics: dict[str, Any]) -> Row:
    if not isinstance(content, Codebook):
        bits = 8 * content.itemsize
        return Row(
            key, content.shape, content.dtype.name, None, 0, bits, size, size, None, None, None
        )
    table = content.centroids.reshape(-1, content.centroids.shape[-1])
    error, bins = statistics.get("error"), statistics.get("histogram")
    return Row(
        key=key,
        shape=content.indices.shape,
        dtype=table.dtype.name,
        clusters=table.shape[1],
        codebooks=len(table),
        bits=content.bits,
        bytes=size,
        dense_bytes=content.indices.size * table.itemsize,
        error=None if error is None else float(error),
        histogram=bins and (float(bins["low"]), float(bins["high"]), [*map(int, bins["counts"])]),
        centroids=table[:: math.ceil(len(table) / 8)].astype(np.float64),
    )
