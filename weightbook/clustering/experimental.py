"""The place where tfmot scripts find `preserve_sparsity` and `cluster_per_channel`."""

from typing import Any

from weightbook._stacking import CentroidInitialization
from weightbook.clustering import _cluster_weights

__all__ = ["cluster_weights"]


def cluster_weights(
    to_cluster: Any,
    number_of_clusters: int,
    cluster_centroids_init: CentroidInitialization | str = CentroidInitialization.OPTIMAL,
    preserve_sparsity: bool = False,
    cluster_per_channel: bool = False,
    **kwargs: Any,
) -> Any:
    """`weightbook.cluster_weights`, with two more arguments allowed by position.

    >>> clustered = wb.clustering.experimental.cluster_weights(model, 4, "linear", False, True)
    >>> wb.clustering.codebooks(clustered)["hidden/kernel"].centroids.shape  # One for each unit.
    (16, 4)
    """
    return _cluster_weights.cluster_weights(
        to_cluster,
        number_of_clusters,
        cluster_centroids_init,
        preserve_sparsity=preserve_sparsity,
        cluster_per_channel=cluster_per_channel,
        **kwargs,
    )
