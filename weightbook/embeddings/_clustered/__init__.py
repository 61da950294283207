"""The rows of a clustered table: how they are fitted, decoded, searched, and updated by deltas."""
