"""Weight transforms, and the wrapper that applies them."""
