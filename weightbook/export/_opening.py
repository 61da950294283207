"""Opens any exported file for `compare`, in the runtime that it is for."""

import contextlib
import os
import statistics
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from weightbook import _data, _isolated, _model, _wrappers
from weightbook._base import files, leftovers
from weightbook.export import _checkpoint, _runtime_files, _serving, _targets
from weightbook.export._endpoints import Endpoint, named_outputs
from weightbook.export._packed import loading, sizes
from weightbook.export._runtime import samples
from weightbook.export._runtime.exported_model import ExportedModel
from weightbook.export._runtime.files import RunningFile, pair_outputs
from weightbook.export._runtime.target import Target

# Two files are timed in so many turns each, so that a slow moment falls on both.
_TURNS = 3


class Cost(NamedTuple):
    """A file's size, and in its runtime the seconds for one input and the memory that it adds."""

    nbytes: int
    latency: float
    memory: int | None


@contextlib.contextmanager
def opened(path: str, original: keras.Model) -> Iterator["InChild | InKeras"]:
    """`original` is the model that the file was made from."""
    if files.exists(index := f"{path}.index"):
        model = _wrappers.copies([original], "original")[0]
        _checkpoint.restore_checkpoint(model, path)
        yield InKeras(model, sum(map(files.size_of, [index, *files.data_files(path)])))
        return
    is_folder = files.is_folder(path)
    if is_folder and not files.exists(os.path.join(path, "saved_model.pb")):
        raise ValueError(f"{path} is a folder, and no SavedModel. Give an exported file.")
    with contextlib.nullcontext(path) if is_folder else files.readable(path) as local:
        if not ((target := _targets.target_of_file(local)) or is_folder):
            yield InKeras(_load(path, original), files.size_of(local))
            return
        runner = target.runners[0] if target else _isolated.SavedModelRunner
        try:
            with RunningFile(runner, local) as file:
                yield InChild(file, original, target)
        except _isolated.ChildError as error:
            raise ValueError(f"{runner.NAME} cannot run {path}: {error}") from None


class InChild:
    """A file for a target or, without one, a SavedModel."""

    def __init__(self, file: RunningFile, original: keras.Model, target: Target | None) -> None:
        self._file, self._original, self._target = file, original, target
        self.runtime, self.nbytes = file.runner.NAME, files.size_of(file.path)

    def predict(self, x: Any, like: Any) -> Any:
        """The file's outputs, in the structure of `like`."""
        outputs = self._file.run(self._by_name(x))
        names = pair_outputs(self._original, named_outputs(like), outputs).values()
        tensors = (tf.constant(outputs[name]) for name in names)
        return keras.tree.map_structure(lambda y: y if y is None else next(tensors), like)

    def costs(self, x: Any, original: keras.Model, float_path: str | None) -> list[Cost]:
        """Its own and, if that can be had, the original's. Call it before `predict`.

        `float_path` is the original's file for the same runtime, if there is one already.
        """
        inputs = self._by_name(x)
        own = self._file, inputs
        if not self._target:
            with _served(original, x) as other:
                return _costs([own, other])
        shapes, tensors = self._file.shapes_of(inputs), keras.tree.flatten(x)
        specs = map(tf.TensorSpec, shapes, (each.dtype for each in tensors), inputs)
        signature = [keras.tree.pack_sequence_as(x, list(specs))]
        written = _runtime_files.float_file(original, self._target, signature)
        try:
            with contextlib.nullcontext(float_path) if float_path else written as path:
                if path:
                    with RunningFile(self._file.runner, path) as in_floats:
                        return _costs([own, (in_floats, inputs)])
        except (ValueError, _isolated.ChildError) as error:
            costs = _costs([own])  # If it was the file itself that failed, this raises.
            warnings.warn(f"The float model is not timed. {error}", stacklevel=2)
            return costs
        return _costs([own])

    def _by_name(self, x: Any) -> _isolated.Arrays:
        """The inputs have the keys of a dict in some files, and the model's names in others."""
        if not _is_dense(x):
            raise ValueError("A file can be compared only on dense inputs.")
        arrays = list(map(np.asarray, keras.tree.flatten(x)))
        keys = [str(path[-1]) if path else "" for path, _ in keras.tree.flatten_with_path(x)]
        specs = _data.known_specs(self._original)
        names = [spec.name or f"input_{i}" for i, spec in enumerate(specs)]
        by_keys = (self._file.takes(keys) and all(keys)) or len(names) != len(keys)
        return dict(zip(keys if by_keys else names, arrays, strict=True))


