"""Keras 2's SavedModel. Its graphs are never run: the config is in its metadata."""

import os
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from google.protobuf import empty_pb2, unknown_fields

from weightbook._base import files
from weightbook._compat import tf_saved_models
from weightbook._loading.keras_2 import configs, weights
from weightbook._loading.keras_2.building import Builder
from weightbook._loading.keras_2.refusals import Refusal

# The numbers of two fields in each record of keras_metadata.pb.
_NODE_ID, _METADATA = 2, 5


def load(path: str) -> keras.Model:
    saved = SavedModel(path)
    shapes = {each.get("name"): each.get("build_input_shape") for each in saved.metadata.values()}
    for item in configs.normalizations(saved.metadata[0]):
        item["build_config"] = {"input_shape": shapes.get(item["config"]["name"])}
    return weights.filled(Builder(saved.metadata[0]), _Object(saved, 0))


class SavedModel:
    """Its objects are numbered, and the model is the first."""

    def __init__(self, path: str) -> None:
        self.graph = tf_saved_models.meta_graph(_read(os.path.join(path, "saved_model.pb")))
        self.nodes = self.graph.object_graph_def.nodes
        # Up to TensorFlow 2.4 the metadata was in the objects themselves.
        texts = {number: node.user_object.metadata for number, node in enumerate(self.nodes)}
        if files.exists(file := os.path.join(path, "keras_metadata.pb")):
            records = (dict(_fields(record)) for _, record in _fields(_read(file)))
            texts = {record.get(_NODE_ID, 0): record[_METADATA] for record in records}
        self.metadata = {number: configs.decode(text) for number, text in texts.items() if text}
        if 0 not in self.metadata:
            raise Refusal(
                "it is a SavedModel without Keras's layers, as model.export writes. Give the file "
                'that model.save("model.keras") writes instead.'
            )
        self.checkpoint = tf.train.load_checkpoint(os.path.join(path, "variables", "variables"))
        self.keys = tf_saved_models.variable_keys(self.checkpoint)


class _Object(weights.Place):
    def __init__(self, model: SavedModel, number: int) -> None:
        self._model = model
        self.children = {each.local_name: each.node_id for each in model.nodes[number].children}

    def attribute(self, name: str) -> "_Object | None":
        return _Object(self._model, self.children[name]) if name in self.children else None

    def layers(self) -> "_Object":
        for key, number in list(self.children.items()):
            if key.startswith("layer-") and number in self._model.metadata:
                self.children[self._model.metadata[number]["name"]] = number
        return self

    def take(self, key: str, class_name: str) -> "_Object | None":
        return self.attribute(key)

    def arrays(self, names: Sequence[Sequence[str]]) -> list[Any]:
        stored = {name: n for name, n in self.children.items() if n in self._model.keys}
        numbers = [next((stored[n] for n in each if n in stored), None) for each in names]
        if set(numbers) != set(stored.values()):
            raise ValueError(f"the file names its weights {', '.join(stored)}")
        return [self._array(number) for number in numbers]

    def vocabulary(self, is_inverted: bool) -> tuple[list[Any], Any]:
        # The function that fills the table has its keys and values as constants.
        model, lookup = self._model, self.attribute("_lookup_layer") or self
        table = _Object(model, lookup.children["lookup_table"])
        (name,) = model.nodes[table.children["_initialize"]].function.concrete_functions
        _, *inputs = model.graph.object_graph_def.concrete_functions[name].bound_inputs
        constants = {node.name: node for node in model.graph.graph_def.node}
        constant = constants[model.nodes[inputs[is_inverted]].constant.operation]
        tokens = tf.make_ndarray(constant.attr["value"].tensor).tolist()
        tokens = [each.decode() if isinstance(each, bytes) else each for each in tokens]
        number = lookup.children.get("idf_weights")
        return tokens, None if number is None else self._array(number)

    def _array(self, number: Any) -> np.ndarray:
        return np.asarray(self._model.checkpoint.get_tensor(self._model.keys[number]))


def _read(path: str) -> bytes:
    with tf.io.gfile.GFile(path, "rb") as file:
        return file.read()


def _fields(message: bytes) -> list[tuple[int, Any]]:
    """The numbers and values of a message's fields, whose schema is in tf-keras."""
    fields = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(message))
    return [(field.field_number, field.data) for field in fields]
