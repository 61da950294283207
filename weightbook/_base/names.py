"""The names that Keras makes up for layers."""

import re


def unnumbered(key: str) -> str:
    return re.sub(r"_\d+(?=/|$)", "", key)
