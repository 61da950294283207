"""Which weights `compress` may cluster or tune, and what the user has settled for each."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import keras

from weightbook import _model, clustering
from weightbook._base import names
from weightbook._model import Weight
from weightbook.clustering import Settings
from weightbook.compression._plan import Choice, Plan, as_choice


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
        possible = ["tensor"] + ["channel"] * bool(clustering.channel_axes(weight))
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
    model: keras.Model, bits: Any, plan: Plan | None, overrides: Mapping[Any, Any] | None
) -> Scope:
    """Overrides come before the plan, and either before `bits`."""
    if not isinstance(overrides, Mapping | None):
        raise ValueError(f"overrides must be a dict, such as {{'head': None}}; got {overrides!r}.")
    asked = {s: as_choice(value, f"overrides[{s!r}]") for s, value in (overrides or {}).items()}
    rules = clustering.parse_overrides({s: {} if choice else None for s, choice in asked.items()})
    weights = _model.weights(model)
    selected = clustering.make_plan(weights, Settings(2), rules)
    kinds = {weight.key: clustering.classify(weight) for weight in weights}

    wanted: dict[str, Choice | None] = {}
    if plan is not None:
        wanted = _by_own_keys(plan, weights, [key for key in kinds if not kinds[key][0]])
    elif bits is not None:
        wanted = {key: Choice(bits) for key in kinds if isinstance(selected[key], Settings)}
    excluded = set()
    for rule, choice in zip(rules, asked.values(), strict=True):
        matched = [weight.key for weight in weights if rule.matches(weight)]
        tier = min(kinds[key][0] for key in matched)
        for key in matched:
            if choice is None:
                excluded.add(key)
                wanted.pop(key, None)
            elif kinds[key][0] is tier:
                excluded.discard(key)
                wanted[key] = choice

    left_out = {key: reason for key, reason in selected.items() if isinstance(reason, str)}
    chosen = set(wanted) if plan is not None else {*wanted, *(kinds.keys() - left_out.keys())}
    candidates = [weight for weight in weights if weight.key in chosen]
    others = [weight for weight in weights if weight.key not in chosen]
    if not candidates:
        raise ValueError(f"{model.name} has no weight to compress. Check overrides and the plan.")
    _model.check_weights(weights, chosen)

    reasons = {w.key: left_out.get(w.key, "not in the plan") for w in others}
    vectors = [w for w in others if w.key not in excluded and _is_tunable(w, kinds[w.key][0])]
    scope = Scope(candidates, wanted, others, reasons, vectors)
    for weight in candidates:
        _check_clusterable(weight)
        if weight.key in wanted:
            scope.choices(weight)  # For its errors.
    return scope


def _check_clusterable(weight: Weight) -> None:
    tier, reason = clustering.classify(weight)
    if tier is clustering.Tier.IMPOSSIBLE:
        raise ValueError(f"{weight.key} cannot be clustered, as it is {reason}.")
    if (listing := clustering.listing(weight)) and listing[0].get_clusterable_algorithm(listing[1]):
        raise ValueError(
            f"{weight.key} has its own ClusteringAlgorithm. Use cluster_weights, or pass "
            f"overrides={{{weight.key!r}: None}}."
        )


def _is_tunable(weight: Weight, tier: clustering.Tier) -> bool:
    variable = weight.variable
    return tier is clustering.Tier.VECTOR and variable.trainable and variable.dtype == "float32"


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
