"""A SavedModel with packed weights, which TensorFlow decodes once when it loads them."""

import collections
import functools
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook import _codebooks, _model, distribute
from weightbook._base import files
from weightbook._codebooks import Codebook, Grouping
from weightbook.export import _grouped, _read, _serving

_OWN_FILES = frozenset({"saved_model.pb", "fingerprint.pb", "variables", "assets"})
# TensorFlow slices without copying where the slice starts on a multiple of 64 bytes.
_ALIGNMENT = 32


@distribute.chief_writes
def save_saved_model(
    model: keras.Layer, directory: files.Path, *, input_signature: Sequence[Any] | None = None
) -> None:
    """Writes a SavedModel for inference, with the endpoint `serve`, as Keras's export does.

    It runs on stock TensorFlow, which decodes the weights once, when it loads them.

    Args:
        model: A clustered model, or a stripped one.
        directory: A new folder, or an earlier SavedModel to replace.
        input_signature: A `tf.TensorSpec`, or a structure of them, for each argument of the
            model. By default, the model's own inputs with any batch size.
    """
    _model.check_model(model)
    directory = files.as_path(directory, "directory").rstrip("/") or "/"
    _check_replaceable(directory)
    signature = _model.signature_of(model, input_signature)

    replacements, packed = [], collections.defaultdict(list)
    for item in _read.read(model):
        if isinstance(item.content, Codebook):
            packed[item.weight.variable.dtype].append((item.weight, item.content))
        elif item.clustered or _is_small_constant(item):
            replacements.append(_serving.constant(item))
    resources = []
    for pairs in packed.values():
        resources.append(_DecodedWeights([codebook for _, codebook in pairs]))
        for i, (weight, _) in enumerate(pairs):
            read = functools.partial(resources[-1].read, i)
            replacements.append(_model.Replacement(weight, read))
    # TensorFlow exports in this order, and a resource needs its variable to be there already.
    tracked = [*(resource.packed for resource in resources), *resources]
    with files.staging(directory) as staged:
        _serving.save(model, replacements, signature, staged, tracked)
        files.move_folder(staged, directory)


def _is_small_constant(item: _read.ModelWeight) -> bool:
    """As a variable, a small weight would cost more in bookkeeping than it holds."""
    return item.latent.size <= _codebooks.BLOCK_SIZE and _serving.is_read_only(item)


def _check_replaceable(directory: str) -> None:
    gfile = tf.io.gfile
    if gfile.exists(directory):
        names = gfile.listdir(directory) if gfile.isdir(directory) else [directory]
        if others := sorted({name.rstrip("/") for name in names} - _OWN_FILES):
            raise FileExistsError(
                f"{directory} is not just a SavedModel, and replacing it would lose {others[0]}. "
                "Give a new folder."
            )


