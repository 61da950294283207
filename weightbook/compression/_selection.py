"""Which weights `compress` may cluster or tune, and what the user has settled for each."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import keras

from weightbook import _codebooks, _data, _model, _packed_file, _stacking, _transforms
from weightbook._base import names
from weightbook._codebooks import Codebook
from weightbook._model import Tier, Weight
from weightbook.compression import _speed
from weightbook.compression._plan import Choice, Plan
from weightbook.compression._request import Request
from weightbook.export._runtime.target import Target

# An error lists at most this many keys.
_MAX_KEYS_SHOWN = 8
_MAX_BITS_KEPT_EXACT = 4
# Losses are sums of squares in float32, which larger values could overflow.
_MAX_VALUE = 1e12

# A tokenizer numbers its commonest tokens first. On a runtime's grid, a language model's table may
# give those rows 8 bits and the others 4, for one of these means.
_MIN_VOCABULARY, _VOCABULARY_BITS = 2**13, (4.125, 4.25, 4.5, 4.75, 5, 5.5, 6, 7)


@dataclasses.dataclass(frozen=True)
class Selection:
    """A model's weights, sorted by what may be done to them.

    Attributes:
        eligible: The weights that may be clustered.
        settled: The user's choice for some of them, by key. Its granularity may still be open.
        others: The remaining weights.
        reasons: Why each of those is not clustered.
        tunable: The biases and other vectors among them, which may be tuned.
        entropy_coding: Whether the weights that are not settled are entropy-coded, if they can be.
        by_bits_alone: The weights that only `bits` settles. They stay float if that is smaller.
        may_widen: With a runtime's grids, the keys of those weights. They may get more bits.
        bytes_for_speed: What it costs that some have 8, as their kernels are slow with fewer.
        sparsities: How far to prune some of the eligible weights, by key.
        with_zeros: The keys of those, and of all the weights that are pruned already.
    """

    request: Request
    eligible: list[Weight]
    settled: dict[str, Choice | None]
    others: list[Weight]
    reasons: dict[str, str]
    tunable: list[Weight]
    entropy_coding: bool
    by_bits_alone: tuple[Weight, ...]
    may_widen: frozenset[str]
    bytes_for_speed: int
    sparsities: Mapping[str, Any]
    with_zeros: frozenset[str]

    def settings(self, weight: Weight, spec: _codebooks.Spec, choice: Choice) -> _stacking.Settings:
        """Those under which the weight goes on training with this codebook."""
        max_bytes = _packed_file.coded_bytes(spec, choice.bits)
        return _stacking.settings_for(spec, max_bytes, weight.key in self.with_zeros)

    def is_coded(self, weight: Weight) -> bool:
        """Whether the weight's candidates are entropy-coded grids."""
        if weight.key not in self.settled:
            return self.entropy_coding and _is_worth_coding(weight)
        choice = self.settled[weight.key]
        return choice is not None and choice.granularity == "coded" and _can_be_coded(weight)

    def allowed_choices(self, weight: Weight) -> list[Choice | None]:
        """For a settled weight, the user's choice with each granularity that it leaves open."""
        if (choice := self.settled[weight.key]) is None:
            return [None]
        if target := self.request.target:
            return self._allowed_by_target(weight, choice, target)
        possible = ["tensor"]
        if weight.channel_axes:
            possible.append("channel")
        if _stacking.can_be_grouped(weight):
            possible += ["group", "mixed"]
        if _can_be_coded(weight):
            possible.append("coded")
        asked = choice.granularity or ("mixed" if choice.bits % 1 else None)
        if asked is None:
            return [
                Choice(choice.bits, name) for name in possible if name not in ("mixed", "coded")
            ]
        if asked not in possible:
            raise ValueError(
                f"{weight.key} cannot have the granularity {asked!r}. Give it whole bits, and "
                f"{' or '.join(map(repr, possible))}."
            )
        return [Choice(choice.bits, asked)]

    def choices_of(self, target: Target, weight: Weight) -> list[Choice]:
        is_static = self.request.activations in ("int8", "int16")
        found = [Choice(*each) for each in target.codebooks(weight, is_static)]
        is_vocabulary = weight.is_looked_up and weight.shape[0] >= _MIN_VOCABULARY
        may_mix = target.has_grids and not is_static and _data.is_language_model(self.request.model)
        if is_vocabulary and may_mix:
            found += [Choice(bits, "mixed") for bits in _VOCABULARY_BITS]
        return found

    def _allowed_by_target(self, weight: Weight, choice: Choice, target: Target) -> list[Any]:
        possible = self.choices_of(target, weight)
        allowed = [c for c in possible if choice in (c, Choice(c.bits))]
        if not allowed:
            raise ValueError(
                f"For {target.name}, {weight.key} cannot have {choice}. Its choices are: "
                f"{', '.join(f'{c.bits} bits by {c.granularity}' for c in possible)}."
            )
        wider = [c for c in possible if c.bits > choice.bits and weight.key in self.may_widen]
        return allowed + wider


