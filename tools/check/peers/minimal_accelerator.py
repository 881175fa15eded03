#!/usr/bin/env python3
"""A minimal accelerator that shares no code with genz. It shows that `genz conform` can pass, and can fail.

    minimal_accelerator.py INTERFACE PLAN.json NODE [DEFECT]    on a link
    minimal_accelerator.py [DEFECT]                             as the command of --cosim
    minimal_accelerator.py --defects                            lists its bugs, each with the rule that it breaks

It has waiting collectives, 32-bit sum, max and xor, polls, requested aborts and mismatched counts. It has no skew, roll
calls or encapsulation, sends each control message once, and forgets nothing.
"""

import struct

import peer
from peer import ABORT, ADDRESSED, FAN_OUT, MISMATCH, NOTICE, PKT_EXE_ABORT, RESP_NOT_READY, Message, Peer, bitmap

DEFECTS = peer.DEFECTS | {
    "counts-requests": "S2",
    "counts-fan-out-responses": "S2",
    "saturates": "S3",
    "unsigned-max": "S3",
    "echoes-fan-out": "S4",
    "answers-fan-out-early": "S4",
    "relays-to-its-parent": "S5",
    "drops-descriptor": "S6",
    "shares-a-slot-between-segments": "P2",
    "matches-on-tag": "P2",
    "no-duplicate-check": "P5",
    "forgets-its-answers": "P5",
    "counts-a-response-twice": "P5",
    "floats-on-arrival": "P6",
    "returns-its-own-sum": "P6",
    "stops-at-its-window": "P7",
    "drops-ch": "P8",
    "refuses-nothing": "P9",
    "resends-on-timer": "P10",
    "never-polls": "P10",
    "says-that-all-is-held": "P10",
    "polls-too-often": "P12",
    "aborts-one-child": "P13",
    "goes-on-after-abort": "P13",
    "ignores-mismatch": "P15",
}
I32, F32 = 9, 15
MAX, XOR = 4, 7


class Slot:
    """One segment: who has sent what, who owes an answer, and the answer once there is one."""

    def __init__(self) -> None:
        self.inputs: dict[int, Message] = {}
        self.onward = Message()
        self.owing: set[int] = set()
        self.counted = 0
        self.result: Message | None = None


