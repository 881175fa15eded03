//! What a node may offer beyond the basic level.

use std::str::FromStr;

macro_rules! features {
    ($($id:ident $name:literal $text:literal,)+) => {
        /// A part of the protocol that a node may leave out.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Feature {
            $(#[doc = $text] $id,)+
        }

        impl Feature {
            /// Every feature.
            pub const ALL: &[Self] = &[$(Self::$id),+];

            /// Its name in `--offers`.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$id => $name,)+
                }
            }
        }
    };
}

features! {
    Operators "operators" "An accelerator has `i32` max and `u32` xor",
    Floats "floats" "It has `f32` sum",
    FanOut "fan-out" "It carries broadcasts and all-gathers",
    Addressed "addressed" "It relays scatters, gathers and all-to-alls",
    Abort "abort" "It carries aborts",
    Mismatch "mismatch" "A node finds descriptors that differ",
    AllTypes "all-types" "An accelerator has every type and operator",
    Routes "routes" "It sends the result of a reduce only towards its root rank",
    Flags "flags" "It passes on `overflow` and `invalid`",
    Ecn "ecn" "It marks the answer to a marked request",
    RollCall "roll-call" "It carries roll calls and All-Aborts, and repeats its control messages",
    Skew "skew" "It carries skewed collectives",
    Pings "pings" "A member pings while it waits; an accelerator passes pings on and reports a dead neighbour",
    Timeout "timeout" "A member asks to end a collective that has timed out",
    Early "early" "It keeps requests that come before its program posts",
    Refusal "refusal" "It refuses requests of a collective that has ended",
}

impl Feature {
    /// Whether an accelerator must have it, unless `--offers` leaves it out.
    pub(super) fn is_usual(self) -> bool {
        self <= Self::Mismatch
    }
}

impl FromStr for Feature {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let found = Self::ALL.iter().copied().find(|feature| feature.name().eq_ignore_ascii_case(text.trim()));
        let names = || Vec::from_iter(Self::ALL.iter().map(|feature| feature.name())).join(", ");
        found.ok_or_else(|| format!("there is no feature {text:?}; give basic, all, or any of {}", names()))
    }
}

#[cfg(test)]
#[test]
fn the_manual_describes_every_feature() {
    let manual = include_str!("../../../../../docs/conformance.md");
    Feature::ALL
        .iter()
        .for_each(|feature| assert!(manual.contains(&format!("| `{}` |", feature.name())), "{feature:?}"));
}
