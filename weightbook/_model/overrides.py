"""The `overrides` argument: its entries, and which weights each one matches."""

import dataclasses
import fnmatch
from collections.abc import Callable, Mapping
from typing import Any

import keras

from weightbook._model.weight import Weight

Options = dict[str, Any]
Overrides = Mapping[str | type, Mapping[str, Any] | None]


@dataclasses.dataclass(frozen=True)
class Rule:
    """One entry of `overrides`.

    Attributes:
        selector: A pattern for keys, or the name of a layer type. A name can be saved in a file.
        is_type: Which of the two it is.
        options: What to change for the weights that it matches, or None to leave them alone.
    """

    selector: str
    is_type: bool
    options: Options | None

    def matches(self, weight: Weight) -> bool:
        if self.is_type:
            classes = (cls for layer in weight.ancestors for cls in type(layer).__mro__)
            return any(_class_name(cls) == self.selector for cls in classes)
        patterns = self.selector, f"{self.selector}/*"
        return any(fnmatch.fnmatchcase(weight.key, pattern) for pattern in patterns)

    def __str__(self) -> str:
        return self.selector.rpartition(".")[2] if self.is_type else repr(self.selector)


def parse_overrides(overrides: Any, parse: Callable[[Mapping[str, Any]], Options]) -> list[Rule]:
    """Checks the user's `overrides`. `parse` checks the options of one entry."""
    if not isinstance(overrides, Mapping | None):
        raise ValueError(
            "overrides must be a dict from key patterns or layer types to settings, such as "
            f"{{'head': {{'bits': 6}}}}; got {overrides!r}."
        )
    rules = []
    for selector, options in (overrides or {}).items():
        if not isinstance(options, Mapping | None):
            raise ValueError(
                f"overrides[{selector!r}] must be a dict of settings, or None to leave the "
                f"weights alone; got {options!r}."
            )
        try:
            parsed = None if options is None else parse(options)
        except ValueError as error:
            raise ValueError(f"In overrides[{selector!r}]: {error}") from None
        if isinstance(selector, str):
            rules.append(Rule(selector, False, parsed))
        elif isinstance(selector, type) and issubclass(selector, keras.Layer):
            rules.append(Rule(_class_name(selector), True, parsed))
        else:
            raise ValueError(
                f"A key of overrides must be a pattern or a layer type; got {selector!r}. "
                "For one layer, give its name."
            )
    return rules


def _class_name(cls: type) -> str:
    # Only the top package counts, since Keras moves its classes between private modules.
    return f"{cls.__module__.partition('.')[0]}.{cls.__name__}"
