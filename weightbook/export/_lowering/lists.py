"""The lists in which a loop, such as a recurrent layer's, collects and reads its steps."""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from weightbook.export._lowering.evaluator import Deferred, Evaluator, Rule, constant


@dataclasses.dataclass(frozen=True, eq=False)
class _Items(Deferred):
    """A list whose items are values of their own, as in an unrolled loop.

    Attributes:
        op, inputs: What made the list.
        written: The items that have been set since, by their positions.
    """

    op: tf.Operation
    inputs: list[Any]
    written: dict[int, Any] = dataclasses.field(default_factory=dict)

    is_shareable = True

    def tensor(self, evaluator: Evaluator) -> tf.Tensor:
        (items,) = evaluator.emit(self.op, self.inputs)
        for position, item in self.written.items():
            item = evaluator.tensor(item)
            items = tf.raw_ops.TensorListSetItem(input_handle=items, index=position, item=item)
        return items

    @property
    def is_reserved(self) -> bool:
        return self.op.type == "TensorListReserve"


def with_known_shapes(evaluator: Evaluator, body: tf.Graph, values: list[Any]) -> list[Any]:
    """A loop's first values, in which each new list knows the shape of its items.

    With an open batch size, it does not. One more step before the loop shows it, and that need not
    run if the item is one of the loop's variables, as a recurrent layer's state is.
    """
    unknown = [i for i, value in enumerate(values) if _lacks_shape(value)]
    after_one_step, values = evaluator.run(body, values) if unknown else [], list(values)
    for i in unknown:
        if isinstance(found := after_one_step[i], _Items) and found.written:
            item = next(iter(found.written.values()))
            firsts = (x for x, y in zip(values, after_one_step, strict=True) if y is item)
            item = evaluator.tensor(next(firsts, item))
            count = tf.reshape(evaluator.tensor(found.inputs[1]), [1])
            blank = tf.zeros(tf.concat([count, tf.shape(item)], 0), item.dtype)
            blank.set_shape([None, *item.shape])
            sizes = [-1 if n is None else n for n in item.shape]
            values[i] = tf.raw_ops.TensorListFromTensor(tensor=blank, element_shape=sizes)
    return values


def _lacks_shape(value: Any) -> bool:
    is_new = isinstance(value, _Items) and value.is_reserved and not value.written
    return is_new and (shape := constant(value.inputs[0])) is not None and bool((shape < 0).any())


def _make(evaluator: Evaluator, op: tf.Operation, inputs: list[Any]) -> list[Any] | None:
    if op.type == "TensorListFromTensor" and not evaluator.preferences.unrolls_loops:
        return None
    return [_Items(op, list(map(evaluator.shared, inputs)))]


def _get(evaluator: Evaluator, op: tf.Operation, inputs: list[Any]) -> list[Any] | None:
    items, position = inputs[0], constant(inputs[1])
    if not isinstance(items, _Items) or position is None:
        return None
    if int(position) in items.written:
        return [items.written[int(position)]]
    if items.is_reserved:
        return None
    whole = items.inputs[0]
    is_known = isinstance(whole, np.ndarray)
    return [np.asarray(whole[position]) if is_known else evaluator.tensor(whole)[int(position)]]


def _set(evaluator: Evaluator, op: tf.Operation, inputs: list[Any]) -> list[Any] | None:
    items, position = inputs[0], constant(inputs[1])
    if not isinstance(items, _Items) or position is None:
        return None
    written = items.written | {int(position): evaluator.shared(inputs[2])}
    return [dataclasses.replace(items, written=written)]


def _stack(evaluator: Evaluator, op: tf.Operation, inputs: list[Any]) -> list[Any] | None:
    if not isinstance(items := inputs[0], _Items) or not items.is_reserved:
        return None
    if constant(items.inputs[1]) != len(items.written):
        return None
    return [tf.stack([evaluator.tensor(items.written[i]) for i in sorted(items.written)])]


RULES: dict[str, Rule] = {
    **dict.fromkeys(["TensorListReserve", "TensorListFromTensor"], _make),
    "TensorListGetItem": _get,
    "TensorListSetItem": _set,
    "TensorListStack": _stack,
}
