"""Turns plain data and arrays into bytes and back. Unlike pickle, reading them runs no code.

The bytes are a line of JSON, and then the values of the arrays. In the JSON, anything but None, a
bool, a number or a string is a list that starts with the name of its type.
"""

import argparse
import collections
import io
import json
import math
import pathlib
from typing import Any

import keras
import numpy as np
import tensorflow as tf

_CONTAINERS: dict[str, Any] = {
    cls.__name__: cls for cls in (list, tuple, set, frozenset, dict, collections.OrderedDict)
}


def encode(value: Any) -> bytes:
    """Raises ValueError for anything that would not come back as it is."""
    buffers: list[bytes] = []
    try:
        tree = json.dumps(_describe(value, buffers))
    except RecursionError:
        raise ValueError("The object contains itself, or is nested too deeply to send.") from None
    return b"".join([tree.encode(), b"\n", *buffers])


def decode(data: bytes) -> Any:
    stream = io.BytesIO(data)
    return _rebuild(json.loads(stream.readline()), stream)


def _describe(value: Any, buffers: list[bytes]) -> Any:
    cls = type(value)
    if value is None or cls in (bool, int, float, str):
        return value
    if cls in _CONTAINERS.values():
        items = value.items() if isinstance(value, dict) else value
        return [cls.__name__, [_describe(item, buffers) for item in items]]
    if cls is argparse.Namespace:
        return ["Namespace", _describe(vars(value), buffers)]
    if isinstance(value, pathlib.Path):
        return ["Path", str(value)]
    if cls is bytes:
        buffers.append(value)
        return ["bytes", len(value)]
    if isinstance(value, tf.Tensor | tf.Variable | keras.Variable):
        return ["Tensor", _describe(np.asarray(value.numpy()), buffers)]
    if isinstance(value, np.generic):
        return ["scalar", _describe(np.asarray(value), buffers)]
    if cls is np.ndarray and value.dtype == object:
        return ["objects", value.shape, [_describe(item, buffers) for item in value.flat]]
    if cls is np.ndarray and value.dtype.names is None:
        buffers.append(value.tobytes())
        # NumPy knows a type such as bfloat16 only by its name.
        is_added = value.dtype.isbuiltin == 2
        return ["ndarray", value.shape, value.dtype.name if is_added else value.dtype.str]
    raise ValueError(
        f"A {cls.__name__} cannot be sent, because that would take pickle, which can run any code. "
        "Send its values instead, as numbers, strings, bytes, arrays, lists, tuples and dicts."
    )


def _rebuild(tree: Any, stream: io.BytesIO) -> Any:
    match tree:
        case [name, items] if name in _CONTAINERS:
            return _CONTAINERS[name]([_rebuild(item, stream) for item in items])
        case ["Namespace", attributes]:
            return argparse.Namespace(**_rebuild(attributes, stream))
        case ["Path", text]:
            return pathlib.Path(text)
        case ["bytes", length]:
            return stream.read(length)
        case ["Tensor", array]:
            return tf.constant(_rebuild(array, stream))
        case ["scalar", array]:
            return _rebuild(array, stream)[()]
        case ["objects", shape, items]:
            objects = (_rebuild(item, stream) for item in items)
            return np.fromiter(objects, object, len(items)).reshape(shape)
        case ["ndarray", shape, dtype]:
            # frombuffer refuses a type whose values are pointers.
            data = bytearray(stream.read(math.prod(shape) * np.dtype(dtype).itemsize))
            return np.frombuffer(data, dtype).reshape(shape)
    return tree
