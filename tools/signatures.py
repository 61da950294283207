"""Records the public API of a release, and finds the changes that would break its users.

At a release, `python -m tools.signatures > tests/released_signatures.json` stores the names,
their signatures and the command's flags. tests/signatures_test.py compares the code with that.
"""

import argparse
import ast
import dataclasses
import enum
import functools
import inspect
import json
from collections.abc import Iterator
from typing import Any

import _weightbook_main
import weightbook
from tools import public_api

# The special methods that users reach through Python's syntax.
_OPERATORS = "__call__", "__delitem__", "__getitem__", "__iter__", "__len__", "__setitem__"


def python_api() -> dict[str, str]:
    """Describes each public name, and each public member of a class."""
    api = {}
    for name, value in public_api.names():
        members = _member_names(value) if inspect.isclass(value) else []
        for path in name, *(f"{name}.{member}" for member in members):
            api[path] = describe(weightbook, path)
    return api


def _member_names(cls: type) -> list[str]:
    fields = [f.name for f in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    constants = cls.__members__ if issubclass(cls, enum.Enum) else []
    names = {*public_api.members(cls), *fields, *constants}
    operators = [name for name in _OPERATORS if inspect.isfunction(vars(cls).get(name))]
    return sorted(name for name in names if not name.startswith("_")) + operators


def describe(root: Any, path: str) -> str:
    """Says what a dotted name is, as in "def (model, path)", or raises AttributeError."""
    *parents, name = path.split(".")
    owner = functools.reduce(getattr, parents, root)
    in_class = inspect.isclass(owner)
    if in_class and any(name in inspect.get_annotations(base) for base in owner.__mro__):
        return "attribute"
    value = getattr(owner, name)
    if inspect.ismodule(value):
        return "module" if name in owner.__all__ else "module outside __all__"
    if isinstance(value, enum.Enum):
        return f"{public_api.source(value)} = {value.value!r}"
    if isinstance(value, property) and value.fset:
        return "settable attribute"
    if isinstance(value, property | functools.cached_property):
        return "attribute"
    if inspect.isclass(value):
        return "enum" if issubclass(value, enum.Enum) else f"class {public_api.signature(value)}"
    if callable(value):
        takes_self = in_class and inspect.isfunction(inspect.getattr_static(owner, name))
        return f"def {public_api.signature(value, bound=takes_self)}"
    return public_api.source(value)


def python_changes(released: dict[str, str], root: Any = weightbook) -> Iterator[str]:
    """Yields a line for each released name that no longer works as it did."""
    for path, old in released.items():
        try:
            new = describe(root, path)
        except AttributeError:
            yield f"{path} is gone"
            continue
        if not _is_compatible(old, new):
            yield f"{path} was `{old}`, and is now `{new}`"


def _is_compatible(old: str, new: str) -> bool:
    old_kind, _, old_signature = old.partition(" ")
    new_kind, _, new_signature = new.partition(" ")
    if old_kind == new_kind and old_kind in ("def", "class"):
        return _takes_the_same_calls(_Parameters(old_signature), _Parameters(new_signature))
    return new in (old, f"settable {old}")


class _Parameters:
    """A parsed signature. `defaults` has every named parameter, with None for a required one."""

    def __init__(self, signature: str) -> None:
        parsed = ast.parse(f"def function{signature}: pass").body[0].args
        self.positional = [p.arg for p in parsed.posonlyargs + parsed.args]
        self.keywords = {p.arg for p in parsed.args + parsed.kwonlyargs}
        self.star_args, self.star_kwargs = bool(parsed.vararg), bool(parsed.kwarg)
        required = [None] * (len(self.positional) - len(parsed.defaults))
        names = self.positional + [p.arg for p in parsed.kwonlyargs]
        values = required + parsed.defaults + parsed.kw_defaults
        self.defaults = {n: v and ast.unparse(v) for n, v in zip(names, values, strict=True)}


def _takes_the_same_calls(old: _Parameters, new: _Parameters) -> bool:
    # A new positional parameter would take what used to go into *args.
    positional = new.positional if old.star_args else new.positional[: len(old.positional)]
    added = new.defaults.keys() - old.defaults.keys()
    return (
        positional == old.positional
        and old.keywords <= new.keywords
        and (new.star_args or not old.star_args)
        and (new.star_kwargs or not old.star_kwargs)
        and all(value in (None, new.defaults[name]) for name, value in old.defaults.items())
        and all(new.defaults[name] is not None for name in added)
    )


def flags(parser: argparse.ArgumentParser, command: str = "weightbook") -> dict[str, Any]:
    """Describes each flag and positional argument. argparse has no public way to list them."""
    found = {}
    positional = [action for action in parser._actions if not action.option_strings]
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                found |= flags(subparser, f"{command} {name}")
            continue
        groups = [g._group_actions for g in parser._mutually_exclusive_groups]
        rivals = [a for group in groups if action in group for a in group if a is not action]
        for name in action.option_strings or [f"argument {positional.index(action) + 1}"]:
            found[f"{command} {name}"] = {
                "values": 1 if action.nargs is None else action.nargs,
                "repeats": isinstance(action, argparse._AppendAction),
                "required": action.required and action.nargs != argparse.REMAINDER,
                "default": repr(action.default),
                "choices": action.choices and list(action.choices),
                "excludes": [f"{command} {a.option_strings[-1]}" for a in rivals],
            }
    return found


def flag_changes(released: dict[str, Any], current: dict[str, Any]) -> Iterator[str]:
    """Yields a line for each change that would break a released command line."""
    for name, old in released.items():
        if name not in current:
            yield f"{name} is gone"
        elif not _is_compatible_flag(old, current[name], released):
            yield f"{name} was {old}, and is now {current[name]}"
    for name, new in current.items():
        command = " ".join(name.split()[:2])
        if new["required"] and name not in released and f"{command} --help" in released:
            yield f"{name} is new and required"


def _is_compatible_flag(old: dict[str, Any], new: dict[str, Any], released: dict[str, Any]) -> bool:
    return (
        all(old[key] == new[key] for key in ("values", "repeats", "default"))
        and (old["required"] or not new["required"])
        and (not new["choices"] or set(old["choices"] or [None]) <= set(new["choices"]))
        and set(new["excludes"]) & set(released) <= set(old["excludes"])
    )


def command_flags() -> dict[str, Any]:
    return flags(_weightbook_main._parser())


def main() -> None:
    # One entry on each line keeps a diff of the file readable.
    sections = []
    for title, entries in ("python", python_api()), ("command", command_flags()):
        lines = (f"    {json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items())
        sections.append(f'  "{title}": {{\n' + ",\n".join(lines) + "\n  }")
    print("{\n" + ",\n".join(sections) + "\n}")


if __name__ == "__main__":
    main()
