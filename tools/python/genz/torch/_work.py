"""Requests of the fabric, as the `Work` that PyTorch waits for."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from .. import _native
from .._errors import Error, FabricError, InputError
from .._request import Array

_EXIT_CHECK_SECONDS = 0.1
_THREAD_NAME = "genz work"


class _Memory:
    """A tensor's bytes, for NumPy. `Tensor.numpy` would forbid for ever that its storage is resized."""

    def __init__(self, flat: Tensor) -> None:
        self.owner = flat
        self.__array_interface__ = {"typestr": "|u1", "shape": (flat.nbytes,), "data": (flat.data_ptr(), False)}


def as_bytes(tensor: Tensor) -> Array:
    """A tensor's bytes: a view if it has no gaps, and otherwise a copy."""
    if not tensor.is_cpu or tensor.layout != torch.strided:
        raise InputError(
            f"the genz back end takes dense tensors on the CPU, and got {tensor.layout} on {tensor.device}"
        )
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().as_strided((tensor.numel(),), (1,))
    if not flat.numel():
        return np.empty(0, np.uint8)
    # A subclass may have no memory of its own.
    return np.asarray(_Memory(flat)) if type(flat) is Tensor else flat.view(torch.uint8).numpy()


def _program_has_ended() -> bool:
    return not any(each.is_alive() and not each.daemon and each.name != _THREAD_NAME for each in threading.enumerate())


class Transfer:
    """One request, and the tensors that its result is to fill, one after another."""

    def __init__(self, request: _native.Request, outputs: Sequence[Tensor] = ()) -> None:
        self.request, self.outputs = request, outputs

    def finish(self, length: int) -> None:
        sizes = [output.nbytes for output in self.outputs]
        if length != sum(sizes):
            raise FabricError(f"{length} bytes came for tensors of {sum(sizes)} bytes", "mismatch")
        if len(sizes) == 1 and self.outputs[0].is_contiguous() and not self.outputs[0].is_conj():
            self.request.take(as_bytes(self.outputs[0]))
        elif length:
            whole = torch.empty(length, dtype=torch.uint8)
            self.request.take(whole.numpy())
            for output, part in zip(self.outputs, torch.split(whole, sizes), strict=True):
                output.data.copy_(part.view(output.dtype).view(output.shape))


class Work(dist.Work):
    """Ends when all its transfers have. The thread that first sees that fills the tensors.

    The fabric times collectives but not messages, so those fail once `limit` has passed since the first wait.
    """

    def __init__(
        self,
        transfers: Sequence[Transfer],
        tensors: Sequence[Tensor],
        limit: timedelta | None = None,
        earlier: "Work | None" = None,
    ) -> None:
        super().__init__()
        self._transfers, self._tensors = transfers, list(tensors)
        self._lock, self._finished = threading.Lock(), 0
        self._future: Future[list[Tensor]] | None = None
        self._earlier = earlier
        self._limit, self._expiry = limit, math.inf

    def wait(self, timeout: timedelta = timedelta()) -> bool:
        """Blocks until the tensors hold the result. As elsewhere in PyTorch, a timeout of zero is the group's."""
        seconds = timeout.total_seconds() if timeout > timedelta() else math.inf
        self._limit = self._limit and max(self._limit, timeout)
        try:
            self._finish(seconds)
            # A program may wait only for its last collective, or for a barrier, and then read the others' tensors.
            while earlier := self._earlier:
                with suppress(Error):
                    earlier._finish(seconds)
                self._earlier = earlier._earlier
        except TimeoutError:
            raise FabricError(f"the operation has not ended after {timeout}", "timeout") from None
        return True

    def is_completed(self) -> bool:
        with suppress(Error):
            return self._ends_within(0)
        return True

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Error | None:
        try:
            self._ends_within(0)
        except Error as error:
            return error
        return None

    def result(self) -> list[Tensor]:
        self.wait()
        return self._tensors

    def _source_rank(self) -> int:
        return self._transfers[0].request.wait(None)["source"] or 0

    def source_rank(self) -> int:
        return self._source_rank()

    def get_future(self) -> Future[list[Tensor]]:
        if not self._future and self._finished == len(self._transfers):
            # After a wait, DDP reads the future's value without waiting again.
            ended: Future[list[Tensor]] = Future()
            ended.set_result(self._tensors)
            return ended
        self._future = self._future or self.future_after(lambda: None)
        return self._future

    def future_after(self, first: Callable[[], object]) -> Future[list[Tensor]]:
        """A future of the tensors. A thread of its own calls `first` and then waits, since callbacks may wait too."""
        ended: Future[Exception | None] = Future()

        def settle() -> None:
            try:
                first()
                # A program that has crashed must be able to exit.
                while not self._ends_within(_EXIT_CHECK_SECONDS):
                    if _program_has_ended():
                        return
                self._earlier = self._earlier and self._earlier.last_open()
            except Exception as error:  # noqa: BLE001 - the future raises it
                ended.set_result(error)
            else:
                ended.set_result(None)

        # C++ sees an exception only if a callback raises it; `set_exception` is for Python's waiters alone.
        def unwrap(done: Future[Exception | None]) -> list[Tensor]:
            if error := done.value():
                raise error
            return self._tensors

        future = ended.then(unwrap)
        threading.Thread(target=settle, name=_THREAD_NAME, daemon=False).start()
        return future

    def _ends_within(self, seconds: float) -> bool:
        try:
            self._finish(seconds)
        except TimeoutError:
            return False
        return True

    def _finish(self, seconds: float) -> None:
        began = time.monotonic()
        if seconds and self._limit:
            self._expiry = min(self._expiry, began + self._limit.total_seconds())
        for index, transfer in enumerate(self._transfers):
            try:
                length = transfer.request.wait(min(began + seconds, self._expiry) - time.monotonic())["length"]
            except TimeoutError:
                if self._expiry > began + seconds:
                    raise
                raise FabricError(f"timed out after {self._limit} waiting for a message's peer", "timeout") from None
            with self._lock:
                if self._finished == index:
                    transfer.finish(length)
                    self._finished += 1

    def last_open(self) -> "Work | None":
        """This work or, if it has ended, the latest before it that has not. Ended ones are not kept alive."""
        work: Work | None = self
        while work and work.is_completed():
            work = work._earlier
        return work
