"""Turns whatever `predict` takes into batches of tensors, of a size that suits the model.

Every function that takes a user's data reads it here. Each `name` below is the argument that the
data came in, for error messages.
"""

import contextlib
import dataclasses
import itertools
import math
import numbers
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook._base import arguments
from weightbook._base.batches import slice_batch
from weightbook._model import frames, inputs, outliers

# Inputs, labels and sample weights. The last two may be None.
Batch = tuple[Any, Any, Any]

# Calibration keeps its inputs in memory, and the data may be a dataset that never ends.
_MAX_CALIBRATION_INPUTS = 4096
# `compress` sets every fourth or eighth batch aside, to judge its result on.
_MIN_CALIBRATION_BATCHES = 8
# The largest default batch sizes: Keras's own with a backward pass, and more without one.
_MAX_TRAINING_BATCH, _MAX_INFERENCE_BATCH = 32, 256
# A default batch makes at most this many activations, which are 128 MiB of float32. They are
# counted at the outputs of the operations below, which the backward pass keeps in memory.
_MAX_ACTIVATIONS = 2**25
_COUNTED_OPERATIONS = "MatMul", "Einsum", "Conv", "Softmax"


def evaluation_batches(
    model: keras.Model, data: Any, labels: Any, batch_size: int | None
) -> Iterator[Batch]:
    """All of `data`, with `labels` or with any that a dataset gives."""
    _check_ends(data, "data")
    if labels is not None:
        if _is_stream(data):
            raise ValueError("labels go with arrays. Make the dataset give (inputs, labels).")
        data = iter([(data, labels)])
    chunks = _chunks(model, data, "data")
    return _rebatched(model, map(_check_labels, chunks), "data", batch_size, _MAX_INFERENCE_BATCH)


