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

from weightbook import _model
from weightbook._base import arguments
from weightbook._base.batches import slice_batch
from weightbook._data import frames, inputs, outliers, preprocessing, sampling
from weightbook._data.preprocessing import has_preprocessor, is_text

# Inputs, labels and sample weights. The last two may be None.
Batch = tuple[Any, Any, Any]

# Calibration keeps its inputs in memory, and the data may be a dataset that never ends.
MAX_CALIBRATION_INPUTS = 4096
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
    model: keras.Model,
    data: Any,
    batch_size: int | None,
    least_count: int = 1,
    limit: int = MAX_CALIBRATION_INPUTS,
) -> list[Any]:
    """A few thousand inputs, without labels, in `least_count` batches if they can be."""
    name, given = "calibration_data", calibration_inputs(model, data, limit=limit)
    count = sum(map(batch_length, given))
    if batch_size is not None:
        batch_size = min(arguments.integer("batch_size", batch_size, 1), count // least_count or 1)
    largest = min(_MAX_TRAINING_BATCH, count // _MIN_CALIBRATION_BATCHES)
    chunks = ((x, None, None) for x in given)
    return [x for x, _, _ in _rebatched(model, chunks, name, batch_size, largest)]


def calibration_inputs(
    model: keras.Layer, data: Any, signature: Any = None, limit: int = MAX_CALIBRATION_INPUTS
) -> list[Any]:
    """What `calibration_data` means, to `compress` and to the exporters alike.

    It is a sample of a few thousand inputs, in the user's own batches, without labels and as any
    preprocessor leaves them. An exporter's `signature` stands in for the model's own inputs.
    """
    name = "calibration_data"
    structure = signature[0] if signature and len(signature) == 1 else signature
    given = [x for x, _, _ in _chunks(model, data, name, structure, limit)]
    _check_finite(given, name)
    return outliers.clipped(given, name)


def signature_batches(signature: list[Any], given: list[Any]) -> list[dict[str, np.ndarray]]:
    """`calibration_inputs` as a file's smallest batches, by name and of the signature's types."""
    name, specs = "calibration_data", keras.tree.flatten(signature)
    size = _BatchSize(specs[0].shape[0] or 1, is_fixed=True)
    batches: list[dict[str, np.ndarray]] = []
    for x in given:
        arrays = list(map(_dense, keras.tree.flatten(x)))
        pairs = list(zip(specs, arrays, strict=False))
        if len(arrays) != len(specs) or not all(
            spec.shape[1:].is_compatible_with(array.shape[1:]) for spec, array in pairs
        ):
            wanted = ", ".join(f"{spec.name} {spec.shape}" for spec in specs)
            raise ValueError(
                f"{name} must be a batch for each input ({wanted}); got "
                f"{[array.shape for array in arrays[:5]]}."
            )
        batches += size.split({spec.name: _cast(array, spec.dtype) for spec, array in pairs})
    if not batches:
        raise size.too_few_inputs(name)
    return batches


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
        x = keras.tree.map_structure(lambda a: tf.constant(a) if is_text(a) else a, x)
        return {"x": x, "batch_size": size.value}, map(_to_tensors, size.split(x))

    if isinstance(data, Iterator):  # Each epoch reads the data again, which an iterator cannot do.
        data = _ListDataset(list(data))
    batches = (_to_tensors(x) for x, _, _ in _chunks(model, data, "data"))
    if has_preprocessor(model):  # The model that `fit` trains will not run it.
        preprocessed = list(batches)
        return {"x": _ListDataset([(x,) for x in preprocessed])}, iter(preprocessed)
    return {"x": data, "shuffle": not isinstance(data, tf.data.Dataset)}, batches


def frame_as_inputs(model: keras.Layer, frame: Any, name: str, structure: Any = None) -> Any:
    """A DataFrame as the arrays that `predict` takes, or those of an exporter's `structure`."""
    return frames.as_inputs(frame, _raw_structure(model, structure), name)


def names_inputs(model: keras.Layer, titles: list[str]) -> bool:
    """Whether a table with these titles has a column for each of the model's inputs."""
    structure = _raw_structure(model, None)
    return structure is not None and frames.has_columns(titles, inputs.input_names(structure))


def batch_length(batch: Any) -> int:
    """How many inputs there are in a batch, which may be a nested structure."""
    return _length(keras.tree.flatten(batch)[0])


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
        """Traces the model on an input or two, to see if it allows that and how large it is."""
        if requested is not None:
            requested = arguments.integer("batch_size", requested, 1)
        call = tf.function(lambda x: model(x, training=False), autograph=False)
        declared = next((spec.shape[0] for spec in inputs.known_specs(model)), None)
        probe = slice_batch(x, 0, 2 if declared == 1 else 1)
        try:
            with explaining_bad_data(model, name):
                graph = call.get_concrete_function(_to_tensors(probe)).graph
        except ValueError:
            # Keras records a batch size for many models that take any, so we trust it only now.
            if declared:
                return cls(declared, is_fixed=True)
            raise
        activations = sum(
            math.prod(n or 1 for n in op.outputs[0].shape or ())
            for op in graph.get_operations()
            if any(word in op.type for word in _COUNTED_OPERATIONS)
        )
        fitting = _MAX_ACTIVATIONS * batch_length(probe) // max(activations, 1)
        return cls(requested or max(1, min(largest, fitting)))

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


def _chunks(
    model: keras.Layer, data: Any, name: str, structure: Any = None, limit: int | None = None
) -> Iterator[Batch]:
    """The data as the user divided it: one chunk for arrays, or one for each batch of a stream.

    `structure` stands in for the specs of the model's inputs. With a `limit`, it gives a sample
    of so many inputs, and no labels. A stateful model needs them in a row, and gets the first.
    """
    count, is_raw = 0, None
    declared = inputs.declared_structure(model) if structure is None else structure
    takes_float64 = any(spec and spec.dtype == tf.float64 for spec in keras.tree.flatten(declared))
    samples = limit and not any(getattr(x, "stateful", False) for x in _model.layers(model))

    def inputs_of(item: Any) -> Any:
        x = keras.utils.unpack_x_y_sample_weight(item)[0]
        x = frame_as_inputs(model, x, name, structure) if frames.is_frame(x) else x
        return _as_arrays(x, name)

    items = _items(model, data, structure)
    if limit and samples and _is_stream(data):
        items = sampling.batches(data, items, lambda item: batch_length(inputs_of(item)), limit)
    for item in items:
        x, (_, *others) = inputs_of(item), keras.utils.unpack_x_y_sample_weight(item)
        if limit:
            x = sampling.rows(x, batch_length(x), limit - count) if samples else x
            x, others = slice_batch(x, 0, limit - count), [None, None]
        y, weights = (each if each is None else _as_arrays(each, "labels") for each in others)
        if not batch_length(x):
            continue
        count += batch_length(x)
        is_raw = preprocessing.is_raw(model, x) if is_raw is None else is_raw
        if is_raw:
            preprocessed = model.preprocess_samples(_to_tensors(_as_floatx(x)), y, weights)
            x, y, weights = keras.utils.unpack_x_y_sample_weight(preprocessed)
        if declared is not None:
            x = inputs.conformed(x, declared, name)
        yield x if takes_float64 else _as_floatx(x), _as_floatx(y), _as_floatx(weights)
        if count == limit:
            return
    if not count:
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


def _items(model: keras.Layer, data: Any, structure: Any) -> Iterator[Any]:
    if isinstance(data, keras.utils.PyDataset):
        count = data.num_batches
        return (data[i] for i in (itertools.count() if count is None else range(count)))
    if _is_stream(data):
        return iter(data)
    has_labels = isinstance(data, tuple) and len(data) in (2, 3)
    return iter([data if has_labels and _is_all_inputs(model, data[0], structure) else (data,)])


def _is_all_inputs(model: keras.Layer, first: Any, structure: Any) -> bool:
    """Whether the first of a tuple is the inputs and the second the labels, or both are inputs."""
    names = inputs.input_names(inputs.known_specs(model) if structure is None else structure)
    if keras.tree.is_nested(first) or len(names) == 1:
        return True
    if has_preprocessor(model):  # It makes several inputs of one text.
        return frames.is_frame(first) or is_text(np.asarray(first))
    return frames.is_frame(first) and frames.has_columns(first.columns, names)


def _raw_structure(model: keras.Layer, structure: Any) -> Any:
    """What the columns of a table are for. A preprocessor takes one of text."""
    if has_preprocessor(model):
        return tf.TensorSpec([None], tf.string, "text")
    return inputs.known_structure(model) if structure is None else structure


def _is_stream(data: Any) -> bool:
    # Keras also takes PyTorch's DataLoader. We know it by name, so as not to import PyTorch.
    is_loader = any(cls.__name__ == "DataLoader" for cls in type(data).__mro__)
    return isinstance(data, tf.data.Dataset | keras.utils.PyDataset | Iterator) or is_loader


def _dense(array: Any) -> np.ndarray:
    return np.asarray(tf.sparse.to_dense(array) if isinstance(array, tf.SparseTensor) else array)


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
        return tf.sparse.reorder(tf.SparseTensor(places, _as_floatx(entries.data), leaf.shape))
    leaf = frames.as_array(leaf, name) if frames.is_pandas(leaf) else leaf
    array = leaf if tf.is_tensor(leaf) else np.asarray(leaf)
    if not len(array.shape):
        raise ValueError(
            f"{name} must be arrays with the batch first, or a dataset of batches; got "
            f"{type(leaf).__name__}."
        )
    return array


def _as_floatx(arrays: Any) -> Any:
    """NumPy's float64 as Keras's usual floats, as in `predict`."""

    def narrowed(array: Any) -> Any:
        is_wide = isinstance(array, np.ndarray) and array.dtype == np.float64
        return array.astype(keras.config.floatx()) if is_wide else array

    return keras.tree.map_structure(narrowed, arrays)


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
