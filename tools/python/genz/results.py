"""What the commands give.

Each result is the dict that `--json` prints, so pandas and `json.dump` take it. Its keys are also typed attributes.
Times are in nanoseconds. The manual's pages on scenarios, captures and performance say what each field holds.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Self, TypeAlias, get_args, get_type_hints

from . import _native


@dataclass(frozen=True)
class Drawn:
    """A command's outcome with its pictures already drawn, so that it can go to another process."""

    json: str
    text: str
    warnings: list[str]
    page: str

    @classmethod
    def of(cls, outcome: "Outcome") -> Self:
        return cls(outcome.json, outcome.text, outcome.warnings, outcome.html())

    def html(self) -> str:
        return self.page


Outcome: TypeAlias = _native.Outcome | Drawn


class Record(dict[str, Any]):
    """A JSON object whose keys are also attributes. One that the object leaves out reads as `None`."""

    def __init__(self, fields: Mapping[str, Any] | Iterable[tuple[str, Any]] = ()) -> None:
        super().__init__(fields)
        for key, nested in _nested(type(self)).items():
            if isinstance(value := self.get(key), list):
                self[key] = [nested(each) for each in value]
            elif value is not None:
                self[key] = nested(value)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self]

    def _field(self, name: str) -> Any:
        if name in self or name in get_type_hints(type(self)):
            return self.get(name)
        raise AttributeError(f"{type(self).__name__} has no field {name!r}")


# Type checkers are not shown this, so that they catch a misspelt field.
setattr(Record, "__getattr__", Record._field)  # noqa: B010


class AnyRecord(Record):
    """A record whose fields are not declared, so type checkers allow any."""

    def __getattr__(self, name: str) -> Any:
        return self._field(name)


@cache
def _nested(record: type) -> dict[str, type[Record]]:
    """The fields that hold a record or a list of them, each with the record's class."""
    kinds = ((key, kind) for key, hint in get_type_hints(record).items() for kind in (hint, *get_args(hint)))
    return {key: kind for key, kind in kinds if isinstance(kind, type) and issubclass(kind, Record)}


class _Shown:
    """Prints as the command does, and draws itself in a notebook. One that no command made prints as plain data."""

    __slots__ = ()

    def _outcome(self) -> Outcome | None:
        return vars(self).get("outcome")

    def __repr__(self) -> str:
        return outcome.text if (outcome := self._outcome()) else super().__repr__()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"outcome": (outcome := self._outcome()) and Drawn.of(outcome)}

    def _repr_html_(self) -> str | None:
        return outcome.html() if (outcome := self._outcome()) else None


class _ShownRecord(_Shown, Record):
    @classmethod
    def _of(cls, outcome: Outcome) -> Self:
        record = cls(json.loads(outcome.json))
        vars(record)["outcome"] = outcome
        return record


class Summary(Record):
    """One time's spread over the iterations."""

    mean_ns: int
    median_ns: int
    p99_ns: int
    max_ns: int


class Bound(Record):
    """What limited a workload, and where."""

    kind: str
    at: str


class Recovery(Record):
    """A failure that collectives went on through."""

    cause: str
    failed_ns: int
    resumed_ns: int


class TraceTimes(Record):
    """Where a trace's time went."""

    compute_ns: int
    exposed_ns: int
    kinds: list[AnyRecord]
    critical_path: list[AnyRecord]
    waited_for: list[AnyRecord]


class Workload(Record):
    """One workload's part of a run. Counts are of collectives times ranks."""

    name: str
    collective: str
    group: str
    members: int
    status: str
    path: str
    fallback: str | None
    trees: int
    bytes: int
    iterations: int
    time_ns: int
    bound: Bound
    link_share: float | None
    accelerator_bytes: int
    completed: int
    aborted: int
    failed: int
    checked: int
    wrong: int
    overflow: bool
    invalid: bool
    contributors: list[int]
    result: list[str]
    duration: Summary
    arrival_skew: Summary
    punctual_wait: Summary
    to_partial: Summary | None
    after_last: Summary
    last: list[AnyRecord]
    trace: TraceTimes | None


