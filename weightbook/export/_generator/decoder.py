"""A language model's step on some tokens, with a runtime's attention in place of its own."""

import contextlib
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook import _data, _model
from weightbook._base import arguments
from weightbook._transforms import shadowing
from weightbook.export._generator import attention, rotation
from weightbook.export._generator.attention import Attention, UnusualAttention

DEFAULT_LENGTH = 1024
# The model's own masks, which are measured, grow with the square of the length.
_MIN_LENGTH, _MAX_LENGTH = 8, 2**14

# It takes a layer's number and its new queries, keys and values, as `[1, tokens, heads, size]`.
Attend = Callable[[int, tf.Tensor, tf.Tensor, tf.Tensor], tf.Tensor]
# It takes such queries or keys.
Rotate = Callable[[tf.Tensor, rotation.Rotation], tf.Tensor]


class CannotGenerate(ValueError):
    """The runtimes have no place for a part of the model."""


class Decoder:
    """A keras-hub `CausalLM`, for one text of up to `length` tokens.

    Attributes:
        attentions: That of each layer.
        vocabulary_size: The number of logits.
    """

    def __init__(self, model: keras.Model, length: int | None = None) -> None:
        if not _data.is_language_model(model):
            raise CannotGenerate(
                f"{model.name} is no keras-hub CausalLM with a tokenizer. Open it with "
                "keras_hub.models.CausalLM.from_preset, or give it a preprocessor."
            )
        self.model, self._task = model, _model.unwrapped(model)
        limit = min(getattr(self._task.backbone, "max_sequence_length", _MAX_LENGTH), _MAX_LENGTH)
        length = min(DEFAULT_LENGTH, limit) if length is None else length
        self.length = arguments.integer("max_length", length, _MIN_LENGTH, limit)
        self._cache_shape = self._shape_of_cache()
        step = tf.function(self._measure, autograph=False)
        try:
            step.get_concrete_function(tf.TensorSpec([1, 2], tf.int32), tf.TensorSpec([], tf.int32))
        except UnusualAttention as error:
            raise self._refusal(str(error)) from None

    def step(
        self, tokens: tf.Tensor, start: tf.Tensor, attend: Attend, rotate: Rotate | None = None
    ) -> tf.Tensor:
        """Adds a step on `[1, tokens]` to the graph, and gives the logits of the last token.

        Without `rotate`, or if it is no plain rotation, the model's own rotary embedding stays.
        """
        logits, hidden, ops = self._call(tokens, start)
        sites = {site.result.name: (i, site) for i, site in enumerate(attention.sites(ops))}
        sources, new = rotation.Sources(ops, start), dict[str, tf.Tensor]()

        def current(x: tf.Tensor) -> tf.Tensor:
            return new.get(x.name, x)

        def by_head(y: tf.Tensor, size: int) -> tf.Tensor:
            x, found = rotation.before(y, sources, self.length, size) if rotate else (y, None)
            x = tf.reshape(current(x), [1, -1, y.shape[2:].num_elements() // size, size])
            return rotate(x, found) if rotate and found else x

        # A graph cannot be edited. So what follows an attention is built again, and the ops that
        # it replaces are left with no reader.
        for op in ops:
            if any(x.name in new for x in op.inputs):
                new |= zip((y.name for y in op.outputs), _copy(op, current), strict=True)
            for y in op.outputs:
                if y.name in sites:
                    layer, site = sites[y.name]
                    size, (keys, values) = self.attentions[layer].size, site.written
                    with tf.name_scope(f"{op.name}/"):
                        queries, keys = by_head(site.queries, size), by_head(keys, size)
                        result = attend(layer, queries, keys, current(values))
                        new[y.name] = tf.reshape(result, [1, -1, *y.shape[2:]])
                if y is hidden and not y.shape[1]:
                    new[y.name] = tf.reshape(current(y)[:, -1], [1, 1, y.shape[2]])
        return current(logits)[:, -1:]

    def logits(self, tokens: np.ndarray, first: int) -> np.ndarray:
        """Those that Keras gives for each of a text's tokens from `first` on."""
        cache, parts, step = tf.zeros(self._cache_shape), [], 256
        for start in range(0, len(tokens), step):
            part = tf.constant(tokens[None, start : start + step], tf.int32)
            logits, _, cache = self._task.call_with_cache(part, cache, start)
            parts.append(logits[0, max(first - start, 0) :].numpy())
        return np.concatenate(parts)

    def _call(self, tokens: tf.Tensor, start: tf.Tensor) -> tuple[Any, Any, list[tf.Operation]]:
        """The logits, the hidden states that they are from, and the ops of the model's own step."""
        graph = tf.compat.v1.get_default_graph()
        count = len(graph.get_operations())
        logits, hidden, _ = self._task.call_with_cache(tokens, tf.zeros(self._cache_shape), start)
        return logits, hidden, graph.get_operations()[count:]

    def _measure(self, tokens: tf.Tensor, start: tf.Tensor) -> None:
        logits, _, ops = self._call(tokens, start)
        self.vocabulary_size: int = logits.shape[-1]
        self.attentions: list[Attention] = [
            attention.measure(site, start) for site in attention.sites(ops)
        ]
        # Any other state, such as a convolution's, would start from zeros in each step.
        kept = sum(2 * self.length * each.shared_heads * each.size for each in self.attentions)
        if kept != np.prod(self._cache_shape):
            raise UnusualAttention("its cache holds more than the keys and values of each token")

    def _shape_of_cache(self) -> list[int]:
        """That of the cache with which the model's own `generate` begins."""
        caches = []

        def note(token_ids: Any, cache: Any, *_: Any, **__: Any) -> None:
            caches.append(cache)
            raise StopIteration

        tokens = tf.zeros([1, self.length], tf.int32)
        noting = "call_with_cache", lambda layer: note if layer is self._task else None
        with shadowing.shadowed(self._task, noting), contextlib.suppress(StopIteration, TypeError):
            self._task.generate_step({"token_ids": tokens, "padding_mask": tokens == 0})
        if not caches or not tf.is_tensor(caches[0]):
            raise self._refusal("its cache holds more than the keys and values of each token")
        return caches[0].shape.as_list()

    def _refusal(self, cause: str) -> CannotGenerate:
        return CannotGenerate(
            f"No generator can be written for {self.model.name}, as {cause}. Export its "
            "call_with_cache as an endpoint of save_litert or save_onnx."
        )


def _copy(op: tf.Operation, current: Callable[[tf.Tensor], tf.Tensor]) -> list[tf.Tensor]:
    """The op on other inputs. It keeps its name, which tells its layer."""
    dtypes, attributes = [y.dtype for y in op.outputs], dict(op.node_def.attr)
    inputs = list(map(current, op.inputs))
    copied = op.graph.create_op(op.type, inputs, dtypes, name=op.name, attrs=attributes)
    for old, new in zip(op.outputs, copied.outputs, strict=True):
        new.set_shape(old.shape)
    return copied.outputs
