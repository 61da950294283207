"""A SavedModel with packed weights, which TensorFlow decodes once when it loads them."""

import collections
import contextlib
import functools
import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook import _codebooks, _data, _model
from weightbook._base import files, packing
from weightbook._codebooks import Codebook
from weightbook._compat import tf_resources
from weightbook._transforms import Replacement
from weightbook.distribute._cluster.chief import chief_writes
from weightbook.export import _ragged_inputs, _serving
from weightbook.export._endpoints import Endpoint, endpoints_of

_OWN_FILES = frozenset({"saved_model.pb", "fingerprint.pb", "variables", "assets"})
# TensorFlow slices without copying where the slice starts on a multiple of 64 bytes. So each weight
# starts on a multiple of this many values, which is 64 bytes of half floats.
_ALIGNMENT = 32
# A larger unclustered weight stays a variable, as a graph with all its constants must fit in 2 GB.
_MAX_CONSTANT_SIZE = 2**17


@chief_writes
def save_saved_model(
    model: keras.Layer,
    directory: files.Path,
    *,
    input_signature: Sequence[Any] | None = None,
    endpoints: Mapping[str, Any] | None = None,
) -> None:
    """Writes a SavedModel for inference, with the endpoint `serve`, as Keras's export does.

    It runs on stock TensorFlow, which decodes the weights once, when it loads them. A keras-hub
    preprocessor is kept in a second endpoint, `serve_raw`.

    >>> clustered = wb.cluster_weights(model, 4)
    >>> wb.export.save_saved_model(clustered, "saved")
    >>> np.allclose(tf.saved_model.load("saved").serve(x), clustered(x), atol=1e-6)
    True

    Args:
        model: A clustered model, or a stripped one.
        directory: A new folder, or an earlier SavedModel to replace.
        input_signature: A `tf.TensorSpec`, or a structure of them, for each argument of the
            model. By default, the model's own inputs with any batch size.
        endpoints: In place of `serve`, functions that share the model's weights, by their names.
            Each is a model or a layer within `model`, or a pair of that or any function and its
            input signature.
    """
    _model.check_model(model)
    directory = files.as_path(directory, "directory").rstrip("/") or "/"
    found = endpoints_of(model, input_signature, endpoints, "serve")
    found = {name: _ragged_inputs.as_declared(each) for name, each in found.items()}
    replacements, resources = _in_place_of_weights(model, found.values())
    if endpoints is None and _data.has_preprocessor(model):
        serve = found["serve"].function
        if raw := _raw_signature(model, found["serve"].signature):
            found["serve_raw"] = Endpoint(lambda x: serve(model.preprocessor(x)), raw, model)
        else:
            warnings.warn(
                f"{directory} cannot hold the preprocessor of {model.name}, which runs in Python. "
                "Its inputs are what model.preprocessor returns, in the types that the model "
                "declares. save_packed keeps it.",
                stacklevel=3,
            )
    with files.replacing_folder(directory, _OWN_FILES, "a SavedModel") as staged:
        _serving.save(model, found, staged, replacements, resources)


def _in_place_of_weights(
    model: keras.Layer, endpoints: Iterable[Endpoint]
) -> tuple[list[Replacement], list[Any]]:
    """What the weights read as in the file, and the resources that those read from."""
    replacements, by_dtype = [], collections.defaultdict[str, dict[_model.Weight, Codebook]](dict)
    for item in _serving.read_only(model, endpoints):
        if isinstance(item.content, Codebook):
            by_dtype[item.weight.variable.dtype][item.weight] = item.content
        # As a variable, a small weight would add more bookkeeping to the file than it has data.
        elif item.transform or item.weight.size <= _MAX_CONSTANT_SIZE:
            constant = functools.partial(tf.constant, item.content)
            replacements.append(Replacement(item.weight, constant))
    resources = []
    for codebooks in by_dtype.values():
        resources.append(_DecodedWeights(list(codebooks.values())))
        for i, weight in enumerate(codebooks):
            replacements.append(Replacement(weight, functools.partial(resources[-1].read, i)))
    # TensorFlow exports in this order, and a resource needs its variable to be there already.
    return replacements, [*(each.packed for each in resources), *resources]


def _raw_signature(model: keras.Model, signature: list[Any]) -> list[tf.TensorSpec] | None:
    """What the preprocessor takes, if it is all TensorFlow ops: text, or images of any size."""
    first, *others = keras.tree.flatten(signature)
    spec = tf.TensorSpec([None], tf.string, "text")
    if not others and first.shape.rank == 4:
        spec = tf.TensorSpec([first.shape[0], None, None, first.shape[3]], tf.float32, "images")
    try:
        trace = tf.function(model.preprocessor, autograph=False).get_concrete_function(spec)
        outputs = keras.tree.flatten(trace.structured_outputs)
        fits = all(
            a.shape.is_compatible_with(b.shape)
            for a, b in zip(outputs, [first, *others], strict=True)
        )
    except Exception:  # It may be any code.
        return None
    return [spec] if fits and not any("PyFunc" in op for op in _serving.op_types(trace)) else None


