"""Exceptions. Their messages are those of the command line."""

from collections.abc import Sequence


class Error(Exception):
    """Any error of genz."""


class InputError(Error, ValueError):
    """An argument, a file or an algorithm is unusable, or this machine does not allow namespaces."""


class RunError(Error, RuntimeError):
    """The work began and could not be finished."""


class FabricError(RunError):
    """A program's operation gave no result. Ranks are those of its group."""

    kind: str
    """One of aborted, timeout, mismatch, unreachable and disconnected."""
    rank: int | None
    """The rank that aborted, disagreed or gave up, if it is known."""
    missing: list[int]
    """The ranks that had not come, or that no longer answer."""

    def __init__(self, message: str, kind: str = "", rank: int | None = None, missing: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.kind, self.rank, self.missing = kind, rank, list(missing)


class GenzWarning(UserWarning):
    """There is a result, but part of the work failed or was left out."""
