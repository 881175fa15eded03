import sys
from pathlib import Path

import genz
import pytest

pytestmark = pytest.mark.usefixtures("namespaces")
SCRIPTS = Path(__file__).with_name("scripts")


def test_every_call_crosses_a_lossy_fabric(command, tmp_path):
    capture = tmp_path / "run.pcapng"
    flags = ["--topology", "tree:2x2", "--loss", "1%", "--capture", capture]
    done = command("launch", *flags, "--", sys.executable, SCRIPTS / "collectives.py")
    assert done.stdout.count("refused: ") == 4 and "count" in done.stdout
    assert (done.stdout.count("timed out after 0:00:01"), done.stdout.count("outlived")) == (3, 4)
    kinds = {collective.kind for collective in genz.explain(capture).collectives}
    assert kinds >= {"barrier", "broadcast", "scatter", "gather", "all-gather", "all-reduce", "reduce-scatter"}


def test_training_gives_gloos_weights_through_the_death_of_spines(command):
    flags = ["--topology", "clos:2x2x3", "--recover"]
    said = command("launch", *flags, "--", sys.executable, SCRIPTS / "training.py", "s2", "s3").stderr
    assert "recovered: s2" in said and "recovered: s3" in said


def test_a_rank_that_crashes_ends_the_others_with_its_name(command):
    script = """
import torch, torch.distributed as dist
dist.init_process_group("genz")
work = dist.all_reduce(torch.ones(1), async_op=True) if dist.get_rank() else dist.irecv(torch.ones(1), 1)
future = work.get_future()
1 / dist.get_rank()
future.wait()
"""
    said = command("launch", "--ranks", 2, "--", sys.executable, "-c", script, status=1).stderr
    assert (
        "ZeroDivisionError" in said and "genz: rank 0 failed (exit status: 1)" in said and "rank 1 failed" not in said
    )


def test_the_example_compares_the_modes_and_its_recording_replays(command, examples, tmp_path):
    script = examples / "python/straggler.py"
    lines = command("launch", "--ranks", 3, "--record", tmp_path, "--", sys.executable, script).stdout.splitlines()
    loss = {mode: float(loss) for mode, _, loss, _ in map(str.split, lines[1:])}
    assert loss["two-phase"] == pytest.approx(loss["wait"], rel=1e-3) and max(loss.values()) < 0.05
    trace = genz.sim(tmp_path, model="flow").workloads[0].trace
    assert trace.compute_ns > 0 and trace.kinds[0].operations > 100
