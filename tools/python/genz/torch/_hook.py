"""A communication hook that gives DDP's all-reduces a skew mode."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import GradBucket
from torch.futures import Future

from .._errors import InputError
from .._flags import Flag
from ._process_group import ProcessGroupGenz


class SkewState:
    """The state of `skew_hook`.

    With `skew="quorum"`, a bucket's gradient is the mean of the ranks that came in time, and every rank gets that same
    gradient. With "two-phase" it is the mean of all, and `on_partial(bucket_index, mean, ranks)` is first called, on
    another thread, with that of the punctual ranks. The other settings are those of `Group.options`, such as `quorum`
    and `grace`.
    """

    def __init__(
        self,
        skew: str,
        process_group: dist.ProcessGroup | None = None,
        on_partial: Callable[[int, Tensor, list[int]], object] | None = None,
        **settings: Flag,
    ) -> None:
        chosen = process_group or dist.group.WORLD
        if not isinstance(chosen, ProcessGroupGenz):
            raise InputError('a skew mode needs a process group of the back end "genz"')
        self._process_group, self._on_partial = chosen, on_partial
        self._group = chosen.group.options(ahead=False, skew=skew, **settings)
        self.buckets = 0
        """How many buckets have been reduced."""
        self.late = [0] * chosen.size()
        """For each rank, how many of them it missed the first phase of."""


def skew_hook(state: SkewState, bucket: GradBucket) -> Future[Tensor]:
    """Averages a bucket under a skew mode: `model.register_comm_hook(SkewState("quorum"), skew_hook)`."""
    gradient, index, process_group = bucket.buffer(), bucket.index(), state._process_group
    transfer = process_group._post("all-reduce", gradient, [gradient], "avg", group=state._group)

    def report_partial() -> None:
        if state._on_partial and (found := transfer.request.partial()):
            mean = torch.frombuffer(bytearray(found[1]), dtype=gradient.dtype)
            state._on_partial(index, mean, found[0]["contributors"] or [])

    def count(done: Future[list[Tensor]]) -> Tensor:
        reduced = done.value()[0]
        punctual = transfer.request.wait(None)["contributors"]
        state.buckets += 1
        for rank in set(range(len(state.late))).difference(punctual) if punctual else ():
            state.late[rank] += 1
        return reduced

    return process_group._work([transfer], [gradient]).future_after(report_partial).then(count)
