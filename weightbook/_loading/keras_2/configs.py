"""Reads Keras 2's JSON, and makes a Keras 3 layer from the config of one layer."""

import contextlib
import inspect
import json
import keyword
import re
from collections.abc import Callable, Iterator
from typing import Any

import keras

from weightbook._loading.keras_2 import layers
from weightbook._loading.keras_2.refusals import Refusal, unknown

Config = dict[str, Any]

# Keras 2 had none of these, so in its files the names are the user's. The first four load programs.
_ONLY_IN_KERAS_3 = re.compile(
    "TFSMLayer|TorchModuleWrapper|JaxLayer|FlaxLayer|Adaptive.*|GroupQueryAttention|Pipeline|"
    "RMSNormalization|ReversibleEmbedding|.*Spectrogram"
)
# Those that are gone or have changed: the stock class that computes the same, and its arguments.
_REPLACED: dict[str, tuple[str, Config]] = {
    "RandomCrop": ("Resizing", {"crop_to_aspect_ratio": True}),  # Keras 3's would not resize.
    "SyncBatchNormalization": ("BatchNormalization", {"synchronized": True}),
    "ThresholdedReLU": ("ReLU", {}),
}
_RENAMED = {"LeakyReLU": {"alpha": "negative_slope"}, "ReLU": {"theta": "threshold"}}
# The arguments that Keras 3 does not take, and that make no difference to the outputs.
_KERNEL = "kernel_initializer", "kernel_regularizer", "kernel_constraint"
_DROPPED = {
    "Layer": ("batch_input_shape", "dynamic", "input_shape", "rng_type", "trainable"),
    "BaseConvTranspose": ("groups",),
    "BaseDepthwiseConv": ("groups", *_KERNEL),
    "BaseSeparableConv": ("groups", *_KERNEL),
    "BatchNormalization": ("fused",),
    "Embedding": ("input_length", "sparse"),
    "IndexLookup": ("has_input_vocabulary",),
    "MultiHeadAttention": ("query_shape", "key_shape", "value_shape", "softmax_robust_masking"),
    "Resizing": ("seed",),
    "RNN": ("time_major",),
    "Softmax": ("robust_masking",),
    "SpatialDropout1D": ("noise_shape",),
    "SpatialDropout2D": ("noise_shape",),
    "SpatialDropout3D": ("noise_shape",),
    "TextVectorization": ("has_input_vocabulary",),
}
# Keras 3 has more, such as hard_swish. In Keras 2 such a name was the user's own function.
_ACTIVATIONS = """
    elu exponential gelu leaky_relu linear log_sigmoid log_softmax mish relu relu6 selu sigmoid silu
    softmax softplus softsign swish tanh
"""
# For each of tfmot's layers, by the start of its class's name, what to do about it.
_TFMOT = {
    "PruneLowMagnitude": "Save what tfmot.sparsity.keras.strip_pruning(model) gives",
    "ClusterWeights": "Save what tfmot.clustering.keras.strip_clustering(model) gives",
    "Quantize(Wrapper|Layer|Annotate)": "Give the float model, and quantize it with weightbook",
}


def decode(text: str | bytes) -> Any:
    """The three formats mark the same few Python values in different ways."""

    def plain(item: Config) -> Any:
        content: Any = item.get("items", item.get("config", item.get("value")))
        match item.get("class_name"):
            case "__tuple__" | "TensorShape":
                return content
            case "__numpy__" | "__tensor__" | "__bytes__":
                return content["value"] if isinstance(content, dict) else content
            case "Policy" | "PolicyV1":
                return content["name"]
            case "__ellipsis__":
                return ...
        return item

    return json.loads(text, object_hook=plain)


