"""Which codebooks each runtime's own kernels take, and which of them would be slow."""

import math

from keras import layers

from weightbook import _codebooks, _model, _stacking
from weightbook._codebooks import Spec
from weightbook._model import Weight
from weightbook.compression._plan import MAX_BITS, Choice

# The smallest block that XNNPACK takes. Its float16 scale adds half a bit to each value.
_BLOCK_SIZE = 32
# LiteRT has no fast convolution below 8 bits, so such a one becomes a product with copied patches
# of the image. With at least this many filters, the copying is a small part of the work.
_MIN_FILTERS_FOR_PATCHES = 256
# Convolutions with fewer filters stay at 8 bits, while that adds at most this share to the size.
_SHARE_FOR_SPEED = 0.2

_CONVOLUTIONS = layers.Conv1D, layers.Conv2D
_CELLS = layers.LSTMCell, layers.GRUCell, layers.SimpleRNNCell


def check_bits(bits: int | None, runtime: str | None) -> None:
    if has_grids(runtime) and bits not in (None, *_codebooks.GRID_BITS):
        raise ValueError(
            f"The kernels of {runtime} take 2, 4 or 8 bits; got bits={bits}. For a size in "
            "between, give target_bytes."
        )


def has_grids(runtime: str | None) -> bool:
    return runtime in ("litert", "onnx")


def why_not(weight: Weight, runtime: str | None) -> str | None:
    """Why the runtime has no codebook for this weight, or None if it has one."""
    if has_grids(runtime) and not _stacking.can_be_on_grid(weight):
        return f"not a float32 matrix, which {runtime} needs for a grid"
    return None


def choices(weight: Weight, runtime: str) -> list[Choice]:
    """Every way in which the runtime can store the weight."""
    if runtime == "micro":
        # One table for the weight, and the scale that int8 has for each channel in any case.
        granularities = ["group" if _stacking.can_be_grouped(weight) else "tensor"]
        granularities += ["channel"] if _model.channel_axes(weight) else []
        return [Choice(b, name) for name in granularities for b in range(1, MAX_BITS + 1)]
    found = [Choice(bits, "channel") for bits in _codebooks.GRID_BITS]
    spec = grid_spec(weight, found[0])
    if _is_product_or_lookup(weight) and not spec.shape[spec.block_axis] % _BLOCK_SIZE:
        found.append(Choice(4, "block"))
    return found


def grid_spec(weight: Weight, choice: Choice) -> Spec:
    block_size = _BLOCK_SIZE if choice.granularity == "block" else 0
    scheme, variable = _codebooks.grid_scheme(int(choice.bits), block_size), weight.variable
    return Spec.of(scheme, variable.shape, variable.dtype, _model.channel_axes(weight))


def kept_at_8_bits(
    weights: list[Weight], bits: float | None, target_bytes: float | None
) -> list[Weight]:
    """The convolutions that would be slow with fewer bits, as far as the goal can afford them."""

    def size(weight: Weight) -> int:
        return math.prod(weight.variable.shape)

    count, kept = sum(map(size, weights)), []
    # With `max_error` the mean width is not known yet, and 4 is typical.
    bits = 8 * target_bytes / max(count, 1) if target_bytes else bits or 4
    spare_bits = _SHARE_FOR_SPEED * bits * count
    if target_bytes:  # Every other weight must still get its 2 bits, and the graph some room.
        spare_bits = min(spare_bits, (bits - 2) * count / 2)
    for weight in sorted(filter(_is_slow_as_patches, weights), key=size):
        if (spare_bits := spare_bits - max(8 - bits, 0) * size(weight)) >= 0:
            kept.append(weight)
    return kept


def _is_slow_as_patches(weight: Weight) -> bool:
    if not isinstance(weight.layer, _CONVOLUTIONS):
        return False
    *window, _, filters = weight.variable.shape
    return math.prod(window) > 1 and filters < _MIN_FILTERS_FOR_PATCHES


def _is_product_or_lookup(weight: Weight) -> bool:
    """Only these kernels take blocks."""
    layer = weight.layer
    if isinstance(layer, _CONVOLUTIONS):
        return layer.groups == 1
    return isinstance(layer, (layers.Dense, layers.EinsumDense, layers.Embedding, *_CELLS))
