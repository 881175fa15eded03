"""Uses mpi4py's buffer and object collectives, with rank 2 always late, and prints what rank 0 gets."""

import time
from array import array

from mpi4py import MPI


def main() -> None:
    world = MPI.COMM_WORLD
    total = array("d", [0.0] * 100)
    for step in range(20):
        time.sleep(0.03 if world.rank == 2 else 0)
        world.Allreduce(array("d", [world.rank + step + i for i in range(100)]), total)
    names = world.allgather(f"rank {world.rank}")
    settings = world.bcast({"steps": 20} if world.rank == 1 else None, root=1)
    if world.rank == 0:
        print(sum(total), names, settings)


if __name__ == "__main__":
    main()
