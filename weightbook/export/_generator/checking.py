"""Runs a generator that is about to be written, and compares it with its model."""

import itertools

import numpy as np

from weightbook import _data, _isolated
from weightbook.export._generator.decoder import Decoder
from weightbook.export._generator.vocabulary import Vocabulary
from weightbook.export._runtime.checking import FLOAT_LIMIT

_AWKWARD_TEXTS = (
    "The cat sat on the mat, and then it ran off.",
    "She's sure Jo 's they'll pay $1,234.56 by 2031-07-09; I'M NOT.",
    "two  spaces,\ta tab,\n\n  an indented line \r\nand a trailing space ",
    " naïve café, Straße, 東京, привет, नमस्ते 🙂👍🏽",
    'def f(x):\n    return {"a": x[0]}  # <b>&amp;</b>',
)
# The runtimes round the inputs of each integer product. A wrong graph is off by about 1.
_ROUNDED_LIMIT = 0.25
# So many steps are compared, at the start of a text and at the end of the context.
_STEPS = 6


class Mismatch(Exception):
    """The text says how the generator differs from its model."""


def check(
    generator: _isolated.Child, decoder: Decoder, vocabulary: Vocabulary, is_rounded: bool
) -> float:
    """Gives the logits' error over their spread, or raises `Mismatch` or `ChildError`."""
    model, limit = decoder.model, _ROUNDED_LIMIT if is_rounded else FLOAT_LIMIT
    for text in _AWKWARD_TEXTS:
        tokens = vocabulary.tokens(text)
        if generator.call("tokenize", text) != tokens:
            raise Mismatch(f"splits {text!r} into other tokens than the model")
        if generator.call("detokenize", tokens).strip() != _data.text_of(model, tokens).strip():
            raise Mismatch(f"turns the tokens of {text!r} into another text than the model")

    chat = generator.call("chat_text", _AWKWARD_TEXTS[0])
    if chat is not None and _AWKWARD_TEXTS[0] not in chat:
        raise Mismatch("loses the user's message in its chat template")

    _, start = generator.call("limits")
    pool = itertools.cycle(_data.tokens_of(model, " ".join(_AWKWARD_TEXTS)))
    errors = []
    for length in min(2 * _STEPS, decoder.length), decoder.length:
        tokens, first = [*itertools.islice(itertools.chain(start, pool), length)], length - _STEPS
        expected = _centred(decoder.logits(np.array(tokens), first))
        actual = _centred(generator.call("logits", tokens, first))
        errors.append(_rms(actual - expected) / _rms(expected))
        if not errors[-1] <= limit:
            raise Mismatch(f"differs from the model by {errors[-1]:.1%} after {first} tokens")

    # This is the whole way of a user's text, through the runtime's own loop.
    prompt, text = "The", " cat"
    given, tokens = start + _data.tokens_of(model, prompt), _data.tokens_of(model, text)
    if tokens and len(given + tokens) < decoder.length:
        logits = decoder.logits(np.array(given + tokens[:-1]), len(given) - 1)
        change = generator.call("scores", prompt, text) - _isolated.log_probabilities(
            logits, tokens
        )
        if not _rms(change) <= 3 * limit * _rms(_centred(logits)):
            raise Mismatch(f"scores {prompt + text!r} otherwise than the model")
    return max(errors)


def _centred(logits: np.ndarray) -> np.ndarray:
    return logits - logits.mean(-1, keepdims=True)


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values))))
