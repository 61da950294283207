"""A `.litertlm` file: a graph with a prefill and a decode signature, a tokenizer and metadata."""

import functools
import pathlib
import zlib
from contextlib import AbstractContextManager
from typing import Any

import keras
import tensorflow as tf

from weightbook import _isolated
from weightbook._base import files
from weightbook.export._generator.decoder import Decoder
from weightbook.export._generator.formats import Format
from weightbook.export._generator.vocabulary import Vocabulary
from weightbook.export._targets import LITERT

# A prompt goes through in parts of up to this many tokens, and the last part is padded.
_PREFILL_SIZE = 64
# About what the second signature and the cache take in a file, for each layer.
_GRAPH_BYTES = 26_000
# The runtime gives a message's content as a list of parts, and a text model's template takes text.
_CONTENTS_AS_TEXT = (
    "{% set plain = namespace(messages=[]) %}{% for each in messages %}"
    "{% set text = each.content if each.content is string"
    " else each.content | default([]) | map(attribute='text') | join %}"
    "{% set plain.messages = plain.messages + [dict(each, content=text)] %}"
    "{% endfor %}{% set messages = plain.messages %}"
)


class LiteRTLM(Format):
    target, runner = LITERT, _isolated.LiteRTGenerator

    def staging(self, path: str) -> AbstractContextManager[str]:
        return files.replacing(path, ".litertlm")

    def endpoints(self, decoder: Decoder) -> dict[str, Any]:
        # The runtime refuses a part whose padding reaches past the end of the cache.
        size = max(n for n in range(1, _PREFILL_SIZE + 1) if not decoder.length % n)
        return {
            f"prefill_{size}": (functools.partial(_step, decoder, False), [_inputs(decoder, size)]),
            "decode": (functools.partial(_step, decoder, True), [_inputs(decoder, 1)]),
        }

    def extra_bytes(self, decoder: Decoder, vocabulary: Vocabulary) -> int:
        tokenizer = vocabulary.sentence_pieces or zlib.compress(vocabulary.as_json().encode())
        return len(tokenizer) + _GRAPH_BYTES * len(decoder.attentions)

    def package(self, graph: str, decoder: Decoder, vocabulary: Vocabulary, path: str) -> None:
        import litert_lm_builder as builders
        from litert_lm_builder.runtime.proto.llm_metadata_pb2 import LlmMetadata

        def scratch(name: str, data: bytes) -> str:
            (file := pathlib.Path(graph).with_name(name)).write_bytes(data)
            return str(file)

        template = vocabulary.chat_template
        metadata = LlmMetadata(
            start_token={"token_ids": {"ids": vocabulary.start}} if vocabulary.start else None,
            stop_tokens=[{"token_ids": {"ids": [token]}} for token in vocabulary.stops],
            max_num_tokens=decoder.length,
            llm_model_type={"generic_model": {}},
            jinja_prompt_template=template and _CONTENTS_AS_TEXT + template,
        )
        builder = builders.LitertLmFileBuilder()
        builder.add_llm_metadata(scratch("metadata.pb", metadata.SerializeToString()))
        if vocabulary.sentence_pieces:
            builder.add_sentencepiece_tokenizer(scratch("pieces.model", vocabulary.sentence_pieces))
        else:
            builder.add_hf_tokenizer(scratch("tokenizer.json", vocabulary.as_json().encode()))
        builder.add_tflite_model(graph, builders.TfLiteModelType.PREFILL_DECODE)
        with open(path, "wb") as file:
            builder.build(file)


def _inputs(decoder: Decoder, size: int) -> dict[str, tf.TensorSpec]:
    """The runtime insists on a mask. Each attention makes its own, which may have a window."""
    specs = {
        "tokens": tf.TensorSpec([1, size], tf.int32),
        "input_pos": tf.TensorSpec([size], tf.int32),
        "mask": tf.TensorSpec([1, 1, size, decoder.length]),
    }
    for layer, each in enumerate(decoder.attentions):
        cache = tf.TensorSpec([1, each.shared_heads, decoder.length, each.size])
        specs |= dict.fromkeys(_cache_names(layer), cache)
    return specs


def _cache_names(layer: int) -> tuple[str, str]:
    return f"kv_cache_k_{layer}", f"kv_cache_v_{layer}"


def _step(decoder: Decoder, has_logits: bool, inputs: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
    start, outputs = inputs["input_pos"][0], {}

    def written(name: str, new: tf.Tensor) -> tf.Tensor:
        new, corner = tf.transpose(new, [0, 2, 1, 3]), tf.stack([0, 0, start, 0])
        outputs[name] = keras.ops.slice_update(inputs[name], corner, new)
        outputs[name].set_shape(inputs[name].shape)
        return outputs[name]

    def attend(layer: int, queries: tf.Tensor, *new: tf.Tensor) -> tf.Tensor:
        keys, values = map(written, _cache_names(layer), new)
        return decoder.attentions[layer].attend(queries, keys, values, start)

    logits = decoder.step(inputs["tokens"], start, attend)
    return outputs | {"logits": logits} if has_logits else outputs
