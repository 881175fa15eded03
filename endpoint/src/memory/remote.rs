//! The requester's side of data by reference: it reads or writes blocks in other members' registered memory.
//!
//! Its poll is a read of no bytes. A responder answers in order, so when that answer comes, whatever was asked of the
//! same peer before it and is still unanswered has been lost (P10, P11).

use std::collections::BTreeMap;
use std::ops::Range;

use genz_collective::{Congestion, Counters, GroupPlan, PollTimer, Window};
use genz_fabric::Time;
use genz_wire::collective::Transfer;
use genz_wire::format::inset::{TRANSFER_ID, TRANSFER_ID_MARK};
use genz_wire::format::section::{bytes, get, pack, words};
use genz_wire::memory::{LdmRead, Read, Write};
use genz_wire::{Header, MAX_PAYLOAD};

use super::Reference;
use crate::Buffer;

/// The most pieces that one LDM read asks for.
const LDM_RUN: u32 = 16;

/// One block to move.
#[derive(Clone, Copy, Debug)]
pub struct Block {
    pub peer: u32,
    /// Its start in the peer's memory.
    pub there: Reference,
    /// Its start in the local buffer.
    pub here: usize,
}

/// What a memory request carries in NEXT and its responses repeat, to find their way back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TransferId {
    pub collective: u32,
    /// The request's first piece or, in a poll, the block that it is about.
    pub index: u32,
    pub epoch: u16,
    /// The requester's context.
    pub context: u32,
    /// 0 in a request for data; otherwise the number of the poll.
    pub poll: u16,
}

pub struct Remote {
    pub buffer: Buffer,
    transfer: Transfer,
    rank: u32,
    collective: u32,
    blocks: Vec<Block>,
    block_bytes: usize,
    /// In a block. Pieces are numbered through all the blocks.
    pieces: u32,
    window: Window,
    poll_timer: PollTimer,
    unsent_polls: Vec<u32>,
    /// For each block: its newest poll, and the pieces that were on their way then.
    polled: BTreeMap<u32, (u16, Vec<u32>)>,
    polls: u16,
}

impl TransferId {
    pub fn from_next(next: [u8; 16]) -> Option<Self> {
        let words = words::<{ TRANSFER_ID.words() }>(&next);
        (get!(TRANSFER_ID, words, "other") == TRANSFER_ID_MARK.into()).then_some(Self {
            collective: get!(TRANSFER_ID, words, "collective") as u32,
            index: get!(TRANSFER_ID, words, "index") as u32,
            epoch: get!(TRANSFER_ID, words, "epoch") as u16,
            context: get!(TRANSFER_ID, words, "reqctxid") as u32,
            poll: get!(TRANSFER_ID, words, "poll") as u16,
        })
    }

    fn to_next(self) -> [u8; 16] {
        bytes(pack!(
            TRANSFER_ID,
            "collective" = self.collective,
            "index" = self.index,
            "epoch" = self.epoch,
            "reqctxid" = self.context,
            "poll" = self.poll,
            "other" = TRANSFER_ID_MARK,
        ))
    }
}

impl Remote {
    pub fn new(
        transfer: Transfer,
        rank: u32,
        collective: u64,
        blocks: Vec<Block>,
        block_bytes: usize,
        buffer: Buffer,
    ) -> Self {
        let pieces = block_bytes.div_ceil(MAX_PAYLOAD) as u32;
        Self {
            window: Window::new(pieces * blocks.len() as u32),
            buffer,
            transfer,
            rank,
            collective: collective as u32,
            blocks,
            block_bytes,
            pieces,
            poll_timer: PollTimer::prompt(rank),
            unsent_polls: Vec::new(),
            polled: BTreeMap::new(),
            polls: 0,
        }
    }

    pub fn is_done(&self) -> bool {
        self.window.is_done()
    }

    pub fn deadline(&self) -> Option<Time> {
        self.poll_timer.deadline()
    }

    pub fn last_progress(&self) -> Option<Time> {
        self.poll_timer.since()
    }

    /// Takes all that is in flight to these ranks for lost.
    pub fn resend(&mut self, plan: &GroupPlan, is_chosen: impl Fn(u32) -> bool) {
        let lost = self.window.in_flight().filter(|index| is_chosen(self.blocks[(index / self.pieces) as usize].peer));
        Vec::from_iter(lost).into_iter().for_each(|index| self.window.lose(index, &plan.timers));
    }

