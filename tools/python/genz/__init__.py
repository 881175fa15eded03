"""A Gen-Z fabric emulator for collective operations.

Each command of `genz` is a function here, and its flags are keyword arguments:

    >>> import genz
    >>> genz.sim("all-reduce", topology="star:8", count="1M", algorithm="ring").status
    'ok'

`genz.program` puts your own code on the fabric, and `genz.torch` is a back end for `torch.distributed`.
The packet header and CRCs are Gen-Z 1.1. The collective bodies are this project's own.
"""

from . import _native
from ._commands import bench, decode, encode, explain, run, sim
from ._errors import Error, FabricError, GenzWarning, InputError, RunError
from ._flags import Algorithm
from ._native import Region, ScheduleBuilder
from .results import Explanation, Packet, Report, Row, Sweep

__version__ = _native.VERSION

__all__ = [
    "Algorithm",
    "Error",
    "Explanation",
    "FabricError",
    "GenzWarning",
    "InputError",
    "Packet",
    "Region",
    "Report",
    "Row",
    "RunError",
    "ScheduleBuilder",
    "Sweep",
    "bench",
    "decode",
    "encode",
    "explain",
    "run",
    "sim",
]
