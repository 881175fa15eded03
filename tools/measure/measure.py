#!/usr/bin/env python3
"""Measures every speed figure of docs/performance.md, each beside its yardstick in the same run."""

import argparse
import json
import os
import re
import shutil
import statistics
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

    def markdown(self, name: str) -> str:
        goal = f"≥ {self.at_least:g}" if self.at_least else f"≤ {self.at_most:g}"
        figure = f"{self.value:.{2 if self.value < 10 else 1 if self.value < 100 else 0}f}{self.unit}"
        verdict = "" if self.reached() else ", **missed**"
        return f"| `{name}` | {self.work} | {self.detail} | **{figure}** | {goal}{verdict} |"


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

    def genz(self, line: str, keep_output: bool = False) -> Run:
        return execute([str(self.binary), *line.split()], self.scratch, keep_output)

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


def mpirun(rig: Rig) -> Iterator[Row]:
    launcher = [str(rig.binary), "mpirun", "--topology", "star:16", "--"]
    for (size, count, iterations), goal in ((SMALL, 2), (LARGE, 1)):
        program = partial(rig.mpi_seconds, count, iterations)
        ours, theirs = rig.compare(partial(program, launcher), program)
        yield faster(f"An MPI program through `genz mpirun`, {size}", ours, "Open MPI over TCP", theirs, goal)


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
        lambda: rig.genz("decode big.pcapng").seconds, lambda: execute(tcpdump, rig.scratch, False).seconds
    )
    yield faster(f"`genz decode` of {frames:,} full packets to text", ours, "`tcpdump -nnq`", theirs, 1)


def hops(rig: Rig) -> Iterator[Row]:
    line = "sim all-reduce --topology star:16 --algorithm ring --count 4M --no-verify"
    count = sum(link["packets"] for link in rig.report(line)["links"])
    seconds = statistics.median(rig.genz(line).seconds for _ in range(rig.repeats))
    detail = f"{count:,} hops in {duration(seconds)}, start to exit"
    yield Row("Simulator, 16 MiB ring all-reduce on `star:16`", detail, count / seconds / 1e6, " million hops/s", 10)


def scale(rig: Rig) -> Iterator[Row]:
    small, large = (f"sim all-reduce --count 2 --topology tree:{shape}" for shape in ("16x16x16", "64x32x32"))
    few, many = rig.compare(lambda: rig.genz(small).seconds, lambda: rig.genz(large).seconds)
    work = "Simulator, 8 B all-reduce on 65,536 endpoints"
    yield Row(work, f"{duration(many)}; on 4,096, {duration(few)}", many / few, "× the time", at_most=32)
    yield Row(work, "Peak memory, set-up included", rig.genz(large).peak_bytes / MIB, " MiB", at_most=1024)


def start(rig: Rig) -> Iterator[Row]:
    small, large = (f"run barrier --topology tree:{shape}" for shape in ("2x16", "16x16"))
    few, many = rig.compare(lambda: rig.genz(small).seconds, lambda: rig.genz(large).seconds)
    work = "`genz run` of a barrier on 256 endpoints"
    yield Row(work, f"{duration(many)}, start to exit; on 32, {duration(few)}", many / few, "× the time", at_most=12)
    yield Row(work, "Memory of the largest node", rig.report(large)["peak_node_bytes"] / MIB, " MiB", at_most=8)


def length(rig: Rig) -> Iterator[Row]:
    short, long = (f"sim all-reduce --topology star:4 --no-verify --count {count}" for count in ("4M", "40M"))
    few, many = rig.compare(lambda: rig.genz(short).seconds, lambda: rig.genz(long).seconds)
    work = "Simulator, 160 MiB all-reduce on `star:4`"
    yield Row(work, f"{duration(many)}; 16 MiB, {duration(few)}", many / few, "× the time", at_most=12)
    # Without payloads the members hold no vectors, so whatever grew with the length would be the fabric's.
    little, much = (rig.genz(f"{line} --timing-only").peak_bytes / MIB for line in (short, long))
    detail = f"Peak memory with `--timing-only`, {much:.1f} MiB; at 16 MiB, {little:.1f} MiB"
    yield Row(work, detail, much / little, "× the memory", at_most=1.1)


MEASUREMENTS = {
    measure.__name__.replace("_", "-"): measure
    for measure in (all_reduce, mpirun, parse, kernels, relay, decode, hops, scale, start, length)
}


def execute(command: list[str], folder: Path, keep_output: bool = True) -> Run:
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
        if process.returncode != 0:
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
        try:
            with tempfile.TemporaryDirectory() as scratch:
                rows = list(MEASUREMENTS[name](Rig(binary.resolve(), Path(scratch), options.repeats)))
        except Unmeasured as why:
            print(f"{name} was not measured: {why}", file=sys.stderr)
            all_reached = False
            continue
        measured[name] = [row.markdown(name) for row in rows]
        all_reached &= all(row.reached() for row in rows)
        print("\n".join(measured[name]), flush=True)
    if options.update:
        update_page(measured)
    return 0 if all_reached else 1


if __name__ == "__main__":
    sys.exit(main())
