"""Reads the state of a clustered model."""

import keras

from weightbook.clustering import _checks, _report, _substitution, _walk, _wrapper
from weightbook.clustering._codebook import Codebook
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
        for weight in _walk.weights(wrapper):
            reasons[id(weight.variable)] = plan.get(weight.key, "added after clustering")
    skipped = {
        weight.key: str(reasons.get(id(weight.variable), "not in a ClusterWeights wrapper"))
        for weight in _walk.weights(model)
        if weight.key not in clustered
    }
    return _report.Report(clustered, skipped)


def clustered_weights(model: keras.Layer) -> dict[str, ClusteredWeight]:
    _checks.check_layer(model, "model")
    sources = {w.key: _substitution.source_of(w.variable) for w in _walk.weights(model)}
    return {key: source for key, source in sources.items() if source is not None}
