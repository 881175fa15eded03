"""Every call of torch.distributed, on 4 ranks. It does not import genz."""

import threading
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.testing import assert_close

dist.init_process_group("genz")
me, size = dist.get_rank(), dist.get_world_size()


def given(rank, dtype=torch.float32):
    return (torch.arange(8).reshape(4, 2) % 3 + rank).to(dtype)


everyone = torch.stack([given(rank) for rank in range(size)])
for op, expected in [("SUM", everyone.sum(0)), ("AVG", everyone.mean(0)), ("PRODUCT", everyone.prod(0))]:
    for dtype in [torch.float32, torch.bfloat16, torch.float64] + [torch.int64] * (op != "AVG"):
        dist.all_reduce(tensor := given(me, dtype), getattr(ReduceOp, op))
        assert_close(tensor, expected.to(dtype))
dist.all_reduce(flags := torch.tensor([me == 1, False, True]), ReduceOp.MAX)
assert flags.tolist() == [True, False, True]
dist.all_reduce(scalar := torch.tensor(1 + 2j))
assert scalar == 4 + 8j
dist.all_reduce((tensor := given(me))[:, 0], ReduceOp.MIN)
assert_close(tensor, torch.stack([given(0)[:, 0], given(me)[:, 1]], 1))
dist.all_reduce(torch.empty(0))
dist.all_reduce(tensor := given(me))
tensor.resize_(100)
dist.broadcast(weight := given(me).requires_grad_(), 2)
assert_close(weight, given(2))
dist.reduce(tensor := given(me), 1)
assert_close(tensor, everyone.sum(0) if me == 1 else given(me))

dist.all_gather(got := [torch.empty(4, 2) for _ in range(size)], given(me))
assert_close(torch.stack(got), everyone)
dist.all_gather(got := [torch.empty(rank, 2) for rank in range(size)], given(me)[:me])
assert_close(got, [given(rank)[:rank] for rank in range(size)])
dist.all_gather_into_tensor(tensor := torch.empty(16, 2), given(me))
assert_close(tensor, everyone.flatten(0, 1))
dist.gather(given(me), got := [torch.empty(4, 2) for _ in range(size)] if me == 3 else None, 3)
assert me != 3 or torch.equal(torch.stack(got), everyone)
dist.scatter(tensor := torch.empty(4, 2), list(everyone) if me == 1 else None, 1)
assert_close(tensor, given(me))
dist.reduce_scatter(tensor := torch.empty(2), list(given(me)))
assert_close(tensor, everyone.sum(0)[me])
dist.reduce_scatter_tensor(tensor := torch.empty(1, 2), given(me), ReduceOp.AVG)
assert_close(tensor[0], everyone.mean(0)[me])
dist.all_to_all_single(tensor := torch.empty(4, 2), given(me))
assert_close(tensor, everyone[:, me])
dist.all_to_all_single(tensor := torch.empty(4 * me), torch.full([6], float(me)), [me] * 4, [0, 1, 2, 3])
assert_close(tensor, torch.arange(4.0).repeat_interleave(me))
dist.all_to_all(got := [torch.empty(2) for _ in range(size)], list(given(me)))
assert_close(torch.stack(got), everyone[:, me])
dist.all_gather_object(got := [None] * size, {"rank": "x" * me})
assert got == [{"rank": "x" * rank} for rank in range(size)]

tensors = [given(me) for _ in range(3)]
works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
assert_close(works[1].get_future().then(lambda done: done.value()[0] + 1).wait(), everyone.sum(0) + 1)
dist.barrier()
assert_close(tensors, [everyone.sum(0)] * 3)
assert all(work.is_completed() for work in works)

long, tensor = torch.full([100_000], me), torch.empty(100_000, dtype=torch.int64)
operations = [dist.P2POp(dist.isend, long, (me + 1) % size), dist.P2POp(dist.irecv, tensor, (me - 1) % size)]
assert all(work.wait() for work in dist.batch_isend_irecv(operations)) and (tensor == (me - 1) % size).all()
if me == 0:
    assert sorted(dist.recv(torch.empty(1), tag=5) for _ in range(3)) == [1, 2, 3]
else:
    dist.send(torch.ones(1), 0, tag=5)

odd, even = dist.new_group([1, 3]), dist.new_group([0, 2])
dist.broadcast(tensor := given(me), me % 2 + 2, group=odd if me % 2 else even)
assert_close(tensor, given(me % 2 + 2))

try:
    dist.all_reduce(torch.ones(1 + me // 3), async_op=True).get_future().wait()
except RuntimeError as error:
    print(f"refused: {error}\n", end="")

brief = dist.new_group(timeout=timedelta(seconds=1))
if me < 3:
    try:
        match me:
            case 0:
                dist.all_to_all(list(given(me)), list(given(me)), brief, async_op=True).get_future().wait()
            case 1:
                dist.recv(torch.empty(1), 3, brief)
            case 2:
                dist.send(long, 3, brief)
    except RuntimeError as error:
        print(f"gave up: {error}\n", end="")


def outlive_the_main_thread():
    time.sleep(0.3 * (me == 0))
    assert_close(dist.all_reduce(given(me), async_op=True).get_future().wait(), [everyone.sum(0)])
    print("outlived\n", end="")
    dist.destroy_process_group()


threading.Thread(target=outlive_the_main_thread).start()
