"""A summary as one HTML page, with no script and nothing to fetch."""

import collections
import html
import math

import numpy as np

from weightbook._base.terminal import readable_size
from weightbook.export._summary import Curve, Row, Summary

_STYLE = """
:root { color-scheme: light dark; --packed: #2f6fde; --dense: #8884; --centroid: #e0590b; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 64rem; margin: 2rem auto; padding: 0 1rem; }
h1, figcaption, th, td:first-child { overflow-wrap: anywhere; }
h2 { margin: 2.2rem 0 0; }
.note, small { opacity: .7; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th, td { padding: .2rem .6rem; text-align: right; border-bottom: 1px solid #8883; }
th:first-child, td:first-child { text-align: left; padding-left: 0; }
td:not(:first-child), th { white-space: nowrap; }
tfoot { font-weight: 600; }
.wide { overflow-x: auto; }
.bars { width: 45%; }
.bars div { height: .9rem; min-width: 1px; background: var(--dense); }
.bars div div { background: var(--packed); }
.plots { display: grid; gap: 1.5rem; grid-template-columns: repeat(auto-fill, minmax(17rem, 1fr)); }
figure { margin: 0; }
svg { width: 100%; font-size: 10px; fill: currentColor; }
.bins { fill: var(--packed); opacity: .6; }
.centroids { stroke: var(--centroid); }
.curve { max-width: 40rem; }
.grid { stroke: var(--dense); }
.estimate { fill: none; stroke: var(--packed); stroke-width: 2; }
.chosen { fill: var(--centroid); }
"""
_WIDTH, _HEIGHT, _STRIP = 288, 90, 16


def render(summary: Summary) -> str:
    name = html.escape(summary.name)
    plots = "".join(_plot(row) for row in summary.rows if row.histogram)
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{name}</title>
<style>{_STYLE}</style>
<h1>{name}</h1>
<p>Packed, the weights take <b>{readable_size(summary.bytes)}</b>. Dense, they take
{readable_size(summary.dense_bytes)}: <b>{summary.ratio:.1f} times</b> as much.
The file is {readable_size(summary.file_bytes)}.</p>
{_compression(summary, summary.curve) if summary.curve else ""}<h2>Size by layer</h2>
<p class="note">Blue is the packed size, and the whole bar the dense size.</p>
<div class="wide">{_layers(summary.rows)}</div>
<h2>Weights and their centroids</h2>
<p class="note">Bars count the values before they were rounded to centroids, where those are known.
Orange marks are the centroids, in a line for each of up to eight channels.</p>
<div class="plots">{plots or "No weight is clustered."}</div>
<h2>All weights</h2>
<p class="note">The error is the RMS of that rounding, relative to the RMS of the values.</p>
<div class="wide">{_table(summary.table())}</div>
</html>
"""


def _cells(texts: list[str], tag: str = "td") -> str:
    return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)


def _table(cells: list[list[str]]) -> str:
    head, *body, total = cells
    rows = "".join(f"<tr>{_cells(row)}</tr>\n" for row in body)
    return (
        f"<table><thead><tr>{_cells(head, 'th')}</tr></thead><tbody>\n{rows}</tbody>"
        f"<tfoot><tr>{_cells(total)}</tr></tfoot></table>"
    )


def _layers(rows: list[Row]) -> str:
    packed: collections.Counter[str] = collections.Counter()
    dense: collections.Counter[str] = collections.Counter()
    for row in rows:
        layer = row.key.rpartition("/")[0] or row.key
        packed[layer] += row.bytes
        dense[layer] += row.dense_bytes
    largest, lines = max([1, *dense.values()]), []
    for layer, size in packed.most_common():
        inner = f'<div style="width:{min(1, size / (dense[layer] or 1)):.2%}"></div>'
        bar = f'<td class="bars"><div style="width:{dense[layer] / largest:.2%}">{inner}</div></td>'
        cells = _cells([layer, readable_size(size), readable_size(dense[layer])])
        lines.append(f"<tr>{cells}{bar}</tr>\n")
    head = _cells(["layer", "packed", "dense", ""], "th")
    return f"<table><tr>{head}</tr>\n{''.join(lines)}</table>"


def _compression(summary: Summary, curve: Curve) -> str:
    how = "measured on calibration data" if curve.is_measured else "with no calibration data"
    rows = [row for row in summary.rows if row.sensitivity is not None]
    largest, lines = max([0, *(row.sensitivity or 0 for row in rows)]) or 1, []
    for row in rows:
        inner = f'<div style="width:{(row.sensitivity or 0) / largest:.2%}"><div></div></div>'
        cells = _cells([row.key, f"{row.bits:g}", f"{row.sensitivity:.2g}"])
        lines.append(f'<tr>{cells}<td class="bars">{inner}</td></tr>\n')
    return f"""<h2>Error against size</h2>
