"""A folder for onnxruntime-genai: one graph for any number of tokens, a tokenizer and configs."""

import functools
import json
import os
import pathlib
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from weightbook import _isolated
from weightbook._base import files
from weightbook.export._generator.decoder import CannotGenerate, Decoder
from weightbook.export._generator.formats import Format
from weightbook.export._generator.rotation import Rotation
from weightbook.export._generator.vocabulary import Vocabulary
from weightbook.export._targets import ONNX

_GRAPH, _TOKENIZER, _TOKENIZER_CONFIG = "model.onnx", "tokenizer.json", "tokenizer_config.json"
_PAST, _PRESENT = "past_key_values.%d.{}", "present.%d.{}"
_PARTS = "key", "value"
# The attention kernel takes heads whose size is a multiple of this.
_HEAD_MULTIPLE = 8


class OnnxGenAI(Format):
    target, runner = ONNX, _isolated.OnnxGenerator

    def staging(self, path: str) -> AbstractContextManager[str]:
        own = {_GRAPH, _TOKENIZER, _TOKENIZER_CONFIG, _isolated.OnnxGenerator.CONFIG}
        return files.replacing_folder(path, own, "a generator")

    def endpoints(self, decoder: Decoder) -> dict[str, Any]:
        sizes = {(each.shared_heads, each.size) for each in decoder.attentions}
        (heads, size), *others = sizes
        if others or size % _HEAD_MULTIPLE:
            raise CannotGenerate(
                f"{self.runner.NAME} needs the same heads in each layer, of a size that is a "
                f"multiple of {_HEAD_MULTIPLE}. Write a .litertlm file of {decoder.model.name}."
            )
        specs = dict.fromkeys(("input_ids", "attention_mask"), tf.TensorSpec([1, None], tf.int32))
        for layer in range(len(decoder.attentions)):
            specs |= dict.fromkeys(_names(_PAST, layer), tf.TensorSpec([1, heads, None, size]))
        return {"step": (functools.partial(_step, decoder), [specs])}

    def extra_bytes(self, decoder: Decoder, vocabulary: Vocabulary) -> int:
        return len(vocabulary.as_json().encode())

    def package(self, graph: str, decoder: Decoder, vocabulary: Vocabulary, path: str) -> None:
        os.mkdir(path)
        os.rename(graph, os.path.join(path, _GRAPH))
        texts = {
            _TOKENIZER: vocabulary.as_json(),
            _TOKENIZER_CONFIG: json.dumps(_tokenizer_config(vocabulary), indent=2),
            _isolated.OnnxGenerator.CONFIG: json.dumps(_config(decoder, vocabulary), indent=2),
        }
        for name, text in texts.items():
            pathlib.Path(path, name).write_text(text, "utf-8")


def _names(pattern: str, layer: int) -> list[str]:
    return [pattern.format(part) % layer for part in _PARTS]


def _step(decoder: Decoder, inputs: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
    tokens, total = inputs["input_ids"], tf.shape(inputs["attention_mask"])[1]
    outputs: dict[str, tf.Tensor] = {}
    start, last = total - tf.shape(tokens)[1], tf.reshape(total - 1, [1])

    def attend(layer: int, *new: tf.Tensor) -> tf.Tensor:
        each, past = decoder.attentions[layer], [inputs[name] for name in _names(_PAST, layer)]
        node = {"op": "GroupQueryAttention", "num_heads": each.heads, "scale": each.scale}
        node |= {"kv_num_heads": each.shared_heads, "softcap": float(each.cap)}
        node |= {"local_window_size": each.window or -1}
        result, *present = _node(node, [*map(_flat, new), *past, last, total], [0, 3, 4])
        outputs.update(zip(_names(_PRESENT, layer), present, strict=True))
        return result

    @functools.cache
    def tables(rotation: Rotation) -> list[tf.Tensor]:
        """With a row for each of the step's tokens."""
        angles = tf.cast(tf.range(start, total), tf.float32)[:, None] * rotation.frequencies
        return [tf.cos(angles) * rotation.factor, tf.sin(angles) * rotation.factor]

    def rotate(x: tf.Tensor, rotation: Rotation) -> tf.Tensor:
        inputs = [_flat(x), tf.zeros([1], tf.int64), *tables(rotation)]
        return tf.reshape(_node({"op": "RotaryEmbedding"}, inputs, [0])[0], [1, -1, *x.shape[2:]])

    logits = decoder.step(tokens, start, attend, rotate)
    # From this shape the runtime knows that it gets only the last token's.
    return {"logits": tf.reshape(logits, [1, 1, decoder.vocabulary_size])} | outputs


def _flat(x: tf.Tensor) -> tf.Tensor:
    return tf.reshape(x, [1, -1, x.shape[2] * x.shape[3]])


def _node(node: dict[str, Any], inputs: list[tf.Tensor], like: list[int]) -> list[tf.Tensor]:
    """An op that never runs, and carries this node to `OnnxConverter`.

    Each output has the shape of the input whose number is in `like`.
    """
    dtypes = [tf.float32] * len(like)
    outputs = tf.raw_ops.PyFuncStateless(input=inputs, token=json.dumps(node), Tout=dtypes)
    for y, i in zip(outputs, like, strict=True):
        y.set_shape(inputs[i].shape)
    return outputs


def _config(decoder: Decoder, vocabulary: Vocabulary) -> dict[str, Any]:
    first = decoder.attentions[0]
    inputs = {"input_ids": "input_ids", "attention_mask": "attention_mask"}
    graph = {
        "filename": _GRAPH,
        "session_options": {"provider_options": []},
        "num_hidden_layers": len(decoder.attentions),
        "num_attention_heads": first.heads,
        "num_key_value_heads": first.shared_heads,
        "head_size": first.size,
        "hidden_size": first.heads * first.size,
        "inputs": inputs | {f"past_{part}_names": _PAST.format(part) for part in _PARTS},
        "outputs": {"logits": "logits"}
        | {f"present_{part}_names": _PRESENT.format(part) for part in _PARTS},
    }
    model = {
        "type": "decoder",
        "context_length": decoder.length,
        "vocab_size": decoder.vocabulary_size,
        "bos_token_id": _start(vocabulary),
        "eos_token_id": vocabulary.stops,
        "pad_token_id": vocabulary.stops[0],
        "decoder": graph,
    }
    search = {"max_length": decoder.length, "past_present_share_buffer": True, "do_sample": False}
    return {"model": model, "search": search}


def _start(vocabulary: Vocabulary) -> int:
    return (vocabulary.start or vocabulary.stops)[0]


def _tokenizer_config(vocabulary: Vocabulary) -> dict[str, Any]:
    name = vocabulary.tokenizer.id_to_token
    config = {
        "tokenizer_class": "LlamaTokenizer" if vocabulary.sentence_pieces else "GPT2Tokenizer",
        "add_bos_token": bool(vocabulary.start),
        "bos_token": name(_start(vocabulary)),
        "eos_token": name(vocabulary.stops[0]),
        "clean_up_tokenization_spaces": False,
    }
    template = vocabulary.chat_template
    return config | {"chat_template": template} if template else config
