"""Opens a pretrained model from keras-hub, by its name, address or folder."""

import contextlib
import importlib.util
import os
import re
from typing import Any

import numpy as np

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
