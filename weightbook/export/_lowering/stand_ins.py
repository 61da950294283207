"""The op that stands for a weight in a converter's graph, and what is known of its use."""

import dataclasses
import enum
from collections.abc import Sequence

import tensorflow as tf

from weightbook.export._runtime.matrices import Matrix

# A stand-in draws random numbers. No converter folds or merges such an op, both formats have it,
# and it can stand inside a loop, which an input cannot. Its second seed is its number.
SEED, NAME = 0x77626F6F6B, "weightbook_stand_in"


class Role(enum.Enum):
    """What reads a weight."""

    PRODUCT = "matrix product"
    CONVOLUTION = "convolution"
    DEPTHWISE = "depthwise convolution"
    TRANSPOSED = "transposed convolution"
    LOOKUP = "lookup"
    OTHER = "op"


@dataclasses.dataclass(frozen=True, eq=False)
class Use:
    """What one stand-in stands for.

    Attributes:
        shape: That of the stand-in, which holds the matrix's values in their order. For any
            convolution it is `[filters, height, width, inputs of a filter]`.
        place: The layer that reads it.
        is_patches: Whether the product is a convolution, over copied patches of the image.
        rows: To how many pixels or tokens of each example it is applied.
    """

    matrix: Matrix
    role: Role
    shape: tuple[int, ...]
    place: str
    is_patches: bool = False
    rows: float = 1

    @property
    def has_many_rows(self) -> bool:
        """With fewer, a product takes as long as it takes to read its weight."""
        return self.rows >= 8


def stand_in(number: int, shape: Sequence[int]) -> tf.Tensor:
    sizes = tf.constant(shape, tf.int32)
    return tf.raw_ops.RandomUniform(
        shape=sizes, dtype=tf.float32, seed=SEED, seed2=number, name=NAME
    )


def in_trace(number: int, shape: Sequence[int]) -> tf.Tensor:
    """What a weight reads as in the model's own trace. `tf.vectorized_map` would repeat a draw."""
    return tf.raw_ops.PreventGradient(input=tf.fill(shape, 0.0), message=f"{NAME} {number}")


def number_in_trace(op: tf.Operation) -> int | None:
    message = op.get_attr("message") if op.type == "PreventGradient" else b""
    name, _, number = message.partition(b" ")
    return int(number) if name == NAME.encode() else None
