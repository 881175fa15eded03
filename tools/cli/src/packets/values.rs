//! A payload as values of its type.

use genz_reduce::{Reduction, format_value};
use genz_wire::collective::{DataType, Flow, Op};

use super::decoded::Decoded;

/// The elements of a payload.
pub struct Values<'a> {
    payload: &'a [u8],
    data_type: DataType,
    /// Set where packets carry something wider than the elements themselves.
    carried: Option<Reduction>,
}

impl<'a> Values<'a> {
    /// `None` unless the payload is a whole number of elements of a known type.
    pub fn of(item: &Decoded<'a>) -> Option<Self> {
        let (data_type, op) = match item.collective.map(|collective| collective.head) {
            // These carry bitmaps.
            Some(head) if head.poll || head.flow == Flow::Notice || head.kind.is_control() => return None,
            Some(head) => (head.data_type.or(item.data_type)?, head.op),
            None => (item.data_type?, None),
        };
        let carried = match op {
            Some(op @ (Op::Count | Op::MinLoc | Op::MaxLoc | Op::ReproSum)) => {
                Some(Reduction::new(data_type, op, None).ok()?)
            }
            _ => None,
        };
        let values = Self { payload: item.payload(), data_type, carried };
        (!values.payload.is_empty() && values.payload.len().is_multiple_of(values.size())).then_some(values)
    }

    /// Each element in words. `minloc` and `maxloc` give `value@rank`, and `repro-sum` its accumulator, rounded.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = String> {
        self.payload.chunks_exact(self.size()).map(|element| {
            let Some(reduction) = self.carried else { return format_value(self.data_type, element) };
            let mut result = vec![0; reduction.output_size()];
            reduction.finish(1, element, &mut result);
            match (reduction.op(), result.split_at_checked(self.data_type.size())) {
                (Op::Count, _) => format_value(DataType::U64, &result),
                (Op::MinLoc | Op::MaxLoc, Some((value, rank))) => {
                    format!("{}@{}", format_value(self.data_type, value), format_value(DataType::U32, rank))
                }
                _ => format_value(self.data_type, &result),
            }
        })
    }

    fn size(&self) -> usize {
        self.carried.map_or(self.data_type.size(), |reduction| reduction.carried_size())
    }
}
