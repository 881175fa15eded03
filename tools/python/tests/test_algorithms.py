from functools import partial

import genz
import pytest


def ring(s, skip=0):
    after, before = (s.rank + 1) % s.size, (s.rank - 1) % s.size
    pieces = s.output.split(s.size)
    s.copy(s.output, s.input)
    for turn in range(2 * s.size - 2):
        into = pieces[(s.rank - turn - 1) % s.size]
        s.send(after, pieces[(s.rank - turn) % s.size])
        if turn < s.size - 1:
            s.receive(before, theirs := s.scratch(len(into)))
            for _ in range(1 - skip * (s.rank == 2)):
                s.combine(into, theirs)
        else:
            s.receive(before, into)


def test_it_runs_on_real_data_beside_the_built_in_ones(driver):
    rows = genz.bench("all-reduce", driver=driver, topology="star:3", sizes=[8, "64K"], algorithm=["ring", ring, ring])
    assert [row.algorithm for row in rows[::2]] == ["ring", "custom-ring", "custom-ring-2"]
    assert {(row.status, row.wrong, row.path == row.algorithm) for row in rows} == {("ok", 0, True)}
    once = genz.sim if driver == "sim" else genz.run
    ran = once("all-reduce", topology="star:3", type="i32", algorithm=ring, loss=0.05).workloads[0]
    assert (ran.path, ran.checked, ran.wrong) == ("custom-ring", 3, 0)


@pytest.mark.parametrize(("skip", "said"), [(1, "is missing the data of ranks 0-1"), (-1, "ranks 0-1 counted twice")])
def test_a_wrong_one_is_refused_with_the_ranks(driver, skip, said):
    with pytest.raises(genz.InputError, match=said):
        genz.bench("all-reduce", driver=driver, topology="star:3", count=3, algorithm=partial(ring, skip=skip))


def test_its_own_exception_comes_through_with_its_line(driver):
    def broken(s):
        s.copy(s.output[1:], s.input[:-1] if s.rank == 0 else s.input)

    with pytest.raises(genz.InputError, match=r"rank 1 cannot copy input\[0:4\] into output\[1:4\]") as raised:
        genz.bench("all-reduce", driver=driver, count=4, algorithm=broken)
    assert raised.traceback[-1].name == "broken"
    with pytest.raises(ZeroDivisionError):
        genz.bench("all-reduce", driver=driver, algorithm=lambda s: 1 / s.rank)