def select(model: keras.Model, request: Request) -> Selection:
    """Applies the request to a model. Overrides win over the plan and over `bits`."""
    bits, plan, target, weights = request.bits, request.plan, request.target, _model.weights(model)
    by_rules = _model.select(weights, _stacking.classify, request.rules, request.min_size)
    entropy_coding = bool(request.entropy_coding)

    for weight in weights:
        if weight.key in by_rules.chosen and target and (reason := target.why_no_codebook(weight)):
            del by_rules.chosen[weight.key]
            by_rules.skipped[weight.key] = reason

    settled: dict[str, Choice | None] = {}
    if plan is not None:
        planned = _with_model_keys(plan, weights)
        settled = {key: choice for key, choice in planned.items() if key not in by_rules.excluded}
    elif request.only_prunes:
        settled = dict.fromkeys(by_rules.chosen)
    elif bits is not None:
        settled = dict.fromkeys(by_rules.chosen, Choice(bits))
        coded = (w for w in weights if entropy_coding and w.key in settled and _is_worth_coding(w))
        settled |= {weight.key: Choice(bits, "coded") for weight in coded}
    kept = []
    if plan is None and target:
        chosen = [weight for weight in weights if weight.key in by_rules.chosen]
        kept = _speed.kept_at_8_bits(target, chosen, bits, request.target_bytes)
        settled |= {weight.key: Choice(8) for weight in kept}
    settled |= {key: found["choice"] for key, found in by_rules.chosen.items() if "choice" in found}

    keys = set(by_rules.chosen if plan is None else settled)
    if request.is_calibrated and plan is None and target is None and not request.only_prunes:
        # A depthwise kernel may need more bits than the others. With data, that can be measured,
        # so it is left unsettled, and gets the bits that it is worth.
        depthwise = (w for w in weights if _is_depthwise(w) and w.key not in by_rules.excluded)
        keys |= {w.key for w in depthwise if w.size >= request.min_size}
    if not keys:
        raise ValueError(f"{model.name} has no weight to compress. Check overrides and the plan.")
    _model.check_weights(weights, keys)
    others = [weight for weight in weights if weight.key not in keys]
    asked = {key: found.get("sparsity", request.sparsity) for key, found in by_rules.chosen.items()}
    sparsities = {key: each for key, each in asked.items() if each and key in keys}
    pruned = (w.key for w in weights if _transforms.is_pruned(w))
    preserved = (key for key, found in by_rules.chosen.items() if found.get("preserve_sparsity"))
    with_zeros = frozenset({*sparsities, *pruned, *preserved})
    is_open = {key for key, found in by_rules.chosen.items() if bits and "choice" not in found}
    by_bits = [weight for weight in weights if weight.key in is_open]
    selection = Selection(
        request=request,
        eligible=[weight for weight in weights if weight.key in keys],
        settled=settled,
        others=others,
        reasons={w.key: by_rules.skipped.get(w.key, "not in the plan") for w in others},
        tunable=[
            w for w in others if w.key not in by_rules.excluded | with_zeros and _is_tunable(w)
        ],
        entropy_coding=entropy_coding,
        sparsities=sparsities,
        with_zeros=with_zeros,
        by_bits_alone=() if target else tuple(by_bits),
        may_widen=frozenset(
            w.key for w in by_bits if request.is_calibrated and target and target.has_grids
        ),
        bytes_for_speed=sum(w.size * (8 - (bits or 8)) // 8 for w in kept if w.key in is_open),
    )
    for weight in selection.eligible:
        _check_clusterable(weight, target)
        if weight.key in settled:
            selection.allowed_choices(weight)  # So that it raises now, and not after calibration.
    return selection


def _check_clusterable(weight: Weight, target: Target | None) -> None:
    tier, reason = _stacking.classify(weight)
    if why_not := reason if tier is Tier.IMPOSSIBLE else target and target.why_no_codebook(weight):
        raise ValueError(f"{weight.key} cannot be clustered, as it is {why_not}.")
    if _stacking.custom_algorithm(weight):
        raise ValueError(
            f"{weight.key} has its own ClusteringAlgorithm. Use cluster_weights, or pass "
            f"overrides={{{weight.key!r}: None}}."
        )
    values = weight.values()
    if (largest := max(float(values.max()), -float(values.min()))) > _MAX_VALUE:
        raise ValueError(
            f"{weight.key} holds a value of size {largest:.3g}, and compress takes up to "
            f"{_MAX_VALUE:g}. If training did not diverge, pass overrides={{{weight.key!r}: None}}."
        )


def _is_depthwise(weight: Weight) -> bool:
    return weight.is_depthwise and _stacking.classify(weight)[0] is Tier.SENSITIVE


def _can_be_coded(weight: Weight) -> bool:
    return _stacking.can_be_on_grid(weight) and weight.variable.constraint is None


def _is_worth_coding(weight: Weight) -> bool:
    """A weight that has few distinct values already gets them exactly from a free codebook."""
    if not _can_be_coded(weight):
        return False
    content = _stacking.content_of(weight, weight.values())
    return not isinstance(content, Codebook) or content.bits > _MAX_BITS_KEPT_EXACT


def _is_tunable(weight: Weight) -> bool:
    is_vector = _stacking.classify(weight)[0] is Tier.VECTOR
    return is_vector and weight.variable.trainable and weight.variable.dtype == "float32"


def _with_model_keys(plan: Plan, weights: list[Weight]) -> dict[str, Choice | None]:
    """The plan's choices by this model's keys, which Keras may have numbered differently."""
    keys = {weight.key for weight in weights}
    if not (unknown := [key for key in plan if key not in keys]):
        return dict(plan)
    # The same code, run again, makes `dense_3` where it made `dense`. The keys are paired in the
    # order of those numbers, and not of the plan's lines, which an editor may have sorted.
    kernels = [w.key for w in weights if _stacking.classify(w)[0] is Tier.KERNEL]
    if len(kernels) < len(plan):
        kernels += [weight.key for weight in weights if _is_depthwise(weight)]
    theirs, ours = (sorted(each, key=_name_and_numbers) for each in (plan, kernels))
    if list(map(names.unnumbered, theirs)) == list(map(names.unnumbered, ours)):
        return {own: plan[key] for own, key in zip(ours, theirs, strict=True)}
    more = ", ..." if len(kernels) > _MAX_KEYS_SHOWN else ""
    raise ValueError(
        f"The plan has {unknown[0]}, and the model has not. Its kernels are: "
        f"{', '.join(kernels[:_MAX_KEYS_SHOWN])}{more}."
    )


def _name_and_numbers(key: str) -> tuple[str, list[int]]:
    numbers = (re.search(r"_(\d+)$", step) for step in key.split("/"))
    return names.unnumbered(key), [int(found[1]) if found else 0 for found in numbers]
