#!/usr/bin/env python3
"""Measures every speed figure of docs/performance.md, each beside its yardstick in the same run."""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
PAGE = ROOT / "docs/performance.md"
MPIRUN = "--allow-run-as-root --oversubscribe --mca mpi_yield_when_idle 1"
OVER_TCP = "--mca pml ob1 --mca btl tcp,self --mca btl_tcp_if_include lo --mca oob_tcp_if_include lo"
# The name, elements and iterations of each all-reduce that is compared with Open MPI.
SMALL, MEDIUM, LARGE = ("8 B", 2, 500), ("64 KiB", 16384, 100), ("1 MiB", 262144, 20)
MIB = 1 << 20
FIRST_RELEASE = "97bb324"


class Unmeasured(Exception):
    """A program is missing or failed."""


@dataclass(frozen=True)
class Row:
    """One figure, and the bound that it should keep."""

    work: str
    detail: str
    value: float
    unit: str
    at_least: float | None = None
    at_most: float | None = None

    def reached(self) -> bool:
        return (self.at_least or 0) <= self.value <= (self.at_most or self.value)

    def markdown(self, name: str, stolen: float) -> str:
        goal = f"≥ {self.at_least:g}" if self.at_least else f"≤ {self.at_most:g}"
        figure = f"{self.value:.{2 if self.value < 10 else 1 if self.value < 100 else 0}f}{self.unit}"
        verdict = "" if self.reached() else ", **missed**"
        return f"| `{name}` | {self.work} | {self.detail} | **{figure}** | {goal}{verdict} | {stolen:.1%} |"


@dataclass(frozen=True)
class Run:
    """A process that has ended well."""

    seconds: float
    peak_bytes: int
    output: str


