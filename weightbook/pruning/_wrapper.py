"""The layer and the model that `prune_low_magnitude` returns."""

import dataclasses
import functools
import json
from typing import Any

import keras
import numpy as np

from weightbook import _model, _stacking
from weightbook._base import terminal
from weightbook._stacking import Start
from weightbook.pruning import _selection, _settings
from weightbook.pruning._policies import PruningPolicy
from weightbook.pruning._settings import Settings
from weightbook.pruning._transform import Clock, PrunedWeight

FORMAT_VERSION = 1


@dataclasses.dataclass
class Options:
    """What a wrapper is to do. The fields are like those of `clustering`'s.

    Attributes:
        policy: Only used to make `by_key`, and not saved.
    """

    defaults: Settings
    rules: list[_model.Rule]
    policy: PruningPolicy | None = None
    by_key: dict[str, Settings | str] | None = None
    start: Start = Start.FITTED


@keras.saving.register_keras_serializable("weightbook")
class PruneLowMagnitude(_model.Wrapper):
    """Runs a layer with some values of its kernels held at zero."""

    _stage = _model.Stage.PRUNED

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

    def _options_for_copy(self) -> Options:
        options: Options = _model.options_of(self)
        return dataclasses.replace(options, start=Start.BLANK if self.built else options.start)

    def get_config(self) -> dict[str, Any]:
        options: Options = _model.options_of(self)
        return {
            "format_version": FORMAT_VERSION,
            "name": self.name,
            "layer": keras.saving.serialize_keras_object(self.layer),
            # As text, which Keras leaves alone, whatever a user's schedule has in its config.
            "settings": json.dumps(options.defaults.to_config()),
            "overrides": json.dumps(_model.rules_to_config(options.rules, _settings.to_json)),
            "plan": json.dumps(_model.plan_to_config(options.by_key)),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        _model.check_format(config, "pruning", FORMAT_VERSION)
        # Weights with equal settings share them, so that a step evaluates their schedule once.
        settings_of = functools.cache(lambda text: Settings.from_config(json.loads(text)))
        plan = json.loads(config["plan"])
        options = Options(
            settings_of(config["settings"]),
            _model.rules_from_config(json.loads(config["overrides"]), _settings.from_json),
            by_key=_model.plan_from_config(plan, lambda each: settings_of(json.dumps(each))),
            start=Start.FITTED if plan is None else Start.QUICK,
        )
        layer = keras.saving.deserialize_keras_object(config["layer"], custom_objects)
        return _model.wrap(cls, layer, options, config["name"])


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
