"""Turns whatever `predict` takes into batches of tensors, of a size that suits the model."""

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
from weightbook._model import inputs

_MAX_CALIBRATION_INPUTS = 4096
# The products of a batch make about this many values, which the backward pass keeps.
_ACTIVATIONS = 2**25
_PRODUCTS = "MatMul", "Einsum", "Conv", "Softmax"


def calibration_batches(model: keras.Model, data: Any, batch_size: int | None) -> list[Any]:
    """The first few thousand inputs, in at least eight batches if there are as many inputs."""
    name, parts, count = "calibration_data", [], 0
    for x, _, _ in chunks(model, data, name):
        parts.append(sliced(x, 0, _MAX_CALIBRATION_INPUTS - count))
        if (count := count + length(parts[-1])) >= _MAX_CALIBRATION_INPUTS:
            break
    batching = Batching.of(model, parts[0], name, batch_size, most=min(32, count // 8))
    batches = [batch for part in parts for batch in batching.split(part)]
    if not batches:
        raise batching.unfilled(name)
    for tensor in keras.tree.flatten(batches):
        values = tensor if isinstance(tensor, tf.Tensor) else tensor.values
        if values.dtype.is_floating and not tf.reduce_all(tf.math.is_finite(values)):
            raise ValueError(f"{name} holds NaN or infinite values. Leave those inputs out.")
    return batches


def chunks(model: keras.Model, data: Any, name: str) -> Iterator[tuple[Any, Any, Any]]:
    """Inputs, with labels and sample weights or None: once for arrays, or for each batch."""
    found = False
    for item in _items(model, data):
        x, *others = keras.utils.unpack_x_y_sample_weight(item)
        x, others = as_arrays(x, name), [y if y is None else as_arrays(y, "labels") for y in others]
        if length(x):
            found = True
            yield _preprocessed(model, x, *others)
    if not found:
        raise ValueError(f"{name} is empty. Give some typical inputs.")


def is_stream(data: Any) -> bool:
    # The last is PyTorch's DataLoader, which Keras also takes.
    loader = any(cls.__name__ == "DataLoader" for cls in type(data).__mro__)
    return isinstance(data, tf.data.Dataset | keras.utils.PyDataset | Iterator) or loader


def check_finite_length(data: Any, name: str) -> None:
    endless = isinstance(data, tf.data.Dataset) and data.cardinality() == -1
    if endless or (isinstance(data, keras.utils.PyDataset) and data.num_batches is None):
        raise ValueError(f"{name} never ends. Take some batches of it.")


def as_arrays(data: Any, name: str) -> Any:
    """The same structure with an array or a tensor at each leaf, all of one length."""
    if isinstance(data, list) and all(isinstance(x, str | bytes | numbers.Number) for x in data):
        data = np.array(data)
    arrays = keras.tree.map_structure(lambda leaf: _as_array(leaf, name), data)
    lengths = {_length(array) for array in keras.tree.flatten(arrays)}
    if len(lengths) != 1:
        raise ValueError(f"The arrays of {name} must have one length; got {sorted(lengths)}.")
    return arrays


def length(batch: Any) -> int:
    return _length(keras.tree.flatten(batch)[0])


def sliced(batch: Any, start: int, count: int) -> Any:
    def part(x: Any) -> Any:
        if not isinstance(x, tf.SparseTensor):
            return x if x is None else x[start : start + count]
        return tf.sparse.slice(x, [start] + [0] * (x.shape.rank - 1), [count, *x.shape[1:]])

    return keras.tree.map_structure(part, batch)


def to_tensors(batch: Any) -> Any:
    return keras.tree.map_structure(
        lambda x: x if x is None or tf.is_tensor(x) else tf.constant(x), batch
    )


@dataclasses.dataclass(frozen=True)
class Batching:
    """A batch size. A model that takes only that size does not get the remainder."""

    size: int
    is_fixed: bool = False

    @classmethod
    def of(cls, model: keras.Model, x: Any, name: str, size: int | None, most: int) -> "Batching":
        """`size` if that is given, and otherwise from the shapes in a traced call."""
        size = None if size is None else arguments.integer("batch_size", size, 1)
        call = tf.function(lambda x: model(x, training=False), autograph=False)
        try:
            with refusing(model, name):
                graph = call.get_concrete_function(to_tensors(sliced(x, 0, 1))).graph
        except ValueError:
            # Keras records a batch size for many models that take any, so this comes second.
            if declared := next((spec.shape[0] for spec in _input_specs(model)), None):
                return cls(declared, is_fixed=True)
            raise
        products = (op for op in graph.get_operations() if any(p in op.type for p in _PRODUCTS))
        values = sum(math.prod(n or 1 for n in op.outputs[0].shape or ()) for op in products)
        return cls(size or max(1, min(most, _ACTIVATIONS // max(values, 1))))

    def unfilled(self, name: str) -> ValueError:
        return ValueError(
            f"{name} must fill a batch of {self.size}, which is all that the model takes."
        )

    def split(self, batch: Any) -> Iterator[Any]:
        end = length(batch) - (self.size - 1) * self.is_fixed
        return (to_tensors(sliced(batch, start, self.size)) for start in range(0, end, self.size))


def traced(function: Callable[..., Any], batches: list[Any], *more: Any) -> Callable[..., Any]:
    """`function(batch, *others)` as one graph for all the batches. `more` are the others' specs."""

    def common(*tensors: Any) -> tf.TypeSpec:
        first, *others = map(tf.type_spec_from_value, tensors)
        if (spec := first.most_specific_common_supertype(others)) is None:
            raise ValueError("The batches of calibration_data differ in type. Cast them to one.")
        return spec

    specs = keras.tree.map_structure(common, *batches)
    return tf.function(function, input_signature=[specs, *more], autograph=False)


@contextlib.contextmanager
def refusing(model: keras.Model, name: str) -> Iterator[None]:
    """Blames the data for a call that fails."""
    try:
        yield
    except (ValueError, TypeError, KeyError, IndexError, tf.errors.InvalidArgumentError) as error:
        lines = [line.strip() for line in str(getattr(error, "message", error)).splitlines()]
        cause = " ".join(itertools.takewhile(lambda s: not s.startswith("Arguments rec"), lines))
        cause = cause.replace("\x1b[1m", "").replace("\x1b[0m", "").strip()[-400:].rstrip(".")
        raise ValueError(
            f"{model.name} cannot run on {name}: {cause}. Give batches of inputs, as to predict."
        ) from error


def _items(model: keras.Model, data: Any) -> Iterator[Any]:
    if isinstance(data, keras.utils.PyDataset):
        count = data.num_batches
        return (data[i] for i in (itertools.count() if count is None else range(count)))
    if is_stream(data):
        return iter(data)
    is_pair = isinstance(data, tuple) and len(data) == 2
    # A pair is the inputs of a model that has two, and otherwise inputs and labels.
    labelled = is_pair and (keras.tree.is_nested(data[0]) or len(_input_specs(model)) == 1)
    return iter([data if labelled else (data,)])


def _as_array(leaf: Any, name: str) -> Any:
    if hasattr(leaf, "tocoo"):  # A SciPy matrix.
        entries = leaf.tocoo()
        places = np.column_stack([entries.row, entries.col]).astype(np.int64)
        return tf.sparse.reorder(tf.SparseTensor(places, _as_array(entries.data, name), leaf.shape))
    array = leaf if tf.is_tensor(leaf) else np.asarray(leaf)
    if not len(array.shape):
        raise ValueError(
            f"{name} must be arrays with the batch first, or a dataset of batches; got "
            f"{type(leaf).__name__}."
        )
    if isinstance(array, np.ndarray) and array.dtype == np.float64:
        return array.astype(keras.config.floatx())  # As predict does.
    return array


def _length(array: Any) -> int:
    return int(array.nrows() if isinstance(array, tf.RaggedTensor) else array.shape[0])


def _preprocessed(model: keras.Model, x: Any, y: Any, weights: Any) -> tuple[Any, Any, Any]:
    """A keras-hub task runs its preprocessor in `predict`, and not in a call."""
    if getattr(model, "preprocessor", None) is None or not hasattr(model, "preprocess_samples"):
        return x, y, weights
    return keras.utils.unpack_x_y_sample_weight(model.preprocess_samples(to_tensors(x), y, weights))


def _input_specs(model: keras.Model) -> list[Any]:
    try:
        return keras.tree.flatten(inputs.signature_of(model, None))
    except ValueError:
        return []