class _DecodedWeights(tf.saved_model.experimental.TrackableResource):
    """Weights of one type, end to end in a variable that is in no checkpoint.

    TensorFlow and TensorFlow Serving run `_initialize` when they load the model, as they do
    for a lookup table. The underscored methods are the ones that a subclass must override.
    """

    def __init__(self, codebooks: list[Codebook]) -> None:
        super().__init__()
        self._codebooks = lambda: codebooks  # Hidden from TensorFlow's tracking.
        self._dtype = tf.as_dtype(codebooks[0].centroids.dtype)
        sizes = [book.indices.size + -book.indices.size % _ALIGNMENT for book in codebooks]
        self._starts = np.cumsum([0, *sizes])
        self._name = f"weightbook_{uuid.uuid4().hex}"
        self._resource_handle = self._create_resource()
        parts = [part for book in codebooks for part in _grouped.split_indices(book)]
        fields = [_codebooks.split_fields(indices, bits) for bits, indices in parts]
        # In a variable: from constants, TensorFlow would fold every step and keep each result.
        self.packed = tf.Variable(
            np.concatenate([packed for each in fields for _, _, packed in each]), trainable=False
        )
        layouts = [[(shift, width, len(packed)) for shift, width, packed in f] for f in fields]
        self._fields = lambda: layouts  # For each width of each codebook.

    def read(self, i: int) -> tf.Tensor:
        indices, start = self._codebooks()[i].indices, self._starts[i]
        values = tf.raw_ops.ReadVariableOp(resource=self.resource_handle, dtype=self._dtype)
        return tf.reshape(_part(values, start, indices.size), indices.shape)

    def _create_resource(self) -> tf.Tensor:
        shape = [self._starts[-1]]
        return tf.raw_ops.VarHandleOp(dtype=self._dtype, shape=shape, shared_name=self._name)

    def _initialize(self) -> Any:
        parts: list[tf.Tensor] = []
        packed, start, layouts = self.packed.read_value(), 0, iter(self._fields())

        def next_indices(count: int) -> tf.Tensor:
            nonlocal start
            fields = []
            for shift, width, size in next(layouts):
                fields.append((shift, width, _part(packed, start, size)))
                start += size
            return _indices(fields, count)

        for codebook in self._codebooks():
            # One at a time, so that the temporaries of all do not add up.
            with tf.control_dependencies(parts[-1:]):
                if codebook.grouping is None:
                    parts.append(_decode(codebook, next_indices(codebook.indices.size)))
                else:
                    parts.append(_decode_grouped(codebook, codebook.grouping, next_indices))
                if spare := -codebook.indices.size % _ALIGNMENT:
                    parts[-1] = tf.pad(parts[-1], [[0, spare]])
        values = tf.concat(parts, 0)
        return tf.raw_ops.AssignVariableOp(resource=self.resource_handle, value=values)

    def _destroy_resource(self) -> Any:
        # Not in a loaded model, whose signatures may outlive it.
        if tf.executing_eagerly():
            tf.raw_ops.DestroyResourceOp(resource=self.resource_handle)


def _part(vector: tf.Tensor, start: int, size: int) -> tf.Tensor:
    return tf.slice(vector, np.array([start], np.int64), np.array([size], np.int64))


def _indices(fields: list[tuple[int, int, tf.Tensor]], size: int) -> tf.Tensor:
    terms = []
    for shift, width, packed in fields:
        shifts = np.arange(0, 8, width, dtype=np.uint8)
        field = tf.bitwise.right_shift(tf.reshape(packed, [-1, 1]), shifts) & (2**width - 1)
        field = tf.reshape(field, [-1])
        field = tf.cast(field if field.shape[0] == size else field[:size], tf.int32)
        terms.append(field * 2**shift if shift else field)
    return sum(terms[1:], terms[0])


def _decode(codebook: Codebook, positions: tf.Tensor) -> tf.Tensor:
    """The weight's values as a vector."""
    if codebook.axis is not None:
        layout = _codebooks.layout(codebook.indices.shape, codebook.axis)
        starts = tf.range(layout[1])[:, None] * codebook.centroids.shape[-1]
        positions = tf.reshape(tf.reshape(positions, layout) + starts, [-1])
    return tf.gather(tf.constant(codebook.centroids.reshape(-1)), positions)


def _decode_grouped(
    codebook: Codebook, grouping: Grouping, next_indices: Callable[[int], tf.Tensor]
) -> tf.Tensor:
    outer, _, inner = _codebooks.layout(codebook.indices.shape, codebook.axis)
    parts = [
        tf.reshape(next_indices(outer * len(members) * inner), [outer, -1, inner])
        for _, members in grouping.parts()
    ]
    positions = tf.concat(parts, 1)
    if len(parts) > 1:
        positions = tf.gather(positions, _grouped.original_order(grouping), axis=1)
    positions += _grouped.first_centroids(grouping)[:, None]
    values = tf.gather(codebook.centroids[grouping.used()], positions)
    values *= grouping.scales.astype(np.float32)[:, None]
    if grouping.columns is not None:
        scales, offsets = grouping.columns.reshape(2, outer, 1, inner)
        values = values * scales + offsets
    return tf.reshape(values, [-1])
