"""The path from a user's data to batches that a model takes. Start with batching.py."""

from weightbook._data.batching import (
    MAX_CALIBRATION_INPUTS,
    Batch,
    batch_length,
    calibration_batches,
    calibration_inputs,
    evaluation_batches,
    explaining_bad_data,
    fit_arguments,
    frame_as_inputs,
    names_inputs,
    signature_batches,
    trace_for_batches,
)
from weightbook._data.frames import as_numbers
from weightbook._data.inputs import arrange_inputs, known_specs, signature_of
from weightbook._data.language import (
    first_sequences,
    is_language_model,
    rules_of,
    running_text,
    sampled_sequences,
    sequence_length,
    start_tokens,
    text_of,
    tokens_of,
)
from weightbook._data.preprocessing import has_preprocessor
from weightbook._data.state import State, written_in_calls
