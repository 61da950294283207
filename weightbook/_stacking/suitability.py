"""Which weights can be clustered, and which kinds of codebook each can hold."""

from weightbook import _model
from weightbook._codebooks import Spec
from weightbook._model import Tier, Weight
from weightbook._stacking.clusterable_layer import ClusterableLayer
from weightbook._stacking.transforms.algorithm import ClusteringAlgorithm


def classify(weight: Weight) -> tuple[Tier, str]:
    """`_model.classify`, except that a `ClusterableLayer` says which of its weights are kernels."""
    has_list = isinstance(weight.layer, ClusterableLayer)
    return _model.classify_listed(
        weight, bool(_listing(weight)), has_list, "get_clusterable_weights"
    )


def custom_algorithm(weight: Weight) -> type[ClusteringAlgorithm] | None:
    """The algorithm that a `ClusterableLayer` has for this weight, if any."""
    listing = _listing(weight)
    return listing[0].get_clusterable_algorithm(listing[1]) if listing else None


def can_be_grouped(weight: Weight) -> bool:
    """Whether the weight's channels can share codebooks, each channel with a scale of its own."""
    # Half floats are too coarse to be scaled. A constraint cannot move a centroid that is shared
    # by channels of different scales.
    variable = weight.variable
    is_suitable = variable.dtype == "float32" and variable.constraint is None
    return is_suitable and weight.channel_axes is not None


def can_be_on_grid(weight: Weight) -> bool:
    axis = weight.channel_axes
    return weight.variable.dtype == "float32" and 0 < len(axis or ()) < len(weight.variable.shape)


def can_hold(weight: Weight, spec: Spec) -> bool:
    """Whether the weight can be trained with this kind of codebook."""
    return spec.is_plain or (can_be_on_grid if spec.is_grid else can_be_grouped)(weight)


def _listing(weight: Weight) -> tuple[ClusterableLayer, str] | None:
    """The `ClusterableLayer` that asks for this weight, and the name that it gives it."""
    for layer in reversed(weight.ancestors):
        if isinstance(layer, ClusterableLayer):
            for name, variable in layer.get_clusterable_weights():
                if variable is weight.variable:
                    return layer, name
    return None
