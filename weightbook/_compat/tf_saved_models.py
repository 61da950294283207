"""Reads the records of a SavedModel and its checkpoint, without loading any of its graphs."""

from typing import Any

from tensorflow.core.protobuf import saved_model_pb2, trackable_object_graph_pb2


def meta_graph(content: bytes) -> Any:
    """The `MetaGraphDef` in the bytes of a saved_model.pb."""
    return saved_model_pb2.SavedModel.FromString(content).meta_graphs[0]


def variable_keys(checkpoint: Any) -> dict[int, str]:
    """The key of each variable in a checkpoint's reader, by its number among the objects."""
    content = checkpoint.get_tensor("_CHECKPOINTABLE_OBJECT_GRAPH")
    nodes = trackable_object_graph_pb2.TrackableObjectGraph.FromString(content).nodes
    return {
        number: attribute.checkpoint_key
        for number, node in enumerate(nodes)
        for attribute in node.attributes
        if attribute.name == "VARIABLE_VALUE"
    }
