"""A program's operation, from its posting to its result."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._errors import FabricError, InputError

if TYPE_CHECKING:
    from ._native import Summary

Array: TypeAlias = NDArray[Any]


def as_bytes(array: Array) -> NDArray[np.uint8]:
    """A view of an array that has no gaps."""
    return array.reshape(-1).view(np.uint8)


class Partial(NamedTuple):
    """The first phase's result of a two-phase collective, and the ranks that are in it."""

    data: Array
    contributors: list[int]


class Request:
    """An operation that has been posted. It goes on whether or not anyone waits, and has its own copy of the input."""

    def __init__(self, native: _native.Request, make: Callable[[int], Array]) -> None:
        # `make` gives the array for a result of so many bytes.
        self._native, self._make = native, make
        self._results: dict[str, Array] = {}
        self._partial: Partial | None = None

    def wait(self, timeout: float | None = None) -> Array:
        """The result, which is empty at a member that gets nothing.

        Raises `FabricError` if there is none, and `TimeoutError` if it has not ended in `timeout` seconds.
        """
        length = self._native.wait(timeout)["length"]
        if not self._results:
            # Threads that wait at once all get the first one's array.
            self._results.setdefault("", self._make(length))
        self._native.take(as_bytes(self._results[""]))
        return self._results[""]

    def done(self) -> bool:
        """Whether it has ended, with a result or an error."""
        try:
            self.wait(0)
        except TimeoutError:
            return False
        except (FabricError, InputError):
            pass
        return True

    def partial(self) -> Partial | None:
        """Waits for the first phase of a two-phase collective. `None` if this member was too late to be in it."""
        if self._partial is None and (found := self._native.partial()):
            data = np.empty_like(self._make(len(found[1])))
            as_bytes(data)[:] = np.frombuffer(found[1], np.uint8)
            self._partial = Partial(data, found[0]["contributors"] or [])
        return self._partial

    def enter(self) -> None:
        """Enters a collective that was posted ahead."""
        self._native.enter()

    def abort(self) -> None:
        """Ends the collective at every member, unless it completes first."""
        self._native.abort()

    @property
    def contributors(self) -> list[int] | None:
        """The ranks in the first phase, unless the skew mode is `wait`. Like the other properties, it waits."""
        return self._summary["contributors"]

    @property
    def responders(self) -> int:
        """How many members have a part in the result."""
        return self._summary["responders"]

    @property
    def overflow(self) -> bool:
        """Whether finite floats gave an infinity."""
        return self._summary["overflow"]

    @property
    def invalid(self) -> bool:
        """Whether floats that were not NaN gave one."""
        return self._summary["invalid"]

    @property
    def source(self) -> int | None:
        """The rank that a received message came from."""
        return self._summary["source"]

    @property
    def tag(self) -> int | None:
        """The tag of a received message."""
        return self._summary["tag"]

    @property
    def _summary(self) -> "Summary":
        return self._native.wait(None)