class _DecodedWeights(tf_resources.Resource):
    """Weights of one type, end to end in a variable that is filled when the model is loaded.

    Attributes:
        packed: The indices of all of them. They are a variable, since with constants TensorFlow
            would compute every step of decoding ahead of time, and keep each result.
    """

    def __init__(self, codebooks: list[Codebook]) -> None:
        fields = [_codebooks.index_fields(book) for book in codebooks]
        # Inside a function, the lists are hidden from TensorFlow's tracking.
        self._weights = lambda: (codebooks, fields)
        self._dtype = tf.as_dtype(codebooks[0].centroids.dtype)
        sizes = [book.indices.size + -book.indices.size % _ALIGNMENT for book in codebooks]
        self._starts = np.cumsum([0, *sizes])
        super().__init__()
        packed = [field.packed for widths in fields for width in widths for field in width]
        self.packed = tf.Variable(np.concatenate(packed), trainable=False)

    def read(self, i: int) -> tf.Tensor:
        """The values of the ith weight."""
        indices = self._weights()[0][i].indices
        values = tf.raw_ops.ReadVariableOp(resource=self.resource_handle, dtype=self._dtype)
        return tf.reshape(_slice(values, self._starts[i], indices.size), indices.shape)

    def create_handle(self) -> tf.Tensor:
        name, shape = self.shared_name, [self._starts[-1]]
        with contextlib.ExitStack() as stack:
            if tf.inside_function():
                # TensorFlow loads variables onto the GPU, if there is one. It would put this on the
                # CPU, from where each call would copy the weights.
                beside = self.packed.is_initialized()
                stack.enter_context(beside.graph.colocate_with(beside.op))
                stack.enter_context(tf.control_dependencies([beside]))
            # LiteRT's converter expects the op to have the resource's name.
            return tf.raw_ops.VarHandleOp(
                dtype=self._dtype, shape=shape, shared_name=name, name=name
            )

    def initialize(self) -> Any:
        ops = _TensorFlowOps(self.packed.read_value())
        vectors: list[tf.Tensor] = []
        for book, fields in zip(*self._weights(), strict=True):
            if book.axis is None:  # Its shape does not matter, so this saves an operator.
                book = Codebook(book.centroids, book.indices.reshape(-1))
            # One weight at a time, so that their temporaries do not add up.
            with tf.control_dependencies(vectors[-1:]):
                values = _codebooks.decode_in_graph(book, fields, ops)
                vector = ops.reshape(values, [book.indices.size])
                spare = -book.indices.size % _ALIGNMENT
                vectors.append(tf.pad(vector, [[0, spare]]) if spare else vector)
        values = tf.concat(vectors, 0)
        return tf.raw_ops.AssignVariableOp(resource=self.resource_handle, value=values)


class _TensorFlowOps(_codebooks.GraphOps):
    """Decoding in TensorFlow. `packed` holds the bytes of all fields, in the order of their use."""

    def __init__(self, packed: tf.Tensor) -> None:
        self._packed, self._start = packed, 0

    def unpack(self, field: packing.Field, shape: Sequence[int]) -> tf.Tensor:
        data = _slice(self._packed, self._start, field.packed.size)
        self._start += field.packed.size
        shifts = np.arange(0, 8, field.width, dtype=np.uint8)
        numbers = tf.bitwise.right_shift(tf.reshape(data, [-1, 1]), shifts) & (2**field.width - 1)
        if numbers.shape.num_elements() != math.prod(shape):  # The last byte has spare bits.
            numbers = tf.reshape(numbers, [-1])[: math.prod(shape)]
        return tf.cast(self.reshape(numbers, shape), tf.int32)

    def join_channels(self, parts: list[tf.Tensor], order: np.ndarray) -> tf.Tensor:
        return tf.gather(tf.concat(parts, 1), order.astype(np.int32), axis=1)

    def gather(self, values: Any, positions: tf.Tensor) -> tf.Tensor:
        return tf.gather(tf.convert_to_tensor(values), positions)

    def reshape(self, values: tf.Tensor, shape: Sequence[int]) -> tf.Tensor:
        return values if tuple(values.shape) == tuple(shape) else tf.reshape(values, shape)

    def arange(self, stop: int, step: int) -> tf.Tensor:
        return tf.range(0, stop, step)


def _slice(vector: tf.Tensor, start: int, size: int) -> tf.Tensor:
    # In int64, since all the weights together may have more than 2**31 values.
    return tf.slice(vector, np.array([start], np.int64), np.array([size], np.int64))
