"""The layer for TensorFlow's functions, which Keras 2 let a model call on its symbolic tensors.

It calls the same function, since those in `keras.ops` differ in their arguments and in how they mix
types. A file can choose only among the functions here, none of which has an effect.
"""

import contextlib
import inspect
import json
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from weightbook._loading.keras_2.refusals import Refusal

_WHOLE_MODULES = "bitwise", "linalg", "math", "nn", "signal"
_RANDOM = re.compile("dropout|sample|nce_loss|fractional")
_OTHERS = """
    batch_to_space boolean_mask broadcast_to cast clip_by_norm clip_by_value concat
    convert_to_tensor expand_dims eye fill floor_div gather gather_nd identity norm one_hot ones
    ones_like pad range rank realdiv repeat reshape reverse reverse_sequence roll scatter_nd
    sequence_mask shape size slice sort argsort space_to_batch space_to_batch_nd split squeeze stack
    stop_gradient strided_slice tensordot tile transpose unstack where zeros zeros_like
    image.central_crop image.convert_image_dtype image.crop_and_resize image.crop_to_bounding_box
    image.extract_patches image.flip_left_right image.flip_up_down image.grayscale_to_rgb
    image.pad_to_bounding_box image.per_image_standardization image.resize image.resize_bilinear
    image.resize_nearest_neighbor image.resize_with_crop_or_pad image.resize_with_pad
    image.rgb_to_grayscale
"""


def _sliced(x: Any, slice_spec: Any, var: Any = None) -> Any:
    return x[tuple(slice_spec) if isinstance(slice_spec, list) else slice_spec]


# The names of their arguments are in the files.
_OPERATORS: dict[str, Callable[..., Any]] = {
    "__operators__.add": lambda x, y: x + y,
    "__operators__.eq": lambda x, other: x == other,
    "__operators__.ne": lambda x, other: x != other,
    "__operators__.getitem": _sliced,
}


def function_named(name: str) -> Callable[..., Any]:
    if name in _OPERATORS:
        return _OPERATORS[name]
    plain = name.removeprefix("compat.v1.")
    module, _, last = plain.rpartition(".")
    is_in_module = module in _WHOLE_MODULES and last[:1].islower() and not _RANDOM.search(last)
    if is_in_module or plain in _OTHERS.split():
        with contextlib.suppress(AttributeError):
            if inspect.isfunction(found := operator.attrgetter(name)(tf)):
                return found
    raise Refusal(
        f"tf.{name} is not among the functions that a file may call. In tf-keras, call it in a "
        "layer class of your own and save the model again."
    )


@keras.saving.register_keras_serializable("weightbook")
class TensorFlowOp(keras.Layer):
    """Computes an expression of the tensors in a list.

    The expression is JSON. Beside constants and lists it has {"input": index}, {"slice": [start,
    stop, step]}, {"ellipsis": true}, {"output": index, "of": expression}, and {"function": name,
    "first": expression, "keywords": {name: expression}}.
    """

    def __init__(self, expression: str, **kwargs: Any) -> None:
        super().__init__(autocast=False, **kwargs)
        self.expression = expression
        json.loads(expression, object_hook=_check)

    def call(self, inputs: Sequence[Any]) -> Any:
        return _evaluate(json.loads(self.expression), inputs)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        return None  # As in Keras 2, a mask ends here without a warning.

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"expression": self.expression}


def _check(item: dict[str, Any]) -> None:
    if "function" in item:
        function_named(item["function"])


def _evaluate(item: Any, inputs: Sequence[Any]) -> Any:
    match item:
        case list():
            return [_evaluate(each, inputs) for each in item]
        case {"input": index}:
            return tf.convert_to_tensor(inputs[index])
        case {"slice": bounds}:
            return slice(*_evaluate(bounds, inputs))
        case {"ellipsis": _}:
            return ...
        case {"output": index, "of": call}:
            return tf.nest.flatten(_evaluate(call, inputs))[index]
        case {"function": name, "first": first, "keywords": keywords}:
            x = _evaluate(first, inputs)
            rest = {key: _evaluate(value, inputs) for key, value in keywords.items()}
            if rest.get("y") is not None:
                x, rest["y"] = _like(x, rest["y"]), _like(rest["y"], x)
            return function_named(name)(x, **rest)
    return item


def _like(value: Any, other: Any) -> Any:
    """A file does not say which type of float a constant had. It was that of the other operand."""
    if tf.is_tensor(other) and other.dtype.is_floating and not tf.is_tensor(value):
        return tf.convert_to_tensor(value, other.dtype)
    return value
