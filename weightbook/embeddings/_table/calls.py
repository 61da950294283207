"""How TensorFlow reaches the tables, which live in NumPy arrays: by calls back into Python.

Such a call cannot be saved. So a graph that is traced for an export reads the frozen copies
instead. A graph that was traced before may be exported too, and so holds both ways.
"""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from weightbook._compat import tf_functions
from weightbook.distribute._cluster.world import World
from weightbook.distribute._collectives import collective_ops
from weightbook.embeddings._table import frozen
from weightbook.embeddings._table.host import HOST
from weightbook.embeddings._table.table import Table


@dataclasses.dataclass
class Call:
    """Some work on tables.

    Attributes:
        function: Takes the tables and an array for each input, and returns arrays. It must hold no
            table or layer, since TensorFlow keeps it until the process ends.
        outputs: A spec for each of those arrays.
        when_frozen: The method of `FrozenRows` that does the same for one table, in stock ops.
            Without it, the call changes the tables, and cannot be exported.
    """

    function: Callable[..., Sequence[Any]]
    tables: list[Table]
    inputs: list[tf.Tensor]
    outputs: list[tf.TensorSpec]
    when_frozen: Callable[..., Any] | None = None

    def run(self, workers: World) -> list[tf.Tensor]:
        """Runs it now, or adds it to the graph. It may make collectives among the `workers`."""
        with tf.device(HOST):
            if tf.executing_eagerly():
                results = self.function(self.tables, *(x.numpy() for x in self.inputs))
                return list(map(tf.convert_to_tensor, results))
            if tf_functions.is_saving() and self.when_frozen:
                return frozen.read(
                    self.when_frozen, self.tables, *frozen.read_shelf(), *self.inputs
                )
            if not self.when_frozen:
                _changing.update(tf_functions.enclosing_graphs())
            with turn(workers, is_reading=bool(self.when_frozen)) as own:
                return self.add_to_graph(own)

    def add_to_graph(self, own: "Turn") -> list[tf.Tensor]:
        """The ops hold no resource, so TensorFlow gives them no order but that of the turn."""
        function, references = self.function, list(map(weakref.ref, self.tables))
        specs, may_run = [tf.TensorSpec([None], tf.int64), *self.outputs], own.may_run

        def in_python(frozen_ids: np.ndarray, *arrays: np.ndarray) -> list[Any]:
            tables: list[Any] = [reference() for reference in references]
            if len(frozen_ids) or None in tables:
                raise ValueError("This function's table has been exported or deleted.")
            if not may_run:
                raise ValueError(
                    f"{tables[0].name} is spread over the workers. Read it eagerly or inside "
                    "strategy.run, and not in a tf.function outside it."
                )
            return [frozen_ids, *function(tables, *arrays)]

        def live(ids: tf.Tensor, tuples: tf.Tensor, *inputs: tf.Tensor) -> list[tf.Tensor]:
            dtypes = [spec.dtype for spec in specs]
            return tf.numpy_function(in_python, [ids, *inputs], dtypes, stateful=False)

        arguments = [*own.shelf, *self.inputs]
        if self.when_frozen and tf.compat.v1.get_default_graph() not in _changing:
            read = functools.partial(frozen.read, self.when_frozen, self.tables)
            branches = lambda *x: [tf.zeros([0], tf.int64), *read(*x)], live
            results = _choose(tf.size(own.shelf[0]) > 0, branches, arguments, specs)
        else:
            results = live(*arguments)
        for result, spec in zip(results, specs, strict=True):
            result.set_shape(spec.shape)
        tf_functions.replace_input(own.done.op, results[0])
        return results[1:]


# The graphs that change a table. They cannot be exported, and so need no frozen copies.
_changing: weakref.WeakSet[tf.Graph] = weakref.WeakSet()


@dataclasses.dataclass
class Turn:
    """A place in a graph's order of calls.

    Attributes:
        shelf: What `frozen.read_shelf` gives once the earlier calls have ended.
        done: A placeholder for an empty vector, for which the later calls wait. Its length is left
            open, so that no optimizer of graphs can put a constant in its place.
        may_run: False if the call needs the other workers, and cannot reach them here.
    """

    shelf: list[tf.Tensor]
    done: tf.Tensor
    may_run: bool


@contextlib.contextmanager
def turn(workers: World, is_reading: bool) -> Iterator[Turn]:
    """A graph keeps the order of the ops on one resource, and each turn uses the shelf."""
    if tf_functions.is_compiled():
        raise ValueError(
            "XLA cannot compile a dynamic table. Pass jit_compile=False or, to serve the model, "
            "compile what cluster_table returns."
        )
    # Outside a replica, a trace may be for an export, whose graph must hold no collective.
    may_run = workers.workers == 1 or workers.in_replica or not is_reading
    with collective_ops.turn(workers if may_run else World()) as last_ops:
        done = tf.compat.v1.placeholder_with_default(tf.zeros([0], tf.int64), [None])
        yield Turn(frozen.read_shelf(), done, may_run)
        last_ops.append(
            tf.raw_ops.LookupTableRemoveV2(table_handle=frozen.shelf().handle, keys=done)
        )


def _choose(
    condition: tf.Tensor,
    branches: Sequence[Callable[..., Any]],
    arguments: list[tf.Tensor],
    specs: list[tf.TensorSpec],
) -> list[tf.Tensor]:
    """`tf.cond`, but not inlined, so that a server need not have the other branch's kernels."""
    names, signature = [], [tf.TensorSpec(x.shape, x.dtype) for x in arguments]
    for branch in branches:
        traced = tf.function(branch, autograph=False).get_concrete_function(*signature)
        traced.add_to_graph()
        names.append(tf.compat.v1.NameAttrList(name=traced.name))
    return tf.raw_ops.StatelessIf(
        cond=condition,
        input=arguments,
        Tout=[spec.dtype for spec in specs],
        then_branch=names[0],
        else_branch=names[1],
        output_shapes=[spec.shape for spec in specs],
    )
