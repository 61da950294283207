"""Makes the calls that the config of a Keras 2 functional model lists."""

import collections
import dataclasses
import json
from typing import Any

import keras

from weightbook._loading.keras_2 import configs, layers, ops
from weightbook._loading.keras_2.configs import Config
from weightbook._loading.keras_2.refusals import blaming


@dataclasses.dataclass(eq=False)
class _Call:
    """A call of a TensorFlow function, or one `output` of it, that is not yet a layer.

    Arithmetic on shapes stays so, and goes into each layer that uses it. Only there can TensorFlow
    tell which sizes are known, as `Dense` needs after `tf.reshape(x, [n, 2 * tf.shape(x)[1]])`.
    """

    name: str
    function: str
    first: Any
    keywords: Config
    output: int | None = None


class _Missing(Exception):
    """A call needs the result of one that has not been made yet."""


class Graph:
    """The calls of one functional model. A tensor is named as [layer, call, output]."""

    def __init__(self, config: Config) -> None:
        self._results: dict[str, list[Any]] = collections.defaultdict(list)
        self._names = {item["name"] for item in config["layers"]}
        self._uses: collections.Counter[str] = collections.Counter()
        # Keras 2 counts the calls of most nested models from 1, but not of all.
        self._first_call: dict[str, int] = {}
        nodes = [item["inbound_nodes"] for item in config["layers"]]
        ends = [config["input_layers"], config["output_layers"]]
        for found in configs.nested_in([nodes, ends], list):
            if self._is_tensor(found):
                self._first_call[found[0]] = min(found[1], self._first_call.get(found[0], found[1]))

    def add_input(self, name: str, tensor: keras.KerasTensor) -> None:
        self._results[name].append(tensor)

    def ends(self, names: Any) -> Any:
        """The model's inputs or its outputs."""
        return _unlisted(self._tensors(self._resolved(names)))

    def connect(self, item: Config, layer: keras.Layer | None, index: int, node: Any) -> bool:
        """Makes one call, if all that it needs is there. An op has no `layer`."""
        lists = configs.nested_in(node, list)
        leaves = (each for each in lists if self._is_tensor(each) or _is_constant(each))
        try:
            first, keywords = self._resolved([node, (next(leaves)[3:] or [{}])[0]])
        except (_Missing, StopIteration):
            return False
        if len(self._results[item["name"]]) != index:
            return False
        with blaming(item["name"], item["class_name"]):
            if layer is None:
                keywords.pop("name", None)
                result = _Call(item["name"], item["config"]["function"], first, keywords)
                ops.function_named(result.function)
                has_tensors = any(map(_is_symbolic, keras.tree.flatten([first, keywords])))
                if has_tensors and result.function.rpartition(".")[2] not in ("shape", "size"):
                    result = self._tensors(result)
            else:
                result = _call(layer, *self._tensors([_unlisted(first), keywords]))
        self._results[item["name"]].append(result)
        return True

    def _resolved(self, value: Any) -> Any:
        """With the result of a call in the place of each name of one."""
        if _is_constant(value):
            return value[2]
        if self._is_tensor(value):
            name, call, output = value[:3]
            if (call := call - self._first_call[name]) >= len(self._results[name]):
                raise _Missing
            result = self._results[name][call]
            if isinstance(result, _Call):
                return dataclasses.replace(result, output=output)
            return keras.tree.flatten(result)[output]
        if isinstance(value, dict):
            return {key: self._resolved(each) for key, each in value.items()}
        return list(map(self._resolved, value)) if isinstance(value, list) else value

    def _tensors(self, value: Any) -> Any:
        """With a layer's output in the place of each `_Call`."""

        def tensor(call: Any) -> Any:
            if not isinstance(call, _Call):
                return call
            inputs: list[keras.KerasTensor] = []
            expression = json.dumps(_expression(call, inputs), separators=(",", ":"))
            self._uses[call.name] += 1
            name = f"{call.name}.{self._uses[call.name]}".removesuffix(".1")
            return ops.TensorFlowOp(expression, name=configs.layer_name(name))(inputs)

        return keras.tree.map_structure(tensor, value)

    def _is_tensor(self, value: Any) -> bool:
        match value:
            case [str(name), int(), int()] | [str(name), int(), int(), dict()]:
                return name in self._names
        return False


def _call(layer: keras.Layer, first: Any, keywords: Config) -> Any:
    keywords = {key: value for key, value in keywords.items() if value is not None}
    is_recurrent = isinstance(
        layer.layer if isinstance(layer, layers.Shared) else layer,
        keras.layers.RNN | keras.layers.Bidirectional | layers.TimeMajor,
    )
    if is_recurrent and isinstance(first, list):  # Keras 2 lists the states among the inputs.
        first, *keywords["initial_state"] = first
    return layer(first, **keywords)


def _expression(value: Any, inputs: list[keras.KerasTensor]) -> Any:
    """What `TensorFlowOp` takes. The tensors that it refers to are added to `inputs`."""
    if isinstance(value, _Call):
        call = {
            "function": value.function,
            "first": _expression(value.first, inputs),
            "keywords": {key: _expression(each, inputs) for key, each in value.keywords.items()},
        }
        return call if value.output is None else {"output": value.output, "of": call}
    if _is_symbolic(value):
        inputs.append(value)
        return {"input": len(inputs) - 1}
    if isinstance(value, dict):
        return {"slice": [_expression(value[key], inputs) for key in ("start", "stop", "step")]}
    if isinstance(value, list):
        return [_expression(each, inputs) for each in value]
    return {"ellipsis": True} if value is ... else value


def _is_symbolic(value: Any) -> bool:
    return isinstance(value, keras.KerasTensor)


def _is_constant(value: Any) -> bool:
    return isinstance(value, list) and value[:2] == ["_CONSTANT_VALUE", -1]


def _unlisted(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value
