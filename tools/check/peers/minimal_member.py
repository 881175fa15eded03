#!/usr/bin/env python3
"""A member at the basic level that shares no code with genz. It shows that `genz conform` can pass, and can fail.

    minimal_member.py INTERFACE PLAN.json NODE SCENARIO.toml [DEFECT]    on a link
    minimal_member.py [DEFECT]                                           as the command of --cosim
    minimal_member.py --defects                                          lists its bugs, with the rules that they break

It runs barriers, sums, broadcasts and scatters of 32-bit elements, one at a time. It only answers control messages.
On a link, each [[workload]] of the scenario must spell out its own settings.
"""

import struct
from pathlib import Path
from typing import NamedTuple

import peer
from peer import (
    ABORT,
    ADDRESSED,
    ALL_ABORT,
    FAN_IN,
    FAN_OUT,
    NOTICE,
    PKT_EXE_ABORT,
    ROLL_CALL,
    TIMEOUT,
    UNREACHABLE,
    Message,
    Peer,
    bitmap,
)

DEFECTS = peer.DEFECTS | {
    "trusts-any-opclass": "W7",
    "drops-type-from-responses": "S1",
    "drops-cause-from-responses": "S1",
    "counts-for-nobody": "S2",
    "answers-fan-out-for-two": "S2",
    "wrong-segment-count": "S6",
    "never-last": "S6",
    "descriptor-in-every-segment": "S6",
    "repeats-its-first-piece": "S7",
    "pads-its-last-piece": "S7",
    "wrong-operator": "S7",
    "stores-in-order-of-arrival": "S8",
    "numbers-from-0": "P2",
    "ignores-phase": "P2",
    "ignores-collective": "P2",
    "stores-stragglers": "P2",
    "window-is-one-wider": "P3",
    "window-counts-answers": "P3",
    "closes-at-once": "P4",
    "counts-answers": "P5",
    "drops-ch": "P8",
    "hides-ch-from-its-program": "P8",
    "answers-twice": "P9",
    "never-polls": "P10",
    "resends-on-timer": "P10",
    "never-resends": "P10",
    "polls-from-segment-0": "P10",
    "ignores-polls": "P10",
    "polls-too-often": "P12",
    "drops-early-data": "P12",
    "polls-after-abort": "P13",
    "aborts-whatever-is-open": "P13",
    "stalls-after-abort": "P13",
    "roll-call-without-numbers": "P14",
    "ignores-all-abort": "P14",
    "is-always-present": "P16",
}
KINDS = {"barrier": 0, "broadcast": 1, "scatter": 2, "all-reduce": 6}
TYPES = {"u32": 3, "i32": 9, "f32": 15}
CAUSES = ["requested", "timeout", "mismatch", "unreachable"]
PIECE = 256


class Post(NamedTuple):
    kind: str
    type: str
    elements: int
    root: int
    ch: bool
    input: bytes
    output: Path | None = None


