"""Files with integer activations, in which floats stay where integers would ruin the result."""

import dataclasses
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from weightbook import quantization
from weightbook._isolated import Arrays
from weightbook.export._litert import rounding
from weightbook.export._litert.converter import Converter
from weightbook.export._runtime.checking import INTEGER_LIMIT, Outcome
from weightbook.export._runtime.source import Source

# The ops that have a weight. Integers pay there, and between them.
_PRODUCTS = "FULLY_CONNECTED", "CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "BATCH_MATMUL"


def rounded(source: Source) -> Source:
    """The same model, with its clustered weights on the grids that int8 will give them."""
    has_ranges = quantization.has_learned_ranges(source.model)
    grids = source.trained_grids()
    contents = {
        weight: grids.get(weight.key) or rounding.on_int8_grid(weight, content)
        for weight, content in source.contents.items()
    }
    return dataclasses.replace(source, contents=contents, rounds_activations=has_ranges)


def write(
    converter: Converter,
    float_path: str,
    path: str,
    examples: list[Arrays],
    int8_io: bool,
    check: Callable[[], Outcome],
) -> tuple[Outcome, str | None]:
    """Writes the first file that passes `check`. If none does, it also returns what is wrong.

    One scale must cover a whole tensor. That ruins raw features of different sizes before their
    Normalization, and small probabilities after a softmax. So the second try leaves floats before
    the first product and after the last.
    """

    def attempt(float_nodes: list[str]) -> tuple[Outcome, str | None]:
        if failure := converter.to_int8(path, examples, int8_io, float_nodes):
            return Outcome(), failure
        outcome = check()
        return outcome, None if outcome.passes(INTEGER_LIMIT) else str(outcome)

    outcome, problem = attempt([])
    is_inaccurate = problem and outcome.error is not None and not outcome.failure
    if is_inaccurate and examples and not int8_io and (outer := _outer_nodes(float_path)):
        outcome, remaining = attempt(outer)
        if not remaining:
            warnings.warn(
                f"In integers throughout, the file {problem}. So it keeps floats before its first "
                "product and after its last.",
                stacklevel=2,
            )
            return outcome, None
    return outcome, problem


def _outer_nodes(float_path: str) -> list[str]:
    """The names of the nodes that do not lie between two products."""
    from weightbook.export._litert.graph import Model, name_of  # It needs the extra `litert`.

    model = Model(float_path)
    graph = model.graphs()[0]

    def beyond_a_product(operators: Iterable[Any], start: str, end: str) -> Iterator[int]:
        reached: set[int] = set()
        for op in operators:
            if name_of(model.code_of(op)) in _PRODUCTS or reached & set(getattr(op, start) or []):
                reached.update(index for index in getattr(op, end) or [] if index >= 0)
                yield id(op)

    operators = graph.subgraph.operators
    inner = set(beyond_a_product(operators, "inputs", "outputs"))
    inner &= set(beyond_a_product(reversed(operators), "outputs", "inputs"))
    outputs = (index for op in operators if id(op) not in inner for index in op.outputs or [])
    return [graph.tensors[index].name.decode() for index in outputs]
