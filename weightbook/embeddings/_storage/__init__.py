"""How a dynamic table is copied, saved and loaded. docs/shard-format.md describes the files."""
