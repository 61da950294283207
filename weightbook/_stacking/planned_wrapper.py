"""The wrapper of a technique that has defaults and `overrides`, and plans when it is built."""

import dataclasses
import functools
import json
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from weightbook import _model
from weightbook._stacking.transforms.starting import Start


@dataclasses.dataclass
class Options:
    """What a wrapper is to do. A technique's subclass gives the three functions.

    Attributes:
        defaults: The settings of each weight that no rule changes.
        rules: The entries of `overrides`.
        by_key: What those come to for each weight, or why it is left alone. It is None until the
            layer is built, unless it was read from a file.
        start: How much work goes into the first centroids.
    """

    read_settings: ClassVar[Callable[..., Any]]
    rule_to_json: ClassVar[Callable[..., Any]]
    rule_from_json: ClassVar[Callable[..., Any]]

    defaults: Any
    rules: list[_model.Rule]
    by_key: dict[str, Any] | None = None
    start: Start = Start.FITTED


class PlannedWrapper(_model.Wrapper):
    """Copies and saves `Options`. A subclass names its own kind of them."""

    _options_type: type[Options]

    def _options_for_copy(self) -> Options:
        options: Options = _model.options_of(self)
        return dataclasses.replace(options, start=Start.BLANK if self.built else options.start)

    def _options_config(self) -> dict[str, Any]:
        options: Options = _model.options_of(self)
        config = {
            "settings": options.defaults.to_config(),
            "overrides": _model.rules_to_config(options.rules, type(options).rule_to_json),
            # Each weight's settings are saved, so that a change of defaults cannot change them.
            "plan": _model.plan_to_config(options.by_key),
        }
        # As text, which Keras leaves alone, whatever a user's schedule has in its config.
        return {name: json.dumps(value) for name, value in config.items()}

    @classmethod
    def _read_options(cls, config: Mapping[str, Any], custom_objects: Any) -> Any:
        kind = cls._options_type
        # Clustering's formats up to 4 have the values themselves.
        settings, rules, plan = (
            json.loads(value) if isinstance(value, str) else value
            for value in (config["settings"], config["overrides"], config["plan"])
        )
        # Weights with equal settings share them, so that a step evaluates their schedule once.
        shared = functools.cache(lambda text: kind.read_settings(json.loads(text)))
        return kind(
            shared(json.dumps(settings)),
            _model.rules_from_config(rules, kind.rule_from_json),
            _model.plan_from_config(plan, lambda each: shared(json.dumps(each))),
            Start.FITTED if plan is None else Start.QUICK,
        )
