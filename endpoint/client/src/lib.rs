//! What a program links: members, groups and requests, and the attach protocol by which they reach an endpoint.
//!
//! This crate is internal to genz and may change in any release; `genz-lab` re-exports what programs may use.

mod connection;
mod element;
mod error;
mod group;
mod member;
pub mod memory;
mod output;
pub mod protocol;
mod request;
pub mod session;

pub use connection::read_record;
pub use element::{Bf16, Count, Element, F16, F128, I256, Located, MaxLoc, MinLoc, Operator, U256};
pub use error::{Error, ErrorKind};
pub use group::{Group, Options};
pub use member::Member;
pub use output::{Message, Output};
pub use request::Request;
