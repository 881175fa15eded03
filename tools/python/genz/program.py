"""Your own programs on the fabric, with NumPy arrays.

    >>> from genz.program import launch
    >>> def sum_of_ranks(member):
    ...     return int(member.world().all_reduce(member.rank).wait())
    >>> launch(sum_of_ranks, topology="tree:2x2")
    [6, 6, 6, 6]

A process that `genz launch` or `genz exec` has started gets its member from `Member.attach()`.
"""

import os
import threading
import time
from collections.abc import Callable, Iterable
from datetime import timedelta
from functools import partial
from typing import Generic, Self, TypeAlias, TypeVar

from . import _native, _supervisor
from ._errors import InputError
from ._flags import Flag, Words, word, words
from ._group import Group
from ._request import Partial, Request

__all__ = ["Group", "Member", "Partial", "Request", "launch"]

T = TypeVar("T")
Time: TypeAlias = str | timedelta
"""A span of time, such as "2ms"."""


class Member:
    """One program on one endpoint."""

    def __init__(self, native: _native.Member) -> None:
        self._native = native
        self.rank = native.rank
        """Its rank among all the fabric's members."""
        self.size = native.size
        """How many ranks the fabric has."""

    @classmethod
    def attach(cls, socket: str | os.PathLike[str] | None = None) -> Self:
        """Joins the fabric at the endpoint that the launcher has named, or at the one that listens on this socket."""
        return cls(_native.Member.attach(socket, time.pthread_getcpuclockid(threading.get_ident())))

    def __repr__(self) -> str:
        return f"<rank {self.rank} of a fabric of {self.size}>"

    def world(self, timeout: Time = "30s") -> Group:
        """Makes a new group of every rank, each of which must call this. Its collectives have this timeout too."""
        return Group(self._native.group(None, word(timeout)), partial(self.group, timeout=timeout))

    def group(self, ranks: Iterable[int], timeout: Time = "30s") -> Group:
        """Makes a group of these ranks, in this order. Each of them must call this with the same list."""
        listed = list(ranks)
        if outside := [rank for rank in listed if not 0 <= rank < self.size]:
            raise InputError(f"there is no rank {outside[0]} on a fabric of {self.size}")
        return Group(self._native.group(listed, word(timeout)), partial(self.group, timeout=timeout))

    @property
    def now_ns(self) -> int:
        """The fabric's time, virtual or real, since it started."""
        return self._native.now_ns

    def sleep(self, span: Time) -> None:
        """Lets the fabric's time pass."""
        self._native.pause(word(span), is_computing=False)

    def compute(self, span: Time) -> None:
        """Stands for computation that takes this long. Unlike a sleep, it holds up schedules that run on the host."""
        self._native.pause(word(span), is_computing=True)


def launch(program: Callable[[Member], T], /, *, driver: str = "sim", **flags: Flag) -> list[T]:
    """Makes a fabric, runs `program` on a thread for each of its ranks, and gives what they return, by rank.

    The flags are those of the fabric, its faults and its costs. If a program raises an exception, the others are ended
    and it is raised here.

    In the simulator the threads take turns, so one seed gives one run, and computing takes no time unless a program
    says so with `compute`. They must wait for nothing but the fabric. With the driver "veth" or "tap", the fabric is
    on namespaces and its times describe this machine.
    """
    ranks, given = _Ranks(program), words({**flags, "driver": driver})
    if driver.lower() == "sim":
        _native.simulate(given, ranks.start)
    else:
        ranks.run_on_namespaces(given)
    for thread in ranks.threads:
        thread.join()
    if ranks.failures:
        raise ranks.failures[0]
    return [ranks.results[rank] for rank in range(len(ranks.threads))]


class _Ranks(Generic[T]):
    """The threads of one launch, and what came of them."""

    def __init__(self, program: Callable[[Member], T]) -> None:
        self.program = program
        self.threads: list[threading.Thread] = []
        self.results: dict[int, T] = {}
        self.failures: list[BaseException] = []

    def start(self, native: _native.Member) -> None:
        thread = threading.Thread(target=self.run, args=[native], name=f"rank {native.rank}", daemon=True)
        thread.start()
        self.threads.append(thread)

    def run(self, native: _native.Member) -> None:
        try:
            native.begin()
            self.results[native.rank] = self.program(Member(native))
        except BaseException as failure:  # noqa: BLE001 - it is raised again by `launch`
            failure.add_note(f"in the program of rank {native.rank}")
            self.failures.append(failure)
        native.end(has_failed=native.rank not in self.results)

    def run_on_namespaces(self, flags: Words) -> None:
        # Taking the fabric down frees every program that still waits on it.
        with _supervisor.fabric(flags) as (sockets, supervisor):
            for socket in sockets:
                self.start(Member.attach(socket)._native)
            while len(self.results) < len(sockets) and not self.failures and not supervisor.poll(0.01):
                pass
