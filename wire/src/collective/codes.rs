//! The coded fields of a collective packet, with the words that people and JSON use for them.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A word that names no value of a coded field. Its message lists the choices.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("unknown {what} {word:?}; the choices are {}", choices.iter().map(|c| c.1).collect::<Vec<_>>().join(", "))]
pub struct UnknownWord {
    what: &'static str,
    word: String,
    choices: &'static [(u8, &'static str)],
}

/// Declares a coded field. Each variant has its code, its word, and any other usual spellings.
macro_rules! coded {
    ($(#[$doc:meta])* $type:ident, $what:literal {
        $($(#[$about:meta])* $variant:ident = $code:literal $name:literal $($alias:literal)*,)+
    }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[non_exhaustive]
        #[repr(u8)]
        pub enum $type {
            $(#[doc = concat!("`", $name, "`.")] $(#[$about])* $variant = $code,)+
        }

        impl $type {
            /// Every value, in order of code.
            pub const ALL: &'static [Self] = &[$(Self::$variant),+];
            pub(crate) const WORDS: &'static [(u8, &'static str)] = &[$(($code, $name)),+];

            /// The word for it on the command line and in JSON.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)+
                }
            }

            /// Its value on the wire.
            #[inline(always)]
            pub const fn code(self) -> u8 {
                self as u8
            }

            /// The value that has this code, if one does.
            #[inline(always)]
            pub const fn from_code(code: u8) -> Option<Self> {
                match code {
                    $($code => Some(Self::$variant),)+
                    _ => None,
                }
            }
        }

        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.name())
            }
        }

        impl FromStr for $type {
            type Err = UnknownWord;

            /// Takes any case, with or without `-` and `_`, and the usual other spellings.
            fn from_str(word: &str) -> Result<Self, UnknownWord> {
                $(if [$name $(, $alias)*].into_iter().any(|known| same_word(known, word)) {
                    return Ok(Self::$variant);
                })+
                Err(UnknownWord { what: $what, word: word.to_owned(), choices: Self::WORDS })
            }
        }

        impl Serialize for $type {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.serialize_str(self.name())
            }
        }

        impl<'de> Deserialize<'de> for $type {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
            }
        }
    };
}

coded! {
    /// What a packet is for: a collective, or from code 16 a control message about one.
    Kind, "collective" {
        #[default]
        Barrier = 0 "barrier",
        Broadcast = 1 "broadcast" "bcast",
        Scatter = 2 "scatter",
        Gather = 3 "gather",
        AllGather = 4 "all-gather",
        Reduce = 5 "reduce",
        AllReduce = 6 "all-reduce",
        MapReduce = 7 "map-reduce",
        AllMapReduce = 8 "all-map-reduce",
        ReduceScatter = 9 "reduce-scatter",
        AllToAll = 10 "all-to-all",
        Abort = 16 "abort",
        AllAbort = 17 "all-abort",
        Probe = 18 "probe",
        Activate = 19 "activate",
        Done = 20 "done",
        RollCall = 21 "roll-call",
        Ping = 22 "ping",
    }
}

coded! {
    /// How a request moves through the group's tree.
    Flow, "flow" {
        /// Combined with its siblings on the way up. The result comes down as the response.
        #[default]
        FanIn = 0 "fan-in",
        /// Repeated to every other neighbour, whose responses are added up.
        FanOut = 1 "fan-out",
        /// Relayed to the one rank that its route names.
        Addressed = 2 "addressed",
        /// A control message between neighbours.
        Notice = 3 "notice",
    }
}

coded! {
    /// The type of a vector's elements, all little-endian. Code 0 means none.
    DataType, "type" {
        U8 = 1 "u8" "uint8" "byte",
        U16 = 2 "u16" "uint16",
        U32 = 3 "u32" "uint32",
        U64 = 4 "u64" "uint64",
        U128 = 5 "u128" "uint128",
        U256 = 6 "u256" "uint256",
        I8 = 7 "i8" "int8",
        I16 = 8 "i16" "int16",
        I32 = 9 "i32" "int32" "int",
        I64 = 10 "i64" "int64",
        I128 = 11 "i128" "int128",
        I256 = 12 "i256" "int256",
        F16 = 13 "f16" "float16" "fp16" "half",
        Bf16 = 14 "bf16" "bfloat16",
        #[default]
        F32 = 15 "f32" "float32" "fp32" "float",
        F64 = 16 "f64" "float64" "fp64" "double",
        F128 = 17 "f128" "float128" "fp128" "quad",
        /// It has no infinity, and what overflows becomes NaN.
        F8E4M3 = 18 "f8e4m3" "float8_e4m3fn" "float8_e4m3" "fp8e4m3" "e4m3",
        F8E5M2 = 19 "f8e5m2" "float8_e5m2" "fp8e5m2" "e5m2",
    }
}

coded! {
    /// A reduction's operator. Code 0 means none.
    Op, "operator" {
        #[default]
        Sum = 1 "sum" "add",
        Product = 2 "product" "prod" "mul",
        Min = 3 "min",
        Max = 4 "max",
        And = 5 "and" "band",
        Or = 6 "or" "bor",
        Xor = 7 "xor" "bxor",
        Land = 8 "land",
        Lor = 9 "lor",
        Lxor = 10 "lxor",
        Count = 11 "count",
        MinLoc = 12 "minloc",
        MaxLoc = 13 "maxloc",
        /// A float sum whose bits do not depend on the order of its terms.
        ReproSum = 14 "repro-sum",
        /// The sum, divided by the number of members in it.
        Avg = 15 "avg" "average" "mean",
    }
}

