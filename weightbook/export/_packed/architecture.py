"""Turns a model's architecture into JSON and back, without letting a file run code.

A Keras config names the classes and functions to call. So before a model is built, each name is
checked against a list of what is harmless.
"""

import collections
import contextlib
import inspect
import json
import math
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from weightbook import _model, _packed_file, _wrappers
from weightbook._codebooks import blockwise
from weightbook._compat import keras_layers

# The modules of Keras that a config may name. Its utilities are left out, since some of them
# touch files or the network.
_KERAS_MODULES = (
    *("activations", "constraints", "dtype_policies", "initializers", "layers"),
    *("legacy.layers", "losses", "metrics", "models.functional", "ops", "quantizers", "random"),
    "regularizers",
)
# The class names under which Keras stores mere data.
_PLAIN_VALUES = (
    *("__bytes__", "__ellipsis__", "__keras_tensor__", "__numpy__", "__slice__", "__tensor__"),
    "__tuple__",
)
# Building one of these loads a program from the config, or from a file that it names.
_LOAD_PROGRAMS = frozenset({"__lambda__", "TFSMLayer", "TorchModuleWrapper"})
# How many values a model may have beyond the file's weights. That leaves room for state such as a
# stateful RNN's, while a forged config can make us allocate only 64 MB of float32.
_SPARE_VALUES = 2**24
# A model from `prune_channels` may first build its original, with so many times its own values.
_ORIGINAL_FACTOR = 16
# The argument of keras-hub's Llama3Tokenizer, which must be a set.
_SPECIAL_TOKENS = "misc_special_tokens"


class Unsafe(Exception):
    """Something in a config that loading must not act on."""


