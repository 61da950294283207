"""Lays several weights out as one tensor, so that one call of a kernel serves them all."""

import dataclasses
import itertools
import math
from collections.abc import Hashable, Sequence

import numpy as np
import tensorflow as tf

from weightbook import _codebooks
from weightbook._codebooks import Spec
from weightbook.kernels._codebook_tensors import Codebooks
from weightbook.kernels._index_words import to_words, word_count

# A row of 1,024 values is one tile on a GPU. Short weights get shorter rows, and so less padding.
_MIN_WIDTH, _MAX_WIDTH = 16, 1024
_MIN_MEAN_ROWS = 4


def key(spec: Spec) -> Hashable | None:
    """What the weights of one bundle have in common, or None if this one must go alone."""
    if spec.axis is None:
        fits_kernel = spec.dtype == "float32" and spec.clusters <= 256
        return spec.clusters if fits_kernel else None
    outer, _, inner = _codebooks.layout(spec.shape, spec.axis)
    return spec.clusters, spec.dtype, outer, inner, spec.is_plain


def of(specs: Sequence[Spec]) -> "Bundle":
    if len(specs) == 1:
        return Bundle(specs)
    return EndToEnd(specs) if specs[0].axis is None else SideBySide(specs)


class Bundle:
    """The interface of a bundle. This base holds a single weight, and so changes nothing."""

    def __init__(self, specs: Sequence[Spec]) -> None:
        self.specs = specs

    def join(self, tensors: Sequence[tf.Tensor]) -> tf.Tensor:
        """One tensor from those of the weights' shapes. Any padding is zero."""
        return tensors[0]

    def split(self, tensor: tf.Tensor) -> list[tf.Tensor]:
        """Undoes `join`."""
        return [tensor]

    def split_into_words(self, indices: tf.Tensor) -> list[tf.Tensor]:
        """Each weight's indices, as its variable holds them."""
        return [to_words(indices)]

    def join_codebooks(self, codebooks: Sequence[Codebooks]) -> Codebooks:
        """The codebooks of the joined tensor."""
        return codebooks[0]

    def split_centroids(self, centroids: tf.Tensor) -> list[tf.Tensor]:
        """Undoes `join_codebooks` for a tensor in the shape of the centroids."""
        return [centroids]


class EndToEnd(Bundle):
    """Weights of any shapes, with one codebook each. Each fills whole rows of one matrix."""

    def __init__(self, specs: Sequence[Spec]) -> None:
        super().__init__(specs)
        self._sizes = [spec.size for spec in specs]
        longest = sum(self._sizes) // (len(specs) * _MIN_MEAN_ROWS)
        self._width = 2 ** int(math.log2(min(max(longest, _MIN_WIDTH), _MAX_WIDTH)))
        self._rows = [-(-size // self._width) for size in self._sizes]

    def join(self, tensors: Sequence[tf.Tensor]) -> tf.Tensor:
        parts = []
        for tensor, size in zip(tensors, self._sizes, strict=True):
            parts.append(tf.reshape(tensor, [size]))
            if padding := -size % self._width:
                parts.append(tf.zeros([padding], tensor.dtype))
        return tf.reshape(tf.concat(parts, 0), [-1, self._width])

    def split(self, tensor: tf.Tensor) -> list[tf.Tensor]:
        parts = self._cut(tf.reshape(tensor, [-1]), self._sizes, self._width)
        return [tf.reshape(part, spec.shape) for part, spec in zip(parts, self.specs, strict=True)]

    def split_into_words(self, indices: tf.Tensor) -> list[tf.Tensor]:
        counts = [word_count(size, indices.dtype) for size in self._sizes]
        in_a_row = word_count(self._width, indices.dtype)
        # TensorFlow would split integers on the CPU. As floats, their bits are only moved.
        parts = self._cut(tf.bitcast(to_words(indices), tf.float64), counts, in_a_row)
        return [tf.bitcast(part, tf.int64) for part in parts]

    def join_codebooks(self, codebooks: Sequence[Codebooks]) -> Codebooks:
        groups = tf.constant(np.repeat(np.arange(len(codebooks), dtype=np.int64), self._rows))
        centroids = tf.stack([each.centroids for each in codebooks])
        return Codebooks(centroids, 0, groups, tf.ones(groups.shape))

    def split_centroids(self, centroids: tf.Tensor) -> list[tf.Tensor]:
        return tf.unstack(centroids)

    def _cut(self, vector: tf.Tensor, sizes: Sequence[int], width: int) -> list[tf.Tensor]:
        """The parts of these sizes, each of which is padded to a multiple of `width`."""
        with_padding = [n for size in sizes for n in (size, -size % width)]
        return tf.split(vector, with_padding)[::2]


class SideBySide(Bundle):
    """Weights that differ only in their numbers of channels. The channels are joined."""

    def join(self, tensors: Sequence[tf.Tensor]) -> tf.Tensor:
        """Also joins a grid's scales, whose shapes match the weights' only along the channels."""
        layouts = map(_codebooks.layout, (t.shape for t in tensors), (s.axis for s in self.specs))
        return tf.concat(list(map(tf.reshape, tensors, layouts)), 1)

    def split(self, tensor: tf.Tensor) -> list[tf.Tensor]:
        parts = tf.split(tensor, [spec.channels for spec in self.specs], 1)
        return [tf.reshape(part, spec.shape) for part, spec in zip(parts, self.specs, strict=True)]

    def split_into_words(self, indices: tf.Tensor) -> list[tf.Tensor]:
        # These are slices, since TensorFlow would split integers on the CPU.
        ends = itertools.accumulate((spec.channels for spec in self.specs), initial=0)
        return [to_words(indices[:, a:b]) for a, b in itertools.pairwise(ends)]

    def join_codebooks(self, codebooks: Sequence[Codebooks]) -> Codebooks:
        centroids = tf.concat([each.centroids for each in codebooks], 0)
        if codebooks[0].groups is None:
            return Codebooks(centroids, 1)
        firsts = list(itertools.accumulate(self._counts()[:-1], initial=0))
        groups = tf.concat([each.groups for each in codebooks], 0)
        groups += np.repeat(np.array(firsts, np.int64), [spec.channels for spec in self.specs])
        scales = tf.concat([each.scales for each in codebooks], 0)
        return Codebooks(centroids, 1, groups, scales)

    def split_centroids(self, centroids: tf.Tensor) -> list[tf.Tensor]:
        return tf.split(centroids, self._counts())

    def _counts(self) -> list[int]:
        """The number of codebooks that each weight has."""
        return [spec.table_shape[0] for spec in self.specs]


def with_channels(spec: Spec, channels: int) -> Spec:
    """The Spec of a weight like this one, but with that many channels."""
    assert spec.axis is not None
    sizes = dict.fromkeys(spec.axis, 1) | {spec.axis[0]: channels}
    return dataclasses.replace(spec, shape=tuple(sizes.get(a, n) for a, n in enumerate(spec.shape)))
