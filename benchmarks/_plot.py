"""Draws the README's chart of perplexity against size, as SVG with logarithmic axes."""

import math

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 720, 360, 60, 700, 45, 310
_OURS, _PEERS, _FAINT = "#2f6fde", "#d1560a", "#666"


def perplexity_against_size(original, ours, peers, subtitle):
    """Returns the chart. Each point is a pair of megabytes and perplexity.

    Args:
        original: The float model's point.
        ours: The points of weightbook's files, from the smallest to the largest.
        peers: The points of other methods, by name.
        subtitle: Says which text the perplexity was measured on.
    """
    every = [original, *ours, *peers.values()]
    sizes, perplexities = zip(*every, strict=True)
    left, right = min(sizes) / 1.3, max(sizes) * 1.25
    low, high = min(perplexities) / 1.15, max(perplexities) * 1.25

    def x(size):
        return round(_LEFT + (_RIGHT - _LEFT) * math.log(size / left, right / left), 1)

    def y(perplexity):
        return round(_BOTTOM - (_BOTTOM - _TOP) * math.log(perplexity / low, high / low), 1)

    def text(at_x, at_y, words, colour=_FAINT, anchor="middle"):
        return f'<text x="{at_x}" y="{at_y}" fill="{colour}" text-anchor="{anchor}">{words}</text>'

    def dot(point, colour, *lines):
        at_x, at_y = x(point[0]), y(point[1])
        labels = (text(at_x, at_y - 10 - 15 * i, s, colour) for i, s in enumerate(lines[::-1]))
        return f'<circle cx="{at_x}" cy="{at_y}" r="4.5" fill="{colour}"/>{"".join(labels)}'

    parts = [
        f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="#fff"/>',
        text(_LEFT, 18, "distilgpt2: perplexity on WikiText-2 (lower is better)", "#111", "start"),
        text(_LEFT, 35, subtitle, anchor="start"),
        text((_LEFT + _RIGHT) / 2, _HEIGHT - 12, "size, MB"),
    ]
    for tick in 20, 30, 40, 50, 70, 100, 150, 200, 300, 500, 1000:
        if left < tick < right:
            parts.append(f'<path d="M{x(tick)} {_TOP}V{_BOTTOM}" stroke="#eee"/>')
            parts.append(text(x(tick), _BOTTOM + 17, tick))
        if low < tick < high:
            parts.append(f'<path d="M{_LEFT} {y(tick)}H{_RIGHT}" stroke="#eee"/>')
            parts.append(text(_LEFT - 8, y(tick) + 4, tick, anchor="end"))
    level = f'd="M{_LEFT} {y(original[1])}H{_RIGHT}"'
    parts.append(f'<path {level} stroke="{_FAINT}" stroke-dasharray="4"/>')
    parts.append(dot(original, _FAINT, "float32", f"{original[1]:.1f}"))
    parts += [dot(point, _PEERS, name, f"{point[1]:.1f}") for name, point in peers.items()]
    line = " ".join(f"{x(size)},{y(perplexity)}" for size, perplexity in ours)
    parts.append(f'<polyline points="{line}" fill="none" stroke="{_OURS}" stroke-width="2"/>')
    # The points are close together, so their labels go above and below in turn.
    for i, (size, perplexity) in enumerate(ours):
        parts.append(dot((size, perplexity), _OURS))
        parts.append(
            text(x(size), y(perplexity) + (19 if i % 2 else -10), f"{perplexity:.1f}", _OURS)
        )
    if ours:
        middle = (x(ours[0][0]) + x(ours[-1][0])) / 2
        parts.append(text(middle, y(max(p for _, p in ours)) - 28, "weightbook", _OURS))
    head = f'viewBox="0 0 {_WIDTH} {_HEIGHT}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {head}>', *parts, "</svg>\n"])