class Rank(Record):
    """One rank's part of a run."""

    rank: int
    node: str
    entered_ns: int | None
    done_ns: int | None
    partial_ns: int | None
    responders: int
    handler_calls: int
    packets: int
    retransmissions: int
    error: str | None
    compute_ns: int | None
    exposed_ns: int | None
    exposed_by_kind: dict[str, int] | None


class Link(Record):
    """The load on one direction of a link. Its sending end is `link["from"]`."""

    link: str
    to: str
    packets: int
    bytes: int
    drops: int
    ecn_marks: int
    expired: int
    peak_queue_bytes: int
    stalled_ns: int


class Report(_ShownRecord):
    """What happened in a run."""

    version: int
    status: str
    driver: str
    model: str
    time_ns: int
    missing: list[int]
    contributors: list[int]
    retransmissions: int
    polls: int
    errors: list[str]
    recoveries: list[Recovery]
    stalled: bool
    notes: list[str]
    settings: dict[str, Any]
    workloads: list[Workload]
    ranks: list[Rank]
    links: list[Link]
    flows: list[AnyRecord]
    counters: dict[str, int]
    leftover: list[str]
    peak_node_bytes: int | None


class Row(Record):
    """One setting of a sweep, over all its seeds. Bandwidths are in GB/s."""

    series: str
    driver: str
    collective: str
    topology: str
    ranks: int
    algorithm: str
    skew: str
    lateness: str
    varied: str
    size: int
    count: int
    type: str | None
    op: str | None
    time_ns: int
    algbw: float
    busbw: float
    wrong: int | None
    median_ns: int
    p99_ns: int
    after_last_ns: int
    to_partial_ns: int | None
    busiest_link: str
    busiest_link_bytes: int
    retransmissions: int
    seeds: int
    iterations: int
    status: str
    path: str
    fallback: str | None
    error: str | None
    model: str
    compute_ns: int | None
    exposed_ns: int | None


class Sweep(_Shown, list[Row]):
    """The rows of a sweep."""

    refused: Sequence[str] = ()
    """Why each of the combinations without a row could not run."""

    @classmethod
    def _of(cls, outcome: Outcome) -> Self:
        found = json.loads(outcome.json)
        sweep = cls(map(Row, found["rows"]))
        vars(sweep).update(outcome=outcome, refused=found["refused"])
        return sweep

    def _outcome(self) -> Outcome | None:
        """The command's table and pictures no longer hold once the rows are sorted or changed."""
        outcome = super()._outcome()
        return outcome if outcome and self == json.loads(outcome.json)["rows"] else None


class Collective(Record):
    """One collective in a capture."""

    group: int
    epoch: int
    collective: int
    kind: str | None
    type: str | None
    op: str | None
    count: int | None
    algorithm: str | None
    skew: str | None
    members: int
    start_ns: int
    duration_ns: int
    last: AnyRecord | None
    retries: int
    polls: int
    outcome: str
    abort: str | None
    absent: list[AnyRecord]
    unanswered: list[AnyRecord]


class Explanation(_ShownRecord):
    """What happened in a capture."""

    version: int
    packets: int
    damaged: int
    duration_ns: int
    collectives: list[Collective]
    stragglers: list[AnyRecord]
    recoveries: list[Recovery]
    links: list[AnyRecord]
    trees: list[AnyRecord]
    caveats: list[str]


class Packet(Record):
    """A packet, as `encode` takes it. Its sender is `packet["from"]`, and its payload's numbers `packet["values"]`."""

    frame: int
    time_ns: int | None
    link: str | None
    layout: str
    format: str
    fields: dict[str, Any]
    raw: str | None
    request_frame: int | None
    delay_ns: int | None
    repeats_frame: int | None
    echo: bool | None
    errors: list[str]
