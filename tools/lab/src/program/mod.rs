//! Your own programs on the fabric.
//!
//! A program is one [`Member`] on each endpoint. Members form [`Group`]s, and every operation on a group is posted at
//! once and gives a [`Request`]: `.await` it, block on it with [`Request::wait`], or go on with other work.
//!
//! [`launch`] makes a fabric and runs an async program on it, in virtual time or on namespaces as the scenario says.
//! A process started by `genz exec` joins a fabric that is already up with [`Member::attach`].
//!
//! ```
//! use genz_lab::program::{Error, Member, launch};
//! use genz_lab::{Op, Scenario};
//!
//! async fn sum_of_ranks(member: Member) -> Result<u32, Error> {
//!     let world = member.world().await?;
//!     Ok(world.all_reduce(&[world.rank()], Op::Sum).await?[0])
//! }
//!
//! let results = launch(&Scenario::new("tree:2x2"), sum_of_ranks)?;
//! assert_eq!(results, vec![Ok(6); 4]);
//! # Ok::<(), genz_lab::Error>(())
//! ```

// The program's side.
mod connection;
mod element;
mod error;
mod group;
mod member;
mod request;
mod session;

// Between the two.
mod memory;
mod protocol;

// The fabric's side.
mod desk;
pub(crate) mod host;
mod launch;
pub(crate) mod registrar;
mod server;
pub(crate) mod stage;

pub use element::{Bf16, Count, Element, F16, F128, I256, Located, MaxLoc, MinLoc, Operator, U256};
pub use error::{Error, ErrorKind};
pub use group::{Group, Message, Options, Output};
pub use launch::launch;
pub use member::Member;
pub use request::Request;
