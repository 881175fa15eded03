//! Every public item of `genz-wire` and `genz-lab` in release 0.1, used as a program of that time could use it.
//!
//! **This file is never edited.** If it stops compiling, a change has broken the release's promise: mend the change.
//! Each release adds a file of its own beside it.
//!
//! Nothing here runs. It was made from the release's rustdoc JSON, with one module for each public module, and one
//! function for each type, which holds its fields or variants, its traits, its constants and its methods.

#![allow(dead_code, deprecated, clippy::all)]

/// These fields have exactly these types. A raw pointer, unlike a reference, does not coerce through `Deref`.
macro_rules! fields {
    ($it:ident { $($field:tt: $type:ty),* $(,)? }) => { $(let _: *const $type = &raw const $it.$field;)* };
}

/// The same, and there are no others, so that the struct can be written as a literal.
macro_rules! all_fields {
    ($it:ident: $name:ident { $($field:ident: $type:ty),* $(,)? }) => {
        fields!($it { $($field: $type),* });
        let _ = $name { $($field: $it.$field),* };
    };
}

/// These variants exist, and have no fields.
macro_rules! variants {
    ($name:ident { $($variant:ident),* $(,)? }) => { $(let _: $name = $name::$variant;)* };
}

/// The same, and they cast to these numbers.
macro_rules! discriminants {
    ($name:ident { $($variant:ident = $value:literal),* $(,)? }) => {
        $(const _: () = assert!($name::$variant as i64 == $value);)*
    };
}

#[rustfmt::skip]
mod wire {
    use std::fmt::{Debug, Display};
    use std::hash::Hash;
    use std::panic::{RefUnwindSafe, UnwindSafe};

    use genz_wire::{Class, Error, Flaw, GlobalId, Header, MAX_PACKET, MAX_PAYLOAD, MIN_PACKET, Operation, Packet};
    use serde::{Deserialize, Serialize};

    fn free_items() {
        fn result<T, E>(it: genz_wire::Result<T, E>) -> Result<T, E> { it }
        fn result_by_default<T>(it: genz_wire::Result<T>) -> genz_wire::Result<T, Error> { it }
        const _: usize = MIN_PACKET;
        const _: usize = MAX_PACKET;
        const _: usize = MAX_PAYLOAD;
    }

    fn error() {
        let _ = |needed: u16, found: u16| Error::Truncated { needed, found };
        let _ = |found: u8, expected: u8| Error::Pcrc { found, expected };
        let _ = |found: u32, expected: u32| Error::Ecrc { found, expected };
        let _ = |field: &'static str, value: u8, flaw: Flaw| Error::Malformed { field, value, flaw };
        let _ = |field: &'static str, value: u8| Error::Unsupported { field, value };
        let _: fn(Operation) -> Error = Error::Unexpected;
        let _: fn(u8) -> Error = Error::Version;
        fn traits(it: Error) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + PartialEq
            + Eq + std::error::Error + Display { it }
        const fn kind(it: &Error) -> &'static str { Error::kind(it) }
    }

    fn flaw() {
        variants!(Flaw { OutOfRange, TooShort, TooLong, PayloadTooLong, NothingToPad });
        fn traits(it: Flaw) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + PartialEq
            + Eq + std::error::Error + Display { it }
    }

    fn global_id() {
        fn public_fields(it: GlobalId) {
            fields!(it { 0: u32 });
            let _: GlobalId = GlobalId(it.0);
        }
        fn traits(it: GlobalId) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug
            + Default + PartialEq + Eq + PartialOrd + Ord + Hash + Serialize + for<'de> Deserialize<'de>
            + Display { it }
        const fn new(sid: u16, cid: u16) -> GlobalId { GlobalId::new(sid, cid) }
        const fn sid(it: GlobalId) -> u16 { GlobalId::sid(it) }
        const fn cid(it: GlobalId) -> u16 { GlobalId::cid(it) }
    }

    fn header() {
        fn public_fields(it: Header) {
            all_fields!(it: Header {
                dst: GlobalId, src: GlobalId, tag: u16, akey: u8, vc: u8, deadline: u16, ecn: bool,
            });
        }
        fn traits(it: Header) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + Default
            + PartialEq + Eq { it }
        const fn new(src: GlobalId, dst: GlobalId) -> Header { Header::new(src, dst) }
        const fn reply(it: &Header) -> Header { Header::reply(it) }
    }

    fn operation() {
        fn public_fields(it: Operation) {
            all_fields!(it: Operation { ocl: u8, opcode: u8 });
        }
        fn traits(it: Operation) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug
            + PartialEq + Eq + PartialOrd + Ord + Hash + Display { it }
        const fn new(ocl: u8, opcode: u8) -> Operation { Operation::new(ocl, opcode) }
        fn all() -> impl Iterator<Item = Operation> + Send + Sync + Unpin { Operation::all() }
        let _: fn(&str) -> Option<Operation> = Operation::named;
        let _: fn(Operation) -> &'static str = Operation::name;
        const fn is_response(it: Operation) -> bool { Operation::is_response(it) }
        const fn is_multicast(it: Operation) -> bool { Operation::is_multicast(it) }
    }

    fn class() {
        variants!(Class {
            Collective, Ack, WriteMsg, MulticastWriteMsg, Read, ReadResponse, Write, LdmRead, LdmReadResponse, Encap,
            Other,
        });
        fn traits(it: Class) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + PartialEq
            + Eq + Hash { it }
    }

