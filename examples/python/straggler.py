"""Data-parallel training with a straggler: `wait`, `two-phase` and `quorum`, compared on time and loss.

    genz launch --topology tree:2x2 -- python examples/python/straggler.py

In every third step another rank is slow. With `wait` and `two-phase` everyone applies the mean of all gradients, so
the weights are the same. With `quorum` the others go on without the straggler, and its gradient is left out.
"""

import time

import genz.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

STEPS = 60
STRAGGLE_SECONDS = 0.1


def samples(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    inputs = torch.randn(count, 16)
    return inputs, (inputs @ torch.linspace(-0.3, 0.3, 16)).tanh().unsqueeze(1)


def train(skew: str) -> str:
    """Gives the time until every rank had finished, the loss on fresh samples, and how many gradients came late."""
    torch.manual_seed(0)
    held_out = samples(1024)
    model = DistributedDataParallel(nn.Sequential(nn.Linear(16, 256), nn.Tanh(), nn.Linear(256, 1)))
    # The grace keeps a rank that is only a little behind from being left out.
    state = genz.torch.SkewState(skew, grace="10ms")
    model.register_comm_hook(state, genz.torch.skew_hook)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    torch.manual_seed(1 + dist.get_rank())
    dist.barrier()
    began = time.perf_counter()
    for step in range(STEPS):
        inputs, labels = samples(32)
        loss = nn.functional.mse_loss(model(inputs), labels)
        if step % 3 == 2 and step // 3 % dist.get_world_size() == dist.get_rank():
            time.sleep(STRAGGLE_SECONDS)
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
    dist.barrier()
    seconds = time.perf_counter() - began
    loss = nn.functional.mse_loss(model.module(held_out[0]), held_out[1])
    return f"{skew:<12}{seconds:>8.2f}{loss.item():>10.5f}{sum(state.late):>6}"


dist.init_process_group("genz")
rows = [train(skew) for skew in ("wait", "two-phase", "quorum")]
if dist.get_rank() == 0:
    print(f"{'skew':<12}{'seconds':>8}{'loss':>10}{'late':>6}", *rows, sep="\n")
dist.destroy_process_group()
