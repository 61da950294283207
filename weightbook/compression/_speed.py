"""Spends some of the size on the weights that a runtime would be slow with below 8 bits."""

from weightbook._model import Weight
from weightbook.export._runtime.target import Target

# With a runtime, the size may grow by this share: first for speed, and then for accuracy.
SPARE_SHARE = 0.2


def kept_at_8_bits(
    target: Target, weights: list[Weight], bits: float | None, target_bytes: float | None
) -> list[Weight]:
    """As many of them as the goal can afford, from the smallest up."""
    count, kept = sum(weight.size for weight in weights), []
    # With `max_error` the mean width is not known yet, and 4 is typical.
    bits = 8 * target_bytes / max(count, 1) if target_bytes else bits or 4
    spare_bits = SPARE_SHARE * bits * count
    if target_bytes:  # Every other weight must still get its 2 bits, and the graph some room.
        spare_bits = min(spare_bits, (bits - 2) * count / 2)
    for weight in sorted(filter(target.is_slow_below_8_bits, weights), key=lambda w: w.size):
        if (spare_bits := spare_bits - max(8 - bits, 0) * weight.size) >= 0:
            kept.append(weight)
    return kept
