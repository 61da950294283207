"""State that a layer keeps outside its variables, as a dynamic embedding does.

Whatever walks a model's weights finds the stand-in, and through it the state.
"""

from collections.abc import Iterable
from typing import Any


class State:
    """It may be spread over the workers, all of which must then make the same calls."""

    name: str

    def copy(self) -> "State":
        """A copy without the optimizer's part."""
        raise NotImplementedError

    def checksum(self) -> int:
        """A number that changes with what inference reads, and not with where that is kept."""
        raise NotImplementedError

    def nbytes(self) -> int:
        """The size of what inference reads."""
        raise NotImplementedError

    def served(self) -> Any:
        """The resource that a SavedModel must hold, for its functions to read this state."""
        raise NotImplementedError


class StandIn:
    """A mixin for the variable. Its own optimizer sums its gradient over the replicas."""

    state: Any


def states(variables: Iterable[Any]) -> list[Any]:
    return [variable.state for variable in variables if isinstance(variable, StandIn)]
