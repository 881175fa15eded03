#!/usr/bin/env python3
"""A minimal accelerator that shares no code with genz. It shows that `genz conform` can pass, and can fail.

    minimal_accelerator.py INTERFACE PLAN.json NODE [DEFECT]

It serves one group in subnet 0: waiting collectives, 32-bit sum, max and xor, polls, pings, requested aborts and
mismatched counts. It has no skew, roll calls or encapsulation, sends each control message once, and forgets nothing.
"""

import json
import select
import socket
import struct
import sys
import time
from dataclasses import dataclass, field, replace
from typing import Any

DEFECTS = [
    "counts-requests", "no-duplicate-check", "floats-on-arrival", "trusts-any-epoch", "skips-ecrc", "one-packet-a-frame",
    "drops-ch", "resends-on-timer", "echoes-fan-out", "unsigned-max", "ignores-mismatch",
]
FAN_IN, FAN_OUT, ADDRESSED, NOTICE = range(4)
ABORT = 16
I32, F32 = 9, 15
SUM, MAX, XOR = 1, 4, 7
PKT_EXE_ABORT, RESP_NOT_READY = 0x09, 0x0A
REQUEST, RESPONSE = 0x0B, 0x03
PREFIX = b"\x88\xb5\x5a\x01"

Identity = tuple[int, int, int, int]


@dataclass(frozen=True)
class Message:
    """A collective packet without its addresses."""

    response: bool = False
    kind: int = 0
    flow: int = 0
    ch: int = 0
    poll: int = 0
    collective: int = 0
    phase: int = 0
    segment: int = 0
    count: int = 0
    type: int = 0
    op: int = 0
    route: bytes = b""
    descriptor: bytes = b""
    cause: bytes = b""
    payload: bytes = b""

    def identity(self) -> Identity:
        return self.collective, self.phase, self.flow, self.segment

    def answer(self, **changes: Any) -> "Message":
        return replace(self, response=True, descriptor=b"", **changes)


@dataclass
class Slot:
    """One segment: who has sent what, who owes an answer, and the answer once there is one."""

    inputs: dict[int, Message] = field(default_factory=dict)
    onward: Message = Message()
    owing: set[int] = field(default_factory=set)
    count: int = 0
    result: Message | None = None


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


