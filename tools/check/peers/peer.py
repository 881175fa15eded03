"""What the minimal accelerator and the minimal member share: packets, and a link that is real or in lockstep.

It is written from the manual, and shares no code with genz. It serves one group in subnet 0.
"""

import json
import select
import socket
import struct
import sys
import time
from typing import Any, NamedTuple

FAN_IN, FAN_OUT, ADDRESSED, NOTICE = range(4)
ABORT, ALL_ABORT, ROLL_CALL, PING = 16, 17, 21, 22
REQUESTED, TIMEOUT, MISMATCH, UNREACHABLE = range(4)
PKT_EXE_ABORT, RESP_NOT_READY = 0x09, 0x0A
REQUEST, RESPONSE = 0x0B, 0x03
PREFIX = b"\x88\xb5\x5a\x01"

# Bugs that either kind of node can be given, each with the rule that it breaks.
DEFECTS = {
    "sends-bad-pcrc": "W3",
    "skips-pcrc": "W3",
    "sends-bad-ecrc": "W4",
    "skips-ecrc": "W4",
    "sets-a-reserved-bit": "W8",
    "pads-with-ones": "W8",
    "one-packet-a-frame": "W12",
    "sends-tag-0": "S1",
    "swaps-contexts-in-responses": "S1",
    "swaps-contexts-in-requests": "P1",
    "trusts-any-source": "P1",
    "trusts-any-context": "P1",
    "trusts-any-group": "P1",
    "trusts-any-epoch": "P1",
    "trusts-any-key": "P1",
    "ignores-pings": "P17",
}


class Message(NamedTuple):
    """A collective packet without its addresses."""

    response: bool = False
    kind: int = 0
    flow: int = 0
    ch: int = 0
    poll: int = 0
    collective: int = 0
    phase: int = 0
    segment: int = 0
    counted: int = 0
    type: int = 0
    op: int = 0
    route: bytes = b""
    descriptor: bytes = b""
    cause: bytes = b""
    payload: bytes = b""

    def answer(self, **changes: Any) -> "Message":
        return self._replace(response=True, descriptor=b"", **changes)

    def named(self) -> list[int]:
        """The segments in the bitmap of a poll, or of the reply to one."""
        bits = int.from_bytes(self.payload, "little")
        return [self.segment + bit for bit in range(bits.bit_length()) if bits >> bit & 1]


