"""The model as a runtime's converter is to see it: in float32, with flat inputs and outputs."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook import _codebooks, _model, kernels, quantization
from weightbook._codebooks import Codebook, Content
from weightbook._isolated import Arrays
from weightbook._model import Weight
from weightbook.embeddings import ClusteredEmbedding, DynamicEmbedding, basic_ops
from weightbook.export import _lookups, _reading, _serving

_HALF_FLOATS = "float16", "bfloat16"
# Both formats count their bytes in an int32, and so does the graph that they are converted from.
_MAX_FILE_BYTES = 2**31 - 1


@dataclasses.dataclass(frozen=True)
class Source:
    """A model, with the inputs and the weights that its file is to have.

    Attributes:
        signature: As `input_signature`, with a name for each input.
        contents: The weights that become constants. Any other stays a variable.
        rounds_activations: Whether a quantized model's are rounded, or left as floats.
    """

    model: keras.Layer
    signature: list[Any]
    contents: dict[Weight, Content]
    rounds_activations: bool = False

    @classmethod
    def of(
        cls,
        model: keras.Layer,
        input_signature: Sequence[Any] | None,
        runtime: str,
        contents: Mapping[Weight, Content] | None = None,
    ) -> "Source":
        """`contents` stand in for some of the model's own weights."""
        check_exportable(model, runtime)
        signature = _named(_model.signature_of(model, input_signature), runtime)
        items = _serving.read_only(model, signature, warn=contents is None)
        own = {item.weight: item.content for item in items}
        by_key = {weight.key: content for weight, content in (contents or {}).items()}
        return cls(model, signature, {w: by_key.get(w.key, c) for w, c in own.items()})

    @property
    def specs(self) -> dict[str, tf.TensorSpec]:
        return {spec.name: spec for spec in keras.tree.flatten(self.signature)}

    @property
    def codebooks(self) -> dict[str, Codebook]:
        return {w.key: c for w, c in self.contents.items() if isinstance(c, Codebook)}

    def trained_grids(self) -> dict[str, Codebook]:
        """The integers and scales of each quantized weight, even if it is also clustered."""
        tops = {weight.key: _model.source_of(weight.variable) for weight in self.contents}
        grids = {
            k: t.grid() for k, t in tops.items() if isinstance(t, quantization.QuantizedWeight)
        }
        return {key: grid for key, grid in grids.items() if grid}

    def with_batch_of_one(self) -> "Source":
        def fixed(spec: tf.TensorSpec) -> tf.TensorSpec:
            shape = spec.shape.as_list()
            return tf.TensorSpec(
                [shape[0] or 1, *shape[1:]] if shape else [], spec.dtype, spec.name
            )

        return dataclasses.replace(self, signature=keras.tree.map_structure(fixed, self.signature))

    def save(self, folder: str, given: Sequence[Weight] | None = None) -> list[str]:
        """Writes a SavedModel, and returns the names of the model's outputs.

        The weights in `given` are no constants, but inputs that follow the model's. All inputs are
        then named `input_name(i)`, and the outputs `output_name(i)`.
        """
        specs = list(self.specs.values())
        if given is not None:
            specs += [tf.TensorSpec(w.variable.shape, widened(w.variable.dtype)) for w in given]
            specs = [tf.TensorSpec(s.shape, s.dtype, input_name(i)) for i, s in enumerate(specs)]
        passed: dict[Weight, tf.Tensor] = {}
        output_names: list[str] = []

        def call(*tensors: tf.Tensor) -> Any:
            passed.update(zip(given or (), tensors[len(self.specs) :], strict=True))
            with _model.substituted(replacements):
                outputs = self.call(dict(zip(self.specs, tensors, strict=False)))
            output_names[:] = outputs
            numbered = {output_name(i): y for i, y in enumerate(outputs.values())}
            return outputs if given is None else numbered

        def read(weight: Weight) -> tf.Tensor:
            return passed[weight] if weight in passed else _constant(self.contents[weight])

        replacements = [_model.Replacement(w, functools.partial(read, w)) for w in self.contents]
        with (
            _in_float32(self.model),
            _lookups.searching_integer_tables(self.model),
            basic_ops(),
        ):
            _serving.save(self.model, replacements, {"serve": (call, specs)}, folder)
        return output_names

    def call(self, inputs: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        """The model's outputs by name. Use it within `running`."""
        arguments = keras.tree.pack_sequence_as(self.signature, [inputs[n] for n in self.specs])
        # Each weight is replaced, so a wrapper would only lengthen the names in the file.
        with contextlib.nullcontext() if self.rounds_activations else quantization.in_floats():
            return named_outputs(_model.unwrapped(self.model)(*arguments, training=False))

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Lets `call` compute what the file should. The model's state is put back afterwards."""
        with tf.device("CPU:0"):  # A GPU rounds more coarsely, and hides an index out of range.
            values = {weight: _constant(content) for weight, content in self.contents.items()}
            replacements = [
                _model.Replacement(w, functools.partial(values.__getitem__, w)) for w in values
            ]
            state = [(variable, _model.values_of(variable)) for variable in self._state()]
            try:
                with (
                    _in_float32(self.model),
                    _model.replaceable(self.model, replacements),
                    _model.substituted(replacements),
                    kernels.portable(),
                ):
                    yield
            finally:
                for variable, before in state:
                    if not np.array_equal(_model.values_of(variable), before):
                        variable.assign(before)

    def outputs(self, batch: Arrays) -> Arrays:
        """`call`, from arrays to arrays."""
        tensors = {name: tf.constant(batch[name], spec.dtype) for name, spec in self.specs.items()}
        return {name: np.asarray(y) for name, y in self.call(tensors).items()}

    def _state(self) -> list[keras.Variable]:
        """The variables that a call may change. A stateful RNN has some that are no weights."""
        constant = {weight.key for weight in self.contents}
        weights = [w.variable for w in _model.weights(self.model) if w.key not in constant]
        rnns = [each for each in _model.layers(self.model) if isinstance(each, keras.layers.RNN)]
        return weights + keras.tree.flatten([rnn.states for rnn in rnns if rnn.stateful])


def input_name(position: int) -> str:
    return f"weightbook_input_{position}"


def output_name(position: int) -> str:
    return f"weightbook_output_{position}"


def named_outputs(outputs: Any) -> dict[str, tf.Tensor]:
    """The tensors of a structure, named as a SavedModel would: by key, or else by position."""
    named = {}
    for i, (path, tensor) in enumerate(keras.tree.flatten_with_path(outputs)):
        has_key = any(isinstance(step, str) for step in path)
        if tensor is not None:
            named["_".join(map(str, path)) if has_key else f"output_{i}"] = tensor
    return named


def check_exportable(model: keras.Layer, runtime: str) -> None:
    _model.check_model(model)
    for layer in _model.layers(model):
        if isinstance(layer, DynamicEmbedding | ClusteredEmbedding) and layer.key_dtype == "string":
            raise ValueError(
                f"{runtime} has no ops to look up the strings of {layer.name}. Use "
                "save_saved_model, or export the part of the model that follows the tables."
            )
        if isinstance(layer, DynamicEmbedding):
            raise _reading.dynamic_table_error(layer.name, runtime)
        if isinstance(layer, ClusteredEmbedding):
            nbytes = sum(np.asarray(weight).nbytes for weight in layer.weights)
            check_size(layer, nbytes, f"in a file for {runtime}")


def check_size(model: keras.Layer, nbytes: int, what: str) -> None:
    if nbytes > _MAX_FILE_BYTES:
        raise ValueError(
            f"The weights of {model.name} take {nbytes / 1e9:.1f} GB {what}, whose limit is 2 GB. "
            "Export the model in parts, or use save_packed."
        )


def warn_of_preprocessor(model: keras.Layer, path: str) -> None:
    if _model.has_preprocessor(model):
        warnings.warn(
            f"{path} cannot hold the preprocessor of {model.name}. The file's inputs, and any "
            "calibration_data, are what model.preprocessor returns. save_packed keeps it.",
            stacklevel=4,
        )


def widened(dtype: str) -> str:
    """The type that a weight or an input of this type has in the file."""
    return "float32" if dtype in _HALF_FLOATS else dtype


def _constant(content: Content) -> tf.Tensor:
    values = _codebooks.dense(content)
    return tf.constant(values.astype(widened(values.dtype.name), copy=False))


@contextlib.contextmanager
def _in_float32(model: keras.Layer) -> Iterator[None]:
    """Turns mixed precision off for a while. The runtimes' CPU kernels are for float32."""
    layers = _model.layers(model)
    policies = {each: each.dtype_policy for each in layers if each.compute_dtype in _HALF_FLOATS}
    try:
        for layer, policy in policies.items():
            # The name of a quantized layer's policy is like "int8_from_mixed_float16".
            quantization, joint, _ = policy.name.rpartition("_from_")
            layer.dtype_policy = f"{quantization}{joint}float32"
        yield
    finally:
        for layer, policy in policies.items():
            layer.dtype_policy = policy


def _named(signature: list[Any], runtime: str) -> list[Any]:
    """Gives each input a name, which is how a runtime refers to it."""
    specs: dict[str, tf.TensorSpec] = {}
    for i, (path, spec) in enumerate(keras.tree.flatten_with_path(signature)):
        if not isinstance(spec, tf.TensorSpec):
            raise ValueError(f"{runtime} takes only dense inputs; input_signature has {spec}.")
        name = spec.name or (path[-1] if isinstance(path[-1], str) else f"input_{i}")
        if name in specs:
            raise ValueError(f"Two inputs are named {name}. Name them in input_signature.")
        specs[name] = tf.TensorSpec(spec.shape, widened(spec.dtype.name), name)
    return keras.tree.pack_sequence_as(signature, list(specs.values()))
