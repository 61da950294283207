"""How much of its text a language model is measured on. One sequence takes seconds."""

from typing import Any

import keras

from weightbook import _data

# Calibration takes this many multiplications in the float model, within these numbers of tokens.
_MULTIPLICATIONS, _MIN_TOKENS, _MAX_TOKENS = 2.2e12, 2**13, 2**16
# So many times as much text is kept, and tuning gets sequences that rounding has not seen.
_TEXT_FOR_TUNING = 6


def calibration_tokens(model: keras.Model) -> int:
    return int(min(max(_MULTIPLICATIONS / model.count_params(), _MIN_TOKENS), _MAX_TOKENS))


def sequences(model: keras.Model, text: str, measures_all: bool) -> Any:
    """With `measures_all`, each of them will be run many times."""
    tokens = calibration_tokens(model) * (1 if measures_all else _TEXT_FOR_TUNING)
    return _data.sampled_sequences(model, text, -(-tokens // _data.sequence_length(model)))