def bitmap(bits: list[int]) -> bytes:
    return sum(1 << bit for bit in bits).to_bytes(max(bits, default=-1) // 8 + 1, "little")


def crc(value: int, bits: int, polynomial: int, ones: int) -> int:
    state = ones ^ value
    for _ in range(bits):
        state = state >> 1 ^ (polynomial if state & 1 else 0)
    return state ^ ones


TABLE = [crc(byte, 8, 0xAF23DA, 0) for byte in range(256)]


def ecrc(data: bytes) -> bytes:
    state = 0xFFFFFF
    for byte in data:
        state = state >> 8 ^ TABLE[state & 255 ^ byte]
    return (state ^ 0xFFFFFF).to_bytes(3, "little")


def split(data: bytes, size: int) -> tuple[bytes, bytes]:
    return data[:size], data[size:]


class Peer:
    """A node. A subclass says what to do with a message, and what to do each time that `poll_ns` has passed."""

    def __init__(self, defect: str) -> None:
        self.defect = defect
        self.link: socket.socket | None = None

    def join(self, plans: Any, name: str) -> None:
        self.plan = plans["groups"][0]
        self.nodes = {node["node"]: node for node in self.plan["members"] + self.plan["accelerators"]}
        self.me = self.nodes[name]
        self.children: list[int] = [self.nodes[child]["cid"] for child in self.me["children"]]
        self.parent: int | None = self.nodes[self.me["parent"]]["cid"] if self.me["parent"] else None
        peers = [node for node in self.nodes.values() if node["cid"] in (*self.children, self.parent)]
        self.contexts: dict[int, int] = {node["cid"]: node["context"] for node in peers}
        self.pause_ns: int = self.plan["poll_ns"] // (8 if self.defect == "polls-too-often" else 1)

    def take(self, peer: int, message: Message) -> None:
        raise NotImplementedError

    def tick(self) -> None:
        raise NotImplementedError

    def is_waiting(self) -> bool:
        raise NotImplementedError

    def post(self, fields: dict[str, str]) -> None:
        """Takes a `post` line in lockstep."""

    def open(self, interface: str, plan: str, name: str) -> None:
        self.link = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
        self.link.bind((interface, 0x88B5))
        with open(plan, encoding="utf-8") as file:
            self.join(json.load(file), name)

    def serve(self) -> None:
        assert self.link
        due = time.monotonic_ns() + self.pause_ns
        while True:
            if select.select([self.link], [], [], max(0, due - time.monotonic_ns()) / 1e9)[0]:
                frame = self.link.recv(1 << 16)
                self.take_packets(frame[16:] if frame[12:16] == PREFIX else b"")
            if time.monotonic_ns() >= due:
                self.tick()
                due = time.monotonic_ns() + self.pause_ns

    def serve_in_lockstep(self) -> None:
        name, due_ps = "", None
        for line in sys.stdin:
            word, now_ps, rest = [*line.rstrip().split(" ", 2), ""][:3]
            if word == "start":
                name = rest.split("node=")[1].split()[0]
            elif word == "plan":
                self.join(json.loads(rest), name)
            elif word == "packet":
                self.take_packets(bytes.fromhex(rest))
            elif word == "post":
                self.post(dict(field.split("=") for field in rest.split()))
            elif word == "wake":
                self.tick()
                due_ps = None
            due_ps = (due_ps or int(now_ps) + 1000 * self.pause_ns) if self.is_waiting() else None
            print("wait", due_ps or "", flush=True)

    def take_packets(self, rest: bytes) -> None:
        while len(rest) >= 16:
            (word,) = struct.unpack_from("<I", rest)
            words = word >> 5 & 7 | (word >> 12 & 15) << 3
            is_sound = word >> 26 == crc((word >> 19 & 31) << 7 | words, 12, 0x3D, 0x3F) or self.defect == "skips-pcrc"
            if not is_sound or not 4 <= words <= len(rest) // 4:
                return
            packet, rest = rest[: 4 * words], b"" if self.defect == "one-packet-a-frame" else rest[4 * words :]
            if words >= 10 and (ecrc(packet[:-3]) == packet[-3:] or self.defect == "skips-ecrc"):
                self.take_packet(packet)

    def take_packet(self, packet: bytes) -> None:
        first, second, third, ids, group, collective, segment, counted = struct.unpack_from("<3IQ4I", packet)
        opcode, peer = first >> 24 & 3 | (second & 7) << 2, second >> 20
        if self.defect == "trusts-any-source":
            peer &= 0x7FF
        is_collective = (second >> 3 & 31 == 0x15 or self.defect == "trusts-any-opclass") and opcode in (REQUEST, RESPONSE)
        if not is_collective or third >> 17 & 3 or peer not in self.contexts:
            return
        identity = {
            "destination": (first & 31 | (first >> 8 & 15) << 5 | (first >> 16 & 7) << 9, self.me["cid"]),
            "key": (third & 63, self.plan["akey"]),
            "group": (group & 0xFFFFF, self.plan["id"]),
            "epoch": (ids >> 48, self.plan["epoch"]),
            "context": (ids & (1 << 48) - 1, self.pair(peer, opcode == REQUEST)),
        }
        if any(found != due and self.defect != f"trusts-any-{name}" for name, (found, due) in identity.items()):
            return
        rest = packet[36 : len(packet) - 4 - (packet[-4] & 3)]
        route, rest = split(rest, 8 * (third >> 29 & 1))
        descriptor, rest = split(rest, (third >> 30 & 1) and (64 if rest[3:4] and rest[3] & 0x40 else 32))
        cause, rest = split(rest, 24 * (third >> 31))
        flags = (third >> 20 & 31, third >> 25 & 3, third >> 27 & 1, third >> 28 & 1)
        place = (collective, group >> 20, segment)
        elements = (counted & 0x1FFFFF, counted >> 21 & 31, counted >> 26 & 31)
        message = Message(opcode == RESPONSE, *flags, *place, *elements, route, descriptor, cause, rest)
        if message.kind != PING:
            self.take(peer, message)
        elif not message.response and self.defect != "ignores-pings":
            self.send(peer, message.answer(counted=1))

    def pair(self, peer: int, peer_requests: bool) -> int:
        """rspctxid and reqctxid, as they lie on the wire."""
        mine, theirs = int(self.me["context"]), self.contexts[peer]
        return mine | theirs << 24 if peer_requests else theirs | mine << 24

    def send(self, peer: int, m: Message) -> None:
        options = bool(m.route) | bool(m.descriptor) << 1 | bool(m.cause) << 2
        lead = m.kind | m.flow << 5 | m.ch << 7 | m.poll << 8 | options << 9
        swaps = self.defect == f"swaps-contexts-in-{'responses' if m.response else 'requests'}"
        ids, group = self.pair(peer, m.response != swaps) | self.plan["epoch"] << 48, self.plan["id"] | m.phase << 20
        elements = m.counted | m.type << 21 | m.op << 26 | (self.defect == "sets-a-reserved-bit") << 31
        padding = -len(m.payload) % 4
        body = struct.pack("<Q4I", ids, group, m.collective, m.segment, elements)
        body += m.route + m.descriptor + m.cause + m.payload
        body += bytes([self.defect == "pads-with-ones"] * padding + [padding])
        self.transmit(peer, m, 0x15, RESPONSE if m.response else REQUEST, lead << 20, body)

    def acknowledge(self, peer: int, m: Message, reason: int) -> None:
        last = self.plan["epoch"] | m.kind << 16 | m.flow << 21
        next_header = struct.pack("<4I", self.plan["id"] | m.phase << 20, m.collective, m.segment, last)
        self.transmit(peer, m, 0, 0, reason << 26 | 1 << 18, next_header + b"\0")

    def transmit(self, peer: int, m: Message, ocl: int, opcode: int, third: int, body: bytes) -> None:
        words, tag = (len(body) + 15) // 4, (m.segment + (m.collective << 6)) & 0xFFF
        first = peer & 31 | (words & 7) << 5 | (peer >> 5 & 15) << 8 | words >> 3 << 12 | peer >> 9 << 16
        first |= (opcode & 3) << 24 | (crc(words, 12, 0x3D, 0x3F) ^ (self.defect == "sends-bad-pcrc")) << 26
        second = opcode >> 2 | ocl << 3 | tag * (self.defect != "sends-tag-0") << 8 | self.me["cid"] << 20
        packet = struct.pack("<3I", first, second, third | self.plan["akey"]) + body
        packet += ecrc(packet[1:] if self.defect == "sends-bad-ecrc" else packet)
        if self.link:
            self.link.send(bytes.fromhex((self.me["switch_mac"] + self.me["mac"]).replace(":", "")) + PREFIX + packet)
        else:
            print("packet", packet.hex())


def arguments(usage: str | None, count: int, defects: dict[str, str]) -> tuple[list[str], str]:
    """The `count` words for a real link, or none for lockstep; and the defect."""
    words = sys.argv[1:]
    if words == ["--defects"]:
        print("\n".join(f"{defect} {rule}" for defect, rule in defects.items()))
        sys.exit()
    defect = words.pop() if len(words) in (1, count + 1) else ""
    if len(words) not in (0, count) or defect not in ("", *defects):
        sys.exit(usage)
    return words, defect
