"""Scores a generator in its runtime beside its model, as llama.cpp's llama-perplexity scores.

The text is cut into sequences. The first half of each is the prompt, and each token of the second
half is predicted in a step of its own.
"""

import math
from typing import Any

import keras
import numpy as np

from weightbook import _data, _isolated
from weightbook._base import terminal
from weightbook.compression._objective import RelativeError

# Six sequences of 512. Half of these tokens are scored.
_TOKENS = 3072


def scores(
    original: keras.Model, runner: type[_isolated.Generator], path: str, data: Any
) -> dict[str, Any]:
    """Some of the fields of a `Comparison`."""
    if not _data.is_language_model(original):
        raise ValueError(f"{path} is a generator. Give the keras-hub CausalLM that it is from.")
    if not (text := _data.running_text(original, data, "data")):
        raise ValueError("A generator is compared on text. Give a .txt file, or a list of texts.")
    runner.check_installed()
    try:
        with _isolated.Child(runner, path) as generator:
            sample = _data.tokens_of(original, text[:200])
            if (
                generator.call("detokenize", sample).strip()
                != _data.text_of(original, sample).strip()
            ):
                raise ValueError(f"{path} is for another model: it has another tokenizer.")
            prefill, decode = generator.call("speeds")
            found = _scores(original, generator, text)
    except _isolated.ChildError as error:
        raise ValueError(f"{runner.NAME} cannot run {path}: {error}") from None
    return found | {"runtime": runner.NAME, "prefill_speed": prefill, "decode_speed": decode}


def _scores(original: keras.Model, generator: _isolated.Child, text: str) -> dict[str, Any]:
    limit, start = generator.call("limits")
    length = min(limit, _data.sequence_length(original))
    rows = _data.first_sequences(original, text, length, start, _TOKENS // length)
    error, largest, means, first = RelativeError(), 0.0, [], rows.shape[1] // 2
    for row in terminal.track("Scoring sequence", list(rows), show=None):
        x = {"token_ids": row[None], "padding_mask": np.ones_like(row)[None]}
        expected = np.asarray(original(x, training=False)[0, first:-1], np.float32)
        actual = generator.call("logits", row[:-1].tolist(), first)
        if actual.shape != expected.shape:
            raise ValueError("The generator is for another model: it has another vocabulary.")
        error.add([expected], [actual])
        largest = max(largest, float(np.abs(actual - expected).max()))
        p, q = map(_isolated.log_softmax, (expected, actual))
        right = np.arange(len(p)), row[first + 1 :]
        by_token = (np.exp(p) * (p - q)).sum(1), p.argmax(1) == q.argmax(1), p[right], q[right]
        means.append(np.mean(by_token, 1))
    divergence, agreement, *likelihoods = np.mean(means, 0).tolist()
    return {
        "error": error.result(),
        "max_difference": largest,
        "divergence": divergence,
        "agreement": agreement,
        "metrics": {"perplexity": tuple(math.exp(-each) for each in likelihoods)},
    }
