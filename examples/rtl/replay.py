#!/usr/bin/env python3
"""Plays a node of `genz sim --cosim` from the vectors of the same run. It shows both interfaces at their smallest.

    genz vectors barrier --node e0 -o e0.jsonl
    genz sim barrier --cosim 'e0=python3 replay.py e0.jsonl'

It fails if a packet or a post is not the one that the vectors have next.
"""

import json
import sys
from collections import deque
from typing import Any

Record = dict[str, Any]


def check(word: str, now: int, rest: str, inputs: deque[Record]) -> None:
    """Compares one line with the next input in the vectors."""
    due = inputs.popleft() if inputs else {}
    if word == "packet":
        is_same = rest == due.get("hex")
    else:
        keys = dict(pair.split("=") for pair in rest.split())
        is_same = all(keys[key] == str(due.get(key)) for key in ("group", "collective", "kind", "count", "input"))
    if not is_same or now != due["time_ps"]:
        sys.exit(f"replay: at {now} ps came `{word} {rest}`, but the vectors have {due}")


def main(path: str) -> None:
    with open(path, encoding="utf-8") as file:
        records: list[Record] = [json.loads(line) for line in file]
    inputs = deque(record for record in records if record["record"] in ("stimulus", "post"))
    outputs = deque(record for record in records if record["record"] in ("expected", "done"))
    turn = {id(record): index for index, record in enumerate(records)}
    for line in sys.stdin:
        word, time, rest = (*line.rstrip("\n").split(" ", 2), "")[:3]
        now = int(time)
        if word in ("packet", "post"):
            check(word, now, rest, inputs)
        # An output waits for its time, and for every input that came before it.
        while outputs and outputs[0]["time_ps"] <= now and not (inputs and turn[id(inputs[0])] < turn[id(outputs[0])]):
            record = outputs.popleft()
            if record["record"] == "expected":
                print("packet", record["hex"])
            else:
                print("done", *(f"{key}={record[key]}" for key in ("group", "collective", "responders", "output")))
        if outputs and outputs[0]["time_ps"] > now:
            print("wait", outputs[0]["time_ps"], flush=True)
        else:
            print("wait", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
