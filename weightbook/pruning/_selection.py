"""Which weights are pruned, and with which settings."""

import abc
import dataclasses
from typing import Any

from weightbook import _model, _stacking
from weightbook._model import Tier, Weight
from weightbook.pruning import _settings
from weightbook.pruning._policies import PruningPolicy
from weightbook.pruning._settings import Settings


class PrunableLayer(abc.ABC):
    """An optional base for a Keras layer, which replaces the default choice of weights.

    >>> class WithBias(keras.layers.Dense, wb.pruning.PrunableLayer):
    ...     def get_prunable_weights(self):
    ...         return [self.kernel, self.bias]
    >>> layer = wb.pruning.prune_low_magnitude(WithBias(16))
    >>> layer.build((None, 8))
    >>> list(wb.pruning.sparsity(layer))
    ['kernel', 'bias']
    """

    @abc.abstractmethod
    def get_prunable_weights(self) -> list[Any]:
        """Returns the variables to prune."""


@dataclasses.dataclass
class Options(_stacking.Options):
    """`policy` is only used to make `by_key`, and is not saved."""

    read_settings = Settings.from_config
    rule_to_json, rule_from_json = _settings.to_json, _settings.from_json

    policy: PruningPolicy | None = None

    def classify(self, weight: Weight) -> tuple[Tier, str]:
        # As in tfmot, having the method is enough.
        lists = [x for x in weight.ancestors if hasattr(x, "get_prunable_weights")]
        is_listed = any(v is weight.variable for x in lists for v in x.get_prunable_weights())
        found = _model.classify_listed(weight, is_listed, bool(lists), "get_prunable_weights")
        if found[0] is Tier.KERNEL and self.policy and not self.policy.allow_pruning(weight.layer):
            return Tier.SENSITIVE, "not allowed by the policy"
        return found

    def settings(self, weight: Weight, changes: dict[str, Any]) -> Settings:
        return dataclasses.replace(self.defaults, **changes, clusters=_clusters(weight))


def _clusters(weight: Weight) -> _stacking.Settings | None:
    """The settings that keep a stripped weight clustered. Zero becomes one of its clusters."""
    found = _stacking.found_settings(weight)
    if not isinstance(found, _stacking.Settings):
        return None
    if found.preserve_sparsity or found.scheme.can_gain_zeros:
        return _stacking.settings_for(found.spec(weight), preserve_sparsity=True)
    raise ValueError(
        f"{weight.key} has a codebook from compress that cannot hold zeros, so pruning would lose "
        "it. Prune the float model and compress that, or use compress(sparsity=...)."
    )