class Accelerator:
    def __init__(self, link: socket.socket, plan: dict[str, Any], name: str, defect: str) -> None:
        nodes = {node["node"]: node for node in plan["members"] + plan["accelerators"]}
        self.link, self.plan, self.nodes, self.me, self.defect = link, plan, nodes, nodes[name], defect
        self.children: list[int] = [nodes[child]["cid"] for child in self.me["children"]]
        self.parent: int | None = nodes[self.me["parent"]]["cid"] if self.me["parent"] else None
        peers = [node for node in nodes.values() if node["cid"] in (*self.children, self.parent)]
        self.contexts: dict[int, int] = {node["cid"]: node["context"] for node in peers}
        self.slots: dict[Identity, Slot] = {}
        self.ended: set[int] = set()

    def serve(self) -> None:
        pause = max(self.plan["poll_ns"] / 1e9, 0.005)
        due = time.monotonic() + pause
        while True:
            if select.select([self.link], [], [], max(0, due - time.monotonic()))[0]:
                self.take_frame(self.link.recv(1 << 16))
            if time.monotonic() >= due:
                self.poll_the_silent()
                due = time.monotonic() + pause

    def take_frame(self, frame: bytes) -> None:
        rest = frame[16:] if frame[12:16] == PREFIX else b""
        while len(rest) >= 16:
            (word,) = struct.unpack_from("<I", rest)
            words = word >> 5 & 7 | (word >> 12 & 15) << 3
            if word >> 26 != crc((word >> 19 & 31) << 7 | words, 12, 0x3D, 0x3F) or not 4 <= words <= len(rest) // 4:
                return
            packet, rest = rest[: 4 * words], b"" if self.defect == "one-packet-a-frame" else rest[4 * words :]
            if words >= 10 and (ecrc(packet[:-3]) == packet[-3:] or self.defect == "skips-ecrc"):
                self.take_packet(packet)

    def take_packet(self, packet: bytes) -> None:
        first, second, third, ids, group, collective, segment, counted = struct.unpack_from("<3IQ4I", packet)
        to = first & 31 | (first >> 8 & 15) << 5 | (first >> 16 & 7) << 9
        opcode, peer = first >> 24 & 3 | (second & 7) << 2, second >> 20
        is_collective = second >> 3 & 31 == 0x15 and opcode in (REQUEST, RESPONSE)
        if not is_collective or third >> 17 & 3 or peer not in self.contexts:
            return
        epoch = self.plan["epoch"] if self.defect == "trusts-any-epoch" else ids >> 48
        found = (to, third & 63, group & 0xFFFFF, epoch, ids & (1 << 48) - 1)
        due = (self.me["cid"], self.plan["akey"], self.plan["id"], self.plan["epoch"])
        if found != (*due, self.pair(peer, opcode == REQUEST)):
            return
        rest = packet[36 : len(packet) - 4 - (packet[-4] & 3)]
        route, rest = split(rest, 8 * (third >> 29 & 1))
        descriptor, rest = split(rest, (third >> 30 & 1) and (64 if rest[3:4] and rest[3] & 0x40 else 32))
        cause, rest = split(rest, 24 * (third >> 31))
        flags = (third >> 20 & 31, third >> 25 & 3, third >> 27 & 1, third >> 28 & 1)
        place, elements = (collective, group >> 20, segment), (counted & 0x1FFFFF, counted >> 21 & 31, counted >> 26 & 31)
        self.take(peer, Message(opcode == RESPONSE, *flags, *place, *elements, route, descriptor, cause, rest))

    def take(self, peer: int, message: Message) -> None:
        if message.flow == NOTICE:
            self.take_control(peer, message)
        elif message.collective in self.ended:
            if not message.response:
                self.acknowledge(peer, message, PKT_EXE_ABORT)
        elif message.flow == ADDRESSED:
            target, origin = struct.unpack("<II", message.route)
            self.send(self.towards(origin if message.response else target), message)
        elif message.poll:
            self.take_poll(peer, message)
        elif message.response:
            self.take_response(peer, message)
        else:
            self.take_request(peer, message)

    def take_request(self, peer: int, request: Message) -> None:
        slot = self.slots.setdefault(request.identity(), Slot())
        if slot.result:
            return self.send(peer, slot.result)
        if peer in slot.inputs and self.defect == "no-duplicate-check":
            request = replace(request, payload=self.combine([slot.inputs[peer], request]))
        elif peer in slot.inputs:
            return
        if self.disagrees(request, slot):
            return
        slot.inputs[peer] = request
        if request.flow == FAN_OUT:
            if self.defect == "echoes-fan-out":
                self.send(peer, request)
            self.pass_on(slot, request, set(self.contexts) - {peer})
        elif len(slot.inputs) == len(self.children):
            inputs = [slot.inputs[child] for child in (slot.inputs if self.defect == "floats-on-arrival" else self.children)]
            count = len(inputs) if self.defect == "counts-requests" else sum(each.count for each in inputs)
            ch = any(each.ch for each in inputs) and self.defect != "drops-ch"
            combined = replace(request, count=count, ch=ch, payload=self.combine(inputs))
            if self.parent is None:
                self.finish(slot, combined.answer())
            else:
                self.pass_on(slot, combined, {self.parent})

    def take_response(self, peer: int, response: Message) -> None:
        slot = self.slots.get(response.identity())
        if slot and peer in slot.owing:
            slot.owing.remove(peer)
            slot.count += response.count
            if not slot.owing:
                self.finish(slot, replace(response, count=slot.count))

    def take_poll(self, peer: int, poll: Message) -> None:
        bitmap, lost = int.from_bytes(poll.payload, "little"), 0
        for bit in (bit for bit in range(bitmap.bit_length()) if bitmap >> bit & 1):
            slot = self.slots.get(replace(poll, segment=poll.segment + bit).identity(), Slot())
            if poll.response and peer in slot.owing:
                self.send(peer, slot.onward)
            elif peer not in slot.inputs or slot.result:
                lost |= 1 << bit
        if not poll.response and lost:
            self.send(peer, poll.answer(payload=lost.to_bytes(len(poll.payload), "little")))
        elif not poll.response:
            self.acknowledge(peer, poll, RESP_NOT_READY)

    def take_control(self, peer: int, control: Message) -> None:
        if control.response:
            return
        self.send(peer, control.answer(count=1))
        if control.kind == ABORT:
            self.abort(control, from_parent=peer == self.parent)

    def abort(self, control: Message, from_parent: bool) -> None:
        if self.parent is not None and not from_parent:
            return self.send(self.parent, control)
        self.ended.add(control.collective)
        for identity, slot in self.slots.items():
            if identity[0] == control.collective and not slot.result:
                slot.owing.clear()
                for peer, request in slot.inputs.items():
                    self.acknowledge(peer, request, PKT_EXE_ABORT)
        for child in self.children:
            self.send(child, control)

    def disagrees(self, request: Message, slot: Slot) -> bool:
        counts = {each.descriptor[4:8] for each in (request, *slot.inputs.values())}
        if len(counts) == 1:
            return False
        if self.defect != "ignores-mismatch":
            mismatch_of_count_by_no_rank = 2 | 5 << 4 | 0xFFFFFF << 8
            values = (int.from_bytes(count, "little") for count in counts)
            cause = struct.pack("<IIQQ", mismatch_of_count_by_no_rank, self.me["cid"], *values)
            self.abort(Message(kind=ABORT, flow=NOTICE, collective=request.collective, phase=2, cause=cause), False)
        return True

    def combine(self, inputs: list[Message]) -> bytes:
        first, payloads = inputs[0], [each.payload for each in inputs if each.payload]
        if not first.op or not payloads:
            return b"".join(payloads)
        code = "f" if first.type == F32 else "i" if first.type == I32 and self.defect != "unsigned-max" else "I"
        layout, result = f"<{len(payloads[0]) // 4}{code}", payloads[0]
        for payload in payloads[1:]:
            pairs = zip(struct.unpack(layout, result), struct.unpack(layout, payload))
            values = [max(a, b) if first.op == MAX else a ^ b if first.op == XOR else a + b for a, b in pairs]
            wrapped = values if code == "f" else [value & 0xFFFFFFFF for value in values]
            result = struct.pack(layout.replace("i", "I"), *wrapped)
        return result

    def pass_on(self, slot: Slot, request: Message, peers: set[int]) -> None:
        slot.onward, slot.owing = request, peers
        for peer in peers:
            self.send(peer, request)

    def finish(self, slot: Slot, result: Message) -> None:
        slot.result = result
        for peer in slot.inputs:
            self.send(peer, result)

    def poll_the_silent(self) -> None:
        for slot in self.slots.values():
            poll = replace(slot.onward, poll=1, count=0, route=b"", descriptor=b"", payload=b"\x01")
            for peer in slot.owing:
                resend = self.defect == "resends-on-timer" and slot.onward.flow == FAN_OUT
                self.send(peer, slot.onward if resend else poll)

    def towards(self, rank: int) -> int:
        node = self.plan["members"][rank]
        while node["parent"] not in (None, self.me["node"]):
            node = self.nodes[node["parent"]]
        return int(node["cid"] if node["parent"] or self.parent is None else self.parent)

    def pair(self, peer: int, peer_requests: bool) -> int:
        """rspctxid and reqctxid, as they lie on the wire."""
        mine, theirs = int(self.me["context"]), self.contexts[peer]
        return mine | theirs << 24 if peer_requests else theirs | mine << 24

    def send(self, peer: int, m: Message) -> None:
        options = bool(m.route) | bool(m.descriptor) << 1 | bool(m.cause) << 2
        lead = m.kind | m.flow << 5 | m.ch << 7 | m.poll << 8 | options << 9
        ids, group = self.pair(peer, m.response) | self.plan["epoch"] << 48, self.plan["id"] | m.phase << 20
        body = struct.pack("<Q4I", ids, group, m.collective, m.segment, m.count | m.type << 21 | m.op << 26)
        padding = -len(m.payload) % 4
        body += m.route + m.descriptor + m.cause + m.payload + bytes(padding) + bytes([padding])
        self.transmit(peer, m, 0x15, RESPONSE if m.response else REQUEST, lead << 20, body)

    def acknowledge(self, peer: int, m: Message, reason: int) -> None:
        last = self.plan["epoch"] | m.kind << 16 | m.flow << 21
        next_header = struct.pack("<4I", self.plan["id"] | m.phase << 20, m.collective, m.segment, last)
        self.transmit(peer, m, 0, 0, reason << 26 | 1 << 18, next_header + b"\0")

    def transmit(self, peer: int, m: Message, ocl: int, opcode: int, third: int, body: bytes) -> None:
        words, tag = (len(body) + 15) // 4, (m.segment + (m.collective << 6)) & 0xFFF
        first = peer & 31 | (words & 7) << 5 | (peer >> 5 & 15) << 8 | words >> 3 << 12 | peer >> 9 << 16
        first |= (opcode & 3) << 24 | crc(words, 12, 0x3D, 0x3F) << 26
        second = opcode >> 2 | ocl << 3 | tag << 8 | self.me["cid"] << 20
        packet = struct.pack("<3I", first, second, third | self.plan["akey"]) + body
        macs = bytes.fromhex((self.me["switch_mac"] + self.me["mac"]).replace(":", ""))
        self.link.send(macs + PREFIX + packet + ecrc(packet))


def split(data: bytes, size: int) -> tuple[bytes, bytes]:
    return data[:size], data[size:]


def main(arguments: list[str]) -> None:
    if len(arguments) not in (3, 4) or not set(arguments[3:]) <= set(DEFECTS):
        sys.exit(f"{__doc__}\nThe defects are: {', '.join(DEFECTS)}")
    interface, plan, name, defect = (*arguments, "")[:4]
    link = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
    link.bind((interface, 0x88B5))
    with open(plan, encoding="utf-8") as file:
        accelerator = Accelerator(link, json.load(file)["groups"][0], name, defect)
    print("ready", flush=True)
    accelerator.serve()


if __name__ == "__main__":
    main(sys.argv[1:])
