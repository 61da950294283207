"""Says how far a long job has come."""

import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

_Item = TypeVar("_Item")
_SECONDS_BETWEEN_LINES = 5


class Progress:
    def __init__(self, verbose: bool) -> None:
        self._verbose = verbose

    def say(self, text: str) -> None:
        if self._verbose:
            print(text, flush=True)

    def through(self, stage: str, items: Sequence[_Item]) -> Iterator[_Item]:
        """The items, with a line for the first, for the last, and every few seconds between."""
        said = time.monotonic()
        for i, item in enumerate(items, 1):
            if i in (1, len(items)) or time.monotonic() - said > _SECONDS_BETWEEN_LINES:
                self.say(f"{stage} {i}/{len(items)}")
                said = time.monotonic()
            yield item
