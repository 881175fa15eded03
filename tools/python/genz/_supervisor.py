"""A fabric on namespaces, in a process of its own.

Nodes are forked from their supervisor, and a process that has threads, a notebook's kernel or PyTorch in it cannot be
forked safely. So the supervisor is a new process, and takes its orders over a socket.
"""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from . import _native
from ._errors import Error, RunError
from ._flags import Algorithm, Words
from ._native import ScheduleBuilder
from .results import Drawn

_CLEAN_UP_SECONDS = 5


def execute_elsewhere(call: tuple[str, str, Words], customs: dict[str, Algorithm]) -> Drawn:
    """Has a supervisor do the call. Custom algorithms stay here, and it asks for each rank's steps."""
    with _supervisor("execute", call, list(customs)) as connection:
        while not isinstance(message := _receive(connection), Drawn):
            builder = ScheduleBuilder._load(message[1])
            customs[message[0]](builder)
            connection.send(builder._dump())
        return message


@contextmanager
def fabric(flags: Words) -> Iterator[tuple[list[Path], Connection]]:
    """Keeps a fabric up. Gives its ranks' sockets, and a connection that becomes readable if it fails."""
    with _supervisor("serve", flags) as connection:
        sockets = _receive(connection)
        try:
            yield sockets, connection
        finally:
            with suppress(BrokenPipeError):
                connection.send(None)
            _receive(connection)


@contextmanager
def _supervisor(*order: object) -> Iterator[Connection]:
    ours, theirs = socket.socketpair()
    # It has a session of its own, so that Ctrl-C reaches it once, from here.
    with Connection(ours.detach()) as connection:
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", "from genz._supervisor import main; main()"],
                stdin=theirs.fileno(),
                env=os.environ | {"PYTHONPATH": str(Path(__file__).parent.parent)},
                start_new_session=True,
            )
        try:
            connection.send(order)
            yield connection
        except BaseException:
            process.send_signal(signal.SIGINT)
            raise
        finally:
            connection.close()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_CLEAN_UP_SECONDS)
            process.kill()
            process.wait()


def _receive(connection: Connection) -> Any:
    try:
        message = connection.recv()
    except (EOFError, ConnectionError):
        raise RunError("the fabric's supervisor has died") from None
    if isinstance(message, Error):
        raise message
    return message


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    _native.end_with_parent()
    connection = Connection(sys.stdin.fileno())

    def ask(name: str, builder: ScheduleBuilder) -> None:
        connection.send((name, builder._dump()))
        builder._become(ScheduleBuilder._load(connection.recv()))

    answer: Drawn | Error | None = None
    # If the caller has gone, nobody is left to tell.
    with suppress(EOFError, ConnectionError), connection:
        try:
            match connection.recv():
                case "execute", call, names:
                    answer = Drawn.of(_native.execute(call, [(name, partial(ask, name)) for name in names], forks=True))
                case "serve", flags:
                    _native.serve(flags, connection.send, connection.poll)
        except Error as error:
            answer = error
        connection.send(answer)