    fn packet<'a>() {
        fn traits<'a>(it: Packet<'a>) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug
            + PartialEq + Eq { it }
        let _: fn(&'a [u8]) -> genz_wire::Result<Packet<'a>> = Packet::new;
        let _: fn(&Packet<'a>) -> genz_wire::Result<()> = Packet::check_ecrc;
        let _: fn(&Packet<'a>) -> &'a [u8] = Packet::bytes;
        let _: fn(&Packet<'a>) -> Header = Packet::header;
        let _: fn(&Packet<'a>) -> GlobalId = Packet::dst;
        let _: fn(&Packet<'a>) -> GlobalId = Packet::src;
        let _: fn(&Packet<'a>) -> Operation = Packet::operation;
        let _: fn(&Packet<'a>) -> bool = Packet::is_multicast;
        let _: fn(&Packet<'a>) -> Class = Packet::class;
    }
}

#[rustfmt::skip]
mod wire_ack {
    use std::fmt::Debug;
    use std::panic::{RefUnwindSafe, UnwindSafe};

    use genz_wire::ack::Ack;
    use genz_wire::{Header, Packet};

    fn ack() {
        fn public_fields(it: Ack) {
            all_fields!(it: Ack { header: Header, reason: u8, next: Option<[u8; 16]> });
        }
        fn traits(it: Ack) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + Default
            + PartialEq + Eq { it }
        let _: fn(Packet<'_>) -> genz_wire::Result<Ack> = Ack::parse;
        let _: fn(&Ack, &mut [u8]) -> usize = Ack::encode;
    }
}

#[rustfmt::skip]
mod wire_ack_reason {

    use genz_wire::ack::reason::{
        ABORT_TRANSITION, BUFFER_AEAD_FAIL, COMP_CONTAIN, COMP_PWR_OFF_TRANS, DATA_CORR_WARN, DATA_UNCORR_ERR,
        EMERG_PWR_REDUCT, EXCLUSIVE_GRANTED, FATAL_MEDIA_CONTAIN, IN_PROGRESS_SE, INSUFFICIENT_RESP_RES,
        INSUFFICIENT_SPACE, INV_ACC_KEY, INV_ACC_PERM, INVALID_CAPABILITIES, MALFORMED_PKT, MAX_REQ_PKT_RETRANS,
        MEDIA_ENDURANCE, NO_ERROR, NO_ERROR_ENQUEUE, NO_ERROR_HOME_AGENT, NO_ERROR_WRITE_MSG, NO_ERROR_WRITE_MSG_COMPL,
        PERS_FLUSH_UPDATE_FAIL, PKT_EXE_ABORT, PKT_EXE_FATAL, PKT_EXE_NON_FATAL, POISON_DATA_DET, POISON_DATA_FAIL,
        PRIM_BACKUP_OP, RESP_ACC_REQ, RESP_NOT_READY_0, RESP_NOT_READY_1, SEC_ENCRYPT_KEY_FAIL, SEC_SESSION_FAIL,
        SECURITY_ERR, SOD_TRANS_ERR, T10_DIPI, UNABLE_GRANT_EXCL_SHARE, UNEXPECTED_PKT, UNSUP_SERV_ADDR_RES,
        UNSUPPORTED_REQ, WAKE_FAILURE,
    };

    fn free_items() {
        let _: fn(u8) -> Option<&'static str> = genz_wire::ack::reason::name;
        const _: u8 = NO_ERROR;
        const _: u8 = UNEXPECTED_PKT;
        const _: u8 = UNSUPPORTED_REQ;
        const _: u8 = MALFORMED_PKT;
        const _: u8 = PKT_EXE_NON_FATAL;
        const _: u8 = PKT_EXE_FATAL;
        const _: u8 = INV_ACC_KEY;
        const _: u8 = INV_ACC_PERM;
        const _: u8 = COMP_CONTAIN;
        const _: u8 = PKT_EXE_ABORT;
        const _: u8 = RESP_NOT_READY_0;
        const _: u8 = RESP_NOT_READY_1;
        const _: u8 = DATA_CORR_WARN;
        const _: u8 = DATA_UNCORR_ERR;
        const _: u8 = POISON_DATA_DET;
        const _: u8 = POISON_DATA_FAIL;
        const _: u8 = IN_PROGRESS_SE;
        const _: u8 = FATAL_MEDIA_CONTAIN;
        const _: u8 = EMERG_PWR_REDUCT;
        const _: u8 = INSUFFICIENT_SPACE;
        const _: u8 = ABORT_TRANSITION;
        const _: u8 = UNSUP_SERV_ADDR_RES;
        const _: u8 = INSUFFICIENT_RESP_RES;
        const _: u8 = EXCLUSIVE_GRANTED;
        const _: u8 = UNABLE_GRANT_EXCL_SHARE;
        const _: u8 = WAKE_FAILURE;
        const _: u8 = SOD_TRANS_ERR;
        const _: u8 = INVALID_CAPABILITIES;
        const _: u8 = PRIM_BACKUP_OP;
        const _: u8 = COMP_PWR_OFF_TRANS;
        const _: u8 = NO_ERROR_WRITE_MSG;
        const _: u8 = MEDIA_ENDURANCE;
        const _: u8 = NO_ERROR_HOME_AGENT;
        const _: u8 = PERS_FLUSH_UPDATE_FAIL;
        const _: u8 = MAX_REQ_PKT_RETRANS;
        const _: u8 = T10_DIPI;
        const _: u8 = BUFFER_AEAD_FAIL;
        const _: u8 = SEC_SESSION_FAIL;
        const _: u8 = SECURITY_ERR;
        const _: u8 = NO_ERROR_ENQUEUE;
        const _: u8 = SEC_ENCRYPT_KEY_FAIL;
        const _: u8 = NO_ERROR_WRITE_MSG_COMPL;
        const _: u8 = RESP_ACC_REQ;
    }
}

#[rustfmt::skip]
mod wire_collective {
    use std::fmt::{Debug, Display};
    use std::hash::Hash;
    use std::panic::{RefUnwindSafe, UnwindSafe};
    use std::str::FromStr;

    use genz_wire::collective::{
        Acked, Activate, Algorithm, Cause, CauseCode, Collective, DataType, Descriptor, Field, Filter, Flow, Head,
        Kind, Op, Route, Skew, Transfer, Trigger, UnknownWord,
    };
    use genz_wire::{GlobalId, Header, Packet};
    use serde::{Deserialize, Serialize};

    fn acked() {
        fn public_fields(it: Acked) {
            all_fields!(it: Acked {
                group: u32, phase: u16, collective: u32, segment: u32, epoch: u16, kind: Kind, flow: Flow,
            });
        }
        fn traits(it: Acked) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + Default
            + PartialEq + Eq + Hash { it }
        let _: fn(&[u8; 16]) -> Option<Acked> = Acked::from_next;
    }

    fn collective<'a>() {
        fn public_fields<'a>(it: Collective<'a>) {
            fields!(it { head: Head, payload: &'a [u8] });
        }
        fn traits<'a>(it: Collective<'a>) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy
            + Debug + PartialEq + Eq { it }
        let _: fn(Packet<'a>) -> genz_wire::Result<Collective<'a>> = Collective::parse;
        let _: fn(&Collective<'a>) -> Option<Descriptor> = Collective::descriptor;
        let _: fn(&Collective<'a>) -> Option<Cause> = Collective::cause;
    }

    fn activate() {
        discriminants!(Activate { Any = 0, Root = 1 });
        fn traits(it: Activate) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug
            + Default + PartialEq + Eq + PartialOrd + Ord + Hash + Display + FromStr<Err = UnknownWord> + Serialize
            + for<'de> Deserialize<'de> { it }
        const _: &'static [Activate] = Activate::ALL;
        const fn name(it: Activate) -> &'static str { Activate::name(it) }
        const fn code(it: Activate) -> u8 { Activate::code(it) }
        const fn from_code(code: u8) -> Option<Activate> { Activate::from_code(code) }
    }

    fn algorithm() {
        discriminants!(Algorithm {
            Accelerator = 0, Ring = 1, Binomial = 2, RecursiveDoubling = 3, DoubleTree = 4, Dissemination = 5,
            Direct = 6, MultiTree = 7, MulticastChain = 8,
        });
        fn traits(it: Algorithm) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug
            + Default + PartialEq + Eq + PartialOrd + Ord + Hash + Display + FromStr<Err = UnknownWord> + Serialize
            + for<'de> Deserialize<'de> { it }
        const _: &'static [Algorithm] = Algorithm::ALL;
        const fn name(it: Algorithm) -> &'static str { Algorithm::name(it) }
        const fn code(it: Algorithm) -> u8 { Algorithm::code(it) }
        const fn from_code(code: u8) -> Option<Algorithm> { Algorithm::from_code(code) }
    }

    fn cause_code() {
        discriminants!(CauseCode { Requested = 0, Timeout = 1, Mismatch = 2, Unreachable = 3 });
        fn traits(it: CauseCode) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug
            + Default + PartialEq + Eq + PartialOrd + Ord + Hash + Display + FromStr<Err = UnknownWord> + Serialize
            + for<'de> Deserialize<'de> { it }
        const _: &'static [CauseCode] = CauseCode::ALL;
        const fn name(it: CauseCode) -> &'static str { CauseCode::name(it) }
        const fn code(it: CauseCode) -> u8 { CauseCode::code(it) }
        const fn from_code(code: u8) -> Option<CauseCode> { CauseCode::from_code(code) }
    }

    fn data_type() {
        discriminants!(DataType {
            U8 = 1, U16 = 2, U32 = 3, U64 = 4, U128 = 5, U256 = 6, I8 = 7, I16 = 8, I32 = 9, I64 = 10, I128 = 11,
            I256 = 12, F16 = 13, Bf16 = 14, F32 = 15, F64 = 16, F128 = 17,
        });
        fn traits(it: DataType) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug
            + Default + PartialEq + Eq + PartialOrd + Ord + Hash + Display + FromStr<Err = UnknownWord> + Serialize
            + for<'de> Deserialize<'de> { it }
        const _: &'static [DataType] = DataType::ALL;
        const fn name(it: DataType) -> &'static str { DataType::name(it) }
        const fn code(it: DataType) -> u8 { DataType::code(it) }
        const fn from_code(code: u8) -> Option<DataType> { DataType::from_code(code) }
        const fn size(it: DataType) -> usize { DataType::size(it) }
        const fn is_float(it: DataType) -> bool { DataType::is_float(it) }
    }

    fn field() {
        discriminants!(Field {
            None = 0, Kind = 1, Type = 2, Op = 3, Root = 4, Count = 5, Filter = 6, Skew = 7, Algorithm = 8,
            Transfer = 9,
        });
        fn traits(it: Field) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + Default
            + PartialEq + Eq + PartialOrd + Ord + Hash + Display + FromStr<Err = UnknownWord> + Serialize
            + for<'de> Deserialize<'de> { it }
        const _: &'static [Field] = Field::ALL;
        const fn name(it: Field) -> &'static str { Field::name(it) }
        const fn code(it: Field) -> u8 { Field::code(it) }
        const fn from_code(code: u8) -> Option<Field> { Field::from_code(code) }
    }

    fn filter() {
        discriminants!(Filter { Eq = 1, Ne = 2, Lt = 3, Le = 4, Gt = 5, Ge = 6 });
        fn traits(it: Filter) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + Default
            + PartialEq + Eq + PartialOrd + Ord + Hash + Display + FromStr<Err = UnknownWord> + Serialize
            + for<'de> Deserialize<'de> { it }
        const _: &'static [Filter] = Filter::ALL;
        const fn name(it: Filter) -> &'static str { Filter::name(it) }
        const fn code(it: Filter) -> u8 { Filter::code(it) }
        const fn from_code(code: u8) -> Option<Filter> { Filter::from_code(code) }
    }

    fn flow() {
        discriminants!(Flow { FanIn = 0, FanOut = 1, Addressed = 2, Notice = 3 });
        fn traits(it: Flow) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + Default
            + PartialEq + Eq + PartialOrd + Ord + Hash + Display + FromStr<Err = UnknownWord> + Serialize
            + for<'de> Deserialize<'de> { it }
        const _: &'static [Flow] = Flow::ALL;
        const fn name(it: Flow) -> &'static str { Flow::name(it) }
        const fn code(it: Flow) -> u8 { Flow::code(it) }
        const fn from_code(code: u8) -> Option<Flow> { Flow::from_code(code) }
    }

    fn kind() {
        discriminants!(Kind {
            Barrier = 0, Broadcast = 1, Scatter = 2, Gather = 3, AllGather = 4, Reduce = 5, AllReduce = 6,
            MapReduce = 7, AllMapReduce = 8, ReduceScatter = 9, AllToAll = 10, Abort = 16, AllAbort = 17, Probe = 18,
            Activate = 19, Done = 20, RollCall = 21, Ping = 22,
        });
        fn traits(it: Kind) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + Default
            + PartialEq + Eq + PartialOrd + Ord + Hash + Display + FromStr<Err = UnknownWord> + Serialize
            + for<'de> Deserialize<'de> { it }
        const _: &'static [Kind] = Kind::ALL;
        const fn name(it: Kind) -> &'static str { Kind::name(it) }
        const fn code(it: Kind) -> u8 { Kind::code(it) }
        const fn from_code(code: u8) -> Option<Kind> { Kind::from_code(code) }
        const fn is_control(it: Kind) -> bool { Kind::is_control(it) }
    }

    fn op() {
        discriminants!(Op {
            Sum = 1, Product = 2, Min = 3, Max = 4, And = 5, Or = 6, Xor = 7, Land = 8, Lor = 9, Lxor = 10, Count = 11,
            MinLoc = 12, MaxLoc = 13, ReproSum = 14,
        });
        fn traits(it: Op) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + Default
            + PartialEq + Eq + PartialOrd + Ord + Hash + Display + FromStr<Err = UnknownWord> + Serialize
            + for<'de> Deserialize<'de> { it }
        const _: &'static [Op] = Op::ALL;
        const fn name(it: Op) -> &'static str { Op::name(it) }
        const fn code(it: Op) -> u8 { Op::code(it) }
        const fn from_code(code: u8) -> Option<Op> { Op::from_code(code) }
    }

    fn skew() {
        discriminants!(Skew { Wait = 0, TwoPhase = 1, Quorum = 2, Solo = 3 });
        fn traits(it: Skew) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + Default
            + PartialEq + Eq + PartialOrd + Ord + Hash + Display + FromStr<Err = UnknownWord> + Serialize
            + for<'de> Deserialize<'de> { it }
        const _: &'static [Skew] = Skew::ALL;
        const fn name(it: Skew) -> &'static str { Skew::name(it) }
        const fn code(it: Skew) -> u8 { Skew::code(it) }
        const fn from_code(code: u8) -> Option<Skew> { Skew::from_code(code) }
    }

    fn transfer() {
        discriminants!(Transfer { Inline = 0, Read = 1, Write = 2, Ldm = 3 });
        fn traits(it: Transfer) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug
            + Default + PartialEq + Eq + PartialOrd + Ord + Hash + Display + FromStr<Err = UnknownWord> + Serialize
            + for<'de> Deserialize<'de> { it }
        const _: &'static [Transfer] = Transfer::ALL;
        const fn name(it: Transfer) -> &'static str { Transfer::name(it) }
        const fn code(it: Transfer) -> u8 { Transfer::code(it) }
        const fn from_code(code: u8) -> Option<Transfer> { Transfer::from_code(code) }
    }

    fn trigger() {
        discriminants!(Trigger { All = 0, Any = 1 });
        fn traits(it: Trigger) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + Default
            + PartialEq + Eq + PartialOrd + Ord + Hash + Display + FromStr<Err = UnknownWord> + Serialize
            + for<'de> Deserialize<'de> { it }
        const _: &'static [Trigger] = Trigger::ALL;
        const fn name(it: Trigger) -> &'static str { Trigger::name(it) }
        const fn code(it: Trigger) -> u8 { Trigger::code(it) }
        const fn from_code(code: u8) -> Option<Trigger> { Trigger::from_code(code) }
    }

    fn unknown_word() {
        fn traits(it: UnknownWord) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Debug + PartialEq
            + Eq + std::error::Error + Display { it }
    }

    fn head() {
        fn public_fields(it: Head) {
            all_fields!(it: Head {
                header: Header, response: bool, kind: Kind, flow: Flow, ch: bool, poll: bool, rspctxid: u32,
                reqctxid: u32, epoch: u16, group: u32, phase: u16, collective: u32, segment: u32, responders: u32,
                data_type: Option<DataType>, op: Option<Op>, filter: Option<Filter>, overflow: bool, invalid: bool,
                route: Option<Route>,
            });
        }
        fn traits(it: Head) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + Default
            + PartialEq + Eq { it }
        let _: fn(&Head, Option<&Descriptor>, Option<&Cause>, &[u8], &mut [u8]) -> usize = Head::encode;
        let _: fn(&Head) -> [u8; 16] = Head::ack_next;
    }

    fn route() {
        fn public_fields(it: Route) {
            all_fields!(it: Route { target: u32, origin: u32 });
        }
        fn traits(it: Route) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + Default
            + PartialEq + Eq { it }
    }

    fn descriptor() {
        fn public_fields(it: Descriptor) {
            fields!(it {
                root: u32, subject: Kind, last: bool, count: u32, segments: u32, quorum: u32, algorithm: Algorithm,
                skew: Skew, transfer: Transfer, tiles: u32, trigger: Trigger, activate: Activate, grace_ns: u64,
                reference: Option<[u8; 32]>,
            });
        }
        fn traits(it: Descriptor) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug
            + Default + PartialEq + Eq { it }
    }

    fn cause() {
        fn public_fields(it: Cause) {
            all_fields!(it: Cause {
                code: CauseCode, field: Field, rank: u32, node: GlobalId, first: u64, second: u64,
            });
        }
        fn traits(it: Cause) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + Default
            + PartialEq + Eq + Serialize + for<'de> Deserialize<'de> { it }
    }
}

#[rustfmt::skip]
mod wire_crc {

    fn free_items() {
        let _: fn(u8, u8) -> u8 = genz_wire::crc::pcrc;
        let _: fn(&[u8]) -> u32 = genz_wire::crc::ecrc;
    }
}

#[rustfmt::skip]
mod wire_format {
    use std::fmt::{Debug, Display};
    use std::panic::{RefUnwindSafe, UnwindSafe};

    use genz_wire::format::{Dissection, Draft, DraftError, Field, Format, Origin, Style, Value, Wrong};
    use genz_wire::{Error, Operation};

    fn dissection<'a>() {
        fn traits<'a>(it: Dissection<'a>) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone
            + Debug { it }
        let _: fn(&'a [u8]) -> Dissection<'a> = Dissection::new;
        fn with<'a>(bytes: &'a [u8], choose: impl FnOnce(Operation) -> &'static Format) -> Dissection<'a> {
            Dissection::with(bytes, choose)
        }
        let _: fn(&Dissection<'a>) -> &'a [u8] = Dissection::bytes;
        let _: fn(&Dissection<'a>) -> Option<Operation> = Dissection::operation;
        let _: fn(&Dissection<'a>) -> &'static Format = Dissection::format;
        let _: fn(&Dissection<'a>) -> Option<Error> = Dissection::error;
        let _: fn(&Dissection<'a>) -> bool = Dissection::is_complete;
        fn fields<'a>(it: &Dissection<'a>) -> impl Iterator<Item = (&'static Field, Value<'a>)> + Send + Sync + Unpin {
            Dissection::fields(it)
        }
        let _: fn(&Dissection<'a>, &str) -> Option<Value<'a>> = Dissection::get;
        let _: fn(&Dissection<'a>, &str) -> Option<u64> = Dissection::number;
        fn positions<'a>(
            it: &Dissection<'a>,
            field: &Field,
        ) -> impl Iterator<Item = (usize, usize)> + Send + Sync + Unpin {
            Dissection::positions(it, field)
        }
        let _: fn(&Dissection<'a>, &Field) -> Option<Value<'a>> = Dissection::value;
    }

    fn value<'a>() {
        let _: fn(u128) -> Value<'a> = Value::Number;
        let _: fn(&'a [u8]) -> Value<'a> = Value::Bytes;
        fn exhaustive<'a>(it: Value<'a>) {
            match it {
                Value::Number(..) | Value::Bytes(..) => {}
            }
        }
        fn traits<'a>(it: Value<'a>) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug
            + PartialEq + Eq { it }
    }

    fn draft<'a>() {
        fn traits<'a>(it: Draft<'a>) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Debug { it }
        let _: fn(Operation, &'static Format) -> Draft<'a> = Draft::new;
        let _: fn(&mut Draft<'a>, &str, Value<'a>) -> Result<(), DraftError> = Draft::set;
        let _: fn(Draft<'a>) -> Result<(Vec<u8>, Vec<Wrong>), DraftError> = Draft::encode;
    }

    fn draft_error() {
        let _ = |operation: Operation, name: String, known: String| DraftError::NoSuchField { operation, name, known };
        let _ = |field: &'static str, width: u32, value: u128| DraftError::TooWide { field, width, value };
        let _ = |field: &'static str, needed: String| DraftError::Unfit { field, needed };
        let _ = |field: &'static str, flag: &'static str| DraftError::NotAnnounced { field, flag };
        let _ = |field: &'static str, given: u128, right: u8, operation: Operation| DraftError::OtherOperation {
            field,
            given,
            right,
            operation,
        };
        let _: fn(usize) -> DraftError = DraftError::TooLong;
        fn traits(it: DraftError) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Debug + PartialEq
            + Eq + std::error::Error + Display { it }
    }

    fn wrong() {
        fn public_fields(it: Wrong) {
            fields!(it { field: &'static str, given: u32, right: u32 });
        }
        fn traits(it: Wrong) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + PartialEq
            + Eq + Display { it }
    }

    fn format() {
        fn traits(it: Format) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Debug { it }
        let _: fn() -> &'static [Format] = Format::all;
        let _: fn(Operation) -> &'static Format = Format::of;
        let _: fn(Operation) -> &'static Format = Format::raw;
        let _: fn(&Format) -> &'static str = Format::name;
        let _: fn(&Format) -> Origin = Format::origin;
        let _: fn(&Format) -> &[Field] = Format::fields;
        let _: for<'s> fn(&'s Format, &str) -> Option<&'s Field> = Format::field;
    }

    fn origin() {
        variants!(Origin { GenZ, Project, Unknown });
        fn traits(it: Origin) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug
            + PartialEq + Eq { it }
        const fn name(it: Origin) -> &'static str { Origin::name(it) }
    }

    fn field() {
        fn public_fields(it: Field) {
            fields!(it { name: String, width: u32, style: Style });
        }
        fn traits(it: Field) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Debug { it }
        let _: fn(&Field, u128) -> Option<&'static str> = Field::word;
    }

    fn style() {
        variants!(Style { Number, Wide, Bytes, Padding, Reserved });
        let _: fn(&'static [(u8, &'static str)]) -> Style = Style::Words;
        fn traits(it: Style) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + PartialEq
            + Eq { it }
    }
}

#[rustfmt::skip]
mod wire_frame {
    use std::fmt::Debug;
    use std::panic::{RefUnwindSafe, UnwindSafe};

    use genz_wire::frame::{ETHERTYPE, HEADER_LEN, Mac, Packets, SUBTYPE, VERSION};
    use genz_wire::{Error, GlobalId, Packet};

    fn free_items() {
        const _: u16 = ETHERTYPE;
        const _: u8 = SUBTYPE;
        const _: u8 = VERSION;
        const _: usize = HEADER_LEN;
        fn mac(it: Mac) -> [u8; 6] { it }
        let _: fn(GlobalId) -> Mac = genz_wire::frame::mac;
        let _: fn(Mac, Mac) -> [u8; 16] = genz_wire::frame::header;
        let _: fn(&[u8]) -> genz_wire::Result<Option<Packets<'_>>> = genz_wire::frame::packets;
        let _: fn(&[u8]) -> genz_wire::Result<Option<Packets<'_>>> = genz_wire::frame::after_ethertype;
    }

    fn packets<'a>() {
        fn traits<'a>(it: Packets<'a>) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Debug
            + Iterator<Item = Result<Packet<'a>, Error>> { it }
        let _: fn(&'a [u8]) -> Packets<'a> = Packets::new;
        let _: fn(&Packets<'a>) -> &'a [u8] = Packets::rest;
    }
}

#[rustfmt::skip]
mod wire_memory {
    use std::fmt::Debug;
    use std::panic::{RefUnwindSafe, UnwindSafe};

    use genz_wire::memory::{LdmRead, LdmReadResponse, Read, ReadResponse, Write};
    use genz_wire::{Header, Packet};

    fn read() {
        fn public_fields(it: Read) {
            all_fields!(it: Read { header: Header, rkey: Option<u32>, addr: u64, size: u16, next: Option<[u8; 16]> });
        }
        fn traits(it: Read) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + Default
            + PartialEq + Eq { it }
        let _: fn(Packet<'_>) -> genz_wire::Result<Read> = Read::parse;
        let _: fn(&Read, &mut [u8]) -> usize = Read::encode;
    }

    fn read_response<'a>() {
        fn public_fields<'a>(it: ReadResponse<'a>) {
            all_fields!(it: ReadResponse { header: Header, reason: u8, payload: &'a [u8], next: Option<[u8; 16]> });
        }
        fn traits<'a>(it: ReadResponse<'a>) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy
            + Debug + Default + PartialEq + Eq { it }
        let _: fn(Packet<'a>) -> genz_wire::Result<ReadResponse<'a>> = ReadResponse::parse;
        let _: fn(&ReadResponse<'a>, &mut [u8]) -> usize = ReadResponse::encode;
    }

    fn write<'a>() {
        fn public_fields<'a>(it: Write<'a>) {
            all_fields!(it: Write {
                header: Header, rkey: Option<u32>, addr: u64, payload: &'a [u8], next: Option<[u8; 16]>,
            });
        }
        fn traits<'a>(it: Write<'a>) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug
            + Default + PartialEq + Eq { it }
        let _: fn(Packet<'a>) -> genz_wire::Result<Write<'a>> = Write::parse;
        let _: fn(&Write<'a>, &mut [u8]) -> usize = Write::encode;
    }

    fn ldm_read() {
        fn public_fields(it: LdmRead) {
            all_fields!(it: LdmRead {
                header: Header, rkey: Option<u32>, addr: u64, size: u32, next: Option<[u8; 16]>,
            });
        }
        fn traits(it: LdmRead) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + Default
            + PartialEq + Eq { it }
        let _: fn(Packet<'_>) -> genz_wire::Result<LdmRead> = LdmRead::parse;
        let _: fn(&LdmRead, &mut [u8]) -> usize = LdmRead::encode;
    }

    fn ldm_read_response<'a>() {
        fn public_fields<'a>(it: LdmReadResponse<'a>) {
            all_fields!(it: LdmReadResponse { header: Header, offset: u32, payload: &'a [u8], next: Option<[u8; 16]> });
        }
        fn traits<'a>(it: LdmReadResponse<'a>) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy
            + Debug + Default + PartialEq + Eq { it }
        let _: fn(Packet<'a>) -> genz_wire::Result<LdmReadResponse<'a>> = LdmReadResponse::parse;
        let _: fn(&LdmReadResponse<'a>, &mut [u8]) -> usize = LdmReadResponse::encode;
    }
}

#[rustfmt::skip]
mod wire_message {
    use std::fmt::Debug;
    use std::panic::{RefUnwindSafe, UnwindSafe};

    use genz_wire::message::{MulticastWriteMsg, WriteMsg};
    use genz_wire::{Header, Packet};

    fn write_msg<'a>() {
        fn public_fields<'a>(it: WriteMsg<'a>) {
            all_fields!(it: WriteMsg {
                header: Header, unreliable: bool, msgsz: u16, rspctxid: u32, reqctxid: u32, woff: u16, ch: bool,
                ns: bool, er: bool, ca: bool, msgid: u32, rcvtag: Option<[u8; 12]>, payload: &'a [u8],
                next: Option<[u8; 16]>,
            });
        }
        fn traits<'a>(it: WriteMsg<'a>) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug
            + Default + PartialEq + Eq { it }
        let _: fn(Packet<'a>) -> genz_wire::Result<WriteMsg<'a>> = WriteMsg::parse;
        let _: fn(&WriteMsg<'a>, &mut [u8]) -> usize = WriteMsg::encode;
    }

    fn multicast_write_msg<'a>() {
        fn public_fields<'a>(it: MulticastWriteMsg<'a>) {
            all_fields!(it: MulticastWriteMsg {
                header: Header, msgsz: u16, woff: u16, ch: bool, ns: bool, msgid: u32, rcvtag: Option<[u8; 12]>,
                payload: &'a [u8], next: Option<[u8; 16]>,
            });
        }
        fn traits<'a>(it: MulticastWriteMsg<'a>) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy
            + Debug + Default + PartialEq + Eq { it }
        let _: fn(Packet<'a>) -> genz_wire::Result<MulticastWriteMsg<'a>> = MulticastWriteMsg::parse;
        let _: fn(&MulticastWriteMsg<'a>, &mut [u8]) -> usize = MulticastWriteMsg::encode;
    }
}

#[rustfmt::skip]
mod wire_multicast {
    use std::fmt::Debug;
    use std::panic::{RefUnwindSafe, UnwindSafe};

    use genz_wire::multicast::{Encap, MAX_INNER};
    use genz_wire::{Header, Packet};

    fn free_items() {
        const _: usize = MAX_INNER;
    }

    fn encap<'a>() {
        fn public_fields<'a>(it: Encap<'a>) {
            all_fields!(it: Encap { header: Header, reliable: bool, inner: &'a [u8] });
        }
        fn traits<'a>(it: Encap<'a>) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug
            + Default + PartialEq + Eq { it }
        let _: fn(Packet<'a>) -> genz_wire::Result<Encap<'a>> = Encap::parse;
        let _: fn(&Encap<'a>, &mut [u8]) -> usize = Encap::encode;
    }
}

#[rustfmt::skip]
mod wire_patch {

    fn free_items() {
        let _: fn(&mut [u8], bool) = genz_wire::patch::set_ecn;
        let _: fn(&mut [u8], u16) = genz_wire::patch::set_deadline;
        let _: fn(&mut [u8], u8) = genz_wire::patch::set_vc;
    }
}

#[rustfmt::skip]
mod lab {
    use std::fmt::{Debug, Display};
    use std::hash::Hash;
    use std::ops::{Add, Div, Mul, Sub};
    use std::panic::{RefUnwindSafe, UnwindSafe};

    use genz_lab::report::Report;
    use genz_lab::scenario::Scenario;
    use genz_lab::{Error, Span};
    use serde::{Deserialize, Serialize};

    fn free_items() {
        fn result<T, E>(it: genz_lab::Result<T, E>) -> Result<T, E> { it }
        fn result_by_default<T>(it: genz_lab::Result<T>) -> genz_lab::Result<T, Error> { it }
        let _: fn(&Scenario) -> genz_lab::Result<Report> = genz_lab::run;
    }

    fn re_exports() {
        let _ = |it: genz_lab::Activate| -> genz_wire::collective::Activate { it };
        let _ = |it: genz_lab::Algorithm| -> genz_wire::collective::Algorithm { it };
        let _ = |it: genz_lab::DataType| -> genz_wire::collective::DataType { it };
        let _ = |it: genz_lab::Filter| -> genz_wire::collective::Filter { it };
        let _ = |it: genz_lab::Kind| -> genz_wire::collective::Kind { it };
        let _ = |it: genz_lab::Op| -> genz_wire::collective::Op { it };
        let _ = |it: genz_lab::Skew| -> genz_wire::collective::Skew { it };
        let _ = |it: genz_lab::Transfer| -> genz_wire::collective::Transfer { it };
        let _ = |it: genz_lab::Trigger| -> genz_wire::collective::Trigger { it };
        let _ = |it: genz_lab::Report| -> genz_lab::report::Report { it };
        let _ = |it: genz_lab::Scenario| -> genz_lab::scenario::Scenario { it };
    }

    fn error() {
        let _: fn(String) -> Error = Error::Input;
        let _: fn(String) -> Error = Error::Host;
        let _: fn(String) -> Error = Error::Run;
        fn traits(it: Error) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Debug + PartialEq + Eq
            + std::error::Error + Display { it }
    }

    fn span() {
        fn traits(it: Span) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + Default
            + PartialEq + Eq + PartialOrd + Ord + Hash + Serialize + for<'de> Deserialize<'de> + Add<Output = Span>
            + Sub<Output = Span> + Mul<u64, Output = Span> + Div<u64, Output = Span> + Display { it }
        const _: Span = Span::ZERO;
        const fn from_ps(ps: u64) -> Span { Span::from_ps(ps) }
        const fn from_ns(ns: u64) -> Span { Span::from_ns(ns) }
        const fn from_us(us: u64) -> Span { Span::from_us(us) }
        const fn from_ms(ms: u64) -> Span { Span::from_ms(ms) }
        const fn as_ps(it: Span) -> u64 { Span::as_ps(it) }
        const fn as_ns(it: Span) -> u64 { Span::as_ns(it) }
    }
}

#[rustfmt::skip]
mod lab_program {
    use std::fmt::{Debug, Display};
    use std::ops::Deref;
    use std::panic::{RefUnwindSafe, UnwindSafe};
    use std::path::Path;

    use genz_lab::Span;
    use genz_lab::program::{
        Bf16, Count, Element, Error, ErrorKind, F16, F128, Group, I256, Located, MaxLoc, Member, Message, MinLoc,
        Operator, Options, Output, Request, U256,
    };
    use genz_lab::scenario::Scenario;
    use genz_wire::collective::{Activate, Algorithm, DataType, Filter, Kind, Op, Skew, Transfer, Trigger};
    use serde::{Deserialize, Serialize};

    fn free_items() {
        fn launch<T: Send, F: Future<Output = T>>(
            scenario: &Scenario,
            program: impl Fn(Member) -> F + Sync,
        ) -> genz_lab::Result<Vec<T>> {
            genz_lab::program::launch::<T, F>(scenario, program)
        }
    }

    fn bf16() {
        fn public_fields(it: Bf16) {
            fields!(it { 0: u16 });
            let _: Bf16 = Bf16(it.0);
        }
        fn traits(it: Bf16) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + PartialEq
            + Eq + Element { it }
    }

    fn count() {
        let _: Count = Count;
        fn traits(it: Count) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug { it }
        fn traits_operator<T: Element>(it: Count) -> impl Operator<T, Output = u64> { it }
    }

    fn element() {
        fn supertraits<T: Element>(it: T) -> impl Copy + Send + 'static { it }
        const fn data_type<T: Element>() -> DataType { T::DATA_TYPE }
        fn for_u8(it: u8) -> impl Element { it }
        fn for_u16(it: u16) -> impl Element { it }
        fn for_u32(it: u32) -> impl Element { it }
        fn for_u64(it: u64) -> impl Element { it }
        fn for_u128(it: u128) -> impl Element { it }
        fn for_i8(it: i8) -> impl Element { it }
        fn for_i16(it: i16) -> impl Element { it }
        fn for_i32(it: i32) -> impl Element { it }
        fn for_i64(it: i64) -> impl Element { it }
        fn for_i128(it: i128) -> impl Element { it }
        fn for_f32(it: f32) -> impl Element { it }
        fn for_f64(it: f64) -> impl Element { it }
        fn for_f16(it: F16) -> impl Element { it }
        fn for_bf16(it: Bf16) -> impl Element { it }
        fn for_f128(it: F128) -> impl Element { it }
        fn for_u256(it: U256) -> impl Element { it }
        fn for_i256(it: I256) -> impl Element { it }
    }

    fn f16() {
        fn public_fields(it: F16) {
            fields!(it { 0: u16 });
            let _: F16 = F16(it.0);
        }
        fn traits(it: F16) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + PartialEq
            + Eq { it }
    }

    fn f128() {
        fn public_fields(it: F128) {
            fields!(it { 0: u128 });
            let _: F128 = F128(it.0);
        }
        fn traits(it: F128) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + PartialEq
            + Eq { it }
    }

    fn i256() {
        fn public_fields(it: I256) {
            fields!(it { 0: [u8; 32] });
            let _: I256 = I256(it.0);
        }
        fn traits(it: I256) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + PartialEq
            + Eq { it }
    }

    fn located() {
        fn public_fields<T>(it: Located<T>) {
            all_fields!(it: Located { value: T, rank: u32 });
        }
        fn traits_send<T: Send>(it: Located<T>) -> impl Send { it }
        fn traits_sync<T: Sync>(it: Located<T>) -> impl Sync { it }
        fn traits_unpin<T: Unpin>(it: Located<T>) -> impl Unpin { it }
        fn traits_unwind_safe<T: UnwindSafe>(it: Located<T>) -> impl UnwindSafe { it }
        fn traits_ref_unwind_safe<T: RefUnwindSafe>(it: Located<T>) -> impl RefUnwindSafe { it }
        fn traits_clone<T: Clone>(it: Located<T>) -> impl Clone { it }
        fn traits_copy<T: Copy>(it: Located<T>) -> impl Copy { it }
        fn traits_debug<T: Debug>(it: Located<T>) -> impl Debug { it }
        fn traits_partial_eq<T: PartialEq>(it: Located<T>) -> impl PartialEq { it }
        fn traits_eq<T: Eq>(it: Located<T>) -> impl Eq { it }
    }

    fn max_loc() {
        let _: MaxLoc = MaxLoc;
        fn traits(it: MaxLoc) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug { it }
        fn traits_operator<T: Element>(it: MaxLoc) -> impl Operator<T, Output = Located<T>> { it }
    }

    fn min_loc() {
        let _: MinLoc = MinLoc;
        fn traits(it: MinLoc) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug { it }
        fn traits_operator<T: Element>(it: MinLoc) -> impl Operator<T, Output = Located<T>> { it }
    }

    fn operator() {
        fn supertraits<T: Element, O: Operator<T>>(it: O) -> impl Sized + 'static { it }
        fn output<T: Element, O: Operator<T>>(it: O::Output) -> impl Copy + Send + 'static { it }
        fn for_op<T: Element>(it: Op) -> impl Operator<T, Output = T> { it }
        fn for_count<T: Element>(it: Count) -> impl Operator<T, Output = u64> { it }
        fn for_min_loc<T: Element>(it: MinLoc) -> impl Operator<T, Output = Located<T>> { it }
        fn for_max_loc<T: Element>(it: MaxLoc) -> impl Operator<T, Output = Located<T>> { it }
    }

    fn u256() {
        fn public_fields(it: U256) {
            fields!(it { 0: [u8; 32] });
            let _: U256 = U256(it.0);
        }
        fn traits(it: U256) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + PartialEq
            + Eq { it }
    }

    fn error() {
        fn traits(it: Error) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Debug + PartialEq + Eq
            + Serialize + for<'de> Deserialize<'de> + std::error::Error + Display { it }
        let _: fn(&Error) -> ErrorKind = Error::kind;
        let _: fn(&Error) -> Option<u32> = Error::rank;
        let _: fn(&Error) -> &[u32] = Error::missing;
    }

    fn error_kind() {
        discriminants!(ErrorKind {
            Refused = 0, Aborted = 1, Timeout = 2, Mismatch = 3, Unreachable = 4, Disconnected = 5,
        });
        fn traits(it: ErrorKind) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug
            + PartialEq + Eq + Serialize + for<'de> Deserialize<'de> { it }
    }

    fn group() {
        fn traits(it: Group) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Debug { it }
        let _: fn(&Group) -> u32 = Group::rank;
        let _: fn(&Group) -> u32 = Group::size;
        let _: fn(&Group) -> &[u32] = Group::ranks;
        let _: fn(&Group, Options) -> Group = Group::with;
        let _: fn(&Group, u32, i32) -> Request<Group> = Group::split;
        let _: fn(&Group) -> Request<Output<u8>> = Group::barrier;
        fn broadcast<T: Element>(it: &Group, root: u32, data: &[T]) -> Request<Output<T>> {
            Group::broadcast::<T>(it, root, data)
        }
        fn scatter<T: Element>(it: &Group, root: u32, data: &[T], count: usize) -> Request<Output<T>> {
            Group::scatter::<T>(it, root, data, count)
        }
        fn gather<T: Element>(it: &Group, root: u32, data: &[T]) -> Request<Output<T>> {
            Group::gather::<T>(it, root, data)
        }
        fn all_gather<T: Element>(it: &Group, data: &[T]) -> Request<Output<T>> { Group::all_gather::<T>(it, data) }
        fn all_to_all<T: Element>(it: &Group, data: &[T]) -> Request<Output<T>> { Group::all_to_all::<T>(it, data) }
        fn reduce<T: Element, O: Operator<T>>(it: &Group, root: u32, data: &[T], op: O) -> Request<Output<O::Output>> {
            Group::reduce::<T, O>(it, root, data, op)
        }
        fn all_reduce<T: Element, O: Operator<T>>(it: &Group, data: &[T], op: O) -> Request<Output<O::Output>> {
            Group::all_reduce::<T, O>(it, data, op)
        }
        fn reduce_scatter<T: Element, O: Operator<T>>(it: &Group, data: &[T], op: O) -> Request<Output<O::Output>> {
            Group::reduce_scatter::<T, O>(it, data, op)
        }
        fn map_reduce<T: Element, O: Operator<T>>(
            it: &Group,
            root: u32,
            data: &[T],
            filter: (Filter, T),
            op: O,
        ) -> Request<Output<O::Output>> {
            Group::map_reduce::<T, O>(it, root, data, filter, op)
        }
        fn all_map_reduce<T: Element, O: Operator<T>>(
            it: &Group,
            data: &[T],
            filter: (Filter, T),
            op: O,
        ) -> Request<Output<O::Output>> {
            Group::all_map_reduce::<T, O>(it, data, filter, op)
        }
        let _: fn(&Group) = Group::abort;
        let _: fn(&Group) = Group::abort_all;
        fn set_handler(it: &Group, handler: impl Fn(Kind) + Send + Sync + 'static) { Group::set_handler(it, handler) }
        fn send<T: Element>(it: &Group, to: u32, tag: u32, data: &[T]) -> Request<()> {
            Group::send::<T>(it, to, tag, data)
        }
        fn receive<T: Element>(
            it: &Group,
            from: Option<u32>,
            tag: Option<u32>,
            capacity: usize,
        ) -> Request<Message<T>> {
            Group::receive::<T>(it, from, tag, capacity)
        }
    }

    fn message() {
        fn public_fields<T>(it: Message<T>) {
            fields!(it { from: u32, tag: u32, data: Vec<T> });
        }
        fn traits_send<T: Send>(it: Message<T>) -> impl Send { it }
        fn traits_sync<T: Sync>(it: Message<T>) -> impl Sync { it }
        fn traits_unpin<T: Unpin>(it: Message<T>) -> impl Unpin { it }
        fn traits_unwind_safe<T: UnwindSafe>(it: Message<T>) -> impl UnwindSafe { it }
        fn traits_ref_unwind_safe<T: RefUnwindSafe>(it: Message<T>) -> impl RefUnwindSafe { it }
        fn traits_clone<T: Clone>(it: Message<T>) -> impl Clone { it }
        fn traits_debug<T: Debug>(it: Message<T>) -> impl Debug { it }
        fn traits_partial_eq<T: PartialEq>(it: Message<T>) -> impl PartialEq { it }
    }

    fn options() {
        fn public_fields(it: Options) {
            fields!(it {
                algorithm: Algorithm, tiles: Option<u32>, transfer: Transfer, skew: Skew, quorum: Option<u32>,
                grace: Span, late_trigger: Trigger, activate: Activate, ch: bool, ahead: bool,
            });
        }
        fn traits(it: Options) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + Default
            + PartialEq + Eq { it }
    }

    fn output() {
        fn public_fields<T>(it: Output<T>) {
            fields!(it {
                data: Vec<T>, responders: u32, contributors: Option<Vec<u32>>, overflow: bool, invalid: bool,
            });
        }
        fn traits_send<T: Send>(it: Output<T>) -> impl Send { it }
        fn traits_sync<T: Sync>(it: Output<T>) -> impl Sync { it }
        fn traits_unpin<T: Unpin>(it: Output<T>) -> impl Unpin { it }
        fn traits_unwind_safe<T: UnwindSafe>(it: Output<T>) -> impl UnwindSafe { it }
        fn traits_ref_unwind_safe<T: RefUnwindSafe>(it: Output<T>) -> impl RefUnwindSafe { it }
        fn traits_clone<T: Clone>(it: Output<T>) -> impl Clone { it }
        fn traits_debug<T: Debug>(it: Output<T>) -> impl Debug { it }
        fn traits_partial_eq<T: PartialEq>(it: Output<T>) -> impl PartialEq { it }
        fn traits_deref<T>(it: Output<T>) -> impl Deref<Target = [T]> { it }
    }

    fn member() {
        fn traits(it: Member) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Debug { it }
        const _: Span = Member::DEFAULT_TIMEOUT;
        let _: fn() -> Result<Member, Error> = Member::attach;
        fn attach_to(socket: impl AsRef<Path>) -> Result<Member, Error> { Member::attach_to(socket) }
        let _: fn(&Member) -> u32 = Member::rank;
        let _: fn(&Member) -> u32 = Member::size;
        let _: fn(&Member, Span) -> Member = Member::with_timeout;
        let _: fn(&Member) -> Request<Group> = Member::world;
        let _: fn(&Member, &[u32]) -> Request<Group> = Member::group;
        let _: fn(&Member) -> Span = Member::now;
        let _: fn(&Member, Span) -> Request<()> = Member::sleep;
        let _: fn(&Member, Span) -> Request<()> = Member::compute;
    }

    fn request() {
        fn traits_send<T: Send>(it: Request<T>) -> impl Send { it }
        fn traits<T>(it: Request<T>) -> impl Unpin + Future<Output = Result<T, Error>> + Debug { it }
        fn wait<T: Send + 'static>(it: Request<T>) -> Result<T, Error> { Request::wait(it) }
        fn is_done<T: Send + 'static>(it: &mut Request<T>) -> bool { Request::is_done(it) }
        fn on_completion<T: Send + 'static>(it: Request<T>, handler: impl FnOnce(Result<T, Error>) + Send + 'static) {
            Request::on_completion(it, handler)
        }
        fn partial<T: Send + 'static>(it: &mut Request<Output<T>>) -> impl Future<Output = Option<Output<T>>> + Send {
            Request::partial(it)
        }
        fn wait_partial<T: Send + 'static>(it: &mut Request<Output<T>>) -> Result<Option<Output<T>>, Error> {
            Request::wait_partial(it)
        }
        fn enter<T: Send + 'static>(it: &Request<Output<T>>) { Request::enter(it) }
        fn abort<T: Send + 'static>(it: &Request<Output<T>>) { Request::abort(it) }
    }
}

#[rustfmt::skip]
mod lab_report {
    use std::collections::BTreeMap;
    use std::fmt::{Debug, Display};
    use std::panic::{RefUnwindSafe, UnwindSafe};

    use genz_lab::report::{Flow, Link, Rank, Report, Status, Straggler, Summary, Workload};
    use genz_lab::scenario::Driver;
    use serde::{Deserialize, Serialize};

    fn report() {
        fn public_fields(it: Report) {
            fields!(it {
                version: u32, status: Status, driver: Driver, time_ns: u64, missing: Vec<u32>, contributors: Vec<u32>,
                retransmissions: u64, polls: u64, errors: Vec<String>, stalled: bool, notes: Vec<String>,
                settings: BTreeMap<String, serde_json::Value>, workloads: Vec<Workload>, ranks: Vec<Rank>,
                links: Vec<Link>, flows: Vec<Flow>, counters: BTreeMap<String, u64>, leftover: Vec<String>,
                peak_node_bytes: Option<u64>,
            });
        }
        fn traits(it: Report) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Debug + Default
            + PartialEq + Serialize { it }
    }

    fn flow() {
        fn public_fields(it: Flow) {
            fields!(it { from: String, to: String, bytes: u64, time_ns: u64 });
        }
        fn traits(it: Flow) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Debug + Default
            + PartialEq + Serialize { it }
    }

    fn status() {
        variants!(Status { Ok, Aborted, Failed });
        fn traits(it: Status) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + Default
            + PartialEq + Eq + PartialOrd + Ord + Serialize + for<'de> Deserialize<'de> + Display { it }
    }

    fn workload() {
        fn public_fields(it: Workload) {
            fields!(it {
                name: String, collective: String, group: String, members: u32, status: Status, path: String,
                fallback: Option<String>, bytes: u64, iterations: u64, time_ns: u64, completed: u64, aborted: u64,
                failed: u64, checked: u64, wrong: u64, overflow: bool, invalid: bool, contributors: Vec<u32>,
                result: Vec<String>, duration: Summary, arrival_skew: Summary, punctual_wait: Summary,
                to_partial: Option<Summary>, after_last: Summary, last: Vec<Straggler>,
            });
        }
        fn traits(it: Workload) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Debug + Default
            + PartialEq + Serialize { it }
    }

    fn summary() {
        fn public_fields(it: Summary) {
            fields!(it { mean_ns: u64, median_ns: u64, p99_ns: u64, max_ns: u64 });
        }
        fn traits(it: Summary) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + Default
            + PartialEq + Serialize { it }
    }

    fn straggler() {
        fn public_fields(it: Straggler) {
            fields!(it { rank: u32, times: u64 });
        }
        fn traits(it: Straggler) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug
            + Default + PartialEq + Eq + Serialize { it }
    }

    fn rank() {
        fn public_fields(it: Rank) {
            fields!(it {
                rank: u32, node: String, entered_ns: Option<u64>, done_ns: Option<u64>, partial_ns: Option<u64>,
                responders: u32, handler_calls: u64, packets: u64, retransmissions: u64, error: Option<String>,
            });
        }
        fn traits(it: Rank) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Debug + Default
            + PartialEq + Serialize { it }
    }

    fn link() {
        fn public_fields(it: Link) {
            fields!(it {
                link: String, from: String, to: String, packets: u64, bytes: u64, drops: u64, ecn_marks: u64,
                expired: u64, peak_queue_bytes: u64,
            });
        }
        fn traits(it: Link) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Debug + Default
            + PartialEq + Serialize { it }
    }
}

#[rustfmt::skip]
mod lab_scenario {
    use std::fmt::{Debug, Display};
    use std::panic::{RefUnwindSafe, UnwindSafe};
    use std::path::{Path, PathBuf};

    use genz_lab::Span;
    use genz_lab::scenario::{
        Abort, Dissent, Driver, Execute, Fault, Flow, Group, Kill, Late, Lateness, LogGp, Quorum, Scenario, Workload,
    };
    use genz_wire::collective::{Activate, Algorithm, DataType, Filter, Kind, Op, Skew, Transfer, Trigger};
    use serde::{Deserialize, Serialize};

    fn scenario() {
        fn public_fields(it: Scenario) {
            fields!(it {
                driver: Driver, seed: u64, topology: String, ranks: Option<u32>, placement: String, rate: Option<u64>,
                delay: Option<Span>, buffer: Option<u64>, accelerators: Option<String>, slots: Option<u32>,
                replicate: bool, switch_latency: Span, accelerator_latency: Span, accelerator_rate: Option<u64>,
                host_reduce_rate: Option<u64>, overhead: Span, match_time: Span, execute: Option<Execute>,
                loggp: Option<LogGp>, mtu: Option<u32>, packets_per_frame: Option<u32>, retry: Option<Span>,
                window: Option<u32>, groups: Vec<Group>, workloads: Vec<Workload>, rounds: u64, faults: Vec<Fault>,
                kills: Vec<Kill>, flows: Vec<Flow>, capture: Option<PathBuf>, verify: bool, timing_only: bool,
            });
        }
        fn traits(it: Scenario) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Debug + PartialEq
            + Default { it }
        fn load(path: impl AsRef<Path>) -> genz_lab::Result<Scenario> { Scenario::load(path) }
        let _: fn(&str) -> genz_lab::Result<Scenario> = Scenario::from_toml;
        let _: fn(&Scenario) -> String = Scenario::to_toml;
        let _: fn(&mut Scenario, &str, &str) -> genz_lab::Result<()> = Scenario::set;
        fn new(topology: impl Into<String>) -> Scenario { Scenario::new(topology) }
        let _: fn(Scenario, Workload) -> Scenario = Scenario::with;
    }

    fn driver() {
        variants!(Driver { Sim, Veth, Tap });
        fn traits(it: Driver) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + Default
            + PartialEq + Eq + Serialize + for<'de> Deserialize<'de> + Display { it }
    }

    fn execute() {
        variants!(Execute { Offload, Host });
        fn traits(it: Execute) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + Default
            + PartialEq + Eq { it }
    }

    fn log_gp() {
        fn public_fields(it: LogGp) {
            fields!(it { latency: Span, overhead: Span, gap: Span, gap_per_byte: Span });
        }
        fn traits(it: LogGp) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + Default
            + PartialEq + Eq { it }
    }

    fn group() {
        fn public_fields(it: Group) {
            fields!(it { name: String, ranks: Vec<u32>, tenant: u8, encapsulate: bool, first_collective: u64 });
        }
        fn traits(it: Group) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Debug + Default
            + PartialEq + Eq { it }
        const _: &str = Group::ALL;
        fn new(name: impl Into<String>, ranks: impl IntoIterator<Item = u32>) -> Group { Group::new(name, ranks) }
    }

    fn workload() {
        fn public_fields(it: Workload) {
            fields!(it {
                name: String, collective: Kind, goal: Option<PathBuf>, group: String, data_type: DataType, op: Op,
                filter: Option<(Filter, String)>, root: Option<u32>, count: u64, ch: bool, algorithm: Algorithm,
                tiles: Option<u32>, transfer: Transfer, iterations: u64, warmup: Option<u64>, outstanding: u32,
                timeout: Span, compute: Span, overlap: Span, late: Vec<Late>, arrivals: Option<PathBuf>, skew: Skew,
                quorum: Option<Quorum>, grace: Span, late_trigger: Trigger, activate: Activate, ahead: u32,
                aborts: Vec<Abort>, dissent: Vec<Dissent>, concurrent: bool, regroup: bool, input: Option<PathBuf>,
                output: Option<PathBuf>,
            });
        }
        fn traits(it: Workload) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Debug
            + PartialEq { it }
        let _: fn(Kind) -> Workload = Workload::new;
    }

    fn quorum() {
        let _: fn(u32) -> Quorum = Quorum::Ranks;
        let _: fn(f64) -> Quorum = Quorum::Percent;
        fn traits(it: Quorum) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug
            + PartialEq { it }
    }

    fn late() {
        fn public_fields(it: Late) {
            fields!(it { ranks: Vec<u32>, by: Lateness });
        }
        fn traits(it: Late) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Debug + PartialEq { it }
        fn new(ranks: impl IntoIterator<Item = u32>, by: Lateness) -> Late { Late::new(ranks, by) }
        let _: fn(u32, Span) -> Late = Late::fixed;
    }

    fn lateness() {
        let _: fn(Span) -> Lateness = Lateness::Fixed;
        let _: fn(Span, Span) -> Lateness = Lateness::Uniform;
        let _: fn(Span, f64) -> Lateness = Lateness::Pareto;
        fn traits(it: Lateness) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug
            + PartialEq { it }
    }

    fn abort() {
        fn public_fields(it: Abort) {
            fields!(it { rank: u32, at: Span, all: bool });
        }
        fn traits(it: Abort) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + PartialEq
            + Eq { it }
        let _: fn(u32, Span) -> Abort = Abort::one;
        let _: fn(u32, Span) -> Abort = Abort::all;
    }

    fn dissent() {
        fn public_fields(it: Dissent) {
            fields!(it { rank: u32, key: String, value: String });
        }
        fn traits(it: Dissent) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Debug + PartialEq
            + Eq { it }
        fn new(rank: u32, key: impl Into<String>, value: impl Into<String>) -> Dissent {
            Dissent::new(rank, key, value)
        }
    }

    fn fault() {
        fn public_fields(it: Fault) {
            fields!(it {
                link: Option<String>, from: Span, until: Option<Span>, loss: f64, duplicate: f64, reorder: f64,
                corrupt: f64, down: bool,
            });
        }
        fn traits(it: Fault) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Debug + Default
            + PartialEq { it }
    }

    fn kill() {
        fn public_fields(it: Kill) {
            fields!(it { node: String, at: Span });
        }
        fn traits(it: Kill) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Debug + PartialEq
            + Eq { it }
        fn new(node: impl Into<String>, at: Span) -> Kill { Kill::new(node, at) }
    }

    fn flow() {
        fn public_fields(it: Flow) {
            fields!(it { from: String, to: String, bytes: Option<u64>, start: Span });
        }
        fn traits(it: Flow) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Debug + PartialEq
            + Eq { it }
        fn new(from: impl Into<String>, to: impl Into<String>) -> Flow { Flow::new(from, to) }
    }
}
