"""Scripts that describe the public API. They are for developers, and are not installed."""