class Member(Peer):
    def __init__(self, defect: str) -> None:
        super().__init__(defect)
        self.posts: list[Post] = []
        self.finished = 0
        self.ended: dict[int, bytes] = {}
        self.has_failed = False
        self.closed: int | None = None
        # The open collective: the requests of its present flow, how many have gone, and which are answered.
        self.requests: list[Message] = []
        self.sent = 0
        self.answered: list[int] = []
        self.result = bytearray()

    def number(self, index: int) -> int:
        return index + (0 if self.defect == "numbers-from-0" else int(self.plan["first_collective"]))

    def post(self, fields: dict[str, str]) -> None:
        count, root, data = int(fields["count"]), int(fields["root"]), bytes.fromhex(fields["input"])
        self.add(Post(fields["kind"], fields["type"], count, root, fields["ch"] == "1", data))

    def add(self, post: Post) -> None:
        self.posts.append(post)
        if self.finished == len(self.posts) - 1:
            self.begin()

    def begin(self) -> None:
        if self.finished == len(self.posts) or self.has_failed:
            return None
        if cause := self.ended.get(self.number(self.finished) & 0xFFFFFFFF):
            return self.finish(cause=cause)
        post, rank, size = self.posts[self.finished], self.me["rank"], len(self.plan["members"])
        block = 4 * post.elements
        start = rank * block if post.kind == "scatter" else 0
        self.result = bytearray(post.input[start : start + block].ljust(block, b"\0"))
        if post.kind == "all-reduce":
            return self.start(self.segments(FAN_IN, post.input))
        if post.kind == "barrier" or rank != post.root:
            return self.start(self.segments(FAN_IN, b""))
        if post.kind == "broadcast":
            self.start(self.segments(FAN_OUT, post.input))
        else:
            blocks = [(to, post.input[to * block :][:block]) for to in range(size) if to != rank]
            routed = [(struct.pack("<II", to, rank), self.segments(ADDRESSED, data)) for to, data in blocks]
            self.start([request._replace(route=route) for route, requests in routed for request in requests])
        if self.defect == "closes-at-once":
            self.send_up(self.segments(FAN_IN, b"")[0])
            self.closed = self.finished
        return None

    def segments(self, flow: int, data: bytes) -> list[Message]:
        post = self.posts[self.finished]
        pieces = [data[at : at + PIECE] for at in range(0, len(data), PIECE)] or [b""]
        if self.defect == "repeats-its-first-piece" and len(pieces) > 2:
            pieces[1] = pieces[0]
        if self.defect == "pads-its-last-piece" and len(pieces) > 1 and flow == FAN_IN:
            pieces[-1] = pieces[-1].ljust(PIECE, b"\0")
        is_rooted = post.kind in ("broadcast", "scatter")
        first = post.root * is_rooted | KINDS[post.kind] << 24 | (self.defect != "never-last") << 29
        descriptor = struct.pack("<3I20x", first, post.elements, len(pieces) + (self.defect == "wrong-segment-count"))
        common = Message(
            kind=KINDS[post.kind],
            flow=flow,
            ch=post.ch and (not is_rooted or post.root == self.me["rank"]) and self.defect != "drops-ch",
            collective=self.number(self.finished) & 0xFFFFFFFF,
            counted=flow == FAN_IN and self.defect != "counts-for-nobody",
            type=0 if post.kind == "barrier" else TYPES[post.type],
            op=(post.kind == "all-reduce") << (self.defect == "wrong-operator"),
        )
        always = self.defect == "descriptor-in-every-segment"
        return [
            common._replace(segment=at, descriptor=descriptor if at == 0 or always else b"", payload=piece)
            for at, piece in enumerate(pieces)
        ]

    def start(self, requests: list[Message]) -> None:
        self.requests, self.sent, self.answered = requests, 0, []
        if self.defect == "closes-at-once" and self.closed == self.finished:
            self.sent = 1
        self.fill_window()

    def unanswered(self) -> list[int]:
        return sorted(set(range(self.sent)).difference(self.answered))

    def fill_window(self) -> None:
        oldest = len(set(self.answered)) if self.defect == "window-counts-answers" else min([*self.unanswered(), self.sent])
        end = min(len(self.requests), oldest + self.plan["window"] + (self.defect == "window-is-one-wider"))
        for request in self.requests[self.sent : end]:
            self.send_up(request)
        self.sent = max(self.sent, end)

    def send_up(self, message: Message) -> None:
        assert self.parent is not None
        if message.response and message.flow != NOTICE and self.defect == "drops-type-from-responses":
            message = message._replace(type=0)
        self.send(self.parent, message)

    def take(self, peer: int, message: Message) -> None:
        is_open = bool(self.requests) and message.collective == self.requests[0].collective
        is_early = (message.collective - self.number(self.finished)) & 0xFFFFFFFF in range(1, 1 << 31)
        if message.flow == NOTICE:
            if not message.response:
                self.take_control(message)
        elif message.response:
            if self.requests and (is_open or self.defect == "ignores-collective"):
                self.take_response(message)
        elif message.collective in self.ended:
            self.acknowledge(peer, message, PKT_EXE_ABORT)
        elif message.poll:
            if self.defect != "ignores-polls":
                self.send_up(message.answer(counted=0))
        elif is_early and self.defect == "drops-early-data":
            self.send_up(message.answer(counted=1, payload=b""))
        elif is_open or not is_early and self.defect == "stores-stragglers":
            self.result[message.segment * PIECE : message.segment * PIECE + len(message.payload)] = message.payload
            is_greedy = self.defect == "answers-fan-out-for-two"
            for _ in range(1 + (self.defect == "answers-twice")):
                self.send_up(message.answer(counted=1 + is_greedy, payload=b""))

    def take_response(self, response: Message) -> None:
        if response.flow != self.requests[0].flow or response.phase and self.defect != "ignores-phase":
            return
        segments = response.named() if response.poll else [response.segment]
        is_named = (self.requests[at].segment in segments for at in range(self.sent))
        named = [at for at, found in enumerate(is_named) if found and self.requests[at].route == response.route]
        for at in (at for at in named if at not in self.answered or self.defect == "counts-answers"):
            if response.poll:
                if self.defect != "never-resends":
                    self.send_up(self.requests[at])
                continue
            place = PIECE * (len(self.answered) if self.defect == "stores-in-order-of-arrival" else at)
            self.result[place : place + len(response.payload)] = response.payload
            self.answered.append(at)
        if len(self.answered) < len(self.requests):
            self.fill_window()
        elif response.flow == FAN_IN:
            self.finish(response)
        else:
            self.start(self.segments(FAN_IN, b""))

    def take_control(self, control: Message) -> None:
        reply = control.answer(counted=1, payload=b"")
        code, oldest = control.cause[0] & 15 if control.cause else None, self.number(self.finished)
        is_open = bool(self.requests) and control.collective == self.requests[0].collective
        if control.kind == ROLL_CALL:
            is_absent = (control.collective - oldest) & 0xFFFFFFFF in range(1, 1 << 31)
            if code == TIMEOUT and is_absent and self.defect != "is-always-present":
                reply = reply._replace(payload=bitmap([self.me["rank"]]))
            if self.defect != "roll-call-without-numbers":
                reply = reply._replace(cause=control.cause[:8] + struct.pack("<QQ", oldest, oldest + bool(self.requests)))
        elif self.defect == "drops-cause-from-responses":
            reply = reply._replace(cause=b"")
        self.send_up(reply)
        if control.kind == ABORT or control.kind == ALL_ABORT and self.defect != "ignores-all-abort":
            is_news = control.collective not in self.ended
            self.ended[control.collective] = control.cause
            self.has_failed |= code == UNREACHABLE or self.defect == "stalls-after-abort"
            if is_open and self.defect == "polls-after-abort":
                return
            if self.requests and (is_open or self.has_failed or is_news and self.defect == "aborts-whatever-is-open"):
                self.finish(cause=control.cause)

    def finish(self, response: Message | None = None, cause: bytes = b"") -> None:
        post = self.posts[self.finished]
        name = f"done group={self.plan['id']} collective={self.number(self.finished) & 0xFFFFFFFF}"
        if response and post.output:
            post.output.parent.mkdir(parents=True, exist_ok=True)
            post.output.write_bytes(self.result)
        elif response and not self.link:
            ch = int(response.ch and self.defect != "hides-ch-from-its-program")
            print(name, f"responders={response.counted} ch={ch} output={self.result.hex()}")
        elif not self.link:
            print(name, f"cause={CAUSES[cause[0] & 15]} rank={int.from_bytes(cause[1:4], 'little')}")
        self.finished, self.requests, self.sent = self.finished + 1, [], 0
        self.begin()

    def is_waiting(self) -> bool:
        return bool(self.requests)

    def tick(self) -> None:
        waiting = [self.requests[at] for at in self.unanswered()] if self.defect != "never-polls" else []
        for route in dict.fromkeys(request.route for request in waiting):
            owed = [request for request in waiting if request.route == route]
            if self.defect == "resends-on-timer":
                self.send_up(owed[0])
            base = 0 if self.defect == "polls-from-segment-0" else owed[0].segment
            named = bitmap([request.segment - base for request in owed])
            self.send_up(owed[0]._replace(poll=1, counted=0, descriptor=b"", payload=named))


def read_program(path: Path, rank: int) -> list[Post]:
    import tomllib  # Only a real link needs it, and it is slow to load.

    posts = []
    for table in tomllib.loads(path.read_text(encoding="utf-8"))["workload"]:
        source, sink = (path.parent / table[key] / f"{rank}.bin" if key in table else None for key in ("input", "output"))
        data = source.read_bytes() if source and source.exists() else bytes(4 * table.get("count", 0))
        kind, root, ch = table["collective"], table.get("root", 0), table.get("ch", False)
        posts.append(Post(kind, table.get("type", "f32"), table.get("count", 0), root, ch, data, sink))
    return posts


def main() -> None:
    words, defect = peer.arguments(__doc__, 4, DEFECTS)
    member = Member(defect)
    if not words:
        return member.serve_in_lockstep()
    member.open(*words[:3])
    for post in read_program(Path(words[3]), member.me["rank"]):
        member.add(post)
    return member.serve()


if __name__ == "__main__":
    main()
