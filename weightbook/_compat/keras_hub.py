"""keras-hub has no public name for the rules by which a `BytePairTokenizer` splits a text."""

from typing import Any


def tokenizer_json(tokenizer: Any) -> str:
    """What it does outside a graph, in the format of `tokenizers`."""
    tokenizer._maybe_initialized_tokenizers()
    return tokenizer._tokenizer.to_str()


def set_rules(tokenizer: Any, rules: Any) -> None:
    """`rules` is a `tokenizers.Tokenizer`."""
    tokenizer._tokenizer = rules
