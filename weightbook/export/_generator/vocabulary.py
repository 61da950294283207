"""What a generator knows of text: its tokenizer, its special tokens and its chat template."""

import dataclasses
import json
from typing import Any

import keras
import numpy as np

from weightbook import _data, _model
from weightbook._base import presets
from weightbook._compat import keras_hub
from weightbook.export._generator import sentence_pieces
from weightbook.export._generator.decoder import CannotGenerate


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    """A model's tokenizer, with what its preset adds.

    Attributes:
        tokenizer: keras-hub's.
        rules: The preset's `tokenizers.Tokenizer`, which takes its place, or None.
        start: The token that goes before every text, if any.
        stops: Each of these ends a text.
    """

    tokenizer: Any
    rules: Any
    start: list[int]
    stops: list[int]
    chat_template: str | None

    @classmethod
    def of(cls, model: keras.Model, preset: str | None = None) -> "Vocabulary":
        """`preset` gives the chat template, its stop tokens and the rules of splitting."""
        tokenizer = _model.unwrapped(model).preprocessor.tokenizer
        if not hasattr(tokenizer, "merges") and not hasattr(tokenizer, "proto"):
            raise CannotGenerate(
                f"The runtimes take byte pairs or SentencePiece, not {type(tokenizer).__name__}."
            )
        start, template, rules = _data.start_tokens(model), None, None
        stops = [getattr(tokenizer, name, None) for name in ("end_token_id", "end_token2_id")]
        if preset is not None:
            template, rules = presets.chat_template(preset), _data.rules_of(tokenizer, preset)
            stops += keras.tree.flatten(presets.settings(preset, "generation").get("eos_token_id"))
        if template and "bos_token" not in template:  # Its model has never seen one.
            start = []
        distinct = [int(token) for token in dict.fromkeys(stops) if token is not None]
        return cls(tokenizer, rules, start, distinct, template)

    @property
    def sentence_pieces(self) -> bytes | None:
        return getattr(self.tokenizer, "proto", None)

    def tokens(self, text: str) -> list[int]:
        found = self.rules.encode(text).ids if self.rules else self.tokenizer.tokenize(text)
        return np.asarray(found).tolist()

    def as_json(self) -> str:
        """In the format of Hugging Face's `tokenizers`."""
        if self.sentence_pieces:
            return json.dumps(sentence_pieces.as_tokenizer(self.sentence_pieces))
        found = json.loads(
            self.rules.to_str() if self.rules else keras_hub.tokenizer_json(self.tokenizer)
        )
        # keras-hub gives its pattern as a plain string, which no text holds. onnxruntime-genai
        # would take that for GPT-2's pattern, so it gets one that splits nothing either.
        for step in (found["pre_tokenizer"] or {}).get("pretokenizers", ()):
            if "\\p{L}" in step.get("pattern", {}).get("String", ""):
                step["pattern"] = {"Regex": r"[\s\S]+"}
        return json.dumps(found, ensure_ascii=False, separators=(",", ":"))