@dataclass(frozen=True)
class Rig:
    """The binary under test, a scratch folder, and how often each measurement is taken."""

    binary: Path
    scratch: Path
    repeats: int

    def genz(self, line: str, keep_output: bool = False, status: int = 0) -> Run:
        return execute([str(self.binary), *line.split()], self.scratch, keep_output, status)

    def timer(self, line: str, status: int = 0) -> Callable[[], float]:
        return lambda: self.genz(line, status=status).seconds

    def first_release(self) -> "Rig":
        """The same rig with release 0.1, which is built from the history and kept under `target`."""
        folder = ROOT / "target/release-0.1"
        if not (folder / "target/release/genz").exists():
            folder.mkdir(parents=True, exist_ok=True)
            execute(["git", "archive", "--output", str(self.scratch / "source.tar"), FIRST_RELEASE], ROOT)
            execute(["tar", "-xf", str(self.scratch / "source.tar")], folder)
            execute(["cargo", "build", "--release", "--target-dir", "target"], folder)
        return Rig(folder / "target/release/genz", self.scratch, self.repeats)

    def report(self, line: str) -> Any:
        return json.loads(self.genz(f"{line} --json", keep_output=True).output)

    def compare(self, ours: Callable[[], float], theirs: Callable[[], float]) -> tuple[float, float]:
        """Takes the two in turn, so that drift hits both, and gives the pair whose ratio is the median."""
        pairs = sorted(((ours(), theirs()) for _ in range(self.repeats)), key=lambda pair: pair[1] / pair[0])
        return pairs[(len(pairs) - 1) // 2]

    def fabric_seconds(self, line: str) -> float:
        return float(self.report(line)["time_ns"]) / 1e9

    def mpi_seconds(self, count: int, iterations: int, launcher: Sequence[str] = ("mpirun",)) -> float:
        if not (self.scratch / "allreduce").exists():
            execute(["mpicc", "-O2", str(ROOT / "tools/measure/allreduce.c"), "-o", "allreduce"], self.scratch)
        arguments = f"{MPIRUN} {OVER_TCP} -np 16 ./allreduce {count} {iterations}".split()
        return float(execute([*launcher, *arguments], self.scratch).output.split()[0]) / 1e9


def all_reduce(rig: Rig) -> Iterator[Row]:
    for (size, count, iterations), goal in ((SMALL, 4), (MEDIUM, 2), (LARGE, 1.25)):
        line = f"run all-reduce --topology star:16 --count {count} --iterations {iterations}"
        ours, theirs = rig.compare(partial(rig.fabric_seconds, line), partial(rig.mpi_seconds, count, iterations))
        yield faster(f"f32 all-reduce of {size}, `star:16` on veth", ours, "Open MPI over TCP", theirs, goal)


def ring(rig: Rig) -> Iterator[Row]:
    size, count, iterations = LARGE
    line = f"run all-reduce --topology star:16 --algorithm ring --count {count} --iterations {iterations}"
    ours, theirs = rig.compare(partial(rig.fabric_seconds, line), partial(rig.mpi_seconds, count, iterations))
    yield faster(f"The same of {size} by `--algorithm ring`", ours, "Open MPI over TCP", theirs, 1)


def mpirun(rig: Rig) -> Iterator[Row]:
    launcher = [str(rig.binary), "mpirun", "--topology", "star:16", "--"]
    for (size, count, iterations), goal in ((SMALL, 2), (LARGE, 1.25)):
        program = partial(rig.mpi_seconds, count, iterations)
        ours, theirs = rig.compare(partial(program, launcher), program)
        yield faster(f"An MPI program through `genz mpirun`, {size}", ours, "Open MPI over TCP", theirs, goal)


def torch(rig: Rig) -> Iterator[Row]:
    def seconds(backend: str, count: int, iterations: int) -> float:
        script = [sys.executable, str(ROOT / "tools/measure/allreduce.py"), backend, str(count), str(iterations)]
        return float(execute([str(rig.binary), "launch", "--ranks", "4", "--", *script], rig.scratch).output) / 1e9

    for size, count, iterations in (SMALL, MEDIUM, LARGE):
        ours, theirs = rig.compare(*(partial(seconds, backend, count, 10 * iterations) for backend in ("genz", "gloo")))
        yield faster(f"PyTorch's all-reduce of {size} on 4 ranks, `genz launch`", ours, "gloo", theirs, 1)


def parse(_: Rig) -> Iterator[Row]:
    output = cargo_bench("genz-wire")
    work = "Parse and check a full collective packet"
    yield Row(work, "Beside the `crc` crate's 16-way table, on the CRC alone", last_ratio(output), "× as fast", 2)


def kernels(_: Rig) -> Iterator[Row]:
    output = cargo_bench("genz-reduce")
    for name in ("f32", "i32"):
        ours, theirs, ratio = find(rf"^{name} +16384 +(\S+) +(\S+) +(\S+)", output)
        yield Row(f"{name} sum of 16 KiB, in cache", f"{ours} GB/s; `memcpy` {theirs} GB/s", float(ratio), "×", 0.5)


def relay(_: Rig) -> Iterator[Row]:
    ratio = last_ratio(cargo_bench("genz-linux"))
    yield Row("A switch relaying 65,000 B frames", "Beside a bare receive-and-send loop", ratio, "× its rate", 0.7)


def decode(rig: Rig) -> Iterator[Row]:
    report = rig.report("sim all-reduce --topology star:16 --count 1M --capture big.pcapng")
    frames = sum(link["packets"] for link in report["links"] if "a0" not in link["link"])
    tcpdump = ["tcpdump", "-nnq", "-r", "big.pcapng"] + (["-Z", "root"] if os.geteuid() == 0 else [])
    ours, theirs = rig.compare(
        rig.timer("decode big.pcapng"), lambda: execute(tcpdump, rig.scratch, False).seconds
    )
    yield faster(f"`genz decode` of {frames:,} full packets to text", ours, "`tcpdump -nnq`", theirs, 1)


def packets(rig: Rig) -> Iterator[Row]:
    release = rig.first_release()
    for algorithm in ("accelerator", "ring"):
        line = f"sim all-reduce --topology clos:32x16x8 --count 1M --timing-only --algorithm {algorithm}"
        # Release 0.1 has no striping over several trees.
        ours, theirs = rig.compare(rig.timer(f"{line} --trees 1"), release.timer(line))
        yield faster(f"Packets: 4 MiB all-reduce on 512 endpoints, `{algorithm}`", ours, "release 0.1", theirs, 3)


def flows(rig: Rig) -> Iterator[Row]:
    for algorithm in ("accelerator", "ring"):
        line = f"sim all-reduce --topology clos:32x16x8 --algorithm {algorithm}"
        long, short = rig.compare(
            rig.timer(f"{line} --count 256M --model flow"), rig.timer(f"{line} --count 256K --timing-only")
        )
        yield faster(f"Flows: 1 GiB all-reduce on 512 endpoints, `{algorithm}`", long, "1 MiB as packets", short, 1)
    for algorithm in ("accelerator", "hierarchical"):
        run = rig.genz(f"sim all-reduce --topology clos:512x32x16 --algorithm {algorithm} --count 256M --model flow")
        work = f"Flows: 1 GiB all-reduce on 16,384 endpoints, `{algorithm}`"
        yield Row(work, f"Peak memory; it took {duration(run.seconds)}", run.peak_bytes / MIB, " MiB", at_most=2048)


def job(rig: Rig) -> Iterator[Row]:
    rig.genz("workload llama-70b --tp 8 --pp 2 --dp 64 --output step")
    fabric = "--topology rail:128x8x32x16"
    step, one = rig.compare(
        rig.timer(f"sim step {fabric} --model flow"), rig.timer(f"sim all-reduce {fabric} --count 4M --timing-only")
    )
    yield faster("Flows: a step of Llama-70B on 1,024 endpoints", step, "one 16 MiB all-reduce as packets", one, 1)


def growth(rig: Rig) -> Iterator[Row]:
    for count in (100, 1000):
        table = "[[workload]]\ncollective = 'all-reduce'\nconcurrent = true\n"
        (rig.scratch / f"workloads-{count}.toml").write_text("topology = 'tree:4x8'\n" + table * count)
    for count in (1000, 10000):
        (rig.scratch / f"graph-{count}.toml").write_text(graph_file(count))
    cases = [
        ("Ten times the concurrent workloads", "workloads-{}.toml", "100", "1000"),
        ("Ten times the switches of a graph file", "barrier --algorithm binomial --topology graph-{}.toml", "1000",
         "10000"),
    ] + [
        (f"Ten times the ranks, `{name}`", f"{flags} --count 2 --topology tree:{{}}x100", "20", "200")
        for name, flags in (
            ("gather", "gather"), ("scatter", "scatter"), ("two-phase", "all-reduce --skew two-phase --late 3=50us"),
            ("solo", "broadcast --skew solo --late 3=50us"),
        )
    ]
    for work, line, small, large in cases:
        few, many = rig.compare(rig.timer(f"sim {line.format(small)}"), rig.timer(f"sim {line.format(large)}"))
        yield Row(work, f"{duration(many)}, from {duration(few)}", many / few, "× the time", at_most=20)
    line = "sim barrier --topology tree:100x100"
    whole, dead = rig.compare(rig.timer(line), rig.timer(f"{line} --kill e5@0ms", status=1))
    detail = f"{duration(dead)}, from {duration(whole)}"
    yield Row("A dead rank among 10,000", detail, dead / whole, "× the time", at_most=10)


def limit(rig: Rig) -> Iterator[Row]:
    run = rig.genz("sim barrier --topology tree:1024x1024")
    detail = f"Peak memory; it took {duration(run.seconds)}"
    yield Row("Simulator, barrier on 1,048,576 endpoints", detail, run.peak_bytes / MIB / 1024, " GiB", at_most=10)


def graph_file(switches: int) -> str:
    """A binary tree of switches with an endpoint on each, as a topology file spells it out."""
    links = [(f"e{number}", f"s{number}") for number in range(switches)]
    links += [(f"s{number}", f"s{(number - 1) // 2}") for number in range(1, switches)]
    switch_names, endpoint_names = ([f"{letter}{number}" for number in range(switches)] for letter in "se")
    tables = ", ".join(f"{{ ends = {list(ends)} }}" for ends in links)
    return f"version = 1\nswitches = {switch_names}\nendpoints = {endpoint_names}\nlinks = [{tables}]\n"


def scale(rig: Rig) -> Iterator[Row]:
    small, large = (f"sim all-reduce --count 2 --topology tree:{shape}" for shape in ("16x16x16", "64x32x32"))
    few, many = rig.compare(rig.timer(small), rig.timer(large))
    work = "Simulator, 8 B all-reduce on 65,536 endpoints"
    yield Row(work, f"{duration(many)}; on 4,096, {duration(few)}", many / few, "× the time", at_most=32)
    yield Row(work, "Peak memory, set-up included", rig.genz(large).peak_bytes / MIB, " MiB", at_most=1024)


def start(rig: Rig) -> Iterator[Row]:
    small, large = (f"run barrier --topology tree:{shape}" for shape in ("2x16", "16x16"))
    few, many = rig.compare(rig.timer(small), rig.timer(large))
    work = "`genz run` of a barrier on 256 endpoints"
    yield Row(work, f"{duration(many)}, start to exit; on 32, {duration(few)}", many / few, "× the time", at_most=12)
    yield Row(work, "Memory of the largest node", rig.report(large)["peak_node_bytes"] / MIB, " MiB", at_most=8)


def length(rig: Rig) -> Iterator[Row]:
    short, long = (f"sim all-reduce --topology star:4 --no-verify --count {count}" for count in ("4M", "40M"))
    few, many = rig.compare(rig.timer(short), rig.timer(long))
    work = "Simulator, 160 MiB all-reduce on `star:4`"
    yield Row(work, f"{duration(many)}; 16 MiB, {duration(few)}", many / few, "× the time", at_most=12)
    # Without payloads the members hold no vectors, so whatever grew with the length would be the fabric's.
    little, much = (rig.genz(f"{line} --timing-only").peak_bytes / MIB for line in (short, long))
    detail = f"Peak memory with `--timing-only`, {much:.1f} MiB; at 16 MiB, {little:.1f} MiB"
    yield Row(work, detail, much / little, "× the memory", at_most=1.1)


MEASUREMENTS = {
    measure.__name__.replace("_", "-"): measure
    for measure in (
        all_reduce, ring, mpirun, torch, parse, kernels, relay, decode, packets, flows, job, growth, scale, limit,
        start, length,
    )
}


def execute(command: list[str], folder: Path, keep_output: bool = True, wanted_status: int = 0) -> Run:
    if not shutil.which(command[0]):
        raise Unmeasured(f"{command[0]} is not installed")
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        began = time.perf_counter()
        process = subprocess.Popen(
            command, cwd=folder, stdin=subprocess.DEVNULL, stdout=output if keep_output else subprocess.DEVNULL,
            stderr=errors,
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        errors.seek(0)
        if process.returncode != wanted_status:
            raise Unmeasured(f"{' '.join(command)} gave status {process.returncode}: {errors.read()[-400:].strip()}")
        return Run(seconds, usage.ru_maxrss << 10, output.read())


def cargo_bench(crate: str) -> str:
    return execute(["cargo", "bench", "--quiet", "--package", crate], ROOT).output


def find(pattern: str, text: str) -> tuple[str, ...]:
    matches = list(re.finditer(pattern, text, re.MULTILINE))
    if not matches:
        raise Unmeasured(f"nothing like {pattern} in {text[-400:]}")
    return matches[-1].groups()


def last_ratio(output: str) -> float:
    return float(find(r"^ratio:? +([0-9.]+)", output)[0])


def faster(work: str, ours: float, yardstick: str, theirs: float, goal: float) -> Row:
    return Row(work, f"{duration(ours)}; {yardstick} {duration(theirs)}", theirs / ours, "× as fast", goal)


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"


def processor_ticks() -> tuple[int, int]:
    """All of the processors' time so far, and how much of it the host of a virtual machine has taken away."""
    ticks = [int(word) for word in Path("/proc/stat").read_text().split()[1:9]]
    return sum(ticks), ticks[7]


def hardware() -> str:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 30
    kernel = ".".join(os.uname().release.split(".")[:2])
    processor = model[1] if model else os.uname().machine
    return f"Measured on {len(os.sched_getaffinity(0))} cores of {processor} with {memory} GiB, under Linux {kernel}."


def update_page(measured: dict[str, list[str]]) -> None:
    """Replaces the rows that were measured, and the line about the hardware."""
    lines = PAGE.read_text(encoding="utf-8").splitlines()
    first = next(index for index, line in enumerate(lines) if line.startswith("| Name | Work |")) + 2
    end = lines.index("", first)
    old = {name: [line for line in lines[first:end] if line.startswith(f"| `{name}` |")] for name in MEASUREMENTS}
    lines[first:end] = [line for name in MEASUREMENTS for line in measured.get(name, old[name])]
    text = "".join(f"{hardware() if line.startswith('Measured on ') else line}\n" for line in lines)
    draft = PAGE.with_suffix(".tmp")
    draft.write_text(text, encoding="utf-8")
    draft.replace(PAGE)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="The status is 1 if a goal is missed or unmeasured.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(MEASUREMENTS)} (default: all)")
    parser.add_argument("--repeats", type=int, default=3, metavar="N", help="turns of each comparison (default: 3)")
    parser.add_argument("--genz", type=Path, metavar="FILE", help="the binary to measure (default: a release build)")
    parser.add_argument("--update", action="store_true", help="write the figures into docs/performance.md")
    options = parser.parse_args()
    if not set(options.names) <= set(MEASUREMENTS) or options.repeats < 1:
        parser.error(f"the names are {', '.join(MEASUREMENTS)}, and --repeats is at least 1")
    if not options.genz and subprocess.run(["cargo", "build", "--release"], cwd=ROOT, check=False).returncode != 0:
        return 1
    binary = options.genz or ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release/genz"

    print(hardware(), flush=True)
    measured: dict[str, list[str]] = {}
    all_reached = True
    for name in options.names or MEASUREMENTS:
        before = processor_ticks()
        try:
            with tempfile.TemporaryDirectory() as scratch:
                rows = list(MEASUREMENTS[name](Rig(binary.resolve(), Path(scratch), options.repeats)))
        except Unmeasured as why:
            print(f"{name} was not measured: {why}", file=sys.stderr)
            all_reached = False
            continue
        total, stolen = (now - then for now, then in zip(processor_ticks(), before))
        measured[name] = [row.markdown(name, stolen / max(total, 1)) for row in rows]
        all_reached &= all(row.reached() for row in rows)
        print("\n".join(measured[name]), flush=True)
    if options.update:
        update_page(measured)
    return 0 if all_reached else 1


if __name__ == "__main__":
    sys.exit(main())
