import sys

import genz
import numpy as np
import pytest
from genz.program import launch
from numpy.testing import assert_array_equal


def given(rank, rows=6, dtype=np.int32):
    return (np.arange(rows * 2).reshape(rows, 2) * (rank + 1) - 7).astype(dtype)


def same(request, expected):
    assert_array_equal(request.wait(), expected, strict=True)


def test_every_collective_gives_what_numpy_does(driver):
    def program(member):
        world, me = member.world(), member.rank
        mine, everyone, nothing = given(me), np.stack([given(rank) for rank in range(3)]), given(me, 0)
        total, block = everyone.sum(0, dtype=np.int32), slice(2 * me, 2 * me + 2)
        world.barrier().wait()
        same(world.broadcast(mine, root=1), given(1))
        same(world.scatter(mine, root=2), given(2)[block])
        same(world.gather(mine, root=1), np.concatenate(everyone) if me == 1 else nothing)
        same(world.all_gather(mine), np.concatenate(everyone))
        same(world.all_to_all(mine), np.concatenate(everyone[:, block]))
        same(world.reduce(mine, "max", root=2), everyone.max(0) if me == 2 else nothing)
        same(world.options(algorithm="ring").all_reduce(mine.T), total.T)
        same(world.reduce_scatter(mine), total[block])
        same(world.all_reduce(mine, "count", filter="gt:3"), (everyone > 3).sum(0, dtype=np.uint64))
        assert_array_equal(world.all_reduce(mine, "maxloc").wait()["rank"], everyone.argmax(0))

        counts, matrix = [1, 0, 5], [[1, 2, 3], [0, 6, 0], [4, 1, 1]]
        own = slice(sum(counts[:me]), sum(counts[: me + 1]))
        same(world.all_gather(total[own], counts=counts), total)
        same(world.scatter(mine, counts=counts), given(0)[own])
        same(world.reduce_scatter(mine, counts=counts), total[own])
        blocks = [np.split(given(rank), np.cumsum(matrix[rank]))[me] for rank in range(3)]
        same(world.all_to_all(mine, counts=matrix), np.concatenate(blocks))

        for dtype in [np.float16, np.float64, np.uint64, np.complex64, bool]:
            same(world.all_reduce(given(me, dtype=dtype)), sum(given(r, dtype=dtype) for r in range(3)).astype(dtype))
        same(world.all_reduce(mine.astype(">i4")), total)
        same(world.all_gather(np.array([f"r{me}"])), np.array(["r0", "r1", "r2"]))

        sent, received = world.send(mine[: me + 1], (me + 1) % 3, tag=me), world.receive((6, 2), np.int32)
        same(received, given((me - 1) % 3)[: (me - 1) % 3 + 1])
        assert (received.source, received.tag, sent.wait().size) == ((me - 1) % 3, (me - 1) % 3, 0)
        return world.split(me % 2, key=-me).ranks

    assert launch(program, driver=driver, topology="star:3", loss=0.02) == [[2, 0], [1], [2, 0]]


@pytest.mark.parametrize("algorithm", ["accelerator", "ring"])
def test_the_skew_modes_give_their_partial_results(driver, algorithm):
    def program(member):
        world, mine = member.world(), np.array([1 << member.rank])
        found = []
        for skew in ["two-phase", "quorum"]:
            # Rank 2 enters only once rank 0 has a result, so it is late however slow the machine is.
            if member.rank == 2:
                world.receive(1, int, source=0).wait()
            request = world.options(skew=skew, algorithm=algorithm).all_reduce(mine)
            partial = request.partial()
            if member.rank == 0:
                world.send([0], to=2).wait()
            found += [partial and (*partial.data, partial.contributors), *request.wait(), request.contributors]
        solo = world.options(skew="solo", ahead=True, algorithm=algorithm).all_reduce(mine)
        if member.rank == 1:
            solo.enter()
            solo.wait()
            world.send([0], to=0), world.send([0], to=2), world.send([0], to=3)
        else:
            world.receive(1, int, source=1).wait()
            solo.enter()
        return [*found, *solo.wait()]

    punctual, late = ([partial, 15, [0, 1, 3], None, 11, [0, 1, 3], 15] for partial in [(11, [0, 1, 3]), None])
    assert launch(program, driver=driver, topology="tree:2x2") == [punctual, punctual, late, punctual]


