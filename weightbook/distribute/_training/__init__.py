"""`fit`, `evaluate` and `predict` on many replicas. Start reading at `trainer`."""
