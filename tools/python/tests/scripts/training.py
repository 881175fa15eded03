"""Trains with DDP and FSDP2 on genz and on gloo, and compares the weights. It may kill a switch in mid-step."""

import os
import signal
import sys
from pathlib import Path

import genz.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

victims = {"ddp": sys.argv[1:2], "fsdp": sys.argv[2:3]}


def descendants(pid):
    for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
        yield from [child, *descendants(child)]


def kill(name):
    (pid,) = (pid for pid in descendants(os.getppid()) if Path(f"/proc/{pid}/comm").read_text() == f"genz:{name}\n")
    os.kill(int(pid), signal.SIGKILL)


def train(wrap, doomed=()):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 300), nn.Tanh(), nn.Linear(300, 301), nn.Tanh(), nn.Linear(301, 1))
    wrapped = wrap(model)
    optimizer = torch.optim.SGD(wrapped.parameters(), lr=0.05)
    torch.manual_seed(1 + dist.get_rank())
    for step in range(8):
        inputs = torch.randn(8, 16)
        loss = (wrapped(inputs) - inputs.sum(1, keepdim=True).sin()).square().mean()
        for name in doomed if step == 3 and dist.get_rank() == 0 else ():
            kill(name)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return [weight.full_tensor() if hasattr(weight, "full_tensor") else weight for weight in model.parameters()]


def ddp(group, state=None):
    def wrap(model):
        wrapped = DistributedDataParallel(model, process_group=group, bucket_cap_mb=0.1)
        if state:
            wrapped.register_comm_hook(state, genz.torch.skew_hook)
        return wrapped

    return wrap


def fsdp(mesh):
    def wrap(model):
        for module in [*model[::2], model]:
            fully_shard(module, mesh=mesh)
        return model

    return wrap


def train_unevenly(group):
    torch.manual_seed(0)
    model = DistributedDataParallel(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), process_group=group)
    with model.join(divide_by_initial_world_size=False):
        for _ in range(1 + dist.get_rank()):
            model(torch.randn(4, 2)).exp().sum().backward()
    return [model.state_dict(), [weight.grad for weight in model.parameters()]]


dist.init_process_group("genz")
gloo = dist.new_group(backend="gloo")
torch.testing.assert_close(train_unevenly(None), train_unevenly(gloo))
expected = train(ddp(gloo))
torch.testing.assert_close(train(ddp(None), victims["ddp"]), expected)
torch.testing.assert_close(train(ddp(None, genz.torch.SkewState("two-phase"))), expected)
expected = train(fsdp(DeviceMesh.from_group(gloo, "cpu")))
torch.testing.assert_close(train(fsdp(init_device_mesh("cpu", (4,))), victims["fsdp"]), expected)
torch.testing.assert_close(train(fsdp(init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b")))), expected)
dist.destroy_process_group()
