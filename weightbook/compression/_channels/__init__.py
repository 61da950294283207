"""`prune_channels`. Start with pruning.py."""
