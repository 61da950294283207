"""The layer and the model that `prune_low_magnitude` returns."""

import dataclasses
from typing import Any

import keras
import numpy as np

from weightbook import _model, _stacking
from weightbook._base import terminal
from weightbook.pruning import _selection, _settings
from weightbook.pruning._policies import PruningPolicy
from weightbook.pruning._settings import Settings
from weightbook.pruning._transform import Clock, PrunedWeight


@dataclasses.dataclass
class Options(_stacking.Options):
    """`policy` is only used to make `by_key`, and is not saved."""

    read_settings = Settings.from_config
    rule_to_json, rule_from_json = _settings.to_json, _settings.from_json

    policy: PruningPolicy | None = None


@keras.saving.register_keras_serializable("weightbook")
class PruneLowMagnitude(_stacking.PlannedWrapper):
    """Runs a layer with some values of its kernels held at zero."""

    _stage, _options_type = _model.Stage.PRUNED, Options
    _format_name, _format_version = "pruning", 2

    def _create_transforms(self) -> list[Any]:
        options: Options = _model.options_of(self)
        by_key = options.by_key or _selection.choose_settings(
            self.layer, options.defaults, options.rules, options.policy
        )
        chosen = {key: item for key, item in by_key.items() if isinstance(item, Settings)}
        sources, clock = self._sources(chosen), Clock()
        masks = {key: PrunedWeight(sources[key], each, clock) for key, each in chosen.items()}
        clusters = {key: each.clusters for key, each in chosen.items()}
        tops = _stacking.stacks(masks, clusters, options.start)
        self.pruning_steps, options.by_key = clock.steps, by_key
        return list(tops.values())


@keras.saving.register_keras_serializable("weightbook")
class PrunedModel(PruneLowMagnitude, _model.ModelWrapper):
    """What `prune_low_magnitude` returns for a model."""

    def _in_words(self) -> str:
        rows = [(key, f"{share:.1%} zeros") for key, share in sparsity(self).items()]
        return f"Pruned ({len(rows)})\n{terminal.format_table(rows, indent=2)}"


def sparsity(model: keras.Layer) -> dict[str, float]:
    """The share of zeros in each pruned weight, by its key. The model may have been stripped.

    >>> pruned = wb.pruning.prune_low_magnitude(model, wb.pruning.ConstantSparsity(0.75, 0))
    >>> outputs = pruned(x, training=True)
    >>> wb.pruning.sparsity(pruned)
    {'hidden/kernel': 0.75, 'logits/kernel': 0.75}
    """
    _model.check_layer(model, "model")
    return {
        weight.key: float(np.mean(np.asarray(_model.top_of(weight).final_values()) == 0))
        for weight in _model.weights(model)
        if _model.is_pruned(weight)
    }
