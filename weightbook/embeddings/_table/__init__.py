"""A dynamic table in memory: its rows, which worker holds them, and which keys it keeps."""
