"""`ClusterWeights` around a whole model."""

from typing import Any

import keras

from weightbook import _wrappers
from weightbook._stacking import Settings, Start
from weightbook.clustering import _report
from weightbook.clustering._wrapper import ClusterWeights, Options


@keras.saving.register_keras_serializable("weightbook")
class ClusteredModel(ClusterWeights, _wrappers.ModelWrapper):
    """What `cluster_weights` returns for a model."""

    def _in_words(self) -> str:
        return str(_report.report(self))


def wrap(layer: keras.Layer, options: Options, name: str | None = None) -> ClusterWeights:
    """Wraps `layer` itself. The wrapper of a model is a model too."""
    cls = ClusteredModel if isinstance(layer, keras.Model) else ClusterWeights
    return _wrappers.wrap(cls, layer, options, name)


def wrap_with_settings(layer: keras.Layer, by_key: dict[str, Any]) -> ClusterWeights:
    """Wraps `layer` itself, with blank codebooks for `assign_weight` to fill."""
    # `by_key` settles every weight, so the defaults are never used.
    return wrap(layer, Options(Settings.of(2), [], by_key, Start.BLANK))
