"""Compares how the workers' `tf.data` data sets are made, where their batches cannot tell."""

import zlib
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from weightbook._compat import tf_distribute
from weightbook.distribute._cluster.world import World
from weightbook.distribute._collectives.rows import of_each_worker

_IGNORE_EXTERNAL_STATE = 1


def differ_only_by_chance(world: World, sources: Iterable[Any]) -> bool:
    """Whether all workers make their data sets alike, and one of these draws random numbers."""
    graphs = [_nodes(source) for source in sources if isinstance(source, tf.data.Dataset)]
    nodes = [node for graph in graphs for node in graph]
    # What a generator yields is not in the graph.
    is_known = all(graphs) and not any(node.op == "GeneratorDataset" for node in nodes)
    draws = any("Random" in node.op or "PyFunc" in node.op for node in nodes)
    rows = of_each_worker(world, [_hash(nodes), is_known and draws])
    return bool((rows == rows[0]).all() and rows[0, 1])


def check_not_sharded_twice(world: World, dataset: tf.distribute.DistributedDataset) -> None:
    """`experimental_distribute_dataset` gives each worker only a part of what it has passed."""
    source, off = tf_distribute.source_of(dataset), tf.data.experimental.AutoShardPolicy.OFF
    if source is None or source.options().experimental_distribute.auto_shard_policy == off:
        return
    if len(set(of_each_worker(world, _hash(_nodes(source))))) > 1:
        raise ValueError(
            "The workers passed different data to experimental_distribute_dataset, which shards "
            "it again, so examples would be left out. Pass the same data set, with the same seeds, "
            "or use strategy.distribute_datasets_from_function."
        )


def _nodes(dataset: tf.data.Dataset) -> list[Any]:
    """The ops that make the data set, or none if TensorFlow cannot list them."""
    try:
        serialized = tf.raw_ops.DatasetToGraphV2(
            input_dataset=tf.data.experimental.to_variant(dataset),
            external_state_policy=_IGNORE_EXTERNAL_STATE,
        )
    except tf.errors.OpError:
        return []
    graph = tf.compat.v1.GraphDef.FromString(serialized.numpy())
    # A variable's value is no part of the recipe. It may be the state of a random layer.
    values = {name for node in graph.node if node.op == "AssignVariableOp" for name in node.input}
    inner = [node for function in graph.library.function for node in function.node_def]
    return [node for node in graph.node if node.name not in values] + inner


def _hash(nodes: list[Any]) -> int:
    """Of the constants, such as the names of files and the number of a shard, in any order."""
    constants = (node.attr["value"].tensor for node in nodes if node.op == "Const")
    # A handle, such as that of a shuffle's state, names the worker.
    return sum(zlib.crc32(x.SerializeToString()) for x in constants if x.dtype != tf.resource)
