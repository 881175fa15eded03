//! The counters of one run. A step's dependencies raise its counter, and it is triggered at its threshold.

use genz_fabric::cache::prefetch;
use genz_schedule::{Schedule, StepId};

/// Which steps have been triggered and completed, and which counters each step raises.
#[derive(Debug)]
pub struct Graph {
    counters: Vec<Counter>,
    /// Sorted, so that each step's edges lie together and raise counters in index order.
    edges: Vec<Edge>,
    required: usize,
    unfinished: usize,
}

#[derive(Clone, Copy, Debug, Default)]
struct Counter {
    /// How far it is below its threshold. All OR dependencies together count as one.
    short_by: u32,
    first_edge: u32,
    or_met: bool,
    optional: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Edge {
    from: StepId,
    to: StepId,
    kind: Dependency,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Dependency {
    And,
    Or,
    Started,
}

impl Graph {
    /// Sets the counters of a valid schedule.
    pub fn new(schedule: &Schedule) -> Self {
        let mut edges = Vec::new();
        let mut counters = Vec::with_capacity(schedule.steps.len());
        for (to, step) in (0..).zip(&schedule.steps) {
            let lists =
                [(&step.all, Dependency::And), (&step.any, Dependency::Or), (&step.started, Dependency::Started)];
            for (list, kind) in lists {
                edges.extend(list.iter().map(|&from| Edge { from, to, kind }));
            }
            let short_by = (step.all.len() + step.started.len() + step.any.len().min(1)) as u32;
            counters.push(Counter { short_by, optional: step.optional, ..Counter::default() });
        }
        edges.sort_unstable();
        for (index, edge) in edges.iter().enumerate().rev() {
            counters[edge.from as usize].first_edge = index as u32;
        }
        let required = counters.iter().filter(|counter| !counter.optional).count();
        Self { required, unfinished: counters.len(), counters, edges }
    }

    /// In a new graph, the steps that wait for nothing.
    pub fn sources(&self) -> impl Iterator<Item = StepId> {
        (0..).zip(&self.counters).filter(|(_, counter)| counter.short_by == 0).map(|(step, _)| step)
    }

    /// Raises the counters of the steps that wait for this one to start.
    pub fn start(&mut self, step: StepId, trigger: impl FnMut(StepId)) {
        self.raise(step, true, trigger);
    }

    /// Raises the counters of the steps that wait for this one to complete.
    pub fn complete(&mut self, step: StepId, trigger: impl FnMut(StepId)) {
        debug_assert_eq!(self.counters[step as usize].short_by, 0, "step {step} completes untriggered");
        self.unfinished -= 1;
        self.required -= usize::from(!self.counters[step as usize].optional);
        self.raise(step, false, trigger);
    }

    /// Starts to fetch what completing a step will read.
    pub fn prefetch(&self, step: StepId) {
        prefetch(self.edges.as_slice(), self.counters[step as usize].first_edge as usize * size_of::<Edge>());
    }

    /// Whether every step that is not optional has completed.
    pub fn is_finished(&self) -> bool {
        self.required == 0
    }

    /// Whether any step at all has not completed.
    pub fn has_leftovers(&self) -> bool {
        self.unfinished > 0
    }

    fn raise(&mut self, step: StepId, starting: bool, mut trigger: impl FnMut(StepId)) {
        let edges = self.edges[self.counters[step as usize].first_edge as usize..].iter();
        for edge in edges.take_while(|edge| edge.from == step) {
            let counter = &mut self.counters[edge.to as usize];
            let counts = match edge.kind {
                Dependency::Started => starting,
                Dependency::And => !starting,
                Dependency::Or => !starting && !std::mem::replace(&mut counter.or_met, true),
            };
            if counts {
                counter.short_by -= 1;
                if counter.short_by == 0 {
                    trigger(edge.to);
                }
            }
        }
    }
}
