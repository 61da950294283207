"""`cluster_weights`, and `strip_clustering`, which undoes it."""

import inspect
import warnings
from collections.abc import Sequence
from typing import Any

import keras

from weightbook import _model, _stacking, _transforms, _wrappers
from weightbook._base import arguments
from weightbook._stacking import CentroidInitialization, GradientAggregation, Settings
from weightbook.clustering import _model_wrapper
from weightbook.clustering._wrapper import ClusterWeights, Options


def cluster_weights(
    to_cluster: Any,
    number_of_clusters: int,
    cluster_centroids_init: CentroidInitialization | str = CentroidInitialization.OPTIMAL,
    *,
    preserve_sparsity: bool = False,
    cluster_per_channel: bool = False,
    cluster_gradient_aggregation: GradientAggregation | str = GradientAggregation.SUM,
    overrides: _model.Overrides | None = None,
    min_size: int = 0,
    in_place: bool = False,
    name: str | None = None,
    input_shape: Sequence[int | None] | None = None,
    **unknown: Any,
) -> Any:
    """Gives each kernel of a model a few shared values, which go on training.

    >>> clustered = wb.cluster_weights(model, number_of_clusters=4)
    >>> clustered.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    >>> history = clustered.fit(x, y, verbose=0)
    >>> len(np.unique(wb.strip_clustering(clustered).get_layer("hidden").kernel))
    4

    Biases, normalization, depthwise kernels and LoRA adapters are left alone unless
    `overrides` asks for them. `report` lists what was done to each weight.

    Args:
        to_cluster: A model, a layer, or a list of layers. One that is not built yet is clustered
            when it is. Weights that are already clustered, or quantized by Keras, stay as they are.
        number_of_clusters: How many values a weight may have, from 2 to 65536.
        cluster_centroids_init: Where those values start.
        preserve_sparsity: Keep exactly the zeros that are there. They take one cluster. A pruned
            weight keeps its zeros without this, unless `overrides` sets it to False.
        cluster_per_channel: Give each output channel, or embedding row, its own values.
        cluster_gradient_aggregation: Whether a centroid's gradient is the sum or the mean
            of its members'.
        overrides: Other settings for some weights. Each key is a pattern such as
            `"block*/kernel"`, a layer's name, or a layer type. Its value is a dict of
            the arguments above and `min_size`, or None to leave those weights alone.
            `compress`'s `bits` and `granularity` work there too. Later entries win.
        min_size: Leave alone the weights that have fewer values than this.
        in_place: Cluster `to_cluster` itself, and not a copy of it.
        name: The name of the result, if not that of `to_cluster`.
        input_shape: The shape of one example, for a model that is not built yet, or for the first
            layer of a Sequential model.

    Returns:
        A model to compile, a `ClusterWeights` layer, or a list of them.

    Raises:
        ValueError: For a bad argument, or a model that cannot be clustered or copied.
    """
    arguments.reject_unknown(unknown, inspect.signature(cluster_weights).parameters)
    settings = Settings.of(
        number_of_clusters,
        cluster_centroids_init,
        preserve_sparsity,
        cluster_per_channel,
        cluster_gradient_aggregation,
        min_size,
    )
    rules = _model.parse_overrides(overrides, _stacking.parse)

    def wrap(layer: keras.Layer) -> ClusterWeights:
        return _wrap(layer, Options(settings, rules), name, input_shape)

    return _wrappers.wrap_each(to_cluster, "to_cluster", in_place, wrap, bool(rules or name))


def strip_clustering(model: Any) -> Any:
    """Returns the original architecture, with the clustered values as its weights.

    >>> stripped = wb.strip_clustering(wb.cluster_weights(model, 4))
    >>> type(stripped).__name__, len(np.unique(stripped.get_layer("hidden").kernel))
    ('Sequential', 4)

    The result is an uncompiled copy that needs nothing from weightbook, and `model` can
    go on training. It is distributed only if this is called in a strategy's scope.

    If the model is also pruned or quantized, it stays so.

    A model that was clustered in place because it cannot be copied is stripped in place.

    Args:
        model: A clustered model or layer, or a model with clustered layers in it.
    """
    return _stacking.strip(model, _transforms.Stage.CLUSTERED)


def cluster_scope() -> Any:
    """A scope in which Keras can load clustered models. Only .h5 files need it.

    >>> wb.cluster_weights(model, 4).save("model.h5")
    >>> with wb.clustering.cluster_scope():
    ...     loaded = keras.saving.load_model("model.h5")
    >>> list(wb.clustering.codebooks(loaded))
    ['hidden/kernel', 'logits/kernel']
    """
    return keras.saving.custom_object_scope(
        {"ClusterWeights": ClusterWeights, "ClusteredModel": _model_wrapper.ClusteredModel}
    )


def _wrap(
    layer: keras.Layer, options: Options, name: str | None, input_shape: Sequence[int | None] | None
) -> ClusterWeights:
    is_model = isinstance(layer, keras.Model)
    if isinstance(layer, ClusterWeights) and not is_model:  # As `clone_model` may pass one.
        if _wrappers.options_of(layer).defaults != options.defaults or options.rules:
            message = f"{layer.name} is already clustered, and keeps the settings that it has."
            warnings.warn(message, stacklevel=6)
        return layer
    wrapper = _model_wrapper.wrap(layer, options, name)
    _wrappers.set_input_shape(wrapper, input_shape)
    if is_model and wrapper.built and not _wrappers.transforms_of(wrapper):
        if isinstance(layer, _wrappers.Wrapper):
            _wrappers.check_before(layer, _transforms.Stage.CLUSTERED)
        warnings.warn(
            f"No weight of {layer.name} was clustered. weightbook.clustering.report says why.",
            stacklevel=6,
        )
    return wrapper
