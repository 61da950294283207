"""Reads a .csv or .tsv file: finds its header, and gives the cells below it as text."""

import collections
import csv
import io
import itertools
import re
from collections.abc import Callable
from typing import Any

from weightbook._base import numerals, text_files

SUFFIXES = ".csv", ".tsv"
_SEPARATORS = [",", ";", "\t", "|"]
# Stands in for the separator of a table with one column.
_NO_SEPARATOR = "\x1f"  # ASCII's own, which no one types.
# The separator is found from so many characters, and the header among so many rows.
_SAMPLE_LENGTH, _SAMPLE_ROWS = 50_000, 200
# A mark before three digits, as in 1'234, that cannot be a separator.
_DIGIT_GROUPS = re.compile(r"(?<=\d)[^\w\t\n,;|](?=\d{3}\b)")

# Each row's cells, by the number of the line on which it starts.
_Rows = dict[int, list[str]]


def read(path: str, is_header: Callable[[list[str]], bool] = lambda cells: False) -> Any:
    """A DataFrame of text, so that the model's inputs decide its types, and "NA" or "007" stays.

    Its index is the line numbers. `is_header` knows a header by the names that the caller needs.
    The index that pandas writes has no title, and is the column "".
    """
    text_files.check_installed(path, "clevercsv", "pandas")
    import pandas as pd

    text = text_files.read(path)
    is_one_name = is_header([text.lstrip().partition("\n")[0].strip()])
    separator = _NO_SEPARATOR if is_one_name else _separator(text, path)
    rows = _rows(text, separator, path)
    start = _header_line(rows, is_header)
    titles = rows.get(start, [])
    rows = {line: cells for line, cells in rows.items() if line > start}
    if not rows:
        raise ValueError(f"{path} needs a header, and rows below it.")
    if _are_numbers(titles) and not _are_numbered(titles):
        raise ValueError(
            f"Line {start} of {path} has numbers where its header should be. Add a header that "
            "names each column."
        )
    kept = [i for i, title in enumerate(titles) if title or not i]
    for line, cells in rows.items():
        if len(cells) <= kept[-1] or any(cells[len(titles) :]):
            raise ValueError(
                f"Line {line} of {path} has {len(cells)} cells, and the header on line {start} "
                f"has {len(titles)}: {separator.join(cells)[:60]!r}. Mend or remove that line. A "
                "cell that holds a separator needs quotes around it."
            )
    table = pd.DataFrame(
        [[cells[i] for i in kept] for cells in rows.values()],
        pd.Index(list(rows), name="line"),
        [titles[i] for i in kept],
        dtype=object,
    )
    # Where the comma is the decimal mark, spreadsheets separate the cells with one of these.
    table.attrs["may_have_decimal_comma"] = separator in ";\t"
    return table


def _separator(text: str, path: str) -> str:
    import clevercsv

    sample = text[:_SAMPLE_LENGTH]
    # The library would choose a separator that only some sentence holds, rather than none.
    choices = [each for each in _SEPARATORS if _makes_columns(sample, each)]
    if len(choices) < 2:
        return choices[0] if choices else _NO_SEPARATOR
    # It would also try other marks as quotes and escapes, and knows few ways to group digits.
    plain = re.sub(r'[^-\d.,;\t|"\n ]', "x", _DIGIT_GROUPS.sub("", sample))
    dialect = clevercsv.Detector().detect(plain, delimiters=choices, method="consistency")
    if not (dialect and dialect.delimiter):
        raise ValueError(
            f"It is not clear whether {' or '.join(map(repr, choices))} separates the cells of "
            f"{path}. Save it with each cell in quotes."
        )
    return dialect.delimiter


def _makes_columns(sample: str, separator: str) -> bool:
    """Whether most rows below any titles have it, and not just as the comma of 1,5."""
    rows = [r for r in csv.reader(io.StringIO(sample), delimiter=separator) if "".join(r).strip()]
    if len(sample) == _SAMPLE_LENGTH:  # The last row is cut short.
        rows = rows[:-1] or rows
    titles = list(itertools.takewhile(lambda row: len(row) == 1, rows))
    if len(rows) < len(titles) + 2:
        return len(rows) == 1 and not titles
    header, *below = rows[len(titles) :]
    if len(titles) == 1 and _are_numbers(header):
        return False
    return 2 * sum(len(row) > 1 for row in below) > len(below)


def _rows(text: str, separator: str, path: str, quoting: Any = csv.QUOTE_MINIMAL) -> _Rows:
    """Those that are not empty. A quote that may have swallowed rows is an error."""
    lines, rows, line = text.split("\n"), _Rows(), 1
    # Unless it is strict, a stray quote runs on to the next one, and takes all the rows between.
    reader = csv.reader(
        io.StringIO(text), delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True
    )
    usual = "\t" if path.lower().endswith(".tsv") else ","
    mark = usual if separator == _NO_SEPARATOR else separator
    limit, long_row = csv.field_size_limit(min(len(text) + 1, 2**31 - 1)), None
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                rows[line] = cells
            long_row = long_row or (line if reader.line_num > line else None)
            line = reader.line_num + 1
    except csv.Error:
        if mark == "\t" and quoting != csv.QUOTE_NONE:  # In plain TSV, a quote is just a letter.
            return _rows(text, separator, path, csv.QUOTE_NONE)
        raise _stray_quote(path, line, lines) from None
    finally:
        csv.field_size_limit(limit)
    if long_row:
        # If each line is a whole row by itself, two stray quotes fit as well as a long cell.
        widths = {each.count(mark) + 1 for each in lines[long_row - 1 :] if each.strip()}
        if widths == {len(rows.get(long_row, ()))}:
            raise _stray_quote(path, long_row, lines)
    return rows


def _stray_quote(path: str, line: int, lines: list[str]) -> ValueError:
    return ValueError(
        f"Line {line} of {path} has a quote that does not end with its cell on that line: "
        f"{lines[line - 1][:60]!r}. Remove the quote, or write it twice and put the cell in quotes."
    )


def _header_line(rows: _Rows, is_header: Callable[[list[str]], bool]) -> int:
    """Above a header there may be titles, which do not have a cell for each column."""
    top = dict(zip(range(_SAMPLE_ROWS), rows.items(), strict=False)).values()
    counts = collections.Counter(i for _, cells in top for i, cell in enumerate(cells) if cell)
    used = {i for i, count in counts.items() if i and 2 * count >= max(counts.values())}
    named = (line for line, cells in top if is_header(cells))
    full = (line for line, cells in top if all(i < len(cells) and cells[i] for i in used))
    return next(named, None) or next(full, None) or min(rows, default=0)


def _are_numbers(cells: list[str]) -> bool:
    return all(map(numerals.is_number, filter(None, cells)))


def _are_numbered(titles: list[str]) -> bool:
    """Whether pandas wrote them for columns that have no names."""
    names = titles[1:] if not titles[0] else titles
    return len(titles) > 1 and names == [str(i) for i in range(len(names))]