class Accelerator(Peer):
    def __init__(self, defect: str) -> None:
        super().__init__(defect)
        self.slots: dict[tuple[int, ...], Slot] = {}
        self.ended: set[int] = set()

    def slot(self, message: Message, segment: int) -> Slot:
        collective = message.collective
        if self.defect == "matches-on-tag" and self.slots.get((collective - 64 * self.plan["lanes"], 0, 0, 0)):
            collective -= 64 * self.plan["lanes"]
        open_slot = self.slots.get((collective, message.phase, message.flow, 0))
        if self.defect == "shares-a-slot-between-segments" and open_slot and len(open_slot.inputs) == 1 and segment == 4:
            return open_slot
        return self.slots.setdefault((collective, message.phase, message.flow, segment), Slot())

    def take(self, peer: int, message: Message) -> None:
        if message.flow == NOTICE:
            self.take_control(peer, message)
        elif message.collective in self.ended:
            if not message.response and self.defect != "refuses-nothing":
                self.acknowledge(peer, message, PKT_EXE_ABORT)
        elif message.flow == ADDRESSED:
            target, origin = struct.unpack("<II", message.route)
            self.send(self.towards(origin if message.response else target), message)
        elif message.poll:
            self.take_poll(peer, message)
        elif message.response:
            self.take_response(peer, message)
        elif self.defect != "stops-at-its-window" or message.segment < self.plan["window"]:
            self.take_request(peer, message)

    def take_request(self, peer: int, request: Message) -> None:
        slot = self.slot(request, request.segment)
        if slot.result:
            return None if self.defect == "forgets-its-answers" else self.send(peer, slot.result)
        if peer in slot.inputs and self.defect == "no-duplicate-check":
            request = request._replace(payload=self.combine([slot.inputs[peer], request]))
        elif peer in slot.inputs or self.disagrees(request, slot):
            return None
        slot.inputs[peer] = request
        if request.flow == FAN_OUT:
            if self.defect == "echoes-fan-out":
                self.send(peer, request)
            return self.pass_on(slot, request, set(self.contexts) - {peer})
        if len(slot.inputs) < len(self.children):
            return None
        inputs = [slot.inputs[child] for child in (slot.inputs if self.defect == "floats-on-arrival" else self.children)]
        counted = len(inputs) + 1 if self.defect == "counts-requests" else sum(each.counted for each in inputs)
        ch = any(each.ch for each in inputs) and self.defect != "drops-ch"
        descriptor = b"" if self.defect == "drops-descriptor" else request.descriptor
        combined = request._replace(counted=counted, ch=ch, descriptor=descriptor, payload=self.combine(inputs))
        if self.parent is None:
            return self.finish(slot, combined.answer())
        return self.pass_on(slot, combined, {self.parent})

    def take_response(self, peer: int, response: Message) -> None:
        slot = self.slot(response, response.segment)
        if self.defect == "counts-a-response-twice" and slot.owing and peer not in slot.owing:
            peer = min(slot.owing)
        if peer not in slot.owing:
            return
        slot.owing.remove(peer)
        is_fan_out = response.flow == FAN_OUT
        slot.counted += 1 if is_fan_out and self.defect == "counts-fan-out-responses" else response.counted
        if self.defect == "returns-its-own-sum" and not is_fan_out:
            response = response._replace(payload=slot.onward.payload)
        if self.defect == "answers-fan-out-early" and len(slot.owing) == 1:
            self.send(next(iter(slot.inputs)), response._replace(counted=slot.counted))
        if not slot.owing:
            self.finish(slot, response._replace(counted=slot.counted))

    def take_poll(self, peer: int, poll: Message) -> None:
        slots = {segment: self.slot(poll, segment) for segment in poll.named()}
        if poll.response:
            for slot in (slot for slot in slots.values() if peer in slot.owing):
                self.send(peer, slot.onward)
            return
        lost = [segment - poll.segment for segment, slot in slots.items() if peer not in slot.inputs or slot.result]
        if lost and self.defect != "says-that-all-is-held":
            self.send(peer, poll.answer(payload=bitmap(lost)))
        else:
            self.acknowledge(peer, poll, RESP_NOT_READY)

    def take_control(self, peer: int, control: Message) -> None:
        if not control.response:
            self.send(peer, control.answer(counted=1))
            if control.kind == ABORT:
                self.abort(control, from_parent=peer == self.parent)

    def abort(self, control: Message, from_parent: bool) -> None:
        if self.parent is not None and not from_parent:
            return self.send(self.parent, control)
        for identity, slot in self.slots.items():
            if identity[0] == control.collective and not slot.result:
                slot.owing.clear()
                for sender, request in slot.inputs.items() if self.defect != "refuses-nothing" else ():
                    self.acknowledge(sender, request, PKT_EXE_ABORT)
        if self.defect != "goes-on-after-abort" or len(self.slot(control._replace(flow=0), 0).inputs) < 2:
            self.ended.add(control.collective)
        for child in self.children[: 1 if self.defect == "aborts-one-child" else None]:
            self.send(child, control)
        return None

    def disagrees(self, request: Message, slot: Slot) -> bool:
        counts = {each.descriptor[4:8] for each in (request, *slot.inputs.values()) if each.descriptor}
        if len(counts) > 1 and self.defect != "ignores-mismatch":
            of_count_by_no_rank = MISMATCH | 5 << 4 | 0xFFFFFF << 8
            values = (int.from_bytes(count, "little") for count in counts)
            cause = struct.pack("<IIQQ", of_count_by_no_rank, self.me["cid"], *values)
            self.abort(Message(kind=ABORT, flow=NOTICE, collective=request.collective, phase=2, cause=cause), False)
        return len(counts) > 1

    def combine(self, inputs: list[Message]) -> bytes:
        first, payloads = inputs[0], [each.payload for each in inputs if each.payload]
        if not first.op or not payloads:
            return b"".join(payloads)
        code = "f" if first.type == F32 else "i" if first.type == I32 and self.defect != "unsigned-max" else "I"
        layout, result = f"<{len(payloads[0]) // 4}{code}", payloads[0]
        for payload in payloads[1:]:
            pairs = zip(struct.unpack(layout, result), struct.unpack(layout, payload), strict=True)
            values = [max(a, b) if first.op == MAX else a ^ b if first.op == XOR else a + b for a, b in pairs]
            if code != "f":
                values = [min(value, 0xFFFFFFFF) if self.defect == "saturates" else value for value in values]
                values = [value & 0xFFFFFFFF for value in values]
            result = struct.pack(layout.replace("i", "I"), *values)
        return result

    def pass_on(self, slot: Slot, request: Message, peers: set[int]) -> None:
        slot.onward, slot.owing = request, peers
        for each in sorted(peers):
            self.send(each, request)

    def finish(self, slot: Slot, result: Message) -> None:
        slot.result = result
        for each in slot.inputs:
            self.send(each, result)

    def is_waiting(self) -> bool:
        return any(slot.owing for slot in self.slots.values())

    def tick(self) -> None:
        for slot in self.slots.values() if self.defect != "never-polls" else ():
            for each in sorted(slot.owing):
                poll = slot.onward._replace(poll=1, counted=0, route=b"", descriptor=b"", payload=bitmap([0]))
                resends = self.defect == "resends-on-timer" and slot.onward.flow == FAN_OUT
                self.send(each, slot.onward if resends else poll)

    def towards(self, rank: int) -> int:
        node = self.plan["members"][rank]
        while node["parent"] not in (None, self.me["node"]):
            node = self.nodes[node["parent"]]
        is_below = node["parent"] and (self.defect != "relays-to-its-parent" or rank == 0)
        return int(node["cid"] if is_below or self.parent is None else self.parent)


def main() -> None:
    words, defect = peer.arguments(__doc__, 3, DEFECTS)
    accelerator = Accelerator(defect)
    if not words:
        return accelerator.serve_in_lockstep()
    accelerator.open(*words)
    print("ready", flush=True)
    return accelerator.serve()


if __name__ == "__main__":
    main()