    /// Takes an answer: the bytes at `offset` in what was read, or none for a write or a poll.
    pub fn response(
        &mut self,
        now: Time,
        plan: &GroupPlan,
        header: &Header,
        id: TransferId,
        offset: u32,
        payload: &[u8],
    ) {
        let index = id.index.saturating_add(offset / MAX_PAYLOAD as u32);
        let block = if id.poll == 0 { index / self.pieces.max(1) } else { id.index };
        let from_peer = |block: &&Block| plan.members[block.peer as usize].address == header.src;
        // P1: an answer counts only if it comes from the member that was asked.
        let Some(&Block { here, .. }) = self.blocks.get(block as usize).filter(from_peer) else { return };
        if id.poll != 0 {
            if let Some((_, (_, lost))) = self.polled.extract_if(block..=block, |_, poll| poll.0 == id.poll).next() {
                lost.into_iter().for_each(|index| self.window.lose(index, &plan.timers));
                if self.window.is_waiting() {
                    self.poll_timer.activity(now, &plan.timers);
                }
            }
            return;
        }
        let bytes = self.bytes(index, 1);
        let expected = if self.transfer == Transfer::Write { 0 } else { bytes.len() };
        if payload.len() == expected && self.window.answer(index) {
            if header.ecn {
                self.window.slow_down(Congestion::Mark);
            }
            // P10: one peer's answers keep their order.
            let is_overtaken =
                self.window.overtaken(index, 1).next().is_some_and(|earlier| earlier / self.pieces == block);
            self.unsent_polls.extend((is_overtaken && !self.polled.contains_key(&block)).then_some(block));
            self.buffer.write(here + bytes.start, payload);
            self.poll_timer.progress(now, &plan.timers, self.window.is_waiting());
        }
    }

    pub fn handle_timeout(&mut self, now: Time, plan: &GroupPlan) {
        if self.poll_timer.expired(now, &plan.timers) {
            self.unsent_polls = self.window.in_flight().map(|index| index / self.pieces).collect();
            self.unsent_polls.dedup();
        }
    }

    pub fn poll_transmit(
        &mut self,
        now: Time,
        plan: &GroupPlan,
        shares: u32,
        space: &mut [u8],
        counters: &mut Counters,
    ) -> Option<usize> {
        if let Some(block) = self.unsent_polls.pop() {
            counters.polls += 1;
            self.polls = self.polls.checked_add(1).unwrap_or(1);
            let in_flight = self.window.in_flight().filter(|index| index / self.pieces == block);
            self.polled.insert(block, (self.polls, in_flight.collect()));
            let (header, there, next) = self.request(plan, block, block, self.polls);
            return Some(Read { header, rkey: Some(there.rkey), addr: there.address, size: 0, next }.encode(space));
        }
        let width = self.window.width(plan.message_window() / shares).max(1);
        let lost = self.window.next_lost().inspect(|_| counters.retransmissions += 1);
        let (index, run) = lost.map(|index| (index, 1)).or_else(|| self.next_run(width))?;
        self.poll_timer.arm(now, &plan.timers);
        let (block, bytes) = (index / self.pieces, self.bytes(index, run));
        let (header, there, next) = self.request(plan, block, index, 0);
        let (rkey, addr) = (Some(there.rkey), there.address.wrapping_add(bytes.start as u64));
        Some(match self.transfer {
            Transfer::Write => {
                let payload = self.buffer.read(self.blocks[block as usize].here + bytes.start, bytes.len());
                Write { header, rkey, addr, payload, next }.encode(space)
            }
            Transfer::Ldm => LdmRead { header, rkey, addr, size: bytes.len() as u32, next }.encode(space),
            _ => Read { header, rkey, addr, size: bytes.len() as u16, next }.encode(space),
        })
    }

    /// The first piece of a new request, and how many it covers.
    fn next_run(&mut self, width: u32) -> Option<(u32, u32)> {
        let longest = if self.transfer == Transfer::Ldm { LDM_RUN.min(width) } else { 1 };
        // Waiting until a whole run fits keeps the runs long once the window is full.
        let index = self.window.next_new(width + 1 - longest)?;
        let more = (1..longest.min(self.pieces - index % self.pieces)).map_while(|_| self.window.next_new(width));
        Some((index, 1 + more.count() as u32))
    }

    /// Where `run` pieces from `index` on lie in their block.
    fn bytes(&self, index: u32, run: u32) -> Range<usize> {
        let start = (index % self.pieces.max(1)) as usize * MAX_PAYLOAD;
        start..self.block_bytes.min(start + run as usize * MAX_PAYLOAD)
    }

    fn request(&self, plan: &GroupPlan, block: u32, index: u32, poll: u16) -> (Header, Reference, Option<[u8; 16]>) {
        let (Block { peer, there, .. }, me) = (self.blocks[block as usize], plan.vertex(self.rank));
        let (akey, tag) = (plan.akey, (index & 0xfff) as u16);
        let header = Header { akey, tag, ..Header::new(me.address, plan.vertex(peer).address) };
        let id = TransferId { collective: self.collective, index, epoch: plan.epoch, context: me.context, poll };
        (header, there, Some(id.to_next()))
    }
}
