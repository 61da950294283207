"""Files, argument checks and terminal output. It offers its modules."""
