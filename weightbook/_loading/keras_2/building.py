"""Builds a model from Keras 2's config of it: makes each layer once, and nests the models."""

from typing import Any

import keras

from weightbook import _assets
from weightbook._loading.keras_2 import configs, layers
from weightbook._loading.keras_2.configs import Config
from weightbook._loading.keras_2.graph import Graph
from weightbook._loading.keras_2.refusals import REBUILD, Refusal, blaming, unknown

_OPS = "TFOpLambda", "SlicingOpLambda"
# These hang beside the outputs, and are for `fit`, as is all that `compile` was given.
_FOR_TRAINING = "AddLoss", "AddMetric"
# Those that the user never wrote, and so cannot give us: the ops of TensorFlow 2.3 and before, and
# the methods of ragged and sparse tensors.
_GENERATED = "TensorFlowOpLayer", "InstanceMethod", "InstanceProperty", "ClassMethod"


class Builder:
    """Builds every layer trainable, so that its weights are listed as they were created.

    Attributes:
        model: The result.
        members: For the id of each model, its layers with their configs, in Keras 2's order.
        trainable: For the id of a layer, what its config says.
    """

    def __init__(self, item: Config, shares_twins: bool = False) -> None:
        """With `shares_twins`, layers of one class and name are one, whatever their ids say."""
        if item["class_name"] != "Sequential" and not _is_functional(item):
            raise Refusal(
                f"{item['class_name']} is a subclassed model, whose code is not in the file. "
                f"{REBUILD}"
            )
        self.members: dict[int, list[tuple[Config, keras.Layer]]] = {}
        self.trainable: dict[int, bool] = {}
        self._made: list[keras.Layer] = []
        self._shared: dict[Any, keras.Layer] = {}
        self._owners: dict[int, Config] = {}
        self._shares_twins = shares_twins
        self._has_masks = any(map(_makes_mask, configs.nested_in(item, dict)))
        self.model = self._layer(item)
        if not self.model.built:
            raise Refusal("it was never built. In tf-keras, call it once and save it again.")

    def finished(self) -> keras.Model:
        """Call it once the weights are assigned. It freezes the layers that were frozen."""
        for layer in reversed(self._made):  # A model comes first, as it also sets its layers.
            if layer.trainable != self.trainable[id(layer)]:
                layer.trainable = self.trainable[id(layer)]
        _assets.refresh(self.model)
        return self.model

    def _layer(self, item: Config) -> keras.Layer:
        config, key = _as_dict(item.get("config")), item.get("shared_object_id")
        if self._shares_twins and "name" in config:
            key = item["class_name"], config["name"]
        if key in self._shared:
            return self._shared[key]
        with blaming(config.get("name") or item.get("name", ""), item["class_name"]):
            if item["class_name"] in _GENERATED:
                raise Refusal(f"Keras 3 has nothing like {item['class_name']}. {REBUILD}")
            if item["class_name"] == "Sequential":
                layer = self._sequential(item, config)
            elif _is_functional(item):
                layer = self._functional(item, config)
            else:
                layer = configs.make_layer(item, self._layer, self._has_masks)
        self._made.append(layer)
        self.trainable[id(layer)] = config.get("trainable", True)
        if key is not None:
            self._shared[key] = layer
        return layer

    def _member(self, item: Config, owner: Config) -> tuple[keras.Layer, keras.Layer]:
        """A model's layer, and what is to be called in its place."""
        layer, config = self._layer(item), _as_dict(item.get("config"))
        inner = config["layer"]["config"] if item["class_name"] == "Bidirectional" else config
        options = {"name": layer.name, "dtype": layer.dtype_policy}
        if inner.get("time_major"):
            return layer, layers.TimeMajor(layer, **options)
        if self._owners.setdefault(id(layer), owner) is not owner:
            return layer, layers.Shared(layer, **options)
        return layer, layer

    def _sequential(self, item: Config, config: Config) -> keras.Model:
        items = config["layers"]
        first = _as_dict(items[0].get("config"))
        shape = (
            first.get("batch_input_shape")
            or config.get("build_input_shape")
            or item.get("build_input_shape")
            or (item.get("build_config") or {}).get("input_shape")
        )
        is_input = items[0]["class_name"] == "InputLayer"
        stack, members = [], []
        if shape and (layer_item := items[is_input])["class_name"] == "Normalization":
            # Adapting it leaves the model's input without the sizes that the weights have.
            shape = list(shape)
            known = (layer_item.get("build_config") or {}).get("input_shape") or shape
            for axis in layer_item["config"]["axis"] or ():
                shape[axis] = known[axis]
        if shape:
            described = first if is_input else {"dtype": first.get("dtype")}
            stack.append(x := _input(described | {"batch_input_shape": shape}))
        for each in items[is_input:]:
            layer, called = self._member(each, config)
            members.append((each, layer))
            stack.append(called)
            if shape:  # Sequential would not say which layer fails.
                with blaming(layer.name, each["class_name"]):
                    x = called(x)
        model = keras.Sequential(stack, name=configs.layer_name(config.get("name") or "sequential"))
        self.members[id(model)] = members
        return model

    def _functional(self, described: Config, config: Config) -> keras.Model:
        name = described["class_name"]
        # A subclass that was given inputs and outputs may still have a `call` of its own.
        cls = keras.Model if name in ("Functional", "Model") else configs.own_object(described)
        if cls is None:
            raise Refusal(unknown(name))
        graph, members, waiting = Graph(config), [], []
        for item in config["layers"]:
            called = None
            if item["class_name"] == "InputLayer":
                graph.add_input(item["name"], _input(item["config"]))
            elif item["class_name"] in _FOR_TRAINING:
                continue
            elif item["class_name"] not in _OPS:
                layer, called = self._member(item, config)
                members.append((item, layer))
            waiting += [(item, called, i, node) for i, node in enumerate(item["inbound_nodes"])]
        # The layers are in order, but a later call of a shared one may need what follows it.
        while waiting:
            left = [call for call in waiting if not graph.connect(*call)]
            if len(left) == len(waiting):
                raise Refusal(
                    f"the input of {left[0][0]['name']} is lost, as happens to a layer that a "
                    "nested model shares. In tf-keras, save the model as a .keras file."
                )
            waiting = left
        inputs, outputs = graph.ends(config["input_layers"]), graph.ends(config["output_layers"])
        model = cls(inputs=inputs, outputs=outputs, name=configs.layer_name(config["name"]))
        self.members[id(model)] = members
        return model


def _input(config: Config) -> keras.KerasTensor:
    flags = {key: True for key in ("sparse", "ragged", "optional") if config.get(key)}
    dtype, name = config.get("dtype") or "float32", config.get("name")
    return keras.Input(
        batch_shape=config["batch_input_shape"],
        dtype="float32" if dtype.startswith("mixed") else dtype,
        name=name and configs.layer_name(name),
        **flags,
    )


def _is_functional(item: Config) -> bool:
    return "input_layers" in _as_dict(item.get("config"))


def _makes_mask(item: Config) -> bool:
    own = configs.own_object(item) if isinstance(item.get("class_name"), str) else None
    return (
        item.get("class_name") == "Masking"
        or any(item.get(key) for key in ("mask_zero", "mask", "attention_mask"))
        or getattr(own, "compute_mask", keras.Layer.compute_mask) is not keras.Layer.compute_mask
    )


def _as_dict(config: Any) -> Config:
    """Before Keras 2.2.3, a Sequential's config was only the list of its layers."""
    return {"layers": config} if isinstance(config, list) else config or {}
