"""Makes sure that labels mean what a metric takes them for.

Keras scores nearly any numbers that have the right shape, and so gives a wrong accuracy in silence.
"""

import re
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

# What a stock loss or metric takes, by a pattern for its name without underscores.
_FORMS = {
    "numbers": r"sparse(topk)?categorical(crossentropy|accuracy)",
    "vectors": r"(topk)?categorical((focal)?crossentropy|accuracy)",
    "binary": r"binary((focal)?crossentropy|accuracy)|bce",
    "classes": r"acc|accuracy",
    "values": r"mean(squared|absolute)\w*error|mse|mae|huber",
}


def default_metrics(model: keras.Model, y: Any, predictions: Any, kind: str) -> Any:
    """One for each output: accuracy if the outputs or the labels show that it classifies."""
    outputs = keras.tree.flatten(predictions)
    if (labels := _for_each(y, model, predictions)) is None:
        raise ValueError(
            f"There are {len(keras.tree.flatten(y))} arrays of labels, and {model.name} has "
            f"{len(outputs)} outputs. Give one for each output, in their order or by their names."
        )
    names = [_default_metric(*pair, kind) for pair in zip(labels, outputs, strict=True)]
    return keras.tree.pack_sequence_as(predictions, names)


def fitted(model: keras.Model, judges: Any, y: Any, weights: Any, predictions: Any) -> Any:
    """`y` as `judges` take it, which are losses or metrics. For the user's own, it is as given.

    Raises:
        ValueError: If the labels are not those of these outputs.
    """
    outputs, labels = keras.tree.flatten(predictions), _for_each(y, model, predictions)
    is_for_all = len(outputs) == 1 or not keras.tree.is_nested(judges)
    own = [judges] * len(outputs) if is_for_all else _for_each(judges, model, predictions)
    if labels is None or own is None or not any(map(_form, own)):
        return y
    counted = np.asarray(weights) != 0 if isinstance(weights, tf.Tensor) else True
    results = []
    for given, scores, judge in zip(labels, outputs, own, strict=True):
        is_dense = isinstance(given, tf.Tensor) and isinstance(scores, tf.Tensor)
        if is_dense and (form := _form(judge)):
            config = judge.get_config() if isinstance(judge, keras.losses.Loss) else {}
            given = _fitted(given, scores, form, counted, config.get("ignore_class"))
        results.append(given)
    return keras.tree.pack_sequence_as(predictions, results)


def _default_metric(given: tf.Tensor, scores: tf.Tensor, kind: str) -> str:
    if given.dtype == tf.string or given.shape.num_elements() < scores.shape.num_elements():
        return "accuracy"
    labels = np.asarray(given)
    is_binary = np.isin(labels, (0, 1)).all()
    if kind != "values":
        return "binary_accuracy" if is_binary and (labels.sum(-1) != 1).any() else "accuracy"
    are_probabilities = 0 <= np.min(scores) <= np.max(scores) <= 1
    return "binary_accuracy" if is_binary and are_probabilities else "mean_squared_error"


def _for_each(structure: Any, model: keras.Model, predictions: Any) -> list[Any] | None:
    """Its item for each output, or None if they cannot be paired."""
    count, names = len(keras.tree.flatten(predictions)), getattr(model, "output_names", ())
    if isinstance(predictions, Mapping):
        names = [path[0] for path, _ in keras.tree.flatten_with_path(predictions)]
    if isinstance(structure, Mapping) and len(names) == count and set(names) <= set(structure):
        return [structure[name] for name in names]
    items = keras.tree.flatten(structure)
    has_order = count == 1 or not isinstance(structure, Mapping)
    return items if len(items) == count and has_order else None


def _form(judges: Any) -> str | None:
    """The one of `_FORMS` that these losses or metrics take, if any of them is known."""
    for judge in keras.tree.flatten(judges):
        name = judge if isinstance(judge, str) else getattr(judge, "__name__", type(judge).__name__)
        for form, pattern in _FORMS.items():
            if re.fullmatch(pattern, name.lower().replace("_", "")):
                return form
    return None


def _fitted(given: tf.Tensor, scores: tf.Tensor, form: str, counted: Any, ignored: Any) -> Any:
    if given.dtype == tf.string:
        name = np.ravel(given)[0].decode(errors="replace")[:40]
        raise ValueError(
            f"The labels are names, such as {name!r}, and a model knows its classes by number. "
            "Give each label's place among the model's classes, counting from 0."
        )
    labels, shape = np.asarray(given), tuple(scores.shape)
    width = shape[-1] if len(shape) > 1 else 1
    if (
        form in ("numbers", "vectors", "classes")
        and labels.size * width == np.prod(shape) > labels.size
    ):
        numbers = labels.reshape(shape[:-1])
        is_bad = ~np.isin(numbers, np.arange(width)) & (numbers != ignored)
        if np.ndim(counted) <= is_bad.ndim:  # Padding has no weight, and may have any label.
            is_bad &= np.reshape(
                counted, np.shape(counted) + (1,) * (is_bad.ndim - np.ndim(counted))
            )
        if is_bad.any():
            raise ValueError(
                f"A label is {numbers[is_bad][0]}, and the model's {width} classes are numbered "
                f"from 0 to {width - 1}. Give those numbers: if yours count from 1, subtract 1."
            )
        numbers = numbers.astype(np.int64)
        return tf.one_hot(numbers, width) if form == "vectors" else tf.constant(numbers)
    if labels.size != np.prod(shape) or (labels.ndim == len(shape) and labels.shape != shape):
        raise ValueError(
            f"The labels do not fit the outputs: each has the shape {labels.shape[1:]}, and each "
            f"output {shape[1:]}. Give just the labels, without ids or other columns."
        )
    if form == "values":
        return given
    is_vector = form != "binary" and width > 1
    are_shares = (labels >= 0).all() and (labels <= 1).all()
    is_one_class = is_vector and np.allclose(labels.sum(-1), 1, atol=0.02)
    if not are_shares or (form == "numbers" and not is_one_class):
        raise ValueError(
            f"The labels go from {labels.min()} to {labels.max()}, where the model's outputs need "
            f"{'a class number, or a one-hot vector' if is_vector else '0 or 1'}. Give those."
        )
    return tf.constant(labels.argmax(-1)) if form == "numbers" else given
