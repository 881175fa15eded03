"""From Python's values to the words of a command line."""

import os
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from typing import Any, TypeAlias

from ._native import ScheduleBuilder

Algorithm: TypeAlias = Callable[[ScheduleBuilder], object]
"""A function that lists one rank's steps. Reports call it by its `__name__`."""

Flag: TypeAlias = str | float | bool | timedelta | os.PathLike[str] | Iterable[Any] | None
Words: TypeAlias = list[tuple[str, bool | list[str]]]


def word(value: object) -> str:
    if isinstance(value, timedelta):
        return f"{value // timedelta(microseconds=1)}us"
    if isinstance(value, bool):
        return str(value).lower()
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


def items(value: object) -> list[Any]:
    """The values in a collection, or else the value alone."""
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def words(flags: Mapping[str, Flag]) -> Words:
    def of(value: Flag) -> bool | list[str]:
        if isinstance(value, bool):
            return value
        if isinstance(value, Mapping):
            return [f"{word(key)}={','.join(map(word, items(each)))}" for key, each in value.items()]
        # A list of lists is a matrix, whose rows end in semicolons.
        rows = [items(row) for row in items(value)]
        if any(len(row) > 1 for row in rows):
            return [";".join(",".join(map(word, row)) for row in rows)]
        return [word(each) for row in rows for each in row]

    return [(keyword, of(value)) for keyword, value in flags.items() if value is not None]
