"""What files say of a clustered table besides its weights, so that it can be found by name."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from weightbook._base.flags import Flag

# While this is set, a table's weights ignore what TensorFlow finds in their places.
restoring_by_name = Flag("restoring_by_name")


class Label(NamedTuple):
    """The table's name, and the seed of its initial rows."""

    name: str
    seed: int

    def __str__(self) -> str:
        return f"clustered table with seed {self.seed}: {self.name}"

    @classmethod
    def parse(cls, text: str) -> "Label | None":
        match = re.fullmatch(r"clustered table with seed (-?\d{1,20}): (.*)", text, re.DOTALL)
        return cls(match[2], int(match[1])) if match else None


class Labelled:
    """A mixin for the layer of a clustered table."""

    # The attributes that hold its weights, in order. Checkpoints store these names.
    ATTRIBUTES = "_keys", "_packed", "_centroids", "_texts", "_text_ends"
    name: Any

    def label(self) -> Label:
        raise NotImplementedError

    def restore(self, arrays: Sequence[np.ndarray], label: Label | None, source: str) -> None:
        """Takes its weights from a file. One of an earlier release has no label."""
        raise NotImplementedError
