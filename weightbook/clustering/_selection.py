"""Which weights are clustered, and with which settings."""

import dataclasses
import warnings
from typing import Any

import keras

from weightbook import _model, _stacking
from weightbook._model import Weight
from weightbook._stacking import Settings, SettingsByKey


def choose_settings(
    root: keras.Layer, defaults: Settings, rules: list[_model.Rule]
) -> SettingsByKey:
    """A weight that a wrapper inside `root` has clustered keeps the settings that it has."""
    weights = _model.weights(root)
    classify_free = _model.unless_taken(_stacking.classify, root, _model.Stage.CLUSTERED)
    selection = _model.select(weights, classify_free, rules, defaults.min_size)
    return {
        weight.key: selection.skipped.get(weight.key)
        or _keeping_zeros(weight, defaults, selection.chosen[weight.key])
        for weight in weights
    }


def _keeping_zeros(weight: Weight, defaults: Settings, options: dict[str, Any]) -> Settings:
    """A pruned weight gets `preserve_sparsity`, unless a rule says otherwise."""
    settings = Settings.of(**defaults.options() | options)
    if settings.preserve_sparsity or "preserve_sparsity" in options or not _model.is_pruned(weight):
        return settings
    if settings.scheme.clusters > 2:
        return dataclasses.replace(settings, preserve_sparsity=True)
    warnings.warn(
        f"{weight.key} is pruned, and loses its zeros with 2 clusters. Give it 3 or more.",
        stacklevel=2,
    )
    return settings
