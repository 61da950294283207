"""Decides which stored table goes into which table of a model.

Tables are matched by name. One that was given no name, or that shares its name with another, is
matched by its place in the model, as ordinary weights are.
"""

import collections
import contextlib
import contextvars
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from weightbook.embeddings._table import names

# While Keras loads a model's weights: the tables that were matched by name, by their stored names.
_targets = contextvars.ContextVar[Mapping[str, Any]]("targets")


def match(
    ours: Mapping[Any, str], theirs: Mapping[Any, str], places: Iterable[tuple[Any, Any]]
) -> dict[Any, Any]:
    """Pairs the keys of two dicts of names. `places` has the pairs that are in the same place."""
    pairs = by_name(ours, theirs)
    taken = set(pairs.values())
    for our, their in places:
        is_free = our in ours and their in theirs and our not in pairs and their not in taken
        if is_free and _may_be_same(ours[our], theirs[their]):
            pairs[our] = their
            taken.add(their)
    return pairs


def by_name(ours: Mapping[Any, str], theirs: Mapping[Any, str]) -> dict[Any, Any]:
    """The pairs whose name no other table has."""
    sides = [{k: n for k, n in side.items() if not names.is_made_up(n)} for side in (ours, theirs)]
    # A name may have been built from one that Keras made up, as in f"{self.name}_users".
    if sorted(sides[0].values()) != sorted(sides[1].values()):
        sides = [{key: names.as_given(name) for key, name in side.items()} for side in sides]
    our_keys, their_keys = map(_unique, sides)
    return {our_keys[name]: their_keys[name] for name in our_keys if name in their_keys}


def _unique(table_names: Mapping[Any, str]) -> dict[str, Any]:
    """The key of each name that occurs just once."""
    counts = collections.Counter(table_names.values())
    return {name: key for key, name in table_names.items() if counts[name] == 1}


def match_all(
    ours: Sequence[str], theirs: Sequence[str], source: str, may_be_part: bool = False
) -> dict[int, int]:
    """`match` for two lists, in which order stands for place. Raises if any table is left over.

    With `may_be_part`, `theirs` may have more tables, if all of `ours` are found by name.
    """
    if list(ours) == list(theirs):
        return {i: i for i in range(len(ours))}
    named = by_name(dict(enumerate(ours)), dict(enumerate(theirs)))
    if may_be_part and len(named) == len(ours):
        return named
    every_pair = list(itertools.product(range(len(ours)), range(len(theirs))))
    # Otherwise an unnamed table might take the partner of a named one.
    given = [
        (i, j) for i, j in every_pair if ours[i] == theirs[j] and not names.is_made_up(ours[i])
    ]
    pairs = match(dict(enumerate(ours)), dict(enumerate(theirs)), given + every_pair)
    missing = [name for i, name in enumerate(ours) if i not in pairs]
    check_none_left(source, missing, [n for j, n in enumerate(theirs) if j not in pairs.values()])
    return pairs


def check_none_left(source: str, missing: Sequence[str], extra: Sequence[str]) -> None:
    """Raises for the tables that only the model has, and for those that only `source` has."""
    problems = [
        f"{owner} has {', '.join(map(repr, left))}, which {other} lacks"
        for left, owner, other in ((missing, "the model", "it"), (extra, "it", "the model"))
        if left
    ]
    if problems:
        raise ValueError(
            f"The tables of {source} are not the model's: {'; '.join(problems)}. No table was "
            "changed. Use the model that was saved, or take only the matching tables from a "
            "checkpoint with warm_start."
        )


@contextlib.contextmanager
def redirecting(tables: Sequence[Any], stored_names: Sequence[str]) -> Iterator[None]:
    """While Keras hands out stored tables by place, makes `target_of` go by their names."""
    pairs = by_name({table: table.name for table in tables}, dict(enumerate(stored_names)))
    token = _targets.set({stored_names[j]: table for table, j in pairs.items()})
    try:
        yield
    finally:
        _targets.reset(token)


def target_of(name: str, source: str, in_its_place: Any) -> Any:
    """The table to fill with the stored table `name`, which Keras has handed to `in_its_place`."""
    targets = _targets.get({})
    if name in targets:
        return targets[name]
    if in_its_place in targets.values() or not _may_be_same(name, in_its_place.name):
        raise ValueError(
            f"{source} is the table {name!r}, and not {in_its_place.name!r}. It was not "
            "loaded. Give each table the name that it was saved with, or use assign to copy rows."
        )
    return in_its_place


def _may_be_same(first: str, second: str) -> bool:
    is_unnamed = names.is_made_up(first) or names.is_made_up(second)
    return is_unnamed or names.as_given(first) == names.as_given(second)
