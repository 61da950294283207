"""State that a layer keeps outside its variables, such as the rows of a dynamic embedding.

The layer has one small variable that stands in for the state. Code that walks a model's weights
finds that variable, and through it the state, without depending on the layer's package.
"""

from collections.abc import Iterable
from typing import Any

from weightbook.distribute._cluster.world import World


class ExternalState:
    """The state. It may be spread over the workers, all of which must then make the same calls."""

    name: str

    def copy(self) -> "ExternalState":
        """A copy, without what the optimizer keeps."""
        raise NotImplementedError

    def checksum(self) -> int:
        """A number that depends on the values that inference reads, not on who holds them."""
        raise NotImplementedError

    def nbytes(self) -> int:
        """The size of the values that inference reads."""
        raise NotImplementedError

    def broadcast(self, workers: World, root: int) -> None:
        """If each worker has a copy of its own, replaces that by the copy of the worker `root`."""
        raise NotImplementedError

    def served(self) -> Any:
        """The resource that a SavedModel must hold, so that its functions can read this state."""
        raise NotImplementedError


class StandIn:
    """A mixin for the variable that stands in for an `ExternalState`.

    `fit` does not sum its gradient over the replicas. That is left to the state's own optimizer.
    """

    state: Any

    def share_keys(self, workers: World, gradient: Any) -> None:
        """Tells the other workers what they need to apply this gradient to their own copies."""
        raise NotImplementedError


def external_states(variables: Iterable[Any]) -> list[Any]:
    """The state behind each stand-in among these variables."""
    return [variable.state for variable in variables if isinstance(variable, StandIn)]
