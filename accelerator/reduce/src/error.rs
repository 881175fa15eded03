//! What this crate refuses.

use genz_wire::collective::{DataType, Op};

/// Why a reduction or a value was refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The operator has no meaning for the type.
    #[error("`{op}` makes no sense for {data_type}: it takes {takes}")]
    Senseless {
        /// The type that was asked for.
        data_type: DataType,
        /// The operator that was asked for.
        op: Op,
        /// The types that the operator does take.
        takes: &'static str,
    },
    /// An average would need each element's own count.
    #[error("`avg` takes no filter; divide a `sum` by a `count`")]
    FilteredAverage,
    /// The text is not a value of the type.
    #[error("`{text}` is not a value of {data_type}: give {expected}")]
    Value {
        /// The type that was asked for.
        data_type: DataType,
        /// The text as given.
        text: String,
        /// What the type can hold.
        expected: String,
    },
}
