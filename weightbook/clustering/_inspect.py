"""Reads the state of a clustered model."""

import keras
import numpy as np

from weightbook import _codebooks, _model
from weightbook._codebooks import Codebook, Content
from weightbook.clustering import _hints, _kinds, _report, _wrapper
from weightbook.clustering._weight import ClusteredWeight


def codebooks(model: keras.Layer) -> dict[str, Codebook]:
    """The codebook of each clustered weight, by its key.

    The indices are first brought up to date with the last training step. Under a
    strategy, the result is replica 0's.
    """
    return {key: weight.codebook() for key, weight in clustered_weights(model).items()}


def report(model: keras.Layer) -> _report.Report:
    """Says which weights of `model` are clustered and how, and why the others are not."""
    clustered = {key: _report.describe(w) for key, w in clustered_weights(model).items()}
    reasons = {}
    for wrapper in _wrapper.wrappers(model):
        plan = _wrapper.plan_of(wrapper)
        for weight in _model.weights(wrapper):
            reasons[id(weight.variable)] = plan.get(weight.key, "added after clustering")
    skipped = {
        weight.key: str(reasons.get(id(weight.variable), "not in a ClusterWeights wrapper"))
        for weight in _model.weights(model)
        if weight.key not in clustered
    }
    return _report.Report(clustered, skipped)


def clustered_weights(model: keras.Layer) -> dict[str, ClusteredWeight]:
    _model.check_layer(model, "model")
    sources = {w.key: _model.source_of(w.variable) for w in _model.weights(model)}
    return {key: source for key, source in sources.items() if source is not None}


def content_of(weight: _model.Weight, values: np.ndarray) -> Content:
    if recalled := _hints.recall(weight.variable, values):
        return recalled
    tier, _ = _kinds.classify(weight)
    # A bias that is still all zeros has not been clustered.
    if tier >= _kinds.Tier.STATE or (tier and values.min() == values.max()):
        return values
    axes = [_kinds.channel_axes(weight)]
    if values.ndim == 4:
        axes.append((1,))  # tfmot's channels, for a channels_first convolution.
    return _codebooks.find_codebook(values, filter(None, axes)) or values
