"""Opens any exported file for `compare`, in the runtime that it is for."""

import contextlib
import os
import pathlib
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook import _isolated, _model
from weightbook._base import files, leftovers
from weightbook.export import _checkpoint, _serving
from weightbook.export._packed import loading
from weightbook.export._runtime import extras, samples
from weightbook.export._runtime.files import RunningFile, pair_outputs
from weightbook.export._runtime.source import Source, named_outputs

# Enough of a file's start to tell its format.
_START_BYTES = 16


@contextlib.contextmanager
def opened(path: str, original: keras.Model) -> Iterator["InChild | InKeras"]:
    """`original` is the model that the file was made from."""
    with contextlib.ExitStack() as stack:
        if files.exists(f"{path}.index"):
            model = _model.copies([original], "original")[0]
            _checkpoint.restore_checkpoint(model, path)
            yield InKeras(
                model, sum(map(files.size_of, [f"{path}.index", *files.data_files(path)]))
            )
            return
        local = path if files.is_folder(path) else stack.enter_context(files.readable(path))
        if runner := _runner_for(local):
            try:
                with RunningFile(runner, local) as file:
                    yield InChild(file, original, files.size_of(local))
            except _isolated.ChildError as error:
                raise ValueError(f"{runner.NAME} cannot run {path}: {error}") from None
        else:
            yield InKeras(_load(path, original), files.size_of(local))


class InChild:
    """A file for LiteRT, LiteRT Micro, ONNX Runtime or TensorFlow."""

    def __init__(self, file: RunningFile, original: keras.Model, nbytes: int) -> None:
        self._file, self._original = file, original
        self.runtime, self.nbytes = file.runner.NAME, nbytes

    def predict(self, x: Any, like: Any) -> Any:
        """The file's outputs, in the structure of `like`."""
        outputs = self._file.run(self._by_name(x))
        names = pair_outputs(self._original, named_outputs(like), outputs).values()
        tensors = (tf.constant(outputs[name]) for name in names)
        return keras.tree.map_structure(lambda y: y if y is None else next(tensors), like)

    def measure(self, x: Any) -> tuple[float | None, int | None]:
        """The seconds and the bytes of memory for one input. Call it before `predict`."""
        return self._file.measure(self._by_name(x))

    def _by_name(self, x: Any) -> _isolated.Arrays:
        """The inputs have the keys of a dict in some files, and the model's names in others."""
        if not _is_dense(x):
            raise ValueError("A file can be compared only on dense inputs.")
        arrays = list(map(np.asarray, keras.tree.flatten(x)))
        keys = [str(path[-1]) if path else "" for path, _ in keras.tree.flatten_with_path(x)]
        specs = _model.known_specs(self._original)
        names = [spec.name or f"input_{i}" for i, spec in enumerate(specs)]
        by_keys = self._file.takes(keys) or len(names) != len(keys)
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
        with _model.explaining_bad_data(self.model, "data"):
            return self._call(x)

    def predict_eagerly(self, x: Any, like: Any) -> Any:
        with _model.explaining_bad_data(self.model, "data"):
            return self.model(x, training=False)

    def measure(self, x: Any) -> tuple[float | None, int | None]:
        """Of the loaded model, whose graph and weights go to a child process as a SavedModel."""
        if not _is_dense(x):
            return None, None
        inputs = {f"input_{i}": np.asarray(each) for i, each in enumerate(keras.tree.flatten(x))}
        signature = [
            tf.TensorSpec([None, *a.shape[1:]], tf.as_dtype(a.dtype), n) for n, a in inputs.items()
        ]

        def serve(*tensors: tf.Tensor) -> Any:
            return named_outputs(
                self.model(keras.tree.pack_sequence_as(x, tensors), training=False)
            )

        with leftovers.temporary_folder() as folder:
            _serving.save(self.model, [], {"serve": (serve, signature)}, folder)
            with RunningFile(_isolated.SavedModelRunner, folder) as file:
                return file.measure(inputs)


def made_up_inputs(model: keras.Model) -> list[Any]:
    """Batches that the model runs on, after any preprocessor. It is empty if we find none."""
    try:
        source = Source.of(model, None, "", {})
    except ValueError:  # Its inputs are unknown or sparse, or the keys of a dynamic table.
        return []
    with source.running():
        batches = samples.made_up(source) or []
    tensors = ([tf.constant(batch[name]) for name in source.specs] for batch in batches)
    return [keras.tree.pack_sequence_as(source.signature, each)[0] for each in tensors]


def _runner_for(path: str) -> type[_isolated.Runner] | None:
    if files.is_folder(path):
        if not files.exists(os.path.join(path, "saved_model.pb")):
            raise ValueError(f"{path} is a folder, and no SavedModel. Give an exported file.")
        return _isolated.SavedModelRunner
    start = _start_of(path)
    if start[4:8] == b"TFL3":
        is_micro = _isolated.MicroRunner.OWN_OP in pathlib.Path(path).read_bytes()
        extras.check_installed("micro" if is_micro else "litert")
        return _isolated.MicroRunner if is_micro else _isolated.LiteRTRunner
    # ONNX has no mark of its own. Its first field is the version of the format.
    if start[:1] == b"\x08" and start[8:9] != b"{":
        extras.check_installed("onnx")
        return _isolated.OnnxRunner
    return None


def _load(path: str, original: keras.Model) -> keras.Model:
    if not path.endswith(".keras"):
        return loading.load_packed(path, _model.copies([original], "original")[0])
    classes = {type(layer).__name__: type(layer) for layer in _model.layers(original)}
    own = {name: cls for name, cls in classes.items() if not _model.is_stock(cls)}
    return keras.saving.load_model(path, own, compile=False, safe_mode=True)


def _start_of(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read(_START_BYTES)


def _is_dense(x: Any) -> bool:
    return all(isinstance(each, tf.Tensor) for each in keras.tree.flatten(x))
