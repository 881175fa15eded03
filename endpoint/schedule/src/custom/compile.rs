//! From steps in the order of their writing to a graph in which each waits only for what it must.

use std::collections::BTreeMap;

use genz_fabric::Span;

use super::builder::{Region, ScheduleBuilder, Step};
use super::intervals::Intervals;
use crate::schedule::StepIds;
use crate::{Action, Schedule, StepId};

/// Who last wrote some elements, and who has read them since.
#[derive(Clone, Default)]
struct Uses {
    writer: Option<StepId>,
    readers: Vec<StepId>,
}

/// The schedule's steps have the builder's numbers. A message's tag is its number among those of its pair of ranks.
pub(super) fn compile(builder: &ScheduleBuilder, element_size: usize) -> Schedule {
    let bytes =
        |region: Region| crate::Region::new(region.area, region.start * element_size, region.len * element_size);
    let (mut uses, mut messages) = (Intervals::<Uses>::new(), BTreeMap::new());
    let mut tag = |is_send, peer| *messages.entry((is_send, peer)).and_modify(|last| *last += 1).or_insert(0);
    let mut last_wait = None;
    let mut steps = Vec::with_capacity(builder.steps.len());
    for (id, &step) in (0..).zip(&builder.steps) {
        let (from, into) = step.regions();
        let mut all = StepIds::from_iter(last_wait);
        for (_, uses) in uses.within(from.map_or(0..0, |from| builder.addresses(from))) {
            all.extend(uses.writer);
            uses.readers.push(id);
        }
        if let Some(into) = into.map(|into| builder.addresses(into)) {
            uses.within(into.clone()).for_each(|(_, uses)| all.extend(uses.readers.drain(..).chain(uses.writer)));
            uses.set(into, Uses { writer: Some(id), readers: Vec::new() });
        }
        let action = match step {
            Step::Send { to, from } => Action::Send { to, tag: tag(true, to), from: bytes(from) },
            Step::Receive { from, into } => {
                Action::Recv { from: Some(from), tag: Some(tag(false, from)), into: bytes(into) }
            }
            Step::Combine { into, from } if bytes(from).len > 0 => {
                Action::Combine { into: bytes(into), from: bytes(from) }
            }
            Step::Copy { into, from } if bytes(from).len > 0 => Action::Copy { into: bytes(into), from: bytes(from) },
            Step::Combine { .. } | Step::Copy { .. } => Action::Calc(Span::ZERO),
            Step::Wait => {
                all.extend(last_wait.replace(id).unwrap_or(0)..id);
                Action::Calc(Span::ZERO)
            }
        };
        all.sort_unstable();
        all.dedup();
        steps.push(crate::Step { all, ..crate::Step::new(action) });
    }
    Schedule { steps, scratch_bytes: builder.scratch_len * element_size, is_continued: false }
}
