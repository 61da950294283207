"""The record that `compress` leaves with a model, for `plan_of` and `weightbook inspect`.

It is JSON, and is stored in .keras and packed files, so its field names must stay.
"""

from typing import Any

from weightbook.compression._plan import Choice

# The most points in the curve of error against size. Each takes room in the packed file.
CURVE_POINTS = 15


def for_weight(choice: Choice | None, sensitivity: float) -> dict[str, Any]:
    """The entry of one weight, apart from the statistics of its values."""
    return {"plan": choice and [choice.bits, choice.granularity], "sensitivity": sensitivity}


def for_model(kind: str | None, curve: list[Any], size: int, error: float) -> dict[str, Any]:
    """The summary. `curve` has the estimated `[size, error]` of other ways to compress it."""
    return {"outputs": kind, "curve": curve, "size": size, "error": error}
