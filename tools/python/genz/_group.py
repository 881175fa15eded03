"""Groups, and the collectives and messages of their members, on NumPy arrays."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from . import _native
from ._elements import carried
from ._errors import FabricError, InputError
from ._flags import Flag, word
from ._request import Array, Request, as_bytes

Counts: TypeAlias = Sequence[int] | Sequence[Sequence[int]] | Array | None

_CUT_INTO_BLOCKS = ("scatter", "reduce-scatter", "all-to-all")


class Group:
    """Members that run collectives together. All must post the same collectives, in the same order.

    Each operation is posted at once, and gives a `Request`. Blocks are cut and joined along an array's first axis.
    Where they differ in length, every member gives the same `counts`: each rank's number of rows.
    """

    def __init__(self, native: _native.Group, join: Callable[[list[int]], "Group"], ahead: bool = False) -> None:
        self._native, self._join, self._ahead = native, join, ahead
        self.rank = native.rank
        """This member's rank in the group."""
        self.ranks = native.ranks
        """Each member's rank on the fabric."""
        self.size = len(self.ranks)
        """How many members it has."""

    def __repr__(self) -> str:
        return f"<rank {self.rank} of a group of {self.size}>"

    def options(self, *, ahead: bool | None = None, **settings: Flag) -> "Group":
        """The same group, with other settings for the collectives posted through this handle.

        They are the flags `algorithm`, `tiles`, `transfer`, `skew`, `quorum`, `grace`, `late_trigger` and `activate`.
        With `ahead`, a collective is posted without being entered, so that a solo one can run without this program.
        """
        native = self._native.options([(key, word(value)) for key, value in settings.items() if value is not None])
        return Group(native, self._join, self._ahead if ahead is None else ahead)

    def split(self, color: int, key: int = 0) -> "Group":
        """Makes a group of the members that give the same `color`, ordered by `key` and then by their ranks here."""
        choices = self.options(skew="wait", algorithm="accelerator", ahead=False).all_gather([[color, key]]).wait()
        chosen = sorted((theirs[1], rank) for rank, theirs in enumerate(choices) if theirs[0] == color)
        return self._join([self.ranks[rank] for _, rank in chosen])

    def barrier(self) -> Request:
        """Ends when every member has entered it."""
        return self._collective("barrier", np.empty(0, np.uint8))

    def broadcast(self, data: ArrayLike, root: int = 0) -> Request:
        """Gives everyone the root's data. At other members only its shape and type count."""
        return self._collective("broadcast", data, root=root)

    def scatter(self, data: ArrayLike, root: int = 0, *, counts: Counts = None) -> Request:
        """Gives each member its block of the root's data. At other members only its shape and type count."""
        return self._collective("scatter", data, root=root, counts=counts)

    def gather(self, data: ArrayLike, root: int = 0, *, counts: Counts = None) -> Request:
        """Gives the root everyone's data, in rank order."""
        return self._collective("gather", data, root=root, counts=counts)

    def all_gather(self, data: ArrayLike, *, counts: Counts = None) -> Request:
        """Gives everyone everyone's data, in rank order."""
        return self._collective("all-gather", data, counts=counts)

    def all_to_all(self, data: ArrayLike, *, counts: Counts = None) -> Request:
        """Sends a block of the data to each member. `counts[i][j]` is the rows that go from rank i to rank j."""
        return self._collective("all-to-all", data, counts=counts)

    def reduce(self, data: ArrayLike, op: str = "sum", root: int = 0, *, filter: str | None = None) -> Request:
        """Gives the root everyone's data, combined element by element. With a filter such as "gt:5", a map-reduce.

        `count` gives uint64, and `minloc` and `maxloc` give records with the fields `value` and `rank`.
        """
        return self._collective("map-reduce" if filter else "reduce", data, op, filter, root)

    def all_reduce(self, data: ArrayLike, op: str = "sum", *, filter: str | None = None) -> Request:
        """As `reduce`, with the result to everyone."""
        return self._collective("all-map-reduce" if filter else "all-reduce", data, op, filter)

    def reduce_scatter(self, data: ArrayLike, op: str = "sum", *, counts: Counts = None) -> Request:
        """As `reduce`, with one block of the result to each member."""
        return self._collective("reduce-scatter", data, op, counts=counts)

    def send(self, data: ArrayLike, to: int, tag: int = 0) -> Request:
        """Sends an array's elements. A long message waits until it is received."""
        array = _array(data)
        return Request(self._native.send(self._member(to), _tag(tag), as_bytes(array)), lambda _: np.empty(0))

    def receive(
        self, shape: int | Sequence[int], dtype: DTypeLike, source: int | None = None, tag: int | None = None
    ) -> Request:
        """Receives an array of this shape, or one with fewer rows. `None` takes any sender or tag. It has no timeout."""
        room = _array(np.empty(shape, dtype))
        sender = None if source is None else self._member(source)
        native = self._native.receive(sender, None if tag is None else _tag(tag), room.nbytes)

        def make(length: int) -> Array:
            if length == room.nbytes:
                return room
            if room.ndim == 0 or length % room[:1].nbytes:
                raise FabricError(f"a message of {length} bytes is not rows of {room.shape} {room.dtype}", "mismatch")
            return room[: length // room[:1].nbytes]

        return Request(native, make)

    def abort(self) -> None:
        """Ends, at every member, this member's oldest open collective or else the one that it would post next."""
        self._native.abort(all=False)

    def abort_all(self) -> None:
        """Ends every collective that any member has posted. The group works afterwards."""
        self._native.abort(all=True)

    def _member(self, rank: int) -> int:
        if not 0 <= rank < self.size:
            raise InputError(f"there is no rank {rank} in a group of {self.size}")
        return rank

    def _collective(
        self,
        kind: str,
        data: ArrayLike,
        op: str | None = None,
        filter: str | None = None,
        root: int = 0,
        counts: Counts = None,
    ) -> Request:
        array = _array(data)
        rest, row = array.shape[1:], math.prod(array.shape[1:])
        rows = len(array) if array.ndim else 1
        if kind in _CUT_INTO_BLOCKS and counts is None and rows % self.size:
            raise InputError(f"{kind} needs an equal block for each of {self.size} ranks, and got {rows} rows")
        count = array.size // self.size if kind in _CUT_INTO_BLOCKS else array.size
        elements = None if counts is None else [int(each) * row for each in np.ravel(counts)]
        native = self._post(
            kind, as_bytes(array), (array.dtype.name, array.itemsize), count, op, filter, root, elements
        )
        located = [("value", array.dtype), ("rank", np.uint32)]
        results: dict[str | None, Any] = {"count": np.uint64, "minloc": located, "maxloc": located}
        shape = array.shape if kind == "broadcast" or kind.endswith("reduce") else None
        dtype = np.dtype(results.get(op and op.lower(), array.dtype))

        def make(length: int) -> Array:
            if shape is not None and length == math.prod(shape) * dtype.itemsize:
                return np.empty(shape, dtype)
            return np.empty((length // max(row * dtype.itemsize, 1), *rest), dtype)

        return Request(native, make)

    def _post(
        self,
        kind: str,
        data: Array,
        element: tuple[str, int],
        count: int,
        op: str | None = None,
        filter: str | None = None,
        root: int = 0,
        counts: list[int] | None = None,
    ) -> _native.Request:
        """Posts bytes. `element` is the name and the size of their type, and counts are in such elements."""
        data_type, op, width = carried(*element, op)
        if counts is not None and not all(0 <= each * width < 1 << 32 for each in counts):
            raise InputError("a count is negative, or over the limit of 4294967295 elements")
        if counts is not None and len(counts) != self.size ** (2 if kind == "all-to-all" else 1):
            raise InputError(f"{len(counts)} counts do not fit {kind} among {self.size} members")
        what = (kind, data_type, op, filter, self._member(root), count * width)
        return self._native.post(what, counts and [each * width for each in counts], data, self._ahead)


def _array(data: ArrayLike) -> Array:
    array = np.asarray(data)
    if array.dtype.hasobject:
        raise InputError("an array of Python objects cannot cross the fabric")
    return np.asarray(array, array.dtype.newbyteorder("<"), order="C")


def _tag(tag: int) -> int:
    if not 0 <= tag < 1 << 32:
        raise InputError(f"a tag is from 0 to 4294967295, and not {tag}")
    return tag
