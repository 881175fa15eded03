//! Who has brought a segment, and whose payload is to be combined next.

use genz_collective::RankSet;
use genz_reduce::{Flags, Reduction};
use genz_wire::collective::{DataType, Head, Op};

use crate::payload::Payload;

/// How a stream's payloads are combined.
#[derive(Clone, Copy)]
pub struct Combiner {
    elements: (Option<DataType>, Option<Op>),
    /// Without one, at most one child brings data, which is passed on as it is.
    reduction: Option<Reduction>,
    /// Whether a payload must wait for those of all earlier children (P6).
    pub ordered: bool,
}

/// What the children's requests for a segment add up to, but for their payloads.
#[derive(Clone, Default)]
pub struct Contributions {
    pub seen: RankSet,
    pub arrived: u32,
    pub responders: u32,
    pub ch: bool,
    pub ecn: bool,
    pub flags: Flags,
    /// Where order matters: the first child whose payload has not been combined.
    pub turn: u32,
    /// Payloads that came ahead of their turn and still wait for it.
    waiting: u32,
}

/// Payloads that came ahead of their turn to be combined, by child and then by slot.
#[derive(Default)]
pub struct ReorderBuffer(Vec<Vec<Payload>>);

impl Combiner {
    pub fn of(head: &Head) -> Self {
        let reduction =
            head.data_type.zip(head.op).and_then(|(data_type, op)| Reduction::new(data_type, op, None).ok());
        let ordered = reduction.is_some_and(|reduction| reduction.order_matters());
        Self { elements: (head.data_type, head.op), reduction, ordered }
    }

    #[inline]
    pub fn accepts(&self, head: &Head, payload: &[u8]) -> bool {
        self.elements == (head.data_type, head.op)
            && (self.reduction.is_some() || head.op.is_none() || payload.is_empty())
    }

    #[inline(always)]
    pub fn combine(&self, sum: &mut [u8], payload: &[u8]) -> Flags {
        let reduction = self.reduction.as_ref().filter(|_| !payload.is_empty());
        reduction.map_or_else(Flags::default, |reduction| reduction.combine(sum, payload))
    }
}

impl Contributions {
    /// None yet, in the same memory, so that a slot with many children does not allocate for each segment.
    pub fn emptied(mut self) -> Self {
        self.seen.clear();
        Self { seen: self.seen, ..Self::default() }
    }

    /// Counts a child's request, and says whether it is new (P5).
    #[inline(always)]
    pub fn add(&mut self, child: u32, head: &Head) -> bool {
        if !self.seen.insert(child) {
            return false;
        }
        self.arrived += 1;
        self.responders = self.responders.saturating_add(head.responders);
        // P8: one requester's `ch` is enough.
        self.ch |= head.ch;
        // P26: all go at the pace of the slowest, so all hear of its congestion.
        self.ecn |= head.header.ecn;
        self.flags |= Flags { overflow: head.overflow, invalid: head.invalid };
        true
    }

    /// Whether the payload of the child just added must wait for its turn. All children take part, or `only` these.
    #[inline(always)]
    pub fn is_early(&mut self, only: Option<&RankSet>) -> bool {
        self.waiting += 1;
        self.next_due(only).is_none()
    }

    /// The child whose payload has waited and is now to be combined.
    #[inline(always)]
    pub fn next_due(&mut self, only: Option<&RankSet>) -> Option<u32> {
        if self.waiting == 0 {
            return None;
        }
        // The child that waits takes part, so this ends.
        while only.is_some_and(|only| !only.contains(self.turn)) {
            self.turn += 1;
        }
        self.seen.contains(self.turn).then(|| {
            (self.turn, self.waiting) = (self.turn + 1, self.waiting - 1);
            self.turn - 1
        })
    }
}

impl ReorderBuffer {
    #[inline]
    pub fn put(&mut self, child: u32, index: usize, payload: Payload) {
        if child as usize >= self.0.len() {
            self.0.resize_with(child as usize + 1, Vec::new);
        }
        let row = &mut self.0[child as usize];
        if index >= row.len() {
            row.resize_with(index + 1, Payload::default);
        }
        debug_assert!(matches!(row[index], Payload::Empty), "P5: a child has one payload in a slot");
        row[index] = payload;
    }

    /// Takes out a payload that was put in, and expects the next slot's to be wanted soon.
    #[inline]
    pub fn take(&mut self, child: u32, index: usize) -> Payload {
        let row = &mut self.0[child as usize];
        row.get(index + 1).inspect(|next| next.prefetch());
        std::mem::take(&mut row[index])
    }
}