<p class="note">The {curve.unit}. The line is what compress estimated for other sizes, before
tuning. The dot is this model, {how}: {curve.error:.3g}.</p>
{_curve(curve)}
<h2>Bits and sensitivity</h2>
<p class="note">The sensitivity is the error estimated for that weight alone at 4 bits.</p>
<div class="wide"><table><tr>{_cells(["weight", "bits", "sensitivity", ""], "th")}</tr>
{"".join(lines)}</table></div>
"""


def _curve(curve: Curve) -> str:
    """Size across, and error up on a logarithmic scale."""
    line = [(s, math.log10(error)) for s, error in curve.points if error > 0]
    dot = [(curve.size, math.log10(curve.error))] if curve.error > 0 else []
    if not line + dot:
        return "<p>No size loses anything.</p>"
    sizes, powers = zip(*line, *dot, strict=True)
    left, right = min(sizes), max(max(sizes), min(sizes) + 1)
    low, high = math.floor(min(powers)), math.floor(max(powers)) + 1

    def place(size: float, power: float) -> tuple[float, float]:
        x, y = (size - left) / (right - left), (power - low) / (high - low)
        return round(45 + 385 * x, 1), round(190 - 180 * y, 1)

    marks = []
    for power in range(low, high + 1, -(-(high - low) // 8)):
        y = place(left, power)[1]
        marks.append(f'<path class="grid" d="M45 {y}H430"/>')
        marks.append(f'<text x="40" y="{y + 3}" text-anchor="end">{float(f"1e{power}"):g}</text>')
    for tick in np.linspace(left, right, 5):
        x, label = place(tick, low)[0], readable_size(int(tick))
        marks.append(f'<text x="{x}" y="205" text-anchor="middle">{label}</text>')
    path = " ".join("{},{}".format(*place(*point)) for point in line)
    marks.append(f'<polyline class="estimate" points="{path}"/>')
    marks += ['<circle class="chosen" cx="{}" cy="{}" r="4"/>'.format(*place(*p)) for p in dot]
    return (
        '<svg class="curve" viewBox="0 0 460 212" role="img" aria-label="Error against size">'
        f"{''.join(marks)}</svg>"
    )


def _plot(row: Row) -> str:
    assert row.histogram is not None and row.centroids is not None
    low, high, counts = row.histogram
    finite = row.centroids[np.isfinite(row.centroids)]
    left, right = finite.min(initial=low), finite.max(initial=high)

    def x(values: np.ndarray) -> np.ndarray:
        return 1 + (values - left) / (right - left or 1) * (_WIDTH - 2)

    edges = x(np.linspace(low, high, len(counts) + 1))
    tops = _HEIGHT * (1 - np.array(counts) / max([1, *counts]))
    steps = "".join(f"V{top:.1f}H{edge:.1f}" for top, edge in zip(tops, edges[1:], strict=True))
    height, marks = _STRIP / len(row.centroids), []
    for i, centroids in enumerate(row.centroids):
        places = np.unique(x(centroids[np.isfinite(centroids)]).round(1))
        marks += [f"M{place} {_HEIGHT + 2 + i * height:.1f}v{height:.1f}" for place in places]
    key, bottom = html.escape(row.key), _HEIGHT + _STRIP + 14
    each = f" in each of {row.codebooks:,} codebooks" * (row.codebooks > 1)
    error = "" if row.error is None else f", error {row.error:.1%}"
    return f"""<figure>
<figcaption>{key}<br><small>{row.clusters} clusters{each}{error}</small></figcaption>
<svg viewBox="0 0 {_WIDTH} {bottom + 2}" role="img" aria-label="Histogram of {key}">
<path class="bins" d="M{edges[0]:.1f} {_HEIGHT}{steps}V{_HEIGHT}Z"/>
<path class="centroids" d="{"".join(marks)}"/>
<text y="{bottom}">{left:.3g}</text>
<text x="{_WIDTH}" y="{bottom}" text-anchor="end">{right:.3g}</text>
</svg></figure>
"""
