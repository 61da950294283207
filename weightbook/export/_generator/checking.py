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
_PROMPT, _ANSWER = "The", " cat"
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
    limit = _ROUNDED_LIMIT if is_rounded else FLOAT_LIMIT
    # The model runs first, so that its floats and the runtime are never in memory together.
    steps, answer = _step_logits(decoder, vocabulary), _answer_logits(decoder, vocabulary)

    _check_texts(generator, decoder, vocabulary)
    errors = []
    for tokens, expected in steps:
        actual = _centred(generator.call("logits", tokens, first := len(tokens) - _STEPS))
        errors.append(_rms(actual - expected) / _rms(expected))
        if not errors[-1] <= limit:
            raise Mismatch(f"differs from the model by {errors[-1]:.1%} after {first} tokens")
    if answer is not None:  # This is the whole way of a user's text, through the runtime's loop.
        scores = generator.call("scores", _PROMPT, _ANSWER)
        change = scores - _isolated.log_probabilities(answer, vocabulary.tokens(_ANSWER))
        if not _rms(change) <= 3 * limit * _rms(_centred(answer)):
            raise Mismatch(f"scores {_PROMPT + _ANSWER!r} otherwise than the model")
    return max(errors)


def _step_logits(decoder: Decoder, vocabulary: Vocabulary) -> list[tuple[list[int], np.ndarray]]:
    """A short text and one that fills the context, each with the logits of its last steps."""
    pool, steps = itertools.cycle(_data.tokens_of(decoder.model, " ".join(_AWKWARD_TEXTS))), []
    for length in min(2 * _STEPS, decoder.length), decoder.length:
        tokens = [*itertools.islice(itertools.chain(vocabulary.start, pool), length)]
        steps.append((tokens, _centred(decoder.logits(np.array(tokens), length - _STEPS))))
    return steps


def _answer_logits(decoder: Decoder, vocabulary: Vocabulary) -> np.ndarray | None:
    """The logits before each token of the answer, if it has any and fits the context."""
    given, following = vocabulary.start + vocabulary.tokens(_PROMPT), vocabulary.tokens(_ANSWER)
    if not following or len(given + following) >= decoder.length:
        return None
    return decoder.logits(np.array(given + following[:-1]), len(given) - 1)


def _check_texts(generator: _isolated.Child, decoder: Decoder, vocabulary: Vocabulary) -> None:
    for text in _AWKWARD_TEXTS:
        tokens = vocabulary.tokens(text)
        if generator.call("tokenize", text) != tokens:
            raise Mismatch(f"splits {text!r} into other tokens than the model")
        expected = _data.text_of(decoder.model, tokens)
        if generator.call("detokenize", tokens).strip() != expected.strip():
            raise Mismatch(f"turns the tokens of {text!r} into another text than the model")
    chat = generator.call("chat_text", _AWKWARD_TEXTS[0])
    if chat is not None and _AWKWARD_TEXTS[0] not in chat:
        raise Mismatch("loses the user's message in its chat template")


def _centred(logits: np.ndarray) -> np.ndarray:
    return logits - logits.mean(-1, keepdims=True)


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values))))
