import doctest
import json
import os
import pickle
import signal
import threading
import time
from datetime import timedelta
from typing import get_type_hints

import genz
import genz.program
import nbclient
import nbformat
import numpy as np
import pandas as pd
import pytest
from genz.results import AnyRecord, Record


def test_keywords_give_what_the_flags_do(command):
    report = genz.sim(
        "all-reduce",
        topology="tree:2x4",
        count=1000,
        late={3: timedelta(milliseconds=2), 5: "1ms"},
        host_reduce_rate="8GB/s",
        verify=False,
        recover=True,
        timing_only=False,
        root=None,
    )
    flags = "--topology tree:2x4 --count 1000 --late 3=2ms --late 5=1ms --host-reduce-rate 8GB/s --no-verify --recover"
    assert report == json.loads(command("sim", "all-reduce", *flags.split(), "--json").stdout)
    assert repr(report) == command("sim", "all-reduce", *flags.split()).stdout
    assert (report.workloads[0].last[0].rank, report.workloads[0].bound.kind) == (3, "lateness")
    matrix = genz.sim("all-to-all", topology="star:2", counts=[[1, 2], [3, 4]])
    assert matrix == genz.sim("all-to-all", topology="star:2", counts="1,2;3,4")


def test_values_of_numpy_and_pandas_mean_what_they_say(tmp_path):
    for given, meant in [
        ({"delay": pd.Timedelta(250, "ns")}, {"delay": "250ns"}),
        ({"recover": np.True_, "verify": np.False_}, {"recover": True, "verify": False}),
        ({"count": np.array(5), "late": {range(2): "1ms"}}, {"count": 5, "late": "0-1=1ms"}),
        ({"counts": pd.DataFrame([[1.0, 2], [3, 4]])}, {"counts": "1,2;3,4"}),
        ({"capture": bytes(tmp_path / "run.pcapng")}, {"capture": tmp_path / "run.pcapng"}),
    ]:
        assert genz.sim("all-to-all", ranks=2, **given) == genz.sim("all-to-all", ranks=2, **meant)
    assert genz.bench("barrier", algorithm=None) == genz.bench("barrier")
    plain, numpys = genz.encode({"format": "Core64 Read", "fields": {"dcid": dcid}} for dcid in (5, np.int64(5)))
    assert plain == numpys


def test_a_rebuilt_or_changed_result_prints_what_it_holds():
    report, sweep = genz.Report(json.loads(json.dumps(genz.sim("barrier")))), genz.bench("broadcast", sizes="8..64")
    sweep.pop()
    for result, plain in [(report, dict), (sweep, list), (genz.Sweep(sweep), list)]:
        for each in [result, pickle.loads(pickle.dumps(result))]:
            assert (repr(each), each._repr_html_()) == (repr(plain(result)), None)


def test_an_error_has_the_command_lines_message(command):
    for keyword, value in [("topology", "star:x"), ("count", -1), ("algorithm", "dissemination"), ("topolgy", "a")]:
        with pytest.raises(genz.InputError) as raised:
            genz.sim("all-reduce", **{keyword: value})
        said = command("sim", "all-reduce", f"--{keyword}={value}", status=2).stderr
        assert said.startswith("error: " + str(raised.value).splitlines()[0])
    with pytest.raises(genz.InputError, match="for a terminal"):
        genz.sim("barrier", json=True)
    with pytest.raises(genz.InputError, match="cannot read -x"):
        list(genz.decode("-x"))


def test_a_failed_run_gives_its_report_and_a_warning():
    with pytest.warns(genz.GenzWarning, match="rank") as caught:
        report = genz.sim("all-reduce", topology="star:4", kill="e2@1ns", timeout="1ms")
    assert (report.status, report.missing, caught[0].filename) == ("failed", [2], __file__)


def test_a_sweep_is_rows_for_pandas(command):
    rows = genz.bench("all-reduce", sizes=[8, "1K"], algorithm=["accelerator", "ring"], vary={"loss": [0, 0.01]})
    flags = "--sizes 8,1K --algorithm accelerator,ring --vary loss=0,0.01 --json"
    assert rows == json.loads(command("bench", "all-reduce", *flags.split()).stdout)["rows"]
    assert pd.DataFrame(rows).groupby("algorithm").time_ns.count().to_dict() == {"accelerator": 4, "ring": 4}
    with pytest.warns(genz.GenzWarning, match="1 row could not run"):
        rows = genz.bench("all-reduce", sizes=8, algorithm=["dissemination", "ring"])
    assert ([row.algorithm for row in rows], len(rows.refused)) == (["ring"], 1)


