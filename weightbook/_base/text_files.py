"""Reads a text file in any encoding that an editor or a spreadsheet saves."""

import importlib.util
import pathlib
import re

from weightbook._base import files, terminal

# Excel's "CSV" is in the code page of the user's Windows, and its "Unicode Text" is UTF-16.
_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "mac-roman"),
    *(f"cp{page}" for page in (874, 932, 949, *range(1250, 1259))),
    *("gb18030", "big5"),
)
# Numbers say nothing about a language, and a table's many would outweigh its few words.
_NUMBERS_TO_SPACES = bytes.maketrans(b"0123456789.,;", b" " * 13)


def check_installed(path: str, *modules: str) -> None:
    if not all(map(importlib.util.find_spec, modules)):
        raise ImportError(f"Reading {path} needs the extra `data`: pip install 'weightbook[data]'")


def read(path: str) -> str:
    """The file's text, with each line ended by a line feed alone."""
    import chardet

    with files.readable(path) as local:
        data = pathlib.Path(local).read_bytes()
    words = b" ".join(w for w in data.translate(_NUMBERS_TO_SPACES).split() if not w.isascii())
    found = chardet.detect(words, max_bytes=len(words) + 1, include_encodings=_ENCODINGS)
    encoding = found["encoding"] or "utf-8"
    try:
        text = re.sub("\r\n?", "\n", data.decode(encoding))
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} cannot be read as text ({error}). Save it as UTF-8.") from error
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"Line {line} of {path} holds a zero byte. Save it as UTF-8 without any.")
    if not text.strip():
        raise ValueError(f"{path} is empty. Give a file with an example on each line.")
    if not encoding.lower().startswith("utf"):
        example = words.split()[0].decode(encoding, "replace")[:40]
        print(terminal.printable(f"Reading {path} as {encoding}, in which it has {example!r}"))
    return text


def lines(path: str) -> list[str]:
    """Those that are not empty."""
    return [line.strip() for line in read(path).split("\n") if line.strip()]


def paragraphs(path: str) -> list[str]:
    """The same lines, each with all the white space after it."""
    return re.findall(r"\s*\S.*\n?(?:[^\S\n]*\n)*", read(path))
