//! How full a fabric is over time, in bounded memory. Both drivers sample it, and only when asked to.

use serde::{Deserialize, Serialize};

use crate::{Span, Time};

/// The most buckets in a log: about one for every other pixel of a picture.
const MOST_BUCKETS: usize = 512;
/// Less than a full packet takes on a fast link.
const FIRST_WIDTH: Span = Span::from_ns(8);

/// How full a fabric, or a part of one, is at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Levels {
    /// The longest queue at any port of a switch.
    pub queue_bytes: u64,
    /// The ports that have a packet to send and no credit.
    pub stalled_ports: u64,
    /// The slots in use in the fullest accelerator.
    pub slots: u64,
}

/// Levels that hold from this time until the next step's.
pub type Step = (Time, Levels);

/// Samples, gathered in buckets of time. When there are too many, the buckets become twice as wide.
///
/// Time without a sample takes no bucket, so a long wait costs what came before it none of its detail.
#[derive(Debug)]
pub struct LevelLog {
    width: Span,
    buckets: Vec<Bucket>,
}

#[derive(Debug)]
struct Bucket {
    /// The times of its first and last samples.
    first: Time,
    last: Time,
    peak: Levels,
    /// Its last sample, which holds until the next bucket.
    end: Levels,
}

impl Levels {
    /// The higher of each.
    #[must_use]
    pub fn max(self, other: Self) -> Self {
        Self {
            queue_bytes: self.queue_bytes.max(other.queue_bytes),
            stalled_ports: self.stalled_ports.max(other.stalled_ports),
            slots: self.slots.max(other.slots),
        }
    }

    /// Those of two parts of a fabric together.
    #[must_use]
    pub fn beside(self, other: Self) -> Self {
        Self { stalled_ports: self.stalled_ports + other.stalled_ports, ..self.max(other) }
    }
}

impl Default for LevelLog {
    fn default() -> Self {
        Self { width: FIRST_WIDTH, buckets: Vec::new() }
    }
}

impl LevelLog {
    /// The time that a bucket covers by now.
    pub fn width(&self) -> Span {
        self.width
    }

    /// Takes a sample. One that is earlier than the last counts as taken with it.
    pub fn add(&mut self, at: Time, levels: Levels) {
        let at = self.buckets.last().map_or(at, |bucket| bucket.last.max(at));
        self.push(Bucket { first: at, last: at, peak: levels, end: levels });
        while self.buckets.len() > MOST_BUCKETS {
            self.width = self.width * 2;
            std::mem::take(&mut self.buckets).into_iter().for_each(|bucket| self.push(bucket));
        }
    }

    /// Each bucket's peak, and then what it left behind.
    pub fn steps(&self) -> Vec<Step> {
        let both = |bucket: &Bucket| [(bucket.first, bucket.peak), (bucket.last, bucket.end)];
        let mut steps = Vec::from_iter(self.buckets.iter().flat_map(both));
        steps.dedup_by_key(|&mut (_, levels)| levels);
        steps
    }

    fn push(&mut self, next: Bucket) {
        let index = |at: Time| at.as_ps() / self.width.as_ps();
        match self.buckets.last_mut().filter(|bucket| index(bucket.first) == index(next.first)) {
            Some(bucket) => *bucket = Bucket { first: bucket.first, peak: bucket.peak.max(next.peak), ..next },
            None => self.buckets.push(next),
        }
    }
}

/// The steps of a whole fabric, from those of its parts.
pub fn combine(parts: &[Vec<Step>]) -> Vec<Step> {
    let numbered = parts.iter().enumerate().flat_map(|(part, steps)| steps.iter().map(move |&step| (part, step)));
    let mut changes = Vec::from_iter(numbered);
    changes.sort_by_key(|&(_, (at, _))| at);
    let (mut current, mut log) = (vec![Levels::default(); parts.len()], LevelLog::default());
    for (part, (at, levels)) in changes {
        current[part] = levels;
        log.add(at, current.iter().copied().fold(Levels::default(), Levels::beside));
    }
    log.steps()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn step(us: u64, level: u64) -> Step {
        (Time::ZERO + Span::from_us(us), Levels { queue_bytes: level, stalled_ports: level, slots: level })
    }

    #[test]
    fn a_long_log_keeps_a_brief_peak_and_does_not_stretch_it_over_a_wait() {
        let mut log = LevelLog::default();
        for (at, levels) in (0..100_000).map(|us| step(us, if us == 99_998 { 9 } else { us % 2 })) {
            log.add(at, levels);
        }
        log.add(step(9_000_000, 0).0, Levels::default());
        let steps = log.steps();
        assert!(steps.len() <= 2 * MOST_BUCKETS);
        assert_eq!(steps[steps.len() - 3].1.slots, 9);
        assert_eq!(steps[steps.len() - 2..], [step(99_999, 1), step(9_000_000, 0)]);
    }

    #[test]
    fn stalls_add_up_over_parts_and_the_rest_take_the_highest() {
        let whole = combine(&[vec![step(1, 2), step(3, 0)], vec![step(2, 5)]]);
        assert_eq!(whole, [step(1, 2), (step(2, 5).0, Levels { stalled_ports: 7, ..step(2, 5).1 }), step(3, 5)]);
    }
}
