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

pub use genz_client::{
    Bf16, Count, Element, Error, ErrorKind, F16, F128, Group, I256, Located, MaxLoc, Member, Message, MinLoc, Operator,
    Options, Output, Request, U256,
};

pub use crate::launch::launch;
