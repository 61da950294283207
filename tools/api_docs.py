"""Writes docs/api.md from the docstrings of the public names. `make docs` runs it."""

import ast
import enum
import functools
import inspect
import pathlib
import re
import textwrap
from collections.abc import Iterator
from typing import Any

import weightbook
from tools import public_api

PATH = pathlib.Path(__file__).absolute().parent.parent / "docs" / "api.md"

_INTRODUCTION = """\
# API reference

<!-- `make docs` writes this page from the docstrings. Change those, not this file. -->

To try any example on this page, run these lines first. The tests run every example that way.

```python
{setup}```

In a Python session, `help(wb.compress)` shows the same text, with the types of the arguments.
"""

_WIDTH = 100


def page() -> str:
    entries = public_api.functions_and_classes()
    modules = {name: value for name, value in public_api.names() if inspect.ismodule(value)}
    modules = {"": weightbook, **modules}
    blocks = [_INTRODUCTION.format(setup=public_api.EXAMPLE_SETUP)]
    blocks.append("\n".join(f"- {_link(name)}" for name in modules if name))
    for name, module in modules.items():
        blocks += [f"## {_full(name)}", *_markdown(module)]
        blocks += _module(name, module, entries)
    return "\n\n".join(block.strip("\n") for block in blocks if block) + "\n"


def _module(prefix: str, module: Any, entries: dict[str, Any]) -> Iterator[str]:
    """A table of all the module's names, and then an entry for each that is defined there."""
    homes = {id(value): name for name, value in entries.items()}
    rows, own = [], []
    for name in module.__all__:
        value, path = getattr(module, name), f"{prefix}.{name}".lstrip(".")
        if id(value) in homes:
            rows.append(f"| [`{name}`](#{_anchor(homes[id(value)])}) | {_summary(value)} |")
            own += [path] if homes[id(value)] == path else []
        elif not inspect.ismodule(value):
            rows.append(f"| `{name}` | The constant `{public_api.source(value)}`. |")
    yield "\n".join(["| Name | Summary |", "|---|---|", *rows])
    for path in own:
        yield f"### {_full(path)}"
        yield from _entry(path.rpartition(".")[2], entries[path])


def _entry(name: str, value: Any) -> Iterator[str]:
    if isinstance(value, enum.EnumMeta):
        yield "Members: " + ", ".join(f"`{member}`" for member in value.__members__) + "."
    else:
        yield _call(name, public_api.signature(value))
    yield from _markdown(value)
    members = public_api.members(value) if inspect.isclass(value) else {}
    for key, member in members.items():
        # A method without a docstring only overrides one of Keras's, such as `get_config`.
        if isinstance(member, property | functools.cached_property) and member.__doc__:
            yield f"#### {name}.{key}"
            yield from _markdown(member)
        elif inspect.isroutine(member) and member.__doc__:
            signature = public_api.signature(getattr(value, key), inspect.isfunction(member))
            yield f"#### {name}.{key}"
            yield _call(key, signature)
            yield from _markdown(member)


def _call(name: str, signature: str) -> str:
    """A code block with the signature, which has one parameter on each line if it is long."""
    if len(name + signature) > _WIDTH:
        parsed = ast.parse(f"def function{signature}: pass").body[0].args
        names = "|".join(p.arg for p in parsed.args + parsed.kwonlyargs)
        parameters = re.split(rf", (?=[*/]|(?:{names})\b)", signature[1:-1])
        signature = "(\n" + "".join(f"    {parameter},\n" for parameter in parameters) + ")"
    return f"```python\n{name}{signature}\n```"


def _markdown(value: Any) -> Iterator[str]:
    """A docstring's paragraphs. Examples become code blocks, and `Args:` and its like lists."""
    for paragraph in re.split(r"\n\s*\n", inspect.cleandoc(value.__doc__ or "")):
        first, _, rest = paragraph.partition("\n")
        if first.lstrip().startswith(">>>"):
            yield f"```pycon\n{textwrap.dedent(paragraph)}\n```"
        elif re.fullmatch(r"[A-Z][\w ]*:", first) and rest.startswith(" "):
            items = re.sub(r"(?m)^(\*{0,2}\w+(?:, \w+)*): ", r"- `\1`: ", textwrap.dedent(rest))
            yield f"**{first}**\n\n" + re.sub(r"(?m)^ +", "  ", items)
        else:
            yield paragraph


def _summary(value: Any) -> str:
    return " ".join(next(_markdown(value)).split()).replace("|", r"\|")


def _full(name: str) -> str:
    return f"wb.{name}" if name else "wb"


def _anchor(name: str) -> str:
    return _full(name).replace(".", "").lower()


def _link(name: str) -> str:
    return f"[`{_full(name)}`](#{_anchor(name)})"


if __name__ == "__main__":
    PATH.write_text(page(), "utf-8")
