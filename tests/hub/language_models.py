"""Tiny keras-hub language models with random weights, and small real tokenizers."""

import functools
import io
import json

import keras
import numpy as np
import sentencepiece
import tokenizers
from keras_hub import models

_WORDS = [
    "the",
    "a",
    "cat",
    "dog",
    "sat",
    "ran",
    "on",
    "off",
    "mat",
    "and",
    "then",
    "it",
    "was",
    "very",
    "small",
    ".",
    ",",
    "12",
    "don't",
    "café",
]
_SPECIAL = ["<|endoftext|>", "<|begin_of_text|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>"]
_SPECIAL += ["<|start_header_id|>", "<|end_header_id|>", "<s>", "</s>", "<pad>"]
SIZE = 320


def text(lines=200, seed=0):
    random = np.random.default_rng(seed)
    return "".join(" ".join(random.choice(_WORDS, 12)) + "\n" for _ in range(lines))


@functools.cache
def byte_pairs():
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([text()], SIZE - 1, show_progress=False, special_tokens=_SPECIAL)
    model = json.loads(tokenizer.to_str())["model"]
    # With this first merge, it shows whether a text is split into words before it is merged.
    return model["vocab"] | {"ĠĠ": len(model["vocab"])}, ["Ġ Ġ", *map(" ".join, model["merges"])]


@functools.cache
def sentence_pieces(has_prefix):
    """As Gemma's, or with `has_prefix` as Llama 2's and Mistral's."""
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(text().splitlines()),
        model_writer=(file := io.BytesIO()),
        model_type="bpe",
        vocab_size=SIZE,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=has_prefix,
        minloglevel=2,
        **({} if has_prefix else {"bos_piece": "<bos>", "eos_piece": "<eos>", "pad_id": 3}),
    )
    return file.getvalue()


def build(name, **changes):
    """`name` is how keras-hub's classes of the architecture begin."""
    sizes = {"vocabulary_size": SIZE, "num_layers": 2, "hidden_dim": 64, "intermediate_dim": 128}
    if name in ("GPT2", "Bloom"):
        sizes |= {"num_heads": 4} | ({"max_sequence_length": 48} if name == "GPT2" else {})
    else:
        sizes |= {"num_query_heads": 4, "num_key_value_heads": 2}
        sizes |= {"head_dim": 32} if name in ("Gemma", "Qwen3") else {}
    keras.utils.set_random_seed(0)
    backbone = getattr(models, f"{name}Backbone")(**sizes | changes)
    # With the usual small weights, attention would be even, and hardly show in the logits.
    random = np.random.default_rng(0)
    for weight in backbone.weights:
        spread = 0.15 if len(weight.shape) > 1 else 0.05
        weight.assign(weight * (len(weight.shape) == 1) + random.normal(0, spread, weight.shape))
    is_in_pieces = name in ("Gemma", "Mistral")
    contents = [sentence_pieces(name == "Mistral")] if is_in_pieces else byte_pairs()
    tokenizer = getattr(models, f"{name}Tokenizer")(*contents)
    preprocessor = getattr(models, f"{name}CausalLMPreprocessor")(tokenizer, sequence_length=32)
    return getattr(models, f"{name}CausalLM")(backbone=backbone, preprocessor=preprocessor)
