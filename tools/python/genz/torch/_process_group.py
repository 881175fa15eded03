"""PyTorch's process group, on a group of the fabric."""

# PyTorch's stubs list overloads for its callers, and it calls a subclass in only one of those ways.
# mypy: disable-error-code="override, assignment"

from collections import deque
from collections.abc import Sequence
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._errors import InputError
from ..program import Group, Member
from ._work import Transfer, Work, as_bytes

_OPS = {"SUM": "sum", "AVG": "avg", "PRODUCT": "product", "MIN": "min", "MAX": "max"}
_OPS |= {"BAND": "and", "BOR": "or", "BXOR": "xor"}

# PyTorch's own tags are below this.
_ALL_TO_ALL_TAG = 1 << 31


def create(options: Any, _: object) -> "ProcessGroupGenz":
    """Makes the group that `init_process_group` or `new_group` asks for."""
    member = _member()
    # The default group has no list.
    ranks = options.global_ranks_in_group or range(options.group_size)
    if options.group_rank >= len(ranks) or ranks[options.group_rank] != member.rank:
        raise InputError(f"this process is rank {member.rank} of the fabric, so it must be that rank in PyTorch too")
    return ProcessGroupGenz(member.group(ranks, options.timeout), options.group_id, options.timeout)


@cache
def _member() -> Member:
    return Member.attach()


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


def _uneven(tensors: Sequence[Tensor]) -> list[int] | None:
    counts = [tensor.numel() for tensor in tensors]
    return counts if len(set(counts)) > 1 else None


def _op(options: Any) -> str:
    """`options` is those of a reduction, or an operator, or nothing."""
    op = getattr(options, "reduceOp", options)
    name = "SUM" if op is None else getattr(op, "op", op).name
    if name not in _OPS:
        raise InputError(f"the genz back end has no {name}")
    return _OPS[name]


def _root(options: Any) -> int:
    return int(getattr(options, "rootRank", options) or 0)


