"""A `torch.distributed` back end named "genz", for CPU tensors.

Run a script with `genz launch -- python train.py`, and have it call `init_process_group("genz")`.
"""

import torch.distributed as dist

from ._hook import SkewState, skew_hook
from ._process_group import ProcessGroupGenz, create

__all__ = ["ProcessGroupGenz", "SkewState", "skew_hook"]

dist.Backend.register_backend("genz", create, extended_api=True, devices=["cpu"])
