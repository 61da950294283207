"""Which weights `compress` may cluster or tune, and what the user has settled for each."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import keras

from weightbook import _model, clustering
from weightbook._base import arguments, names
from weightbook._model import Weight
from weightbook.compression._plan import Choice, Plan


@dataclasses.dataclass(frozen=True)
class Scope:
    """A model's weights, sorted by what may be done to them.

    Attributes:
        candidates: The weights that may be clustered.
        wanted: For those where it is settled, the choice, whose granularity may be open.
        others: The remaining weights.
        reasons: Why each of those is not clustered.
        vectors: Those of them that may be tuned.
    """

    candidates: list[Weight]
    wanted: dict[str, Choice | None]
    others: list[Weight]
    reasons: dict[str, str]
    vectors: list[Weight]

    def choices(self, weight: Weight) -> list[Choice | None]:
        """The whole choices that agree with what is wanted for this weight."""
        if (choice := self.wanted[weight.key]) is None:
            return [None]
        possible = ["tensor"] + ["channel"] * bool(_model.channel_axes(weight))
        possible += ["group", "mixed"] * clustering.can_be_grouped(weight)
        asked = choice.granularity or ("mixed" if choice.bits % 1 else None)
        if asked is None:
            return [Choice(choice.bits, name) for name in possible if name != "mixed"]
        if asked not in possible:
            raise ValueError(
                f"{weight.key} cannot have the granularity {asked!r}. Give it whole bits, and "
                f"{' or '.join(map(repr, possible))}."
            )
        return [Choice(choice.bits, asked)]


def scope_of(
    model: keras.Model,
    bits: int | None,
    plan: Plan | None,
    overrides: Mapping[Any, Any] | None,
    min_size: int = 0,
) -> Scope:
    """Overrides come before the plan, and either before `bits`."""
    if isinstance(overrides, Mapping):
        overrides = {s: vars(v) if isinstance(v, Choice) else v for s, v in overrides.items()}
    weights, rules = _model.weights(model), _model.parse_overrides(overrides, _parse_options)
    selection = _model.select(weights, clustering.classify, rules, min_size)
    tiers = {weight.key: clustering.classify(weight)[0] for weight in weights}

    wanted: dict[str, Choice | None] = {}
    if plan is not None:
        kernels = [key for key, tier in tiers.items() if tier is _model.Tier.KERNEL]
        planned = _by_own_keys(plan, weights, kernels)
        wanted = {key: choice for key, choice in planned.items() if key not in selection.excluded}
    elif bits is not None:
        wanted = dict.fromkeys(selection.chosen, Choice(bits))
    wanted |= {key: found["choice"] for key, found in selection.chosen.items() if "choice" in found}

    chosen = set(selection.chosen if plan is None else wanted)
    candidates = [weight for weight in weights if weight.key in chosen]
    others = [weight for weight in weights if weight.key not in chosen]
    if not candidates:
        raise ValueError(f"{model.name} has no weight to compress. Check overrides and the plan.")
    _model.check_weights(weights, chosen)

    reasons = {w.key: selection.skipped.get(w.key, "not in the plan") for w in others}
    vectors = [
        w for w in others if w.key not in selection.excluded and _is_tunable(w, tiers[w.key])
    ]
    scope = Scope(candidates, wanted, others, reasons, vectors)
    for weight in candidates:
        _check_clusterable(weight)
        if weight.key in wanted:
            scope.choices(weight)  # For its errors.
    return scope


def _parse_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """One entry of `overrides`. Its bits and granularity are one choice, replaced as a whole."""
    options, parsed = _model.in_bits(options), dict[str, Any]()
    if "min_size" in options:
        parsed["min_size"] = arguments.integer("min_size", options.pop("min_size"), 0)
    if options or not parsed:
        arguments.reject_unknown(options, ["bits", "granularity", "min_size"])
        if "bits" not in options:
            raise ValueError(f'give the bits, as in {{"bits": 4}}, or None; got {options!r}.')
        parsed["choice"] = Choice(**options)
    return parsed


def _check_clusterable(weight: Weight) -> None:
    tier, reason = clustering.classify(weight)
    if tier is _model.Tier.IMPOSSIBLE:
        raise ValueError(f"{weight.key} cannot be clustered, as it is {reason}.")
    if clustering.custom_algorithm(weight):
        raise ValueError(
            f"{weight.key} has its own ClusteringAlgorithm. Use cluster_weights, or pass "
            f"overrides={{{weight.key!r}: None}}."
        )


def _is_tunable(weight: Weight, tier: _model.Tier) -> bool:
    variable = weight.variable
    return tier is _model.Tier.VECTOR and variable.trainable and variable.dtype == "float32"


def _by_name_and_number(key: str) -> tuple[str, list[int]]:
    numbers = (re.search(r"_(\d+)$", step) for step in key.split("/"))
    return names.unnumbered(key), [int(found[1]) if found else 0 for found in numbers]


def _by_own_keys(plan: Plan, weights: list[Weight], kernels: list[str]) -> dict[str, Choice | None]:
    keys = {weight.key for weight in weights}
    if not (unknown := [key for key in plan if key not in keys]):
        return dict(plan)
    # The same code, run again, makes `dense_3` where it made `dense`. An editor may sort a plan.
    theirs, ours = (sorted(each, key=_by_name_and_number) for each in (plan, kernels))
    if list(map(names.unnumbered, theirs)) == list(map(names.unnumbered, ours)):
        return {own: plan[key] for own, key in zip(ours, theirs, strict=True)}
    raise ValueError(
        f"The plan has {unknown[0]}, and the model has not. Its kernels are: "
        f"{', '.join(kernels[:8])}{', ...' * (len(kernels) > 8)}."
    )
