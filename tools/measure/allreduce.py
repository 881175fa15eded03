"""Prints the nanoseconds that one float all-reduce takes in PyTorch. Arguments: back end, elements, iterations."""

import sys
import time

import torch
import torch.distributed as dist

backend, count, iterations = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
dist.init_process_group(backend)
tensor = torch.zeros(count)
for _ in range(iterations // 5):
    dist.all_reduce(tensor)
dist.barrier()
began = time.perf_counter_ns()
for _ in range(iterations):
    dist.all_reduce(tensor)
elapsed = torch.tensor(time.perf_counter_ns() - began)
dist.all_reduce(elapsed, dist.ReduceOp.MAX)
if dist.get_rank() == 0:
    print(elapsed.item() // iterations)
dist.destroy_process_group()
