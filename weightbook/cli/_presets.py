"""Opens a pretrained model from keras-hub, by its name, address or folder."""

import contextlib
import importlib.util
import os
import re
from typing import Any

import numpy as np

from weightbook._base import presets
from weightbook._compat import keras_hub as keras_hub_names

# Tried in turn. A preset holds all the weights of these, where another task, such as a text
# classifier, would be given a random head without a word.
_USUAL_TASKS = "CausalLM", "ImageClassifier", "TextEmbedder", "Backbone"


def is_preset(path: str) -> bool:
    if path.startswith(("hf://", "kaggle://", "modelscope://")):
        return True
    if os.path.exists(path):
        return os.path.isfile(os.path.join(path, "config.json"))
    # keras-hub's own names are like bert_base_en or qwen2.5_0.5b_en.
    is_name = re.fullmatch(r"[a-z0-9.-]+(_[a-z0-9.-]+)*_[a-z0-9]+", path)
    return bool(is_name and importlib.util.find_spec("keras_hub") and _is_built_in(path))


def load(preset: str, task: str | None) -> Any:
    if importlib.util.find_spec("keras_hub") is None:
        raise ImportError(
            f"{preset} is a preset, which needs keras-hub: pip install 'weightbook[hub]'"
        )
    if not presets.has_files(preset):
        return _as_task(preset, task)
    if (count := presets.weight_count(preset)) > presets.MAX_WEIGHTS:
        raise presets.too_large(preset, count)
    model = _as_task(preset, task)
    from weightbook import _data

    _set_epsilon(getattr(model, "backbone", model), presets.settings(preset).get("rms_norm_eps"))
    if _data.is_language_model(model):
        tokenizer = model.preprocessor.tokenizer
        if rules := _data.rules_of(tokenizer, preset):
            keras_hub_names.set_rules(tokenizer, rules)
    return model


def _set_epsilon(backbone: Any, epsilon: float | None) -> None:
    """keras-hub gives a Llama model from Hugging Face its own default, whatever the config says."""
    from weightbook import _model

    if epsilon and (given := getattr(backbone, "layer_norm_epsilon", None)):
        for layer in _model.layers(backbone):
            for name in "epsilon", "layer_norm_epsilon":
                if getattr(layer, name, None) == given:
                    setattr(layer, name, epsilon)


def _as_task(preset: str, task: str | None) -> Any:
    import keras_hub

    if task and not hasattr(getattr(keras_hub.models, task, None), "from_preset"):
        raise ValueError(f"--task must be a class of keras_hub.models, as CausalLM; got {task}.")
    if task:
        return _with_stored_head(getattr(keras_hub.models, task), preset)
    *others, last = _USUAL_TASKS
    for name in others:
        with contextlib.suppress(ValueError, TypeError, AttributeError, OSError):
            return getattr(keras_hub.models, name).from_preset(preset)
    return _opened(getattr(keras_hub.models, last), preset)


def _with_stored_head(task: Any, preset: str) -> Any:
    """keras-hub makes up a head that a preset lacks. That shows in its being another each time."""
    model = _opened(task, preset)
    if (head := _head_of(model)) and not all(
        map(np.array_equal, head, _head_of(_opened(task, preset)))
    ):
        raise ValueError(
            f"{preset} has no weights for the head of that --task, so its outputs would be random. "
            "Leave out --task, or train the task and give its .keras file."
        )
    return model


def _head_of(model: Any) -> list[Any]:
    shared = set(map(id, getattr(model, "backbone", model).weights))
    return [weight.numpy() for weight in model.weights if id(weight) not in shared]


def _opened(task: Any, preset: str) -> Any:
    try:
        return task.from_preset(preset)
    except Exception as error:  # Each hub has its own classes of error.
        cause = " ".join(str(error).split())[:400]
        raise ValueError(f"keras-hub cannot open {preset}: {cause}") from error


def _is_built_in(name: str) -> bool:
    import keras_hub

    return name in keras_hub.models.Backbone.presets
