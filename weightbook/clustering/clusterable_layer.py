"""The place where tfmot scripts find `ClusterableLayer`."""

from weightbook._stacking import ClusterableLayer

__all__ = ["ClusterableLayer"]
