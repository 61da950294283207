"""Replicas and workers."""

__all__: list[str] = []
