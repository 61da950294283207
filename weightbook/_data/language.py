"""Text for a keras-hub `CausalLM`: its tokens, and full sequences of them."""

import os
from typing import Any

import keras
import numpy as np

from weightbook import _model
from weightbook._base import presets, text_files

# The memory of attention grows with the square of a sequence's length.
_MAX_LENGTH = 512
# Text has fewer than this on average, so no more of it need be tokenized.
_CHARACTERS_PER_TOKEN = 8
_MIN_TOKENS = 4


def is_language_model(model: keras.Layer) -> bool:
    task = _model.unwrapped(model)
    tokenizer = getattr(getattr(task, "preprocessor", None), "tokenizer", None)
    return tokenizer is not None and hasattr(task, "call_with_cache")


def tokens_of(model: keras.Layer, text: str) -> list[int]:
    return np.asarray(_preprocessor(model).tokenizer.tokenize(text)).tolist()


def text_of(model: keras.Layer, tokens: list[int]) -> str:
    return _preprocessor(model).tokenizer.detokenize(tokens)


def rules_of(tokenizer: Any, preset: str) -> Any:
    """The `tokenizers.Tokenizer` that a tokenizer of byte pairs was trained as, or None.

    keras-hub takes only the vocabulary from Hugging Face. It then gives indented text other tokens,
    on which SmolLM2's loss is a fifth higher.
    """
    if hasattr(tokenizer, "merges") and (text := presets.tokenizer_rules(preset)):
        import tokenizers

        try:
            rules = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # It has no class of error.
            raise ValueError(f"tokenizer.json of {preset} is damaged: {error}") from None
        ids = tokenizer.vocabulary
        if any(ids.get(token) != i for token, i in rules.get_vocab(False).items()):
            raise ValueError(f"{preset} has another vocabulary. Give the model's own preset.")
        return rules
    return None


def start_tokens(model: keras.Layer) -> list[int]:
    """What the model's own `generate` puts before a prompt."""
    packed = _preprocessor(model).generate_preprocess([""], sequence_length=4)
    return np.asarray(packed["token_ids"])[np.asarray(packed["padding_mask"], bool)].tolist()


def sequence_length(model: keras.Layer) -> int:
    task = _model.unwrapped(model)
    limit = getattr(task.backbone, "max_sequence_length", _MAX_LENGTH)
    return min(task.preprocessor.sequence_length, limit, _MAX_LENGTH)


def running_text(model: keras.Layer, data: Any, name: str) -> str | None:
    """The texts end to end, if the model is a language model and `data` are texts or their file."""
    if not is_language_model(model):
        return None
    if isinstance(data, str | os.PathLike):
        if not os.path.exists(data):
            raise ValueError(f"{name} must be a text file's path, or a list of texts.")
        return text_files.read(os.fspath(data))
    is_listed = isinstance(data, list | tuple) or (isinstance(data, np.ndarray) and data.ndim == 1)
    if not (is_listed and len(data) and all(isinstance(text, str) for text in data)):
        return None
    return "".join(text if text.endswith("\n") else f"{text}\n" for text in data)


def first_sequences(
    model: keras.Layer, text: str, length: int, start: list[int], count: int
) -> np.ndarray:
    """Up to `count` rows of `length` tokens, each of which begins with `start`.

    What does not fill a row is left out, unless it is all that there is.
    """
    room = length - len(start)
    tokens = tokens_of(model, text[: count * room * _CHARACTERS_PER_TOKEN])
    if len(tokens) < _MIN_TOKENS:
        raise ValueError(f"The text has only {len(tokens)} tokens. Give some pages of it.")
    room = min(room, len(tokens))
    rows = np.array(tokens[: min(len(tokens) // room, count) * room], np.int32).reshape(-1, room)
    return np.hstack([np.tile(np.array(start, np.int32), (len(rows), 1)), rows])


def sampled_sequences(model: keras.Layer, text: str, count: int) -> dict[str, np.ndarray]:
    """The model's inputs: full sequences from all over the text, in a shuffled order."""
    length = sequence_length(model)
    size = length * _CHARACTERS_PER_TOKEN
    if len(text) > count * size:
        places = np.linspace(0, len(text) - size, count).astype(int)
        text = "\n".join(text[place : place + size] for place in places)
    rows = first_sequences(model, text, length, start_tokens(model), len(text))
    rows = np.random.default_rng(0).permutation(rows)[:count]
    return {"token_ids": rows, "padding_mask": np.ones_like(rows)}


def _preprocessor(model: keras.Layer) -> Any:
    return _model.unwrapped(model).preprocessor
