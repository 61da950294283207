"""A summary as one HTML page, with no script and nothing to fetch.

The markup is in page.html.j2. This module works out what its charts draw, in the units of their
`viewBox`es there.
"""

import collections
import importlib.resources
import math
from typing import Any

import jinja2
import numpy as np

from weightbook._base import terminal
from weightbook._report.summary import Curve, Row, Summary

# A weight's plot: a histogram, and under it a strip of centroids.
_PLOT_WIDTH, _HISTOGRAM_HEIGHT, _STRIP_HEIGHT = 288, 90, 16
# The chart of error against size, inside its labels.
_LEFT, _RIGHT, _TOP, _BOTTOM = 45, 430, 10, 190
_MAX_ERROR_TICKS, _SIZE_TICKS = 8, 5


def render_page(summary: Summary) -> str:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True
    )
    environment.filters |= {"size": terminal.readable_size, "number": format}
    source = (importlib.resources.files("weightbook._report") / "page.html.j2").read_text("utf-8")
    return environment.from_string(source).render(
        summary=summary,
        chart=summary.curve and _error_chart(summary.curve),
        layers=_layer_bars(summary.rows),
        histograms=[(row, _histogram(row)) for row in summary.rows if row.histogram],
    )


def _layer_bars(rows: list[Row]) -> list[dict[str, Any]]:
    """The sizes of each layer, with the largest packed one first."""
    packed: collections.Counter[str] = collections.Counter()
    dense: collections.Counter[str] = collections.Counter()
    for row in rows:
        layer = row.key.rpartition("/")[0] or row.key
        packed[layer] += row.bytes
        dense[layer] += row.dense_bytes
    largest = max([1, *dense.values()])
    return [
        {
            "name": layer,
            "packed": size,
            "dense": dense[layer],
            "share_of_largest": dense[layer] / largest,
            "packed_share": min(1, size / (dense[layer] or 1)),
        }
        for layer, size in packed.most_common()
    ]


def _error_chart(curve: Curve) -> dict[str, Any] | None:
    """Size across, and error up on a logarithmic scale. None if no error is above zero."""
    line = [(size, math.log10(error)) for size, error in curve.points if error > 0]
    dots = [(curve.size, math.log10(curve.error))] if curve.error > 0 else []
    if not line + dots:
        return None
    sizes, powers = zip(*line, *dots, strict=True)
    smallest, largest = min(sizes), max(max(sizes), min(sizes) + 1)
    low, high = math.floor(min(powers)), math.floor(max(powers)) + 1

    def x(size: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * ((size - smallest) / (largest - smallest)), 1)

    def y(power: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * ((power - low) / (high - low)), 1)

    ticks = range(low, high + 1, math.ceil((high - low) / _MAX_ERROR_TICKS))
    return {
        # As text, since 10.0**power raises an error beyond the range of floats.
        "error_ticks": [(y(power), float(f"1e{power}")) for power in ticks],
        "size_ticks": [
            (x(size), int(size)) for size in np.linspace(smallest, largest, _SIZE_TICKS)
        ],
        "line": [(x(size), y(power)) for size, power in line],
        "dots": [(x(size), y(power)) for size, power in dots],
    }


def _histogram(row: Row) -> dict[str, Any]:
    """The SVG paths of a weight's bins and centroids, and the values at the plot's two ends."""
    assert row.histogram is not None and row.centroids is not None
    low, high, counts = row.histogram
    finite = row.centroids[np.isfinite(row.centroids)]
    left, right = finite.min(initial=low), finite.max(initial=high)

    def x(values: np.ndarray) -> np.ndarray:
        return 1 + (values - left) / (right - left or 1) * (_PLOT_WIDTH - 2)

    edges = x(np.linspace(low, high, len(counts) + 1))
    tops = _HISTOGRAM_HEIGHT * (1 - np.array(counts) / max([1, *counts]))
    steps = "".join(f"V{top:.1f}H{edge:.1f}" for top, edge in zip(tops, edges[1:], strict=True))
    height, marks = _STRIP_HEIGHT / len(row.centroids), []
    for i, centroids in enumerate(row.centroids):
        top = _HISTOGRAM_HEIGHT + 2 + i * height
        places = np.unique(x(centroids[np.isfinite(centroids)]).round(1))
        marks += [f"M{place} {top:.1f}v{height:.1f}" for place in places]
    bins = f"M{edges[0]:.1f} {_HISTOGRAM_HEIGHT}{steps}V{_HISTOGRAM_HEIGHT}Z"
    return {"bins": bins, "centroids": "".join(marks), "left": left, "right": right}
