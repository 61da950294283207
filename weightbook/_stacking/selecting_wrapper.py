"""The wrapper of a technique that has defaults and `overrides`, and selects when it is built."""

import dataclasses
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from weightbook import _model, _transforms, _wrappers
from weightbook._model import Tier, Weight
from weightbook._stacking.settings import Skipped
from weightbook._stacking.transforms.starting import Start
from weightbook._transforms import Source, substitution


@dataclasses.dataclass
class Options:
    """What a wrapper is to do. A technique's subclass gives the functions.

    Attributes:
        defaults: The settings of each weight that no rule changes.
        rules: The entries of `overrides`.
        by_key: What those come to for each weight, or `Skipped`. It is None until the
            layer is built, unless it was read from a file.
        start: How much work goes into the first centroids.
        with_zeros: The keys of the weights that are left alone, and keep the zeros of an earlier
            pruning. They are found along with `by_key`.
    """

    read_settings: ClassVar[Callable[..., Any]]
    rule_to_json: ClassVar[Callable[..., Any]]
    rule_from_json: ClassVar[Callable[..., Any]]

    defaults: Any
    rules: list[_model.Rule]
    by_key: dict[str, Any] | None = None
    start: Start = Start.FITTED
    with_zeros: Sequence[str] = ()

    def classify(self, weight: Weight) -> tuple[Tier, str]:
        """The weight's tier and, unless it is a kernel, why it is left alone by default."""
        raise NotImplementedError

    def settings(self, weight: Weight, changes: dict[str, Any]) -> Any:
        """Those of a chosen weight, for which the rules make these changes to the defaults."""
        raise NotImplementedError


class SelectingWrapper(_wrappers.Wrapper):
    """Follows, copies and saves `Options`. A subclass names its kind, and defines `_stacks`."""

    _options_type: type[Options]

    def _stacks(self, sources: dict[str, Source], chosen: dict[str, Any]) -> dict[str, Source]:
        """Each source, with the transforms on top that its chosen settings ask for."""
        raise NotImplementedError

    def _create_transforms(self) -> list[Any]:
        options: Options = _wrappers.options_of(self)
        by_key = self._select(options) if options.by_key is None else options.by_key
        chosen = {key: item for key, item in by_key.items() if not isinstance(item, Skipped)}
        tops = self._stacks(self._sources(chosen), chosen)
        others = [weight for weight in _model.weights(self.layer) if weight.key not in tops]
        if options.by_key is None:
            options.with_zeros = [weight.key for weight in others if _was_pruned(weight)]
        options.by_key = by_key
        unmasked = (w for w in others if w.key in options.with_zeros)
        frozen = self._sources([w.key for w in unmasked if not w.transform])
        # These come last, since a transform's position is in the names of its variables.
        return [*tops.values(), *map(_transforms.FrozenZeros, frozen.values())]

    def _select(self, options: Options) -> dict[str, Any]:
        """A weight that a wrapper inside has brought to this stage, or further, stays as it is."""
        inside = sorted(_wrappers.transforms_in(self.layer), key=lambda each: each.stage)
        taken = {id(x.weight.variable): x.stage for x in inside if x.stage >= self._stage}

        def classify(weight: Weight) -> tuple[Tier, str]:
            reached = taken.get(id(weight.variable))
            return (Tier.IMPOSSIBLE, f"already {reached}") if reached else options.classify(weight)

        weights = _model.weights(self.layer)
        found = _model.select(weights, classify, options.rules, options.defaults.min_size)
        return {
            w.key: Skipped(found.skipped[w.key])
            if w.key in found.skipped
            else options.settings(w, found.chosen[w.key])
            for w in weights
        }

    def _options_for_copy(self) -> Options:
        options: Options = _wrappers.options_of(self)
        return dataclasses.replace(options, start=Start.BLANK if self.built else options.start)

    def _options_config(self) -> dict[str, Any]:
        options: Options = _wrappers.options_of(self)
        to_json, by_key = type(options).rule_to_json, options.by_key
        config = {
            "settings": options.defaults.to_config(),
            "overrides": [
                [r.selector, r.is_type, r.options and to_json(r.options)] for r in options.rules
            ],
            # Each weight's settings are saved, so that a change of defaults cannot change them.
            "plan": by_key and [[key, each.to_config()] for key, each in by_key.items()],
            "with_zeros": options.with_zeros,
        }
        # As text, which Keras leaves alone, whatever a user's schedule has in its config.
        return {name: json.dumps(value) for name, value in config.items()}

    @classmethod
    def _read_options(cls, config: Mapping[str, Any], custom_objects: Any) -> Any:
        kind = cls._options_type
        # Clustering's formats up to 4 have the values themselves.
        settings, rules, stored = (
            json.loads(value) if isinstance(value, str) else value
            for value in (config["settings"], config["overrides"], config["plan"])
        )
        # Weights with equal settings share them, so that a step evaluates their schedule once.
        shared = functools.cache(lambda text: kind.read_settings(json.loads(text)))
        by_key = {
            key: Skipped(each) if isinstance(each, str) else shared(json.dumps(each))
            for key, each in stored or ()
        }
        return kind(
            shared(json.dumps(settings)),
            [
                _model.Rule(name, is_type, x and kind.rule_from_json(x))
                for name, is_type, x in rules
            ],
            None if stored is None else by_key,
            Start.FITTED if stored is None else Start.QUICK,
            json.loads(config.get("with_zeros", "[]")),
        )


def _was_pruned(weight: Weight) -> bool:
    """The zeros of a bias prove nothing: it starts with them, and may not have moved yet."""
    is_vector = len(weight.variable.shape) < 2
    return substitution.top_of(weight).has_mask if is_vector else _transforms.is_pruned(weight)
