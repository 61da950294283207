"""Text for a terminal."""


def readable_size(size: float) -> str:
    for unit, factor in ("GB", 1e9), ("MB", 1e6), ("kB", 1e3):
        if size >= factor:
            return f"{size / factor:.1f} {unit}"
    return f"{size} B"


def printable(text: str) -> str:
    """Spells out control characters, so that a name from a file cannot drive the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
