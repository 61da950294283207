"""Goes into loops and branches, so that their weights stay known there. It can also unroll them."""

from typing import Any

import tensorflow as tf

from weightbook.export._lowering import lists
from weightbook.export._lowering.evaluator import Evaluator, Rule, constant


def _branch(evaluator: Evaluator, op: tf.Operation, inputs: list[Any]) -> list[Any]:
    is_if, (choice, *arguments) = op.type.endswith("If"), inputs
    functions = (
        map(op.get_attr, ("else_branch", "then_branch")) if is_if else op.get_attr("branches")
    )
    graphs = [evaluator.call(op, function, first=1) for function in functions]
    if (known := constant(choice)) is not None and 0 <= int(known) < len(graphs):
        return evaluator.run(graphs[int(known)], arguments)
    arguments = list(map(evaluator.shared, arguments))
    branches = [
        lambda graph=graph: list(map(evaluator.tensor, evaluator.run(graph, arguments)))
        for graph in graphs
    ]
    choice = evaluator.tensor(choice)
    found = tf.cond(choice, *branches[::-1]) if is_if else tf.switch_case(choice, branches)
    return tf.nest.flatten(found) if op.outputs else []


def _loop(evaluator: Evaluator, op: tf.Operation, inputs: list[Any]) -> list[Any]:
    test, body = (evaluator.call(op, op.get_attr(name)) for name in ("cond", "body"))
    values = list(map(evaluator.shared, inputs))
    while evaluator.preferences.unrolls_loops:
        if (goes_on := constant(evaluator.run(test, values)[0])) is None:
            break
        if not goes_on:
            return values
        values = list(map(evaluator.shared, evaluator.run(body, values)))
    if evaluator.preferences.sizes_lists:
        values = lists.with_known_shapes(evaluator, body, values)

    # What the body passes on as it is, such as a weight, need not be a variable of the loop.
    changing = [i for i, y in enumerate(body.outputs) if _origin(y) is not body.inputs[i]]

    def with_changing(tensors: Any) -> list[Any]:
        new = dict(zip(changing, tensors, strict=True))
        return [new.get(i, value) for i, value in enumerate(values)]

    def step(*tensors: tf.Tensor) -> list[tf.Tensor]:
        results = evaluator.run(body, with_changing(tensors))
        return [_in_shape(evaluator.tensor(results[i]), op.outputs[i].shape) for i in changing]

    results = tf.while_loop(
        lambda *tensors: evaluator.tensor(evaluator.run(test, with_changing(tensors))[0]),
        step,
        [evaluator.tensor(values[i]) for i in changing],
        [op.outputs[i].shape for i in changing],
        parallel_iterations=1,
    )
    return with_changing(results)


def _origin(tensor: tf.Tensor) -> tf.Tensor:
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return tensor


def _in_shape(tensor: tf.Tensor, shape: tf.TensorShape) -> tf.Tensor:
    tensor.set_shape(shape)
    return tensor


RULES: dict[str, Rule] = {
    **dict.fromkeys(["If", "StatelessIf", "Case", "StatelessCase"], _branch),
    **dict.fromkeys(["While", "StatelessWhile"], _loop),
}
