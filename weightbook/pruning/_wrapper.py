"""The layer and the model that `prune_low_magnitude` returns."""

from typing import Any

import keras
import numpy as np

from weightbook import _model, _stacking, _transforms, _wrappers
from weightbook._base import terminal
from weightbook._transforms import substitution
from weightbook.pruning._selection import Options
from weightbook.pruning._transform import Clock, PrunedWeight


@keras.saving.register_keras_serializable("weightbook")
class PruneLowMagnitude(_stacking.SelectingWrapper):
    """Runs a layer with some values of its kernels held at zero."""

    _stage, _options_type = _transforms.Stage.PRUNED, Options
    _format_name, _format_version = "pruning", 2

    def _stacks(self, sources: dict[str, Any], chosen: dict[str, Any]) -> dict[str, Any]:
        clock = Clock()
        masks = {key: PrunedWeight(sources[key], each, clock) for key, each in chosen.items()}
        clusters = {key: each.clusters for key, each in chosen.items()}
        tops = _stacking.stacks(masks, clusters, _wrappers.options_of(self).start)
        self.pruning_steps = clock.steps
        return tops


@keras.saving.register_keras_serializable("weightbook")
class PrunedModel(PruneLowMagnitude, _wrappers.ModelWrapper):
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
        weight.key: float(np.mean(np.asarray(substitution.top_of(weight).final_values()) == 0))
        for weight in _model.weights(model)
        if _transforms.is_pruned(weight)
    }
