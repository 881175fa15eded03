#!/usr/bin/env python3
"""Runs random collectives as flows and as packets, and prints the table of docs/flows.md and the worst cases."""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

# Each with its ranks.
FABRICS = {
    "star:8": 8,
    "tree:3x4": 12,
    "clos:4x4x2": 16,
    "clos:4x8x2": 32,
    "fat-tree:4": 16,
    "rail:4x4": 16,
    "torus:3x3": 9,
    "torus:4x4": 16,
}
WHOLE = ("all-reduce", "broadcast", "reduce")
IN_BLOCKS = ("all-gather", "reduce-scatter", "all-to-all", "gather", "scatter")
RATES = ("25Gb/s", "100Gb/s", "200Gb/s", "400Gb/s")
# Elements of f32 in 1 MiB.
MIB = 1 << 18


@dataclass(frozen=True)
class Case:
    algorithm: str
    command: str


def genz(binary: Path, line: str) -> Any:
    return json.loads(subprocess.run([binary, *line.split(), "--json"], stdout=subprocess.PIPE, check=True).stdout)


def draw(binary: Path, each: int, seed: int) -> list[Case]:
    """So many cases of each algorithm, with vectors of 1 to 4 MiB."""
    offers: dict[str, list[str]] = {}
    for collective in WHOLE + IN_BLOCKS:
        for row in genz(binary, f"bench {collective} --topology rail:4x4 --count 64 --algorithm all")["rows"]:
            offers.setdefault(row["algorithm"], []).append(collective)
    offers.pop("best", None)
    rng, cases = random.Random(seed), []
    for algorithm, collectives in sorted(offers.items()):
        for _ in range(each):
            collective, fabric = rng.choice(collectives), rng.choice(list(FABRICS))
            count = rng.randrange(MIB, 4 * MIB) // (FABRICS[fabric] if collective in IN_BLOCKS else 1)
            flags = f"--algorithm {algorithm} --topology {fabric} --rate {rng.choice(RATES)} --count {count}"
            cases.append(Case(algorithm, f"{collective} {flags}"))
    return cases


def error(binary: Path, case: Case) -> float:
    """By what part of the packet model's time the flow model's is longer."""
    flows, packets = (genz(binary, f"sim {case.command} {model}") for model in ("--model flow", "--timing-only"))
    return float(flows["time_ns"] / packets["time_ns"] - 1)


def row(name: str, errors: list[float]) -> str:
    sizes = [abs(error) for error in errors]
    over = " | ".join(str(sum(size > limit for size in sizes)) for limit in (0.05, 0.15))
    return f"| {name} | {statistics.median(sizes):.1%} | {over} | {min(errors):+z.1%} to {max(errors):+z.1%} |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("genz", type=Path, help="a release build")
    parser.add_argument("--cases", type=int, default=200, metavar="N", help="for each algorithm (default: 200)")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    if options.cases < 1:
        parser.error("--cases is at least 1")
    try:
        cases = draw(options.genz, options.cases, options.seed)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            errors = dict(zip(cases, pool.map(partial(error, options.genz), cases)))
    except (OSError, subprocess.CalledProcessError) as why:
        print(f"not measured: {why}", file=sys.stderr)
        return 1
    print("| Algorithm | Median error | Cases over 5% | Cases over 15% | Range |\n|---|---|---|---|---|")
    for name in sorted({case.algorithm for case in cases}):
        print(row(f"`{name}`", [value for case, value in errors.items() if case.algorithm == name]))
    print(row(f"All {len(errors):,} cases", list(errors.values())))
    print("\n| Command | Error |\n|---|---|")
    for case in sorted(errors, key=lambda case: -abs(errors[case]))[:5]:
        print(f"| `{case.command}` | {errors[case]:+.0%} |")
    return 0


if __name__ == "__main__":
    sys.exit(main())