class ProcessGroupGenz(dist.ProcessGroup):
    """A process group whose operations cross the fabric. PyTorch makes it, and calls these methods."""

    def __init__(self, group: Group, name: str, timeout: timedelta) -> None:
        super().__init__(group.rank, group.size)  # type: ignore[call-arg]
        self.group = group
        """The fabric's group, for collectives on NumPy arrays."""
        self._name, self._description, self._timeout = name, "", timeout
        self._last: Work | None = None
        self._kept: deque[Work] = deque(maxlen=64)

    def getBackendName(self) -> str:
        return "genz"

    # The base class keeps a name only in its C++ back ends, and this group has none.
    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu")]

    def abort(self) -> None:
        self.group.abort_all()

    def barrier(self, opts: Any = None) -> Work:
        return self._work([self._post("barrier", torch.empty(0, dtype=torch.uint8), [])], [])

    def broadcast(self, tensors: Any, opts: Any = None) -> Work:
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        return self._work([self._post("broadcast", each, [each], root=_root(opts)) for each in tensors], tensors)

    def allreduce(self, tensors: Any, opts: Any = None) -> Work:
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        work = self._work([self._post("all-reduce", each, [each], _op(opts)) for each in tensors], tensors)
        # `join` gives such a work to C++, which holds only its base and would wait on that for ever.
        if getattr(opts, "asyncOp", False) and [each.numel() for each in tensors] == [1]:
            self._kept.append(work)
        return work

    def reduce(self, tensors: list[Tensor], opts: Any = None) -> Work:
        root = _root(opts)
        outputs = tensors if root == self.group.rank else []
        return self._work([self._post("reduce", tensors[0], outputs, _op(opts), root)], tensors)

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> Work:
        pairs = zip(inputs, outputs, strict=True)
        transfers = [self._post("all-gather", given, self._each(got), counts=_uneven(got)) for given, got in pairs]
        return self._work(transfers, [tensor for got in outputs for tensor in got])

    def allgather_coalesced(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> Work:
        return self.allgather([list(got) for got in zip(*outputs, strict=True)], inputs)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [input])

    def all_gather_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Work:
        pairs = [self._blocks(got, given) for got, given in zip(outputs, inputs, strict=True)]
        return self._work([self._post("all-gather", block, [whole]) for whole, block in pairs], outputs)

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> Work:
        got = self._each(outputs[0]) if _root(opts) == self.group.rank else []
        return self._work([self._post("gather", inputs[0], got, root=_root(opts))], got)

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None) -> Work:
        given = _joined(self._each(inputs[0])) if _root(opts) == self.group.rank else outputs[0]
        return self._work([self._post("scatter", given, outputs, root=_root(opts), count=outputs[0].numel())], outputs)

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None) -> Work:
        transfers = [
            self._post("reduce-scatter", _joined(self._each(given)), [got], _op(opts), 0, got.numel(), _uneven(given))
            for got, given in zip(outputs, inputs, strict=True)
        ]
        return self._work(transfers, outputs)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Work:
        pairs = [self._blocks(given, got) for got, given in zip(outputs, inputs, strict=True)]
        transfers = [self._post("reduce-scatter", whole, [got], _op(opts), count=got.numel()) for whole, got in pairs]
        return self._work(transfers, outputs)

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_rows: list[int], input_rows: list[int], opts: Any = None
    ) -> Work:
        size = self.group.size
        for tensor, rows in ((output, output_rows), (input, input_rows)):
            if len(tensor) % size and not rows:
                raise InputError(f"a tensor of {len(tensor)} rows does not divide among {size} ranks")
        if not output_rows and not input_rows:
            return self._work([self._post("all-to-all", input, [output], count=input.numel() // size)], [output])
        got = torch.split(output.data, output_rows or [len(output) // size] * size)
        given = torch.split(input.data, input_rows or [len(input) // size] * size)
        return self._work(self._exchange(got, given), [output], self._timeout)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Work:
        return self._work(self._exchange(outputs, inputs), outputs, self._timeout)

    def send(self, tensors: list[Tensor], to: int, tag: int) -> Work:
        return Work([Transfer(self.group._native.send(to, tag, as_bytes(tensors[0])))], tensors, self._timeout)

    def recv(self, tensors: list[Tensor], source: int | None, tag: int) -> Work:
        return Work([self._receive(tensors[0], source, tag)], tensors, self._timeout)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        return self.recv(tensors, None, tag)

    allreduce_coalesced = allreduce
    # The names that PyTorch used before 2.13.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def _post(
        self,
        kind: str,
        given: Tensor,
        outputs: Sequence[Tensor],
        op: str | None = None,
        root: int = 0,
        count: int | None = None,
        counts: list[int] | None = None,
        group: Group | None = None,
    ) -> Transfer:
        if any(output.dtype != given.dtype for output in outputs):
            raise InputError(f"the tensors of one {kind} must have one type")
        element = (str(given.dtype).removeprefix("torch."), given.itemsize)
        count = given.numel() if count is None else count
        request = (group or self.group)._post(kind, as_bytes(given), element, count, op, None, root, counts)
        return Transfer(request, outputs)

    def _work(self, transfers: Sequence[Transfer], tensors: Sequence[Tensor], limit: timedelta | None = None) -> Work:
        """A collective's work. Once it has ended, so have the group's earlier ones, whether or not anyone waited."""
        self._last = Work(transfers, tensors, limit, earlier=self._last and self._last.last_open())
        return self._last

    def _exchange(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Transfer]:
        """An all-to-all as messages, since a rank does not know what the others send to each other."""
        receives = [self._receive(got, rank, _ALL_TO_ALL_TAG) for rank, got in enumerate(self._each(outputs))]
        send = self.group._native.send
        return receives + [
            Transfer(send(to, _ALL_TO_ALL_TAG, as_bytes(it))) for to, it in enumerate(self._each(inputs))
        ]

    def _receive(self, tensor: Tensor, source: int | None, tag: int) -> Transfer:
        return Transfer(self.group._native.receive(source, tag, tensor.nbytes), [tensor])

    def _each(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        if len(tensors) != self.group.size:
            raise InputError(f"a list of {len(tensors)} tensors does not have one for each of {self.group.size} ranks")
        return tensors

    def _blocks(self, whole: Tensor, block: Tensor) -> tuple[Tensor, Tensor]:
        if whole.numel() != block.numel() * self.group.size:
            raise InputError(f"{whole.numel()} elements are not {block.numel()} for each of {self.group.size} ranks")
        return whole, block
