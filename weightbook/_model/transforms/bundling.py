"""Reads many small weights at once, so that a step's work does not grow with their number."""

import collections
import math
from collections.abc import Hashable, Iterator, Sequence

from weightbook._model.transforms.transform import Masked, Source, Transform

# A larger weight goes alone: copying it into a bundle would cost more than its own launches.
_MAX_BUNDLED_SIZE = 2**20
# The values in one bundle, which bounds the memory that the copies take.
_MAX_BUNDLE_SIZE = 2**24


def read_all(sources: Sequence[Source], training: bool) -> list[Masked]:
    """What `source.read(training=training)` gives for each source."""
    results: dict[int, Masked] = {}
    for bundle in _bundles(sources):
        inputs = read_all([transform.source for transform in bundle], training)
        outputs = type(bundle[0]).apply_together(bundle, inputs, training)
        results |= zip(map(id, bundle), outputs, strict=True)
    return [results.get(id(source)) or source.read(training=training) for source in sources]


def _bundles(sources: Sequence[Source]) -> Iterator[list[Transform]]:
    alike: dict[Hashable, list[Transform]] = collections.defaultdict(list)
    for each in (source for source in sources if isinstance(source, Transform)):
        if _size(each) <= _MAX_BUNDLED_SIZE and (key := each.bundle_key()) is not None:
            # Kept apart, frozen weights need no gradient computed for them.
            alike[type(each), each.weight.variable.trainable, key].append(each)
    for transforms in alike.values():
        bundle: list[Transform] = []
        size = 0
        for transform in transforms:
            if (size := size + _size(transform)) > _MAX_BUNDLE_SIZE:
                yield bundle
                bundle, size = [], _size(transform)
            bundle.append(transform)
        yield bundle


def _size(source: Source) -> int:
    return math.prod(source.weight.variable.shape)
