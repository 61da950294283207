"""What `saving` needs to know of one kind of generator."""

import abc
from contextlib import AbstractContextManager
from typing import Any

from weightbook import _isolated
from weightbook.export._generator.decoder import Decoder
from weightbook.export._generator.vocabulary import Vocabulary
from weightbook.export._runtime.target import Target


class Format(abc.ABC):
    """A runtime's package around a graph.

    Attributes:
        target: The runtime of the graph.
        runner: What runs the package.
    """

    target: Target
    runner: type[_isolated.Generator]

    @abc.abstractmethod
    def staging(self, path: str) -> AbstractContextManager[str]:
        """As in `Target`."""

    @abc.abstractmethod
    def endpoints(self, decoder: Decoder) -> dict[str, Any]:
        """As the exporters take them."""

    @abc.abstractmethod
    def extra_bytes(self, decoder: Decoder, vocabulary: Vocabulary) -> int:
        """As in `Generation`."""

    @abc.abstractmethod
    def package(self, graph: str, decoder: Decoder, vocabulary: Vocabulary, path: str) -> None:
        """Writes `path`. It may move the file `graph`, and put scratch files beside that."""
