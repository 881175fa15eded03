#!/usr/bin/env python3
"""Remakes the plot and the tables of docs/skew.md from simulated runs.

    python3 examples/skew.py docs/skew.svg

Set GENZ to the program if it is not on the PATH.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

PATHS = [("ring", "star:16"), ("multitree", "torus:4x4"), ("accelerator", "tree:4x4")]
LATE_RANKS = ["5", "5,10", "2,5,10,15"]
LATENESS_US = [5, 100, 200, 400, 600, 800, 1200]
COLOURS = {"wait": "#555555", "two-phase": "#0072b2", "partial result": "#d55e00"}
# So that the curves stay apart in grey: each one's dashes, and its marker as a path from its middle.
DASHES = {"wait": "none", "two-phase": "6 3", "partial result": "2 2"}
MARKERS = {
    "wait": "m-3,0a3,3 0 1 0 6,0a3,3 0 1 0 -6,0z",
    "two-phase": "m-3,-3h6v6h-6z",
    "partial result": "m0,-4l4,7h-8z",
}
WIDTH, HEIGHT, LEFT, TOP, GAP = 240, 150, 70, 60, 50
MOST_US = 2000

Curves = dict[str, list[float]]


def simulate(*args: str) -> dict[str, Any]:
    command = [os.environ.get("GENZ", "genz"), "sim", *args, "--json"]
    try:
        output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"{error}; GENZ must name a working genz")
    report: dict[str, Any] = json.loads(output)
    return report


def measure(algorithm: str, topology: str, late: str) -> Curves:
    """Microseconds to the end of a 4 MiB all-reduce, and to its partial result, for each lateness."""
    curves: Curves = {name: [] for name in COLOURS}
    for lateness in LATENESS_US:
        line = f"all-reduce --algorithm {algorithm} --topology {topology} --count 1048576 --timing-only"
        args = f"{line} --late {late}={lateness}us".split()
        two_phase = simulate(*args, "--skew", "two-phase", "--quorum", str(15 - late.count(",")))
        curves["wait"].append(simulate(*args)["time_ns"] / 1000)
        curves["two-phase"].append(two_phase["time_ns"] / 1000)
        curves["partial result"].append(max(rank["partial_ns"] or 0 for rank in two_phase["ranks"]) / 1000)
    return curves


def text(x: float, y: float, words: object, anchor: str = "middle", more: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}"{more}>{words}</text>'


def curve(name: str, points: list[tuple[float, float]], marked: list[tuple[float, float]]) -> list[str]:
    line = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    markers = "".join(f"M{x:.1f},{y:.1f}{MARKERS[name]}" for x, y in marked)
    stroke = f'stroke="{COLOURS[name]}" stroke-width="1.5" stroke-dasharray="{DASHES[name]}"'
    return [f'<polyline points="{line}" fill="none" {stroke}/>', f'<path d="{markers}" fill="{COLOURS[name]}"/>']


def panel(left: int, top: int, title: str, curves: Curves) -> list[str]:
    def x(us: float) -> float:
        return left + WIDTH * us / LATENESS_US[-1]

    def y(us: float) -> float:
        return top + HEIGHT * (1 - us / MOST_US)

    parts = [text(left + WIDTH / 2, top - 8, title)]
    for us in range(0, MOST_US + 1, 500):
        parts += [f'<path d="M{left} {y(us):.0f}h{WIDTH}" stroke="#ddd"/>', text(left - 5, y(us) + 4, us, "end")]
    parts += [text(x(us), top + HEIGHT + 14, us) for us in range(0, LATENESS_US[-1] + 1, 400)]
    for name, times in curves.items():
        points = [(x(late), y(time)) for late, time in zip(LATENESS_US, times)]
        parts += curve(name, points, points)
    return parts


def plot(results: dict[tuple[int, int], Curves]) -> str:
    width, height = LEFT + 3 * (WIDTH + GAP) - 25, TOP + 3 * (HEIGHT + GAP)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12">',
        "<title>Completion against lateness for a 4 MiB all-reduce among 16 ranks</title>",
        '<rect width="100%" height="100%" fill="white"/>',
        text(width / 2, height - 12, "lateness (µs)"),
        text(-height / 2, 18, "time from the first arrival (µs)", more=' transform="rotate(-90)"'),
    ]
    for index, name in enumerate(COLOURS):
        left = 260 + 140 * index
        parts += [*curve(name, [(left, 18), (left + 36, 18)], [(left + 18, 18)]), text(left + 42, 22, name, "start")]
    for (row, column), curves in results.items():
        title = f"{' on '.join(PATHS[row])}, {LATE_RANKS[column].count(',') + 1} late"
        parts += panel(LEFT + column * (WIDTH + GAP), TOP + row * (HEIGHT + GAP), title, curves)
    return "\n".join([*parts, "</svg>", ""])


def print_gains(results: dict[tuple[int, int], Curves]) -> None:
    print("| Path | Late ranks | `wait` | `two-phase` | Gain | Partial result |\n|---|---|---|---|---|---|")
    for (row, column), curves in results.items():
        wait, two_phase = (curves[mode][-1] - LATENESS_US[-1] for mode in ("wait", "two-phase"))
        times = f"{wait:.0f} µs | {two_phase:.0f} µs | {wait / two_phase:.2f}× | {curves['partial result'][-1]:.0f} µs"
        print(f"| {' on '.join(PATHS[row])} | {LATE_RANKS[column]} | {times} |")


def print_two_grid() -> None:
    print("\n| Coarse work / fine work | `wait` | `solo` | Gain |\n|---|---|---|---|")
    example = Path(__file__).with_name("two-grid.toml").read_text(encoding="utf-8")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "two-grid.toml")
        for ratio in (0.25, 0.5, 0.75, 1, 1.5, 2, 4):
            path.write_text(example.replace('"0=2ms"', f'"0={2 * ratio}ms"'), encoding="utf-8")
            wait, solo = (simulate(str(path), "--skew", mode)["time_ns"] / 1e6 for mode in ("wait", "solo"))
            print(f"| {ratio} | {wait:.2f} ms | {solo:.2f} ms | {wait / solo:.2f}× |")


def main() -> None:
    parser = argparse.ArgumentParser(description="Remakes the plot and the tables of docs/skew.md.")
    parser.add_argument("plot", type=Path, help="the SVG file to write")
    target: Path = parser.parse_args().plot
    results = {
        (row, column): measure(*path, late) for row, path in enumerate(PATHS) for column, late in enumerate(LATE_RANKS)
    }
    target.write_text(plot(results), encoding="utf-8")
    print_gains(results)
    print_two_grid()


if __name__ == "__main__":
    main()
