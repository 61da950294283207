"""distilgpt2 and MiniLM from keras-hub, and WikiText-2.

At the tiny size each model has one layer of random weights and a vocabulary of letters, and the
text is made up.
"""

import pathlib
import string

import _common
import numpy as np

GPT2 = "hf://distilbert/distilgpt2"
SMOL = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "hf://sentence-transformers/all-MiniLM-L6-v2"
WIKITEXT_HELP = "the folder of WikiText-2's valid.txt and test.txt"
TINY_FILE_BYTES = 40_000  # A size that leaves either tiny model a few bits for each weight.
_LETTERS = string.ascii_lowercase + "."


def gpt2_length():
    """The tokens in a sequence."""
    return _common.size(512, tiny=32)


def gpt2_calibration():
    """The sequences to calibrate on, from the start of valid.txt."""
    return _common.size(16, tiny=2)


def gpt2():
    import keras_hub

    if _common.is_tiny():
        return keras_hub.models.GPT2CausalLM(_tiny_backbone(keras_hub.models.GPT2Backbone))
    return keras_hub.models.GPT2CausalLM.from_preset(GPT2, preprocessor=None)


def gpt2_tokenizer():
    import keras_hub

    if _common.is_tiny():
        tokens = ["<|endoftext|>", "Ġ", "Ġa", *_LETTERS]  # GPT-2 writes a space as Ġ.
        return keras_hub.tokenizers.GPT2Tokenizer({t: i for i, t in enumerate(tokens)}, ["Ġ a"])
    return keras_hub.tokenizers.GPT2Tokenizer.from_preset(GPT2)


def save_tiny_gpt2(folder):
    """As a preset, whose tokenizer has every byte."""
    import tokenizers
    from keras_hub import models

    tokens = ["<|endoftext|>", "Ġa", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = models.GPT2Tokenizer({t: i for i, t in enumerate(tokens)}, ["Ġ a"])
    preprocessor = models.GPT2CausalLMPreprocessor(tokenizer, gpt2_length())
    backbone = _tiny_backbone(models.GPT2Backbone, len(tokens))
    models.GPT2CausalLM(backbone, preprocessor).save_to_preset(folder)


def gpt2_sequences(wikitext, name):
    """The tokens of a whole file, in rows of `gpt2_length`."""
    ids, length = np.array(gpt2_tokenizer()(text(wikitext, name)), "int32"), gpt2_length()
    return ids[: len(ids) // length * length].reshape(-1, length)


def gpt2_inputs(ids):
    return {"token_ids": ids, "padding_mask": np.ones(ids.shape, "int32")}


def minilm(length):
    """With a preprocessor that gives so many tokens."""
    from keras_hub import models

    if _common.is_tiny():
        special = "[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"
        tokenizer = models.BertTokenizer([*special, *_LETTERS, *(f"##{c}" for c in _LETTERS)])
        preprocessor = models.BertTextEmbedderPreprocessor(tokenizer)
        model = models.BertTextEmbedder(_tiny_backbone(models.BertBackbone), preprocessor)
    else:
        model = models.TextEmbedder.from_preset(MINILM)
    model.preprocessor.sequence_length = length
    return model


def sentences(wikitext, name, count):
    """Picks `count` sentences evenly from the whole file, and leaves out its headings."""
    count = _common.size(count, tiny=4)
    lines = [line for line in text(wikitext, name).splitlines() if not line.startswith(" =")]
    found = [f"{s.strip()} ." for line in lines for s in line.split(" . ") if len(s.split()) > 5]
    return found[:: len(found) // count][:count]


def text(wikitext, name):
    if not _common.is_tiny():
        return pathlib.Path(wikitext, f"{name}.txt").read_text("utf-8")
    rng = np.random.default_rng(list(name.encode()))
    letters = rng.choice(list(string.ascii_lowercase), (20, 8, 3))
    return " . ".join(" ".join(map("".join, sentence)) for sentence in letters)


def _tiny_backbone(backbone, vocabulary_size=64):
    import keras

    keras.utils.set_random_seed(0)  # Every process must get the same model.
    sizes = {"hidden_dim": 64, "intermediate_dim": 256, "max_sequence_length": 64}
    return backbone(vocabulary_size=vocabulary_size, num_layers=1, num_heads=2, **sizes)
