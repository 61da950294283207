"""What is exported: a model's endpoints, in float32 and with flat inputs and outputs."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook import _codebooks, _model, _transforms
from weightbook._codebooks import Content
from weightbook._isolated import DEFAULT_ENDPOINT, Arrays
from weightbook._model import Weight
from weightbook._transforms import substitution
from weightbook.embeddings import ClusteredEmbedding, DynamicEmbedding
from weightbook.export import _reading, _serving
from weightbook.export._endpoints import Endpoint, endpoints_of
from weightbook.quantization._weight import QuantizedWeight
from weightbook.quantization._wrapper import has_learned_ranges

_HALF_FLOATS = "float16", "bfloat16"


@dataclasses.dataclass(frozen=True)
class ExportedModel:
    """A model, with the endpoints and the weights that its file is to have.

    Attributes:
        contents: The weights that become constants. Any other stays a variable.
        rounds_activations: Whether the model has learned ranges, to which it rounds them.
    """

    model: keras.Layer
    endpoints: dict[str, Endpoint]
    contents: Mapping[Weight, Content]
    rounds_activations: bool

    @classmethod
    def of(
        cls,
        model: keras.Layer,
        runtime: str,
        input_signature: Sequence[Any] | None = None,
        endpoints: Mapping[str, Any] | None = None,
        contents: Mapping[Weight, Content] | None = None,
        may_write: bool = True,
        drops_zeros: bool = False,
    ) -> "ExportedModel":
        """`runtime` is for messages. `contents` stand in for some of the model's own weights.

        Without `may_write`, the endpoints are not traced to find the weights that they change.
        `drops_zeros` is as in `Target`.
        """
        _check_exportable(model, runtime)
        found = endpoints_of(model, input_signature, endpoints, DEFAULT_ENDPOINT)
        found = {name: _with_input_names(each, runtime) for name, each in found.items()}
        given = {weight.key: content for weight, content in (contents or {}).items()}
        own = {
            item.weight: given.get(item.weight.key, _as_trained(item))
            for item in _serving.read_only(
                model, found.values() if may_write else (), contents is None, drops_zeros
            )
        }
        return cls(model, found, own, has_learned_ranges(model))

    @property
    def signatures(self) -> list[Any]:
        return [endpoint.signature for endpoint in self.endpoints.values()]

    def with_sizes(self, examples: Mapping[str, list[Arrays]]) -> "ExportedModel":
        """With each endpoint's `with_sizes`, for its first example."""
        firsts = {name: each[0] for name, each in examples.items()}
        fixed = {name: each.with_sizes(firsts.get(name)) for name, each in self.endpoints.items()}
        return dataclasses.replace(self, endpoints=fixed)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Lets the endpoints compute as in Keras. The model's state is put back afterwards."""
        state = [(each, np.asarray(substitution.latent(each))) for each in self._state()]
        halves = {
            weight: _transforms.Replacement(weight, functools.partial(_as_float32, content))
            for weight, content in self.contents.items()
            if weight.variable.dtype in _HALF_FLOATS
        }
        tops = [halves.get(weight) or weight.transform for weight in self.contents]
        try:
            with (
                tf.device("CPU:0"),  # A GPU rounds more coarsely, and hides an index out of range.
                in_float32(self.model),
                _transforms.replaceable(self.model, halves.values()),
                substitution.substituted(filter(None, tops)),
            ):
                yield
        finally:
            for variable, before in state:
                if not np.array_equal(substitution.latent(variable), before):
                    variable.assign(before)

    def _state(self) -> list[keras.Variable]:
        """The variables that a call may change. A stateful RNN has some that are no weights."""
        constant = {weight.key for weight in self.contents}
        weights = [w.variable for w in _model.weights(self.model) if w.key not in constant]
        rnns = [each for each in _model.layers(self.model) if isinstance(each, keras.layers.RNN)]
        return weights + keras.tree.flatten([rnn.states for rnn in rnns if rnn.stateful])


@contextlib.contextmanager
def in_float32(model: keras.Layer) -> Iterator[None]:
    """Turns mixed precision off for a while. The runtimes' CPU kernels are for float32."""
    layers = _model.layers(model)
    policies = {x: x.dtype_policy for x in layers if x.compute_dtype in _HALF_FLOATS}
    try:
        for layer, policy in policies.items():
            # The name of a quantized layer's policy is like "int8_from_mixed_float16".
            quantization, joint, _ = policy.name.rpartition("_from_")
            layer.dtype_policy = f"{quantization}{joint}float32"
        yield
    finally:
        for layer, policy in policies.items():
            layer.dtype_policy = policy


def widened(dtype: str) -> str:
    """The type that a weight or an input of this type has in the file."""
    return "float32" if dtype in _HALF_FLOATS else dtype


def _as_float32(content: Content) -> tf.Tensor:
    return tf.constant(_codebooks.dense(content).astype(np.float32))


def _as_trained(item: _reading.ModelWeight) -> Content:
    """A quantized weight has its integers and scales, even if it is also clustered."""
    top = item.transform
    return (top.grid() if isinstance(top, QuantizedWeight) else None) or item.content


def _check_exportable(model: keras.Layer, runtime: str) -> None:
    _model.check_model(model)
    for layer in _model.layers(model):
        if isinstance(layer, DynamicEmbedding | ClusteredEmbedding) and layer.key_dtype == "string":
            raise ValueError(
                f"{runtime} has no ops to look up the strings of {layer.name}. Use "
                "save_saved_model, or export the part of the model that follows the tables."
            )
        if isinstance(layer, DynamicEmbedding):
            raise _reading.dynamic_table_error(layer.name, runtime)


def _with_input_names(endpoint: Endpoint, runtime: str) -> Endpoint:
    """Gives each input a name, which is how a runtime refers to it."""
    specs: dict[str, tf.TensorSpec] = {}
    for i, (path, spec) in enumerate(keras.tree.flatten_with_path(endpoint.signature)):
        if not isinstance(spec, tf.TensorSpec):
            raise ValueError(f"{runtime} takes only dense inputs; input_signature has {spec}.")
        name = spec.name or (path[-1] if isinstance(path[-1], str) else f"input_{i}")
        if name in specs:
            raise ValueError(f"Two inputs are named {name}. Name them in input_signature.")
        specs[name] = tf.TensorSpec(spec.shape, widened(spec.dtype.name), name)
    return endpoint.with_specs(specs.values())