class InKeras:
    """A packed file, a checkpoint or a .keras file, each of which loads into a Keras model."""

    runtime = "TensorFlow"

    def __init__(self, model: keras.Model, nbytes: int) -> None:
        self.model, self.nbytes = model, nbytes
        self._call = tf.function(
            lambda x: model(x, training=False), autograph=False, reduce_retracing=True
        )

    def predict(self, x: Any, like: Any) -> Any:
        with _data.explaining_bad_data(self.model, "data"):
            return self._call(x)

    def predict_eagerly(self, x: Any, like: Any) -> Any:
        with _data.explaining_bad_data(self.model, "data"):
            return self.model(x, training=False)

    def costs(self, x: Any, original: keras.Model, float_path: str | None) -> list[Cost]:
        if not _is_dense(x):
            return []
        with _served(self.model, x) as own, _served(original, x) as other:
            found, in_floats = _costs([own, other])
        return [found, in_floats._replace(nbytes=sizes.dense_bytes(original))]  # Without a graph.


def made_up_inputs(model: keras.Model) -> list[Any]:
    """Batches that the model runs on, after any preprocessor. It is empty if we find none."""
    try:
        exported = ExportedModel.of(model, "", contents={})
    except ValueError:  # Its inputs are unknown or sparse, or the keys of a dynamic table.
        return []
    (endpoint,) = exported.endpoints.values()
    batches = samples.made_up(exported, endpoint)
    tensors = ([tf.constant(batch[name]) for name in endpoint.specs] for batch in batches)
    return [keras.tree.pack_sequence_as(endpoint.signature, each)[0] for each in tensors]


@contextlib.contextmanager
def _served(model: keras.Model, x: Any) -> Iterator[tuple[RunningFile, _isolated.Arrays]]:
    """The model in a child process, to which it goes as a SavedModel, and its inputs there."""
    inputs = {f"input_{i}": np.asarray(each) for i, each in enumerate(keras.tree.flatten(x))}
    signature = [
        tf.TensorSpec([None, *a.shape[1:]], tf.as_dtype(a.dtype), n) for n, a in inputs.items()
    ]

    def serve(*tensors: tf.Tensor) -> Any:
        return named_outputs(model(keras.tree.pack_sequence_as(x, tensors), training=False))

    with leftovers.temporary_folder() as folder:
        _serving.save(model, {"serve": Endpoint(serve, signature, model)}, folder)
        with RunningFile(_isolated.SavedModelRunner, folder) as file:
            file.start()
            yield file, inputs


def _costs(pairs: Sequence[tuple[RunningFile, _isolated.Arrays]]) -> list[Cost]:
    for file, inputs in pairs:  # Each is loaded before any is timed.
        file.shapes_of(inputs)
    turns = [[file.measure(inputs) for file, inputs in pairs] for _ in range(_TURNS)]
    return [
        Cost(files.size_of(file.path), statistics.median(seconds for seconds, _ in own), own[0][1])
        for (file, _), own in zip(pairs, zip(*turns, strict=True), strict=True)
    ]


def _load(path: str, original: keras.Model) -> keras.Model:
    if not path.endswith(".keras"):
        return loading.load_packed(path, _wrappers.copies([original], "original")[0])
    classes = {type(layer).__name__: type(layer) for layer in _model.layers(original)}
    own = {name: cls for name, cls in classes.items() if not _model.is_stock(cls)}
    return keras.saving.load_model(path, own, compile=False, safe_mode=True)


def _is_dense(x: Any) -> bool:
    return all(isinstance(each, tf.Tensor) for each in keras.tree.flatten(x))
