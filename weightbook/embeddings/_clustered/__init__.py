"""The rows of a clustered table: how they are packed, searched, and updated by deltas."""
