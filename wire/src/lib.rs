//! Gen-Z 1.1 packets, their CRCs, and Ethernet frames of them.

pub mod collective;
mod header;

pub use header::{GlobalId, Header};

/// The longest packet, in bytes.
pub const MAX_PACKET: usize = 504;
/// The most payload that one packet carries, in bytes.
pub const MAX_PAYLOAD: usize = 256;
