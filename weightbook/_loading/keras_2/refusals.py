"""Why a model cannot be opened, and what its user can do."""

import contextlib
import re
from collections.abc import Iterator

_IMPORT = "Pass --import with the file that defines it, or in Python give it in custom_objects."
REBUILD = "Build the model in Keras 3, and give its set_weights what get_weights gives in tf-keras."


class Refusal(Exception):
    """Its text is one line, with the cause and a remedy."""


def unknown(name: str) -> str:
    return f"{name} is unknown. {_IMPORT}"


@contextlib.contextmanager
def blaming(name: str, class_name: str) -> Iterator[None]:
    """Names the innermost layer at which anything goes wrong."""
    try:
        yield
    except _Blamed:
        raise
    except Refusal as error:
        raise _Blamed(f"in the layer {name}, {error}") from error
    except Exception as error:  # A layer's own code may raise anything.
        text = re.sub(r"\x1b\[\d+m", "", str(error)).split("Arguments received by")[0]
        cause = " ".join(text.split())[:300].rstrip(".") or type(error).__name__
        raise _Blamed(
            f"the layer {name} fails in Keras 3 ({cause}). Write a Keras 3 class {class_name} that "
            f"computes the same. {_IMPORT}"
        ) from error


class _Blamed(Refusal):
    pass