coded! {
    /// How map-reduce compares an element with the reference value. Code 0 means none.
    Filter, "filter" {
        #[default]
        Eq = 1 "eq" "==" "=",
        Ne = 2 "ne" "!=",
        Lt = 3 "lt" "<",
        Le = 4 "le" "<=",
        Gt = 5 "gt" ">",
        Ge = 6 "ge" ">=",
    }
}

coded! {
    /// What moves a collective's data: the accelerators, or a schedule that the endpoints run.
    Algorithm, "algorithm" {
        #[default]
        Accelerator = 0 "accelerator",
        Ring = 1 "ring",
        Binomial = 2 "binomial" "binomial-tree",
        RecursiveDoubling = 3 "recursive-doubling",
        DoubleTree = 4 "double-tree" "double-binary-tree",
        Dissemination = 5 "dissemination",
        Direct = 6 "direct",
        MultiTree = 7 "multitree",
        MulticastChain = 8 "multicast-chain",
        Rabenseifner = 9 "rabenseifner" "halving-doubling",
        Hierarchical = 10 "hierarchical",
        HierarchicalAccelerator = 11 "hierarchical-accelerator",
        Nvls = 12 "nvls",
        /// Whichever host algorithm is fastest for the case.
        Best = 13 "best",
    }
}

coded! {
    /// What a collective does about late members.
    Skew, "skew mode" {
        /// Everyone waits for the last.
        #[default]
        Wait = 0 "wait",
        /// A partial result first, then the exact one.
        TwoPhase = 1 "two-phase",
        /// Only the partial result.
        Quorum = 2 "quorum",
        /// The first member to arrive starts it.
        Solo = 3 "solo",
    }
}

coded! {
    /// How a member's data reaches the fabric.
    Transfer, "transfer" {
        /// In the collective packets themselves.
        #[default]
        Inline = 0 "inline",
        /// By Core64 Read.
        Read = 1 "read",
        /// By Core64 Write.
        Write = 2 "write",
        /// By LDM read.
        Ldm = 3 "ldm",
    }
}

coded! {
    /// Which of the late members must be ready before a later phase starts.
    Trigger, "late trigger" {
        #[default]
        All = 0 "all",
        Any = 1 "any",
    }
}

coded! {
    /// Whose arrival starts a solo collective.
    Activate, "activation" {
        #[default]
        Any = 0 "any",
        Root = 1 "root",
    }
}

coded! {
    /// Why a collective was aborted.
    CauseCode, "cause" {
        /// A member asked.
        #[default]
        Requested = 0 "requested",
        /// A member stayed in it for too long.
        Timeout = 1 "timeout",
        /// Members disagree on a [`Field`].
        Mismatch = 2 "mismatch",
        /// A node answers no poll.
        Unreachable = 3 "unreachable",
    }
}

coded! {
    /// What members disagree on.
    Field, "field" {
        #[default]
        None = 0 "none",
        Kind = 1 "kind",
        Type = 2 "type",
        Op = 3 "op",
        Root = 4 "root",
        Count = 5 "count",
        Filter = 6 "filter",
        Skew = 7 "skew",
        Algorithm = 8 "algorithm",
        Transfer = 9 "transfer",
    }
}

impl Kind {
    /// Whether it is a message about a collective, and not a collective itself.
    #[inline]
    pub const fn is_control(self) -> bool {
        self.code() >= Self::Abort.code()
    }

    /// Whether its data has a block for each rank.
    #[doc(hidden)]
    pub const fn has_blocks(self) -> bool {
        matches!(self, Self::Scatter | Self::Gather | Self::AllGather | Self::ReduceScatter | Self::AllToAll)
    }

    /// Whether it reduces, and every member gets the whole result.
    #[doc(hidden)]
    pub const fn is_all_reduce(self) -> bool {
        matches!(self, Self::AllReduce | Self::AllMapReduce)
    }

    /// Whether it takes a filter.
    #[doc(hidden)]
    pub const fn is_filtered(self) -> bool {
        matches!(self, Self::MapReduce | Self::AllMapReduce)
    }
}

impl DataType {
    /// The bytes in one element.
    #[inline]
    pub const fn size(self) -> usize {
        match self {
            Self::U8 | Self::I8 | Self::F8E4M3 | Self::F8E5M2 => 1,
            Self::U16 | Self::I16 | Self::F16 | Self::Bf16 => 2,
            Self::U32 | Self::I32 | Self::F32 => 4,
            Self::U64 | Self::I64 | Self::F64 => 8,
            Self::U128 | Self::I128 | Self::F128 => 16,
            Self::U256 | Self::I256 => 32,
        }
    }

    /// Whether it is a floating-point type.
    #[inline]
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::Bf16 | Self::F32 | Self::F64 | Self::F128 | Self::F8E4M3 | Self::F8E5M2)
    }
}

fn same_word(a: &str, b: &str) -> bool {
    fn letters(word: &str) -> impl Iterator<Item = u8> {
        word.trim().bytes().filter(|byte| !b"-_ ".contains(byte)).map(|byte| byte.to_ascii_lowercase())
    }
    letters(a).eq(letters(b))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn usual_spellings_are_understood() {
        for word in ["all-reduce", "AllReduce", "ALL_REDUCE", " allreduce "] {
            assert_eq!(word.parse(), Ok(Kind::AllReduce));
        }
        assert_eq!("double".parse(), Ok(DataType::F64));
        assert_eq!("Int8".parse(), Ok(DataType::I8));
        assert_eq!("multi-tree".parse(), Ok(Algorithm::MultiTree));
    }

    #[test]
    fn an_unknown_word_gets_the_choices() {
        let message = "sometimes".parse::<Skew>().unwrap_err().to_string();
        assert_eq!(message, r#"unknown skew mode "sometimes"; the choices are wait, two-phase, quorum, solo"#);
    }
}
