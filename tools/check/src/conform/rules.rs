//! The rules that conformance tests check. `P` rules are stated in full in `docs/protocol.md`.

use std::fmt;

macro_rules! rules {
    ($($id:ident $text:literal,)+) => {
        /// One rule: `W` of the wire format, `S` of streams, and `P` of the protocol.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Deserialize)]
        pub enum Rule {
            $(#[doc = $text] $id,)+
        }

        impl Rule {
            /// Every rule, in the order of reports.
            pub const ALL: &[Self] = &[$(Self::$id),+];

            /// The rule in one line.
            pub fn text(self) -> &'static str {
                match self {
                    $(Self::$id => $text,)+
                }
            }
        }
    };
}

rules! {
    W1 "A Gen-Z 1.1 packet decodes to its format and fields",
    W2 "Its fields encode to its bytes, with len, padcnt and both CRCs worked out",
    W3 "pcrc is right, and a wrong one is caught",
    W4 "ecrc is right, and a wrong one is caught",
    W5 "A packet has all the words that len says",
    W6 "len and padcnt fit the format, with at most 256 bytes of payload",
    W7 "What has no known layout is unsupported, and is not guessed at",
    W8 "Reserved bits are sent as zero, ignored on receipt, and survive a round trip",
    W9 "An opcode with no known body still has its name, header and CRCs",
    W10 "The project's own bodies have the pinned bytes, both ways",
    W11 "An encoder keeps a len, padcnt or CRC that it is given",
    W12 "A frame holds whole packets, then padding; a bad ecrc loses only its own packet",
    S1 "A response goes back to its requester, and repeats its tag, contexts, type, operator, route and cause",
    S2 "Counts add up, and none is over the group's size",
    S3 "A fan-in's result is its children's payloads, combined by the operator",
    S4 "A fan-out is repeated to every neighbour but its source",
    S5 "An addressed request is relayed towards its target, and the response back",
    S6 "Segment 0 has the descriptor, which says what was posted",
    S7 "A member sends the segments that its collective has, each with its fields and bytes",
    S8 "A member's result is what it was sent, each piece in its place",
    P1 "A packet with a wrong source, context, group, epoch or access key changes nothing",
    P2 "Collectives are numbered in order, and matched on their full identity, never on tag",
    P3 "A member keeps within its window and its lanes",
    P4 "A fan-out or addressed collective closes with an empty fan-in",
    P5 "A request or a response counts once, and a repeat gets the same answer",
    P6 "Floats are combined in the children's order, and all members get the same bits",
    P7 "Slots are used again, so a vector may be longer than the window",
    P8 "ch reaches every member if a requester set it",
    P9 "Every request gets a final answer",
    P10 "A timer sends a poll, never data; the answer to the poll says what to resend",
    P11 "Answers keep their order",
    P12 "Polls keep their distance, and early requests are kept",
    P13 "An abort goes up to the tree root, and its reason down to every member",
    P14 "All-Abort is a roll call, and then an abort of all that is open",
    P15 "Descriptors that differ end the collective, with the field and both values",
    P16 "A timeout ends the collective, and names the ranks that had not entered",
    P17 "A ping is answered at once, and a neighbour that stays silent is dead",
    P18 "The tree root alone decides who is in a phase",
    P19 "A phase sums the input of its newcomers and the last result, once",
    P20 "No member falls more than its lanes behind",
    P21 "A request for memory needs a member, a live R-Key, the right, the key and bounds",
    P22 "A member encapsulates its requests until its accelerator has spoken",
    P25 "News of a recovery is not passed on",
    P26 "The answer to a marked request is marked",
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_states_every_rule() {
        let manual = include_str!("../../../../docs/conformance.md");
        for rule in Rule::ALL {
            assert!(manual.contains(&format!("| {rule} | {} |", rule.text())), "{rule}");
        }
    }
}
