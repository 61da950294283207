"""Gives an opened model the loss and the metrics that its file was compiled with.

Keras would also load the optimizer, whose state is larger than the model, and would refuse the
whole file for one unknown metric. Only names are read here, so no code in a file is run.
"""

import contextlib
import json
import types
import warnings
import zipfile
from collections.abc import Mapping
from typing import Any

import h5py
import keras

from weightbook._base import files
from weightbook._loading.keras_2.configs import own_object
from weightbook._loading.keras_2.saved_model import SavedModel

# Keras chooses what these mean once it has seen the outputs.
_SHORTHANDS = "acc", "accuracy", "ce", "crossentropy"


def compile_as_stored(model: keras.Model, path: str, objects: Mapping[str, Any]) -> None:
    """`path` is a file that `load_model` has opened. One without a loss changes nothing."""
    config = _stored_config(path) or {}

    def revived(key: str, module: types.ModuleType) -> Any:
        try:
            with keras.saving.custom_object_scope(dict(objects)):
                return _revived(config.get(key), module)
        except (ValueError, TypeError, KeyError) as error:
            warnings.warn(
                f"{path} was compiled with {key} that cannot be opened, which is left out "
                f"({str(error)[:200]}). Pass --import with the file that defines it.",
                stacklevel=1,
            )
            return None

    if not (loss := revived("loss", keras.losses)):
        return
    metrics, weighted = (revived(key, keras.metrics) for key in ("metrics", "weighted_metrics"))
    # Not a subclass's own method, which may take other arguments.
    keras.Model.compile(
        model,
        None,
        loss,
        config.get("loss_weights"),
        metrics or (None if weighted else _accuracy_for(loss)),
        weighted,
    )


def _stored_config(path: str) -> Any:
    if files.is_folder(path):
        return SavedModel(path).metadata[0].get("training_config")
    with files.readable(path) as local:
        if h5py.is_hdf5(local):
            with h5py.File(local, "r") as file:
                return json.loads(file.attrs.get("training_config", "null"))
        with contextlib.suppress(zipfile.BadZipFile, KeyError), zipfile.ZipFile(local) as archive:
            return json.loads(archive.read("config.json"))["compile_config"]
    return None


def _revived(node: Any, module: types.ModuleType) -> Any:
    """The losses or the metrics of a stored structure. `module` has Keras's own."""
    if node is None or node in _SHORTHANDS:
        return node
    if isinstance(node, str):
        return own_object(node) or (module.get(node) and node)
    if isinstance(node, list):  # Keras 2 has a list for each output, even if there is only one.
        items = [_revived(each, module) for each in node]
        return items[0] if len(items) == 1 and isinstance(items[0], list) else items
    if "class_name" not in node:
        return {key: _revived(each, module) for key, each in node.items()}
    name, config = node["class_name"], node.get("config", node.get("items"))
    if name in ("function", "__tuple__"):
        return _revived(config.get("value") if isinstance(config, dict) else config, module)
    if name in ("MeanMetricWrapper", "LossFunctionWrapper"):
        # Keras 2 stores its guess at what "accuracy" meant, which is often the wrong one of these.
        is_guess = config["fn"] in ("categorical_accuracy", "sparse_categorical_accuracy")
        return "accuracy" if is_guess else _revived(config["fn"], module)
    if cls := own_object(node):
        return cls.from_config(config)
    if not isinstance(cls := getattr(module, name, None), type):
        raise ValueError(f"{name} is unknown")
    # Keras 2's "auto" is the default, and the class itself stands for its function and type.
    kept = {k: v for k, v in config.items() if k not in ("fn", "dtype") and v != "auto"}
    return cls(**kept)


def _accuracy_for(loss: Any) -> list[Any] | None:
    """A classifier's accuracy is worth seeing, even if its training did not show it."""
    name = loss if isinstance(loss, str) else getattr(loss, "name", "")
    if name == "binary_crossentropy":
        threshold = 0.5 if isinstance(loss, str) or not loss.get_config()["from_logits"] else 0.0
        return [keras.metrics.BinaryAccuracy("accuracy", threshold=threshold)]
    return ["accuracy"] if name.endswith("categorical_crossentropy") else None
