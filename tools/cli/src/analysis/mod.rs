//! `genz explain`, and the pictures that it shares with `run`, `sim` and `bench`.

pub mod explain;
pub mod pictures;
mod wording;

pub use self::pictures::{PictureFlags, Pictures};
