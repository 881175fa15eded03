//! The rules of docs/protocol.md, each by its id, on endpoints and accelerators that are driven by hand.

mod endings;
mod harness;
mod phases;
mod streams;
mod trains;