def calibration_batches(
    model: keras.Model, data: Any, batch_size: int | None, least_count: int = 1
) -> list[Any]:
    """The first few thousand inputs, without labels, in `least_count` batches if they can be."""
    name, chunks, count = "calibration_data", [], 0
    for x, _, _ in _chunks(model, data, name):
        x = slice_batch(x, 0, _MAX_CALIBRATION_INPUTS - count)
        chunks.append((x, None, None))
        count += batch_length(x)
        if count >= _MAX_CALIBRATION_INPUTS:
            break
    if batch_size is not None:
        batch_size = min(arguments.integer("batch_size", batch_size, 1), count // least_count or 1)
    largest = min(_MAX_TRAINING_BATCH, count // _MIN_CALIBRATION_BATCHES)
    batches = [x for x, _, _ in _rebatched(model, iter(chunks), name, batch_size, largest)]
    _check_finite(batches, name)
    return _to_tensors(outliers.clipped(batches, name))


def signature_batches(
    model: keras.Model, signature: list[Any], data: Any
) -> list[dict[str, np.ndarray]]:
    """The inputs of an exported file: its smallest batches, by name and of the signature's types.

    A file has no preprocessor, so `data` has been through it. Only text goes through it here.
    """
    name, specs = "calibration_data", keras.tree.flatten(signature)
    size = _BatchSize(specs[0].shape[0] or 1, is_fixed=True)
    batches: list[dict[str, np.ndarray]] = []
    for item in _items(model, data) if _is_stream(data) else [(data,)]:
        x, _, _ = keras.utils.unpack_x_y_sample_weight(item)
        if frames.is_frame(x) and has_preprocessor(model):
            x = frame_as_inputs(model, x, name)
        elif frames.is_frame(x):
            x = frames.as_inputs(x, signature[0] if len(signature) == 1 else signature, name)
        if has_preprocessor(model) and _is_text(np.asarray(keras.tree.flatten(x)[0])):
            ((x, _, _),) = _chunks(model, x, name)
        arrays = inputs.match_specs(x, specs, 0 if _is_stream(data) else size.value, name)
        by_name = {spec.name: _cast(a, spec.dtype) for spec, a in zip(specs, arrays, strict=True)}
        _check_finite(by_name, name)
        batches += size.split(by_name)
        if _is_stream(data) and len(batches) * size.value >= _MAX_CALIBRATION_INPUTS:
            break
    if not batches:
        raise size.too_few_inputs(name)
    return outliers.clipped(batches, name)


def fit_arguments(
    model: keras.Model, data: Any, batch_size: int | None
) -> tuple[dict[str, Any], Iterator[Any]]:
    """The arguments that make `fit` train on `data`, and the same inputs as batches of tensors."""
    _check_ends(data, "data")
    if not _is_stream(data):
        ((x, _, _),) = _chunks(model, data, "data")
        size = _BatchSize.choose(model, x, "data", batch_size, _MAX_TRAINING_BATCH)
        if not (count := size.usable(batch_length(x))):
            raise size.too_few_inputs("data")
        x = slice_batch(x, 0, count)
        # `fit` takes text only as a tensor.
        x = keras.tree.map_structure(lambda a: tf.constant(a) if _is_text(a) else a, x)
        return {"x": x, "batch_size": size.value}, map(_to_tensors, size.split(x))

    if isinstance(data, Iterator):  # Each epoch reads the data again, which an iterator cannot do.
        data = _ListDataset(list(data))
    batches = (_to_tensors(x) for x, _, _ in _chunks(model, data, "data"))
    if has_preprocessor(model):  # The model that `fit` trains will not run it.
        preprocessed = list(batches)
        return {"x": _ListDataset([(x,) for x in preprocessed])}, iter(preprocessed)
    return {"x": data, "shuffle": not isinstance(data, tf.data.Dataset)}, batches


def frame_as_inputs(model: keras.Model, frame: Any, name: str) -> Any:
    """A DataFrame as the arrays that `predict` takes. A preprocessor takes one column of text."""
    text = tf.TensorSpec([None], tf.string, "text")
    structure = text if has_preprocessor(model) else inputs.known_structure(model)
    return frames.as_inputs(frame, structure, name)


def batch_length(batch: Any) -> int:
    """How many inputs there are in a batch, which may be a nested structure."""
    return _length(keras.tree.flatten(batch)[0])


def has_preprocessor(model: keras.Model) -> bool:
    """A keras-hub task runs its preprocessor in `predict`, and not when it is called."""
    return getattr(model, "preprocessor", None) is not None and hasattr(model, "preprocess_samples")


def trace_for_batches(
    function: Callable[..., Any], batches: list[Any], *other_specs: Any
) -> Callable[..., Any]:
    """Makes `function(batch, *others)` one graph, even if the batches differ in shape."""

    def common_spec(*tensors: Any) -> tf.TypeSpec:
        first, *others = map(tf.type_spec_from_value, tensors)
        if (spec := first.most_specific_common_supertype(others)) is None:
            raise ValueError("The batches of calibration_data differ in type. Cast them to one.")
        return spec

    specs = keras.tree.map_structure(common_spec, *batches)
    return tf.function(function, input_signature=[specs, *other_specs], autograph=False)


@contextlib.contextmanager
def explaining_bad_data(model: keras.Model, name: str) -> Iterator[None]:
    """Turns a failed call of the model into a short error that names the data."""
    try:
        yield
    except (ValueError, TypeError, KeyError, IndexError, tf.errors.InvalidArgumentError) as error:
        # Keras prints the cause in bold, and then lists the arguments of each layer on the way.
        lines = [line.strip() for line in str(getattr(error, "message", error)).splitlines()]
        cause = " ".join(itertools.takewhile(lambda s: not s.startswith("Arguments rec"), lines))
        cause = cause.replace("\x1b[1m", "").replace("\x1b[0m", "").strip()[-400:].rstrip(".")
        raise ValueError(
            f"{model.name} cannot run on {name}: {cause}. Give batches of inputs, as to predict."
        ) from error


@dataclasses.dataclass(frozen=True)
class _BatchSize:
    """A batch size. If it is fixed, the model takes no other, so a short last batch is dropped."""

    value: int
    is_fixed: bool = False

    @classmethod
    def choose(
        cls, model: keras.Model, x: Any, name: str, requested: int | None, largest: int
    ) -> "_BatchSize":
        """Traces the model on one input, to see whether it allows that and how large it is."""
        if requested is not None:
            requested = arguments.integer("batch_size", requested, 1)
        call = tf.function(lambda x: model(x, training=False), autograph=False)
        try:
            with explaining_bad_data(model, name):
                graph = call.get_concrete_function(_to_tensors(slice_batch(x, 0, 1))).graph
        except ValueError:
            # Keras records a batch size for many models that take any, so we trust it only now.
            if declared := next((spec.shape[0] for spec in inputs.known_specs(model)), None):
                return cls(declared, is_fixed=True)
            raise
        activations = sum(
            math.prod(n or 1 for n in op.outputs[0].shape or ())
            for op in graph.get_operations()
            if any(word in op.type for word in _COUNTED_OPERATIONS)
        )
        return cls(requested or max(1, min(largest, _MAX_ACTIVATIONS // max(activations, 1))))

    def usable(self, count: int) -> int:
        """How many of `count` inputs end up in batches."""
        return count - count % self.value if self.is_fixed else count

    def split(self, chunk: Any) -> Iterator[Any]:
        starts = range(0, self.usable(batch_length(chunk)), self.value)
        return (slice_batch(chunk, start, start + self.value) for start in starts)

    def too_few_inputs(self, name: str) -> ValueError:
        return ValueError(
            f"{name} must fill a batch of {self.value}, which is all that the model takes."
        )


class _ListDataset(keras.utils.PyDataset):
    def __init__(self, batches: list[Any]) -> None:
        super().__init__()
        self._batches = batches

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, index: int) -> Any:
        return self._batches[index]


def _chunks(model: keras.Model, data: Any, name: str) -> Iterator[Batch]:
    """The data as the user divided it: one chunk for arrays, or one for each batch of a stream."""
    is_empty = True
    for item in _items(model, data):
        x, *others = keras.utils.unpack_x_y_sample_weight(item)
        x = _as_arrays(frame_as_inputs(model, x, name) if frames.is_frame(x) else x, name)
        y, weights = (each if each is None else _as_arrays(each, "labels") for each in others)
        if not batch_length(x):
            continue
        is_empty = False
        if has_preprocessor(model):
            preprocessed = model.preprocess_samples(_to_tensors(x), y, weights)
            x, y, weights = keras.utils.unpack_x_y_sample_weight(preprocessed)
        yield x, y, weights
    if is_empty:
        raise ValueError(f"{name} is empty. Give some typical inputs.")


def _rebatched(
    model: keras.Model, chunks: Iterator[Batch], name: str, requested: int | None, largest: int
) -> Iterator[Batch]:
    """Splits each chunk into batches. Chunks are never joined, as their shapes may differ."""
    first = next(chunks)
    size = _BatchSize.choose(model, first[0], name, requested, largest)
    is_empty = True
    for chunk in itertools.chain([first], chunks):
        for batch in size.split(chunk):
            is_empty = False
            yield _to_tensors(batch)
    if is_empty:
        raise size.too_few_inputs(name)


def _items(model: keras.Model, data: Any) -> Iterator[Any]:
    if isinstance(data, keras.utils.PyDataset):
        count = data.num_batches
        return (data[i] for i in (itertools.count() if count is None else range(count)))
    if _is_stream(data):
        return iter(data)
    is_pair = isinstance(data, tuple) and len(data) == 2
    return iter([data if is_pair and _is_all_inputs(model, data[0]) else (data,)])


def _is_all_inputs(model: keras.Model, first: Any) -> bool:
    """Whether the first of a pair is the inputs and the second the labels, or both are inputs."""
    names = inputs.input_names(inputs.known_specs(model))
    has_each_column = frames.is_frame(first) and frames.has_columns(first, names)
    return keras.tree.is_nested(first) or len(names) == 1 or has_each_column


def _is_stream(data: Any) -> bool:
    # Keras also takes PyTorch's DataLoader. We know it by name, so as not to import PyTorch.
    is_loader = any(cls.__name__ == "DataLoader" for cls in type(data).__mro__)
    return isinstance(data, tf.data.Dataset | keras.utils.PyDataset | Iterator) or is_loader


def _is_text(array: Any) -> bool:
    return isinstance(array, np.ndarray) and array.dtype.kind in "OSU"


def _cast(array: np.ndarray, dtype: tf.DType) -> np.ndarray:
    if dtype == tf.string:
        return tf.constant(array, dtype).numpy()  # As UTF-8 bytes.
    return array.astype(dtype.as_numpy_dtype, copy=False)


def _as_arrays(data: Any, name: str) -> Any:
    """The same structure with an array or a tensor at each leaf, all of one length."""
    if isinstance(data, list) and all(isinstance(x, str | bytes | numbers.Number) for x in data):
        data = np.array(data)
    arrays = keras.tree.map_structure(lambda leaf: _as_array(leaf, name), data)
    lengths = {_length(array) for array in keras.tree.flatten(arrays)}
    if len(lengths) != 1:
        raise ValueError(f"The arrays of {name} must have one length; got {sorted(lengths)}.")
    return arrays


def _as_array(leaf: Any, name: str) -> Any:
    if hasattr(leaf, "tocoo"):  # A SciPy matrix.
        entries = leaf.tocoo()
        places = np.column_stack([entries.row, entries.col]).astype(np.int64)
        return tf.sparse.reorder(tf.SparseTensor(places, _as_array(entries.data, name), leaf.shape))
    leaf = frames.as_array(leaf, name) if frames.is_pandas(leaf) else leaf
    array = leaf if tf.is_tensor(leaf) else np.asarray(leaf)
    if not len(array.shape):
        raise ValueError(
            f"{name} must be arrays with the batch first, or a dataset of batches; got "
            f"{type(leaf).__name__}."
        )
    if isinstance(array, np.ndarray) and array.dtype == np.float64:
        return array.astype(keras.config.floatx())  # As `predict` does.
    return array


def _length(array: Any) -> int:
    return int(array.nrows() if isinstance(array, tf.RaggedTensor) else array.shape[0])


def _to_tensors(batch: Any) -> Any:
    return keras.tree.map_structure(
        lambda x: x if x is None or tf.is_tensor(x) else tf.constant(x), batch
    )


def _check_ends(data: Any, name: str) -> None:
    repeats = (
        isinstance(data, tf.data.Dataset) and data.cardinality() == tf.data.INFINITE_CARDINALITY
    )
    if repeats or (isinstance(data, keras.utils.PyDataset) and data.num_batches is None):
        raise ValueError(f"{name} never ends. Take some batches of it.")


def _check_labels(chunk: Batch) -> Batch:
    x, y, _ = chunk
    if y is not None and batch_length(x) != batch_length(y):
        raise ValueError(f"There are {batch_length(x)} inputs, and {batch_length(y)} labels.")
    return chunk


def _check_finite(batches: Any, name: str) -> None:
    for leaf in keras.tree.flatten(_to_tensors(batches)):
        values = leaf if isinstance(leaf, tf.Tensor) else leaf.values  # Sparse or ragged.
        if values.dtype.is_floating and not tf.reduce_all(tf.math.is_finite(values)):
            raise ValueError(f"{name} holds NaN or infinite values. Leave those inputs out.")
