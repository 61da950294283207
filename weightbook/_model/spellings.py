"""`cluster_weights` and `compress` each take the other's words in `overrides`."""

from collections.abc import Mapping
from typing import Any

from weightbook._base import arguments
from weightbook._base.packing import MAX_CLUSTERS, index_bits


def in_clusters(given: Mapping[str, Any]) -> dict[str, Any]:
    """The same options, with `number_of_clusters` and `cluster_per_channel`."""
    options = _with_one_spelling(given)
    if "bits" in options:
        bits = arguments.integer("bits", options.pop("bits"), 1, index_bits(MAX_CLUSTERS))
        options["number_of_clusters"] = 2**bits
    if (granularity := options.pop("granularity", None)) is not None:
        arguments.one_of("Outside compress, granularity", granularity, ("tensor", "channel"))
        options["cluster_per_channel"] = granularity == "channel"
    return options


def in_bits(given: Mapping[str, Any]) -> dict[str, Any]:
    """The same options, with `bits` and `granularity`."""
    options = _with_one_spelling(given)
    if "number_of_clusters" in options:
        k = arguments.integer("number_of_clusters", options.pop("number_of_clusters"), 2)
        options["bits"] = index_bits(k)
        if k != 2 ** options["bits"]:
            raise ValueError(f"number_of_clusters must be a power of two here; got {k}.")
    if "cluster_per_channel" in options:
        per_channel = arguments.flag("cluster_per_channel", options.pop("cluster_per_channel"))
        options["granularity"] = "channel" if per_channel else "tensor"
    return options


def _with_one_spelling(options: Mapping[str, Any]) -> dict[str, Any]:
    for first, second in ("bits", "number_of_clusters"), ("granularity", "cluster_per_channel"):
        if first in options and second in options:
            raise ValueError(f"{first} and {second} say the same thing. Give only one of them.")
    return dict(options)
