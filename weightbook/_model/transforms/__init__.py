"""Weight transforms, and how a variable comes to read as their result."""
