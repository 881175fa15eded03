//! Gen-Z 1.1 packets, their CRCs, and Ethernet frames of them. No I/O, and no allocation on the packet path.
//!
//! The common header, both CRCs and 19 formats are Gen-Z 1.1 as genz-utils implements it. The bodies of collective,
//! LDM and multicast encapsulation packets, and the Ethernet framing, are **this project's own**.
//!
//! A [`Packet`] is a borrowed view, enough for a switch. Its [`Class`] says which typed body parses it, and every
//! body has the same two verbs, `parse` and `encode`. The [`format`](mod@format) module reads and writes any packet by
//! field name.
//!
//! ```
//! use genz_wire::collective::{Collective, DataType, Head, Kind, Op};
//! use genz_wire::{GlobalId, Header, MAX_PACKET, Packet};
//!
//! let head = Head {
//!     header: Header::new(GlobalId(3), GlobalId(9)),
//!     kind: Kind::AllReduce,
//!     data_type: Some(DataType::F32),
//!     op: Some(Op::Sum),
//!     ..Head::default()
//! };
//! let mut space = [0; MAX_PACKET];
//! let length = head.encode(None, None, &1.5_f32.to_le_bytes(), &mut space);
//!
//! let packet = Packet::new(&space[..length])?;
//! packet.check_ecrc()?;
//! assert_eq!(Collective::parse(packet)?.head, head);
//! # Ok::<(), genz_wire::Error>(())
//! ```
//!
//! # Encoding
//!
//! An encoder writes every byte of its packet, both CRCs included, so the space need not be cleared. It panics if the
//! space is shorter than [`MAX_PACKET`], the payload longer than [`MAX_PAYLOAD`], or a wrapped packet not whole words
//! or too long to fit. No parser panics on any bytes.
//!
//! # Later releases
//!
//! Whatever is marked `#[non_exhaustive]` may grow. The other structs keep exactly their fields, so they can be written
//! as literals. Bits that they leave out, and reserved bits that gain a meaning, are reached by name through
//! [`format`](mod@format).

pub mod ack;
mod codec;
pub mod collective;
pub mod crc;
mod error;
pub mod format;
pub mod frame;
mod header;
pub mod memory;
pub mod message;
pub mod multicast;
mod opcode;
mod packet;
pub mod patch;
#[doc(hidden)]
pub mod train;

pub use error::{Error, Flaw, Result};
pub use header::{GlobalId, Header};
pub use opcode::Operation;
pub use packet::{Class, Packet};

/// The shortest packet, in bytes.
pub const MIN_PACKET: usize = 16;
/// The longest packet, in bytes.
pub const MAX_PACKET: usize = 504;
/// The most payload that one packet carries, in bytes.
pub const MAX_PAYLOAD: usize = 256;