def nested_in(value: Any, kind: type) -> Iterator[Any]:
    """Each list, or each dict, at any depth. The outer ones come first."""
    if isinstance(value, kind):
        yield value
    if isinstance(value, list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from nested_in(each, kind)


def normalizations(item: Config) -> list[Config]:
    return [each for each in nested_in(item, dict) if each.get("class_name") == "Normalization"]


def own_object(item: Config | str) -> Any:
    """The user's class or function for a config or a name, if there is one."""
    names = [item] if isinstance(item, str) else [item.get("registered_name"), item["class_name"]]
    names += [name.rpartition(">")[2] for name in names if name]
    return next(filter(None, map(keras.saving.get_registered_object, filter(None, names))), None)


def make_layer(item: Config, nested: Callable[[Config], Any], has_masks: bool) -> keras.Layer:
    """`nested` makes the layers that are among this one's arguments."""
    name, config = item["class_name"], dict(item.get("config") or {})
    for pattern, remedy in _TFMOT.items():
        if re.match(pattern, name.rpartition(">")[2]):
            raise Refusal(f"tfmot's {name} is still there. {remedy}.")
    if name == "Lambda":
        return _lambda(config)
    if (cls := own_object(item)) is None:
        if (item.get("module") or "keras").partition(".")[0] not in ("keras", "tf_keras"):
            raise Refusal(unknown(name))  # Though a stock class may have the same name.
        name, more = _REPLACED.get(name, (name, {}))
        cls = (has_masks and layers.WITH_MASKS.get(name)) or _stock(keras.layers, name)
        config |= more
        if name == "TextVectorization" and config.get("output_mode") != "int":
            cls = layers.Keras2TextVectorization
    elif "config" not in item:
        raise Refusal(f"{name} had no get_config. Add one in tf-keras, and save the model again.")

    for base in cls.__mro__:
        # A user's subclass may take an argument that its base does not.
        for key in set(_DROPPED.get(base.__name__, ())) - set(_own_parameters(cls)):
            config.pop(key, None)
        for old, new in _RENAMED.get(base.__name__, {}).items():
            if old in config and old not in _own_parameters(cls):
                config[new] = config.pop(old)
    config = {key: _argument(key, value, nested) for key, value in config.items()}
    if issubclass(cls, keras.layers.BatchNormalization) and isinstance(config.get("axis"), list):
        config["axis"], *others = config["axis"]
        if others:
            raise ValueError("it normalizes one axis only")
    if config.get("interpolation") in ("gaussian", "mitchellcubic"):  # It would fail when called.
        raise ValueError(f"it has no {config['interpolation']} interpolation")
    if isinstance(config.get("vocabulary"), str):
        raise Refusal("the vocabulary is a file's name. In tf-keras, give it as a list instead.")
    if isinstance(config.get("ngrams"), list):
        config["ngrams"] = tuple(config["ngrams"])

    if _is_users(cls.from_config):
        return cls.from_config(keras.saving.serialize_keras_object(config))
    return cls(**config)


def layer_name(name: str) -> str:
    return name.replace("/", "_")  # Keras 3 keeps the slash for paths.


def _is_users(value: Any) -> bool:
    return value.__module__.partition(".")[0] not in ("keras", "weightbook")


def _own_parameters(cls: Any) -> list[str]:
    return list(inspect.signature(cls.__init__).parameters) if _is_users(cls.__init__) else []


def _stock(module: Any, name: str) -> type:
    cls = getattr(module, name, None)
    if not isinstance(cls, type) or _ONLY_IN_KERAS_3.fullmatch(name):
        raise Refusal(unknown(name))
    return cls


def _argument(key: str, value: Any, nested: Callable[[Config], Any]) -> Any:
    if key == "name":
        return value and layer_name(value)
    if key.endswith("activation") and isinstance(value, str):
        return _function(value)
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return [_argument(key, each, nested) for each in value]
    if not isinstance(value, dict) or "class_name" not in value:
        return value
    if value["class_name"] == "function":
        return _function(value["config"])
    if value["class_name"] == "__lambda__":
        raise Refusal(f"{key} is a Python lambda. In tf-keras, give a named function instead.")
    kind = key.rpartition("_")[2]
    if kind not in ("initializer", "regularizer", "constraint"):
        return nested(value)
    # The weights are about to be replaced, so an initializer that is missing does no harm.
    with contextlib.suppress(*[Refusal, TypeError] if kind == "initializer" else []):
        cls = own_object(value) or _stock(getattr(keras, f"{kind}s"), value["class_name"])
        return cls(**{k: v for k, v in value["config"].items() if k != "dtype"})
    return "zeros"


def _function(name: str) -> Any:
    if function := own_object(name):
        return function
    if name == "hard_sigmoid":
        return layers.keras_2_hard_sigmoid
    if (plain := name.removesuffix("_v2")) not in _ACTIVATIONS.split():
        raise Refusal(unknown(name))
    return plain


def _lambda(config: Config) -> keras.Layer:
    """The file has bytecode, which is never read. The user may give the function again."""
    if config.get("mask"):
        raise Refusal("a Lambda makes a mask. In tf-keras, use a layer class of your own instead.")
    name = re.sub(r"\W", "_", config["name"]) + "_" * keyword.iskeyword(config["name"])
    if (function := own_object(config["name"]) or own_object(name)) is None:
        raise Refusal(
            f"a Lambda holds Python code, which is never run from a file. Write it as a function "
            f"{name}, and pass --import with its file, or in Python give it in custom_objects."
        )
    options = {key: config.get(key) for key in ("arguments", "dtype")}
    return keras.layers.Lambda(function, name=layer_name(config["name"]), **options)
