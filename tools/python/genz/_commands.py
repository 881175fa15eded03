"""The commands of `genz`, as functions."""

import json
import os
import textwrap
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias, TypeVar

from . import _native
from ._errors import GenzWarning, InputError
from ._flags import Algorithm, Flag, items, words
from ._supervisor import execute_elsewhere
from .results import Explanation, Outcome, Packet, Report, Sweep

File: TypeAlias = str | os.PathLike[str]
F = TypeVar("F", bound=Callable[..., object])


def _listing_flags(function: F) -> F:
    """Ends a docstring with the help of its command's flags."""
    entries = (f"{keyword}: {text}" for keyword, text in _native.keywords(function.__name__))
    listed = (textwrap.fill(entry, 100, initial_indent=" " * 4, subsequent_indent=" " * 8) for entry in entries)
    function.__doc__ = "\n".join(
        [(function.__doc__ or "").rstrip(), "", "    Flags (`no_x` is also `x=False`):", *listed]
    )
    return function


@_listing_flags
def sim(what: File, /, *, algorithm: str | Algorithm | None = None, **flags: Flag) -> Report:
    """Runs a collective, a scenario, a schedule or a trace in virtual time.

    A collective that fails is no exception: the report's `status` and `errors` say so, and there is a warning.
    """
    return Report._of(_once("sim", what, algorithm, flags))


@_listing_flags
def run(what: File, /, *, algorithm: str | Algorithm | None = None, **flags: Flag) -> Report:
    """As `sim`, on network namespaces. The times describe this machine."""
    return Report._of(_once("run", what, algorithm, flags))


@_listing_flags
def bench(
    what: File, /, *, algorithm: str | Algorithm | Iterable[str | Algorithm] | None = None, **flags: Flag
) -> Sweep:
    """Sweeps sizes, algorithms, topologies, lateness and skew modes. Gives rows that `pandas.DataFrame` takes.

    A combination that cannot run is left out, with a warning. `vary={"loss": [0, 0.01]}` sweeps any other setting.
    """
    customs: dict[str, Algorithm] = {}
    names = [_add(customs, each) if callable(each) else each for each in items(algorithm) if each is not None]
    return Sweep._of(_execute("bench", what, {**flags, "algorithm": names or None}, customs))


@_listing_flags
def explain(capture: File, /, **flags: Flag) -> Explanation:
    """Says what happened in a capture: who was late, what was retried, what was never answered."""
    return Explanation._of(_execute("explain", capture, flags, {}))


@_listing_flags
def decode(source: File | bytes = "", /, **flags: Flag) -> Iterator[Packet]:
    """The packets of a capture, a hex dump or a hardware trace, read as they are asked for.

    `source` is the file's path or its bytes. A damaged packet has `errors`.
    """
    path, data = ("-", source) if isinstance(source, bytes) else (os.fspath(source), b"")
    pipe = _native.Pipe(("decode", path, words(flags)), data)
    return (Packet(json.loads(line)) for line in _lines(pipe))


@_listing_flags
def encode(packets: Mapping[str, Any] | Iterable[Mapping[str, Any]], /, **flags: Flag) -> list[bytes]:
    """The bytes of each packet, given as `decode` gives them. With `capture`, they go to that file instead.

    Fields that are left out are 0, except that lengths and CRCs are worked out. An error's line is the packet's number.
    """
    listed = [packets] if isinstance(packets, Mapping) else packets
    text = "\n".join(json.dumps(dict(packet), default=_from_numpy) for packet in listed)
    pipe = _native.Pipe(("encode", "-", words(flags)), text.encode())
    return [bytes.fromhex(line.decode()) for line in _lines(pipe)]


def _from_numpy(value: Any) -> object:
    if not hasattr(value, "tolist"):
        raise InputError(f"a packet cannot hold a value of type {type(value).__name__}")
    return value.tolist()


def _once(command: str, what: File, algorithm: str | Algorithm | None, flags: Mapping[str, Flag]) -> Outcome:
    customs: dict[str, Algorithm] = {}
    if callable(algorithm):
        _add(customs, algorithm)
        algorithm = None
    elif any(map(callable, items(algorithm))):
        raise InputError(f"{command} takes one algorithm; bench takes several")
    return _execute(command, what, {**flags, "algorithm": algorithm}, customs)


def _add(customs: dict[str, Algorithm], function: Algorithm) -> str:
    """Adds a function under a name that no other has, and gives the name."""
    own = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
    name = _native.custom_name(own.replace(",", " ").strip())
    name = f"{name}-{len(customs) + 1}" if name in customs else name
    customs[name] = function
    return name


def _execute(command: str, subject: File, flags: Mapping[str, Flag], customs: dict[str, Algorithm]) -> Outcome:
    call = (command, os.fspath(subject), words(flags))
    outcome: Outcome
    if _native.forks(call):
        outcome = execute_elsewhere(call, customs)
    else:
        outcome = _native.execute(call, list(customs.items()), forks=False)
    for warning in outcome.warnings:
        warnings.warn(warning, GenzWarning, stacklevel=4 if command in ("sim", "run") else 3)
    return outcome


def _lines(pipe: _native.Pipe) -> Iterator[bytes]:
    while (read := pipe.read()) is not None:
        if isinstance(read, bytes):
            yield from read.splitlines()
        else:
            warnings.warn(read.removeprefix("warning: "), GenzWarning, stacklevel=3)
