"""Decides which weights get which settings."""

import dataclasses
import difflib
import fnmatch
import math
from collections.abc import Mapping, Sequence
from typing import Any

import keras

from weightbook._model import Weight
from weightbook.clustering import _kinds, _options
from weightbook.clustering._kinds import Tier
from weightbook.clustering._options import Settings

Overrides = Mapping[str | type, Mapping[str, Any] | None]
# For each key, the weight's settings or the reason why it is left alone.
Plan = dict[str, Settings | str]


@dataclasses.dataclass(frozen=True)
class Rule:
    """One entry of `overrides`. A layer type is kept by its name, so that it can be saved."""

    selector: str
    is_type: bool
    changes: dict[str, Any] | None

    def matches(self, weight: Weight) -> bool:
        if self.is_type:
            classes = (cls for layer in weight.ancestors for cls in type(layer).__mro__)
            return any(_class_name(cls) == self.selector for cls in classes)
        patterns = self.selector, f"{self.selector}/*"
        return any(fnmatch.fnmatchcase(weight.key, pattern) for pattern in patterns)

    def __str__(self) -> str:
        return self.selector.rpartition(".")[2] if self.is_type else repr(self.selector)

    def to_config(self) -> list[Any]:
        return [self.selector, self.is_type, self.changes and _options.to_config(self.changes)]

    @classmethod
    def from_config(cls, config: Sequence[Any]) -> "Rule":
        selector, is_type, changes = config
        return cls(selector, is_type, changes and _options.parse(changes))


def parse_overrides(overrides: Overrides | None) -> list[Rule]:
    if overrides is None:
        return []
    if not isinstance(overrides, Mapping):
        raise ValueError(
            "overrides must be a dict from key patterns or layer types to settings, such as "
            f"{{'head': {{'number_of_clusters': 64}}}}; got {overrides!r}."
        )
    rules = []
    for selector, changes in overrides.items():
        if not (changes is None or isinstance(changes, Mapping)):
            raise ValueError(
                f"overrides[{selector!r}] must be a dict of settings, or None to leave the "
                f"weights alone; got {changes!r}."
            )
        try:
            parsed = None if changes is None else _options.parse(changes)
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


def make_plan(weights: list[Weight], settings: Settings, rules: list[Rule]) -> Plan:
    """Applies the defaults, then each rule in turn, then the size threshold."""
    kinds = {w.key: _kinds.classify(w) for w in weights}
    plan: Plan = {key: reason or settings for key, (_, reason) in kinds.items()}
    for rule in rules:
        matched = [w.key for w in weights if rule.matches(w)]
        if not matched:
            raise ValueError(f"overrides: {rule} matches no weight. {_hint(rule, list(plan))}")
        # Naming a layer asks for its kernel and not for its bias.
        tier = min(kinds[key][0] for key in matched)
        for key in matched:
            current = plan[key]
            if rule.changes is None:
                if isinstance(current, Settings):
                    plan[key] = f"excluded by {rule}"
            elif tier is Tier.IMPOSSIBLE:
                raise ValueError(f"overrides: {key} cannot be clustered, as it is {kinds[key][1]}.")
            elif kinds[key][0] is tier:
                base = current if isinstance(current, Settings) else settings
                plan[key] = dataclasses.replace(base, **rule.changes)
    for weight in weights:
        chosen = plan[weight.key]
        if isinstance(chosen, Settings) and math.prod(weight.variable.shape) < chosen.min_size:
            plan[weight.key] = f"fewer than min_size={chosen.min_size} values"
    return plan


def plan_to_config(plan: Plan) -> list[list[Any]]:
    return [[key, s.to_config() if isinstance(s, Settings) else s] for key, s in plan.items()]


def plan_from_config(config: Sequence[Sequence[Any]]) -> Plan:
    return {key: s if isinstance(s, str) else _options.from_config(s) for key, s in config}


def _class_name(cls: type) -> str:
    # Not the whole module, since Keras moves its classes between private ones.
    return f"{cls.__module__.partition('.')[0]}.{cls.__name__}"


def _hint(rule: Rule, keys: list[str]) -> str:
    close = difflib.get_close_matches(rule.selector, keys, n=8, cutoff=0)
    shown = ", ".join(key for key in keys if key in close) or "none"
    more = f", and {len(keys) - len(close)} more" if len(keys) > len(close) else ""
    return f"The keys are: {shown}{more}."
