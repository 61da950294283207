"""Opens a pretrained model from keras-hub, by its name, address or folder."""

import contextlib
import importlib.util
import os
import re
from typing import Any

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
        raise ImportError(f"{preset} is a preset, which needs keras-hub: pip install keras-hub")
    import keras_hub

    if task and not hasattr(getattr(keras_hub.models, task, None), "from_preset"):
        raise ValueError(f"--task must be a class of keras_hub.models, as CausalLM; got {task}.")
    *others, last = [task] if task else _USUAL_TASKS
    for name in others:
        with contextlib.suppress(ValueError, TypeError, AttributeError, OSError):
            return getattr(keras_hub.models, name).from_preset(preset)
    try:
        return getattr(keras_hub.models, last).from_preset(preset)
    except Exception as error:  # Each hub has its own classes of error.
        cause = " ".join(str(error).split())[:400]
        raise ValueError(f"keras-hub cannot open {preset}: {cause}") from error


def _is_built_in(name: str) -> bool:
    import keras_hub

    return name in keras_hub.models.Backbone.presets
