"""Reads many small weights at once, so that a step's work does not grow with their number."""

import abc
import collections
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from weightbook._transforms.transform import Masked, Source, Transform

# A larger weight goes alone: copying it into a bundle would cost more than its own launches.
_MAX_WEIGHT_SIZE = 2**20
# The values in one bundle, which bounds the memory that the copies take.
_MAX_BUNDLE_SIZE = 2**24


class BundledTransform(Transform):
    """A transform that can be applied to several weights in the launches that one would take."""

    @abc.abstractmethod
    def bundle_key(self) -> Hashable | None:
        """Transforms of one class with equal keys are applied together. None means never."""

    @classmethod
    @abc.abstractmethod
    def apply_together(
        cls,
        transforms: Sequence[Any],
        inputs: Sequence[Masked],
        rows: tf.Tensor | None,
        training: bool,
    ) -> list[Masked]:
        """What `apply` gives for each of `transforms`. With `rows`, there is only one."""

    def apply(self, inputs: Masked, rows: tf.Tensor | None, training: bool) -> Masked:
        return self.apply_together([self], [inputs], rows, training)[0]


def read_all(sources: Sequence[Source], training: bool) -> list[Masked]:
    """What `source.read(training=training)` gives for each source."""
    transforms = [source for source in sources if isinstance(source, Transform)]
    below = read_all([each.source for each in transforms], training) if transforms else []
    inputs = dict(zip(map(id, transforms), below, strict=True))
    results: dict[int, Masked] = {}
    for bundle in _bundles(transforms):
        theirs = [inputs[id(each)] for each in bundle]
        outputs = type(bundle[0]).apply_together(bundle, theirs, None, training)
        results |= zip(map(id, bundle), outputs, strict=True)
    for alone in (each for each in transforms if id(each) not in results):
        results[id(alone)] = alone.apply(inputs[id(alone)], None, training)
    return [results.get(id(source)) or source.read(training=training) for source in sources]


def _bundles(sources: Sequence[Source]) -> Iterator[list[BundledTransform]]:
    alike: dict[Hashable, list[BundledTransform]] = collections.defaultdict(list)
    for each in (source for source in sources if isinstance(source, BundledTransform)):
        if each.weight.size <= _MAX_WEIGHT_SIZE and (key := each.bundle_key()) is not None:
            # Kept apart, frozen weights need no gradient computed for them.
            alike[type(each), each.weight.variable.trainable, key].append(each)
    for transforms in alike.values():
        bundle: list[BundledTransform] = []
        size = 0
        for transform in transforms:
            if (size := size + transform.weight.size) > _MAX_BUNDLE_SIZE:
                yield bundle
                bundle, size = [], transform.weight.size
            bundle.append(transform)
        yield bundle
