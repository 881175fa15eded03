//! Reads and writes captures, hex and hardware traces. Internal to genz: its interface may change in any release.
//!
//! A [`Reader`] tells its input's format by content, and gives [`Frame`]s of packets whatever that was.
//!
//! ```
//! let mut reader = genz_capture::Reader::new(&b"8000001c 00000000 00000000 00a8691b  # an acknowledgment"[..])?;
//! while let Some(frame) = reader.next_frame()? {
//!     for found in frame.packets() {
//!         assert_eq!(found.dissect().format().name(), "Core64 StandaloneAck");
//!     }
//! }
//! # Ok::<(), genz_capture::ReadError>(())
//! ```

mod atomic;
mod buffer;
mod compression;
pub mod dissector;
mod echo;
mod error;
mod frame;
pub mod json;
mod link;
mod live;
mod other_formats;
mod pairing;
mod pcap;
mod reader;
mod text;
mod writer;

pub use atomic::AtomicFile;
pub use error::ReadError;
pub use frame::{Found, Frame, FramePackets};
pub use live::Interface;
pub use pairing::{Pairing, Relation};
pub use reader::{Counts, Reader};
pub use text::{Lines, from_hex, push_hex, to_hex};
pub use writer::Writer;