def test_packets_survive_decode_and_encode(tmp_path, command):
    capture, copy = tmp_path / "run.pcapng", tmp_path / "copy.pcapng"
    genz.sim("all-reduce", topology="tree:2x2", count=20000, late="3=1ms", capture=capture)
    packets = list(genz.decode(capture))
    assert packets == [json.loads(line) for line in command("decode", capture, "--json").stdout.splitlines()]
    assert next(genz.decode(capture.read_bytes(), link="e1-s1")).link == "e1-s1"
    assert genz.encode(packets, capture=copy) == []
    assert list(genz.decode(copy)) == packets
    (read,) = genz.encode({"format": "Core64 Read", "fields": {"dcid": 5, "rdsize": 64}})
    assert next(genz.decode(read.hex().encode())).fields["rdsize"] == 64
    assert genz.explain(capture).collectives[0].last.node == "e3"
    with pytest.raises(genz.InputError, match="line 2"):
        genz.encode([packets[0], {"format": "none such"}])


def test_results_declare_every_field_and_draw_themselves(tmp_path, examples):
    def check(record):
        assert type(record) is AnyRecord or set(record) - {"from", "values"} <= set(get_type_hints(type(record)))
        for value in record.values():
            for nested in value if isinstance(value, list) else [value]:
                if isinstance(nested, Record):
                    check(nested)

    capture = tmp_path / "run.pcapng"
    report = genz.sim("all-reduce", topology="clos:2x2x2", count="64K", recover=True, kill="s2@5us", capture=capture)
    sweep, explanation = genz.bench("broadcast", sizes="8..64"), genz.explain(capture)
    for record in [report, explanation, *sweep, *genz.decode(capture)]:
        check(record)
    for result in [report, sweep, explanation]:
        copy = pickle.loads(pickle.dumps(result))
        assert (copy, copy._repr_html_()) == (result, result._repr_html_())
        assert "<svg" in result._repr_html_() and "<html" not in result._repr_html_()
    with pytest.raises(AttributeError, match="time_us"):
        _ = report.time_us


def test_namespaces_never_fork_this_interpreter(namespaces):
    forks = []
    os.register_at_fork(before=lambda: forks.append(None))
    report = genz.run("all-reduce", topology="tree:2x2")
    rows = genz.bench("all-reduce", driver="veth", topology="star:2", sizes=8)
    assert (report.driver, report.workloads[0].checked, rows[0].driver, forks) == ("veth", 4, "veth", [])
    assert "<svg" in report._repr_html_()
    with pytest.raises(genz.InputError, match="timing-only is for the simulator"):
        genz.run("barrier", timing_only=True)


@pytest.mark.parametrize("name", ["sim", "bench", "run", "launch"])
def test_a_call_without_end_lets_threads_run_and_obeys_ctrl_c(name, request, capfd):
    def for_ever(member):
        world = member.world()
        while True:
            world.barrier().wait()

    if name == "run":
        request.getfixturevalue("namespaces")
    before = set(os.listdir("/proc/self/task"))
    # Only a thread that gets the GIL can send it.
    threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        genz.program.launch(for_ever) if name == "launch" else getattr(genz, name)("all-reduce", iterations=10**11)
    while set(os.listdir("/proc/self/task")) - before:
        time.sleep(0.01)
    assert capfd.readouterr().err == ""


def test_the_docstrings_are_true_and_list_the_flags():
    assert [doctest.testmod(module) for module in (genz, genz.program)] == [(0, 2), (0, 3)]
    assert "late_trigger:" in genz.sim.__doc__ and "sizes:" in genz.bench.__doc__


def test_the_notebook_runs_and_draws(examples, tmp_path):
    notebook = nbformat.read(examples / "python/study.ipynb", as_version=4)
    nbclient.NotebookClient(notebook, timeout=120, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("<svg" in output.get("data", {}).get("text/html", "") for output in outputs) == 3
    assert any("is missing the data of rank" in output.get("text", "") for output in outputs)
