"""Decides which weights of a model are changed, and with which options."""

import dataclasses
import difflib
from collections.abc import Sequence

from weightbook._model.kinds import Classify, Tier
from weightbook._model.overrides import Options, Rule
from weightbook._model.weight import Weight


@dataclasses.dataclass(frozen=True)
class Selection:
    """The result of `select`. Each key is in either `chosen` or `skipped`.

    Attributes:
        chosen: For each weight to change, the options in which it differs from the defaults.
        skipped: For each other weight, why it is left alone.
        excluded: The skipped weights that the user ruled out, by a rule or by their size.
    """

    chosen: dict[str, Options]
    skipped: dict[str, str]
    excluded: set[str]


def select(
    weights: Sequence[Weight],
    classify: Classify,
    rules: Sequence[Rule] = (),
    min_size: int = 0,
) -> Selection:
    """Starts from the kernels, applies each rule in turn, and then drops what is too small.

    Args:
        weights: All the weights of a model.
        classify: Gives a weight's tier and, unless it is a kernel, why it is left alone.
        rules: Later ones win, option by option.
        min_size: The fewest values that a chosen weight has, unless a rule gives it another.
    """
    tiers = {weight.key: classify(weight) for weight in weights}
    chosen: dict[str, Options] = {
        key: {} for key, (tier, _) in tiers.items() if tier is Tier.KERNEL
    }
    reasons = {key: reason for key, (_, reason) in tiers.items()}
    excluded = set()
    for rule in rules:
        matched = [weight.key for weight in weights if rule.matches(weight)]
        if not matched:
            raise ValueError(f"overrides: {rule} matches no weight. {_similar(rule, list(tiers))}")
        # A rule that names a layer means the layer's kernel, and not its bias.
        best = min(tiers[key][0] for key in matched)
        for key in matched:
            tier, reason = tiers[key]
            if rule.options is None:
                excluded.add(key)
                if chosen.pop(key, None) is not None:
                    reasons[key] = f"excluded by {rule}"
            elif best is Tier.IMPOSSIBLE:
                raise ValueError(f"overrides: {key} cannot be changed, as it is {reason}.")
            elif tier is best:
                excluded.discard(key)
                chosen[key] = chosen.get(key, {}) | rule.options
    for weight in (weight for weight in weights if weight.key in chosen):
        if weight.size < (least := chosen[weight.key].get("min_size", min_size)):
            del chosen[weight.key]
            excluded.add(weight.key)
            reasons[weight.key] = f"fewer than min_size={least} values"
    return Selection(
        {key: chosen[key] for key in tiers if key in chosen},
        {key: reasons[key] for key in tiers if key not in chosen},
        excluded,
    )


def _similar(rule: Rule, keys: list[str]) -> str:
    """Lists the few keys that are most like the rule's pattern, in the model's order."""
    close = difflib.get_close_matches(rule.selector, keys, n=8, cutoff=0)
    shown = ", ".join(key for key in keys if key in close) or "none"
    more = f", and {len(keys) - len(close)} more" if len(keys) > len(close) else ""
    return f"The keys are: {shown}{more}."