def to_json(model: keras.Layer) -> str | None:
    """The architecture without any wrappers, or None with a warning if it could not be loaded."""
    try:
        model = _model.unwrapped(model)
        if _wrappers.wrappers(model):
            model = _wrappers.copy_layers([model])[0]
        with keras_layers.object_sharing_scope(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Keras's own about lambdas, which are refused below.
            config = json.loads(json.dumps(keras.saving.serialize_keras_object(model)))
        for node in _objects(config):
            _check_safe(node, saving=True)
            node.pop("compile_config", None)
        _add_forgotten_arguments(config, model)
        _number_shared_objects(config, model)
        return json.dumps(config, separators=(",", ":"))
    except Exception as error:  # get_config is the user's code, which may raise anything.
        cause = next((line.strip() for line in str(error).splitlines() if line.strip()), "")
        warnings.warn(
            f"The architecture of {model.name} cannot be stored ({cause}), so the file has only "
            "its weights. To load it, build the model and pass it to load_packed.",
            stacklevel=3,
        )
        return None


def build(
    config: Any,
    stored: Sequence[_packed_file.StoredWeight],
    custom_objects: Mapping[str, Any] | None,
    path: str,
) -> keras.Layer:
    """Builds the model. Its large weights hold garbage until they are filled."""
    try:
        with keras.saving.custom_object_scope(dict(custom_objects or {})):
            for node in _objects(config):
                _check_safe(node, saving=False)
                if (
                    str(node.get("module")).startswith("keras_hub")
                    and _SPECIAL_TOKENS in node["config"]
                ):
                    node["config"][_SPECIAL_TOKENS] = set(node["config"][_SPECIAL_TOKENS])
            spare, narrowed = _SPARE_VALUES, keras.saving.get_registered_name(_wrappers.Narrowed)
            if any(node.get("registered_name") == narrowed for node in _objects(config)):
                spare += _ORIGINAL_FACTOR * sum(math.prod(item.shape) for item in stored)
            with (
                keras_layers.object_sharing_scope(),
                _unfilled_variables(stored, spare) as unfilled,
            ):
                model = keras.saving.deserialize_keras_object(config, safe_mode=True)
        if not isinstance(model, keras.Layer):
            raise Unsafe("it is not a model")
    except Exception as error:  # from_config is the user's code, which may raise anything.
        while error.__context__ is not None and not isinstance(error, Unsafe):
            error = error.__context__  # type: ignore[assignment]
        raise ValueError(
            f"The architecture in {path} cannot be built: {str(error)[:400].rstrip('.')}. You can "
            "also build the model yourself, and pass it to load_packed."
        ) from error
    # A variable that turns out not to be a weight will not be filled, so it needs its initializer.
    weights = {id(weight.variable.value) for weight in _model.weights(model)}
    for variable, initial_value in unfilled:
        if id(variable) not in weights:
            variable.assign(initial_value())
    return model


def _objects(config: Any) -> Iterator[dict[str, Any]]:
    """Each dict that Keras would turn into an object."""
    stack = [config]
    while stack:
        node = stack.pop()
        if isinstance(node, dict):
            if "class_name" in node and "config" in node:
                yield node
            stack.extend(reversed(node.values()))
        elif isinstance(node, list):
            stack.extend(reversed(node))


def _add_forgotten_arguments(config: Any, model: keras.Layer) -> None:
    """Adds what keras-hub's `get_config` omits, such as Llama's tied table and special tokens."""
    layers = {(type(layer).__name__, layer.name): layer for layer in _model.layers(model)}
    for node in _objects(config):
        if str(node.get("module")).startswith("keras_hub") and isinstance(node["config"], dict):
            layer: Any = layers.get((node["class_name"], node["config"].get("name", "")))
            parameters = inspect.signature(layer.__init__).parameters if layer else {}
            if _SPECIAL_TOKENS in parameters:
                node["config"] |= {"bos_token": layer.start_token, "eos_token": layer.end_token}
                node["config"][_SPECIAL_TOKENS] = sorted(layer.special_tokens)
            for name, each in parameters.items():
                value = getattr(layer, name, None)
                if isinstance(value, bool) and value is not each.default:
                    node["config"].setdefault(name, value)


def _number_shared_objects(config: Any, model: keras.Layer) -> None:
    """Replaces Keras's ids, which are addresses and so differ from run to run."""
    names = collections.Counter((type(x).__name__, x.name) for x in _model.layers(model))
    numbers: dict[Any, int] = {}
    for node in _objects(config):
        name = node["config"].get("name") if isinstance(node["config"], dict) else None
        # A Sequential model loses the id of a layer that another uses later, so go by its name.
        unique = isinstance(name, str) and names[node["class_name"], name] == 1
        identity = (node["class_name"], name) if unique else node.get("shared_object_id")
        if identity is not None:
            node["shared_object_id"] = numbers.setdefault(identity, len(numbers) + 1)


def _check_safe(node: dict[str, Any], saving: bool) -> None:
    """Refuses an object that is not known to be harmless.

    Keras's safe mode does much of this, but a global setting can turn that off.
    """
    name, config, module = node["class_name"], node["config"], node.get("module") or ""
    if name in _LOAD_PROGRAMS:
        what = "a Python lambda" if name == "__lambda__" else f"a {name}"
        raise Unsafe(f"it holds {what}, which would run code from a file")
    if isinstance(config, dict) and isinstance(config.get("vocabulary"), str):
        raise Unsafe("it names a vocabulary file")
    if name in _PLAIN_VALUES or saving:
        return
    if "module" not in node or "compile_config" in node:
        raise Unsafe(f"its {name} is not in the form that save_packed writes")

    wanted = config if name == "function" else node.get("registered_name") or name
    if keras.saving.get_registered_object(wanted) is not None:
        return
    package, *parts = (part for part in module.split(".") if part != "src")
    if package == "keras" and parts:
        known = any(".".join(parts[:length]) in _KERAS_MODULES for length in (1, 2))
        if parts[0] == "applications":
            # Its public functions download files. Under its private names Keras finds only layers.
            known = "src" in module.split(".") or config == "preprocess_input"
    elif package == "keras":
        known = isinstance(getattr(keras, name, None), type)
    elif package == "builtins":  # Keras looks these up among its activations and the like.
        known = name == "function" and hasattr(keras.activations, wanted)
    else:
        known = package == "keras_hub" and module in sys.modules
    if not known:
        raise Unsafe(
            f"{wanted} is unknown. Register it with Keras, or give it in custom_objects (--import "
            "on the command line)"
        )


@contextlib.contextmanager
def _unfilled_variables(
    stored: Sequence[_packed_file.StoredWeight], spare: int
) -> Iterator[list[Any]]:
    """Skips the initializers of large weights, and allows `spare` values that the file lacks.

    It gives a list of each skipped variable, with the function for its initial value.
    """
    expected = collections.Counter(item.shape for item in stored)
    unfilled = []

    def create(next_creator: Any, **kwargs: Any) -> Any:
        nonlocal spare
        initial_value = kwargs["initial_value"]
        if not callable(initial_value):
            return next_creator(**kwargs)
        if (shape := kwargs.get("shape")) is None:  # As with Keras 3.12.
            with tf.Graph().as_default():
                shape = tf.convert_to_tensor(initial_value()).shape
        shape = tuple(shape)
        expected[shape] -= 1
        if expected[shape] < 0:
            if (spare := spare - math.prod(shape)) < 0:
                raise Unsafe(f"it claims a weight of shape {shape}, which the file does not hold")
        elif math.prod(shape) > blockwise.BLOCK_SIZE and kwargs.get("dtype"):
            # The system provides memory only once it is written to, so this costs none yet.
            empty = tf.raw_ops.Empty(shape=shape, dtype=tf.as_dtype(kwargs["dtype"]))
            unfilled.append((next_creator(**kwargs | {"initial_value": empty}), initial_value))
            return unfilled[-1][0]
        return next_creator(**kwargs)

    with tf.variable_creator_scope(create):
        yield unfilled
