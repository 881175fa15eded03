//! What each rank was doing, and when.

use genz_lab::history::Levels;

use super::marks::Mark;
use crate::analysis::pictures::svg::{self, PALETTE};

/// A run or a capture, over time.
#[derive(Clone, Debug, Default)]
pub struct Timeline {
    /// The name of each row.
    pub rows: Vec<String>,
    pub bands: Vec<Band>,
    /// In order of time.
    pub marks: Vec<Mark>,
    /// Each holds until the next.
    pub levels: Vec<(u64, Levels)>,
    /// Small print.
    pub notes: Vec<&'static str>,
}

/// One workload, or in a capture one group.
#[derive(Clone, Debug, Default)]
pub struct Band {
    pub label: String,
    /// Rows that it has even if they did nothing.
    pub rows: Vec<usize>,
    /// The name of each collective.
    pub collectives: Vec<String>,
    pub stays: Vec<Stay>,
    /// What is drawn in place of the stays, where those do not tell the whole story.
    pub summary: Vec<Interval>,
    /// The part of the critical path that lies in it.
    pub path: Vec<Leg>,
}

/// One row's time in one collective.
#[derive(Clone, Copy, Debug, Default)]
pub struct Stay {
    pub row: usize,
    pub collective: usize,
    pub entered_ns: u64,
    /// How long it computed just before it entered, and just after.
    pub computed_ns: u64,
    pub overlap_ns: u64,
    pub partial_ns: Option<u64>,
    pub done_ns: u64,
    pub retries: u64,
    /// Whether it ended without a result.
    pub has_failed: bool,
}

/// A time in which a row did one thing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Interval {
    pub row: usize,
    pub activity: Activity,
    pub from_ns: u64,
    pub to_ns: u64,
    /// How much of that time it did so: less than 1 where many brief intervals were taken together.
    pub share: f64,
    pub collective: Option<usize>,
}

/// A stretch of the critical path that stays on one row.
#[derive(Clone, Copy, Debug)]
pub struct Leg {
    pub row: usize,
    pub from_ns: u64,
    pub to_ns: u64,
}

/// What a rank is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Activity {
    Computing,
    /// In an iteration of a trace whose steps were not kept.
    Undivided,
    Failed,
    Waiting,
    /// All the work of a collective that has no phases, or any communication that a summary does not divide.
    Running,
    First,
    WaitingWithPartial,
    Second,
}

/// A part of a stay, from one time to another.
pub type Phase = (Activity, u64, u64);

impl Activity {
    pub fn name(self) -> &'static str {
        self.style().0
    }

    pub fn legend(self) -> &'static str {
        self.style().1
    }

    pub fn colour(self) -> &'static str {
        self.style().2
    }

    /// Colours that can meet differ in lightness too, for print.
    fn style(self) -> (&'static str, &'static str, &'static str) {
        match self {
            Self::Computing => ("computation", "computation", "#f6e3a1"),
            Self::Undivided => ("an iteration", "an iteration whose steps were not kept", "#c9b8d8"),
            Self::Failed => ("no result", "no result", "#f09a6a"),
            Self::Waiting => ("waiting", "exposed: waiting for other ranks", "#9aa5b1"),
            Self::Running => ("communication", "exposed communication", PALETTE[0]),
            Self::First => ("first phase", "exposed: first phase", PALETTE[0]),
            Self::WaitingWithPartial => {
                ("waiting, with the partial result", "waiting, with the partial result", "#a9d6f0")
            }
            Self::Second => ("second phase", "exposed: second phase", "#00432f"),
        }
    }
}

impl Band {
    /// A band's label: what it is, and how long it lasted.
    pub fn labelled(self, what: impl std::fmt::Display) -> Self {
        let times = Vec::from_iter(self.intervals().into_iter().flat_map(|it| [it.from_ns, it.to_ns]));
        let lasted_ns = times.iter().max().zip(times.iter().min()).map_or(0, |(last, first)| last - first);
        Self { label: format!("{what}, {}", svg::time(lasted_ns as f64)), ..self }
    }

    /// Cuts each stay into phases. Nobody records when a phase starts, so it is taken to be at the last entry before
    /// the phase's first result.
    pub fn phases(&self) -> Vec<Vec<Phase>> {
        let mut first_result = vec![u64::MAX; self.collectives.len()];
        let mut phased = vec![false; self.collectives.len()];
        for stay in &self.stays {
            first_result[stay.collective] = first_result[stay.collective].min(stay.partial_ns.unwrap_or(stay.done_ns));
            phased[stay.collective] |= stay.partial_ns.is_some();
        }
        let mut starts = vec![(0, 0); self.collectives.len()];
        for stay in &self.stays {
            let (first, second) = &mut starts[stay.collective];
            let start = if stay.entered_ns <= first_result[stay.collective] { first } else { second };
            *start = stay.entered_ns.max(*start);
        }
        self.stays.iter().map(|stay| stay.phases(starts[stay.collective], phased[stay.collective])).collect()
    }

    pub fn intervals(&self) -> Vec<Interval> {
        if !self.summary.is_empty() {
            return self.summary.clone();
        }
        let of_stay = |(stay, phases): (&Stay, Vec<Phase>)| {
            let (row, collective) = (stay.row, Some(stay.collective));
            let all = phases.into_iter().chain(stay.computation());
            all.map(move |(activity, from_ns, to_ns)| Interval {
                row,
                activity,
                from_ns,
                to_ns,
                share: 1.0,
                collective,
            })
        };
        self.stays.iter().zip(self.phases()).flat_map(of_stay).collect()
    }
}

impl Interval {
    pub fn filled_ns(&self) -> u64 {
        ((self.to_ns - self.from_ns) as f64 * self.share) as u64
    }

    /// Computation is never folded, since how it compares with communication is what a reader came to see.
    pub fn may_be_folded(&self) -> bool {
        matches!(self.activity, Activity::Waiting | Activity::WaitingWithPartial | Activity::Failed)
    }
}

impl Stay {
    /// The computation that leads up to it, and that overlaps it.
    pub fn computation(&self) -> Option<Phase> {
        let (from_ns, to_ns) = (self.began_ns(), self.done_ns.min(self.entered_ns + self.overlap_ns));
        (from_ns < to_ns).then_some((Activity::Computing, from_ns, to_ns))
    }

    pub fn began_ns(&self) -> u64 {
        self.entered_ns.saturating_sub(self.computed_ns)
    }

    fn phases(&self, (first_start, second_start): (u64, u64), phased: bool) -> Vec<Phase> {
        let ends = match self.partial_ns {
            _ if self.has_failed => vec![(Activity::Failed, self.done_ns)],
            _ if phased && self.entered_ns > first_start => {
                vec![(Activity::Waiting, second_start), (Activity::Second, self.done_ns)]
            }
            Some(partial) => vec![
                (Activity::Waiting, first_start),
                (Activity::First, partial),
                (Activity::WaitingWithPartial, second_start),
                (Activity::Second, self.done_ns),
            ],
            None => {
                vec![
                    (Activity::Waiting, first_start),
                    (if phased { Activity::First } else { Activity::Running }, self.done_ns),
                ]
            }
        };
        let (mut from, mut parts) = (self.entered_ns, Vec::new());
        for &(phase, end) in &ends {
            let to = end.min(self.done_ns).max(from);
            if to > from || (parts.is_empty() && Some(&(phase, end)) == ends.last()) {
                parts.push((phase, from, to));
            }
            from = to;
        }
        parts
    }
}
