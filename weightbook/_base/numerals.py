"""Reads a table's numbers from text, with a decimal point or comma and any thousands separator."""

import decimal
import re
from collections.abc import Sequence

import numpy as np

_TRUTH_VALUES = {"true": "1", "false": "0"}
_SPACERS = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}\u2019"
_INT64 = np.iinfo(np.int64)
# From this size on, Excel writes a whole number with an exponent and only its first digits.
_ROUNDED_BY_EXCEL = 10**11


class BadCell(ValueError):
    """A cell is no number, or may be either of two. The message says why, and what to do."""

    def __init__(self, column: int, row: int, why: str) -> None:
        super().__init__(why)
        self.column, self.row = column, row


class _Style:
    """One way to write numbers."""

    def __init__(self, point: str, thousands: str) -> None:
        gap = f"[{thousands}{_SPACERS}]"
        # In India, the groups before the last have two digits.
        grouped = rf"(?!0)\d{{1,3}}(?:{gap}\d{{3}})+|(?!0)\d\d?(?:{gap}\d\d)+{gap}\d{{3}}"
        digits = rf"(?:\d+|{grouped})(?:[{point}]\d*)?|[{point}]\d+"
        self.fits = re.compile(rf"[-+]?(?:{digits})(?:e[-+]?\d{{1,3}})?").fullmatch
        self.to_plain = str.maketrans(point, ".", thousands + _SPACERS)


_POINT, _COMMA = _Style(".", ","), _Style(",", ".")


def is_number(text: str) -> bool:
    text = text.lower()
    return bool(_POINT.fits(text) or _COMMA.fits(text))


def parse(
    columns: Sequence[Sequence[str]], are_whole: Sequence[bool], may_have_decimal_comma: bool
) -> list[np.ndarray]:
    """An array for each column. One of whole numbers is exact, and is int64 if they fit.

    1,234 is read as the rest of its column shows, or else the rest of the table. So is 1.234, which
    has a decimal point if nothing shows, unless `may_have_decimal_comma`. `are_whole` says which
    columns are meant to be whole, such as ids.

    Raises:
        BadCell: For the first cell that cannot be read for sure.
    """
    shown = [_style_shown(_cleaned(cells), i) for i, cells in enumerate(columns)]
    styles, arrays = set(shown) - {None}, []
    of_table = next(iter(styles)) if len(styles) == 1 else None
    for i, (column, style) in enumerate(zip(columns, shown, strict=True)):
        cells, style = _cleaned(column), style or of_table
        if not style:
            _check_certain(cells, i, ",." if may_have_decimal_comma else ",")
        to_plain = (style or _POINT).to_plain
        arrays.append(_values([cell.translate(to_plain) for cell in cells], i, are_whole[i]))
    return arrays


def _cleaned(cells: Sequence[str]) -> list[str]:
    lower = (cell.strip().lower().replace("\N{MINUS SIGN}", "-") for cell in cells)
    return [_TRUTH_VALUES.get(cell, cell) for cell in lower]


def _style_shown(cells: list[str], column: int) -> _Style | None:
    """The only style that all the cells fit, or None if they fit both."""
    shown, witness = None, ""
    for row, cell in enumerate(cells):
        if cell.isdecimal() or (shown and shown.fits(cell)):
            continue
        fitting = [style for style in (_POINT, _COMMA) if style.fits(cell)]
        if not fitting:
            why = "where a number is needed. Correct it, as in 1234.5, or leave that row out"
            raise BadCell(column, row, why)
        if shown:
            why = f"and an earlier one is {witness!r}. Use one decimal mark in the whole column"
            raise BadCell(column, row, why)
        if len(fitting) == 1:
            shown, witness = fitting[0], cell
    return shown


def _check_certain(cells: list[str], column: int, marks: str) -> None:
    """In cells that fit both styles, a mark may be for decimals or for thousands."""
    for row, cell in enumerate(cells):
        if any(mark in cell for mark in marks):
            small, large = cell.replace(",", "."), re.sub("[.,]", "", cell)
            raise BadCell(
                column,
                row,
                f"which may be {small} or {large}. If it is {small}, write it as {cell}0. If not, "
                "save the table without thousands separators",
            )


def _values(cells: list[str], column: int, is_whole: bool) -> np.ndarray:
    floats = np.array(list(map(float, cells)))
    if not is_whole and any("." in cell or "e" in cell for cell in cells):
        return floats
    # A float has only 53 bits, and an id may have 64.
    exact = list(map(decimal.Decimal, cells))
    for row, number in enumerate(exact):
        if is_whole and abs(number) >= _ROUNDED_BY_EXCEL and int(number.as_tuple().exponent) > 0:
            why = "which has lost its last digits. Save that column as text, or with all its digits"
            raise BadCell(column, row, why)
    if any(abs(number) >= 2**64 or number != int(number) for number in exact):
        return floats
    whole = list(map(int, exact))
    fits = all(_INT64.min <= number <= _INT64.max for number in whole)
    return np.array(whole, np.int64 if fits else object)
