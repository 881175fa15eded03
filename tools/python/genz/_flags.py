"""From Python's values to the words of a command line."""

import os
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from typing import Any, SupportsFloat, TypeAlias

from ._native import ScheduleBuilder

Algorithm: TypeAlias = Callable[[ScheduleBuilder], object]
"""A function that lists one rank's steps. Reports call it by its `__name__`."""

Flag: TypeAlias = str | SupportsFloat | timedelta | os.PathLike[str] | Iterable[Any] | None
Words: TypeAlias = list[tuple[str, bool | list[str]]]


def word(value: object) -> str:
    if isinstance(value, timedelta):
        # Those of pandas have nanoseconds.
        return f"{value / timedelta(microseconds=1):.3f}us"
    if _is_switch(value):
        return str(value).lower()
    if isinstance(value, float):
        return str(value).removesuffix(".0")
    return os.fsdecode(value) if isinstance(value, os.PathLike | bytes) else str(value)


def items(value: object) -> list[Any]:
    """The values in a collection, or else the value alone."""
    if not isinstance(value, Iterable) or isinstance(value, str | bytes) or getattr(value, "ndim", 1) == 0:
        return [value]
    # A data frame would give the names of its columns.
    return list(value.to_numpy() if hasattr(value, "columns") and hasattr(value, "to_numpy") else value)


def words(flags: Mapping[str, Flag]) -> Words:
    def of(value: Flag) -> bool | list[str]:
        if _is_switch(value):
            return bool(value)
        if isinstance(value, Mapping):
            return [f"{_listed(key)}={_listed(each)}" for key, each in value.items()]
        # A list of lists is a matrix, whose rows end in semicolons.
        rows = [items(row) for row in items(value)]
        if any(len(row) > 1 for row in rows):
            return [";".join(map(_listed, rows))]
        return [word(each) for row in rows for each in row]

    return [(keyword, of(value)) for keyword, value in flags.items() if value is not None]


def _listed(value: object) -> str:
    return ",".join(map(word, items(value)))


def _is_switch(value: object) -> bool:
    """NumPy's booleans count too, and importing it to ask would slow the command's start."""
    return type(value).__name__ in ("bool", "bool_")