def test_virtual_time_is_exact_and_repeats():
    def program(member):
        world = member.world()
        start = member.now_ns
        member.compute(f"{member.rank}ms")
        world.all_reduce(np.ones(5000)).wait()
        return member.now_ns - start

    times = launch(program, topology="tree:2x4", loss=0.05, seed=3)
    assert times == launch(program, topology="tree:2x4", loss=0.05, seed=3) and min(times) > 7_000_000


def test_one_programs_exception_ends_the_others(driver):
    def program(member):
        world = member.world("1000s")
        world.barrier().wait() if member.rank else {}["key"]

    with pytest.raises(KeyError) as raised:
        launch(program, driver=driver, topology="star:3")
    assert raised.value.__notes__ == ["in the program of rank 0"]


def test_errors_say_who_and_why():
    def absent(member):
        world = member.world("1ms")
        world.barrier().wait() if member.rank != 2 else member.sleep("1s")

    with pytest.raises(genz.FabricError) as raised:
        launch(absent, topology="star:4")
    assert (raised.value.kind, raised.value.missing) == ("timeout", [2])
    with pytest.raises(genz.RunError, match="stalled with these ranks unfinished: 0-1"):
        launch(lambda member: member.world().receive(1, int).wait(), topology="star:2")
    for post, said in [
        (lambda world: world.all_reduce([1.0], "xor"), "xor"),
        (lambda world: world.all_reduce(["a"]), "no sum of str"),
        (lambda world: world.broadcast([object()]), "Python objects"),
        (lambda world: world.broadcast([1], root=-1), "no rank -1"),
        (lambda world: world.scatter([1, 2, 3]), "equal block"),
        (lambda world: world.all_gather([1], counts=[1]), "1 counts do not fit"),
        (lambda world: world.all_gather([1], counts=[2, 2]), "must give 16 bytes"),
        (lambda world: world.options(skwe="solo"), "unknown option"),
    ]:
        with pytest.raises(genz.InputError, match=said):
            launch(lambda member, post=post: post(member.world()).wait(), topology="star:2")


def test_a_launched_program_is_recorded_and_replays(namespaces, command, tmp_path):
    script = """
import numpy as np
from genz.program import Member
world = Member.attach().world()
world.all_reduce(np.ones(1000)).wait()
world.all_gather(np.ones(world.rank), counts=[0, 1, 2]).wait()
world.scatter(np.ones(3), root=1).wait()
sent = world.send([1], (world.rank + 1) % 3)
world.receive(1, int).wait(), sent.wait()
"""
    command("launch", "--ranks", 3, "--algorithm", "ring", "--record", tmp_path, "--", sys.executable, "-c", script)
    kinds = genz.sim(tmp_path).workloads[0].trace.kinds
    assert sorted(kind.operations for kind in kinds if kind.kind != "host") == [3, 3]


def test_a_forked_child_leaves_its_parent_attached_and_a_rank_that_left_is_named(namespaces, command):
    script = """
import os, subprocess, sys
from genz.program import Member
world = Member.attach().world()
if os.fork() == 0:
    sys.exit()
os.wait()
world.barrier().wait()
# It holds the pipe of standard error, so the test ends only if it is ended too.
subprocess.Popen(["sleep", "600"])
if world.rank == 0:
    world.barrier().wait()
"""
    said = command("launch", "--ranks", 2, "--timeout", "3s", "--", sys.executable, "-c", script, status=1).stderr
    assert "genz: rank 0 failed" in said and "had exited before that: 1" in said and "has gone" not in said
