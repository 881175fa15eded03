//! Finds what each workload puts on the links.
//!
//! One that has the fabric to itself between two regroupings has all that the ports count. Others need the meter.

use std::collections::BTreeMap;
use std::ops::Range;

use genz_collective::GroupPlan;
use genz_fabric::Node;
use genz_fabric::driver::{Driver, PortStats, Result, Stats};
use genz_fabric::meter::{Accounts, Reading, Turns};
use genz_runtime::CheckedScenario;
use genz_runtime::workload::Job;

use crate::history::{Loads, MOST_LOADS};

pub(super) struct LoadLog<'a> {
    checked: &'a CheckedScenario<'a>,
    /// The generations that have yet to begin.
    generations: std::vec::IntoIter<Range<usize>>,
    /// The running one, and the links' counters when it began.
    running: Option<(Range<usize>, Stats)>,
    /// For the next.
    groups: BTreeMap<u16, Turns>,
    /// By job. It is the job's own index, except that traces whose messages share a group have the first one's.
    accounts: Vec<u32>,
    /// Of the generations that have ended.
    pub loads: Vec<Loads>,
}

impl<'a> LoadLog<'a> {
    pub fn new(checked: &'a CheckedScenario) -> Self {
        let (generations, accounts) = (checked.generations().into_iter(), 0..checked.job_set.jobs.len() as u32);
        Self {
            checked,
            generations,
            running: None,
            groups: BTreeMap::new(),
            accounts: accounts.collect(),
            loads: Vec::new(),
        }
    }

    /// A trace's own group, which carries its messages, comes before its process groups.
    pub fn note_group(&mut self, jobs: &[usize], plan: &GroupPlan) {
        let all = &self.checked.job_set.jobs;
        let (traces, others): (Vec<usize>, Vec<usize>) = jobs.iter().partition(|&&job| all[job].trace.is_some());
        let messages = traces.first().map(|&first| self.accounts[first]);
        traces.iter().zip(messages.iter().cycle()).for_each(|(&job, &account)| self.accounts[job] = account);
        let mut turns = Turns { first: plan.first_collective as u32, ends: Vec::new(), messages };
        for job in others {
            // Every job warms up before the first is timed.
            turns.first = turns.first.wrapping_add(all[job].warmup() as u32);
            let begun = turns.ends.last().map_or(0, |&(_, end)| end);
            turns.ends.push((job as u32, begun.saturating_add(all[job].workload.iterations)));
        }
        if turns.ends.is_empty() {
            turns.ends.extend(messages.map(|account| (account, 1)));
        }
        // Subgroups number their collectives as the whole group does.
        let ids = plan.subgroups().map(|subgroup| subgroup.id).chain([plan.id]);
        self.groups.extend(ids.map(|id| (id as u16, turns.clone())));
    }

    /// Begins the next generation. Gives the one that this ends.
    pub fn turn<N: Node>(&mut self, driver: &mut impl Driver<N>) -> Result<Option<Range<usize>>> {
        let (next, mut groups) = (self.generations.next(), std::mem::take(&mut self.groups));
        if next.as_ref().is_none_or(|next| !self.is_shared(next) || next.start >= MOST_LOADS) {
            groups.clear();
        }
        let readings = driver.meter(Accounts { groups, counted: MOST_LOADS as u32 })?;
        let after = driver.stats()?;
        let ended = self.running.take().map(|(jobs, before)| {
            self.loads.extend(self.divide(jobs.clone(), &readings, [&before, &after]));
            jobs
        });
        self.running = next.map(|next| (next, after));
        Ok(ended)
    }

    fn is_shared(&self, jobs: &Range<usize>) -> bool {
        jobs.len() > 1 || !self.checked.flows.is_empty()
    }

    fn divide(&self, jobs: Range<usize>, readings: &[Reading], [before, after]: [&Stats; 2]) -> Vec<Loads> {
        if jobs.start >= MOST_LOADS {
            return Vec::new();
        }
        let grown = |(after, before): (&[PortStats; 2], &[PortStats; 2])| {
            [0, 1].map(|side| after[side].bytes.saturating_sub(before[side].bytes))
        };
        let link_bytes = after.links.iter().zip(&before.links).map(grown).collect();
        let total = Loads { workloads: jobs.clone().collect(), is_total: self.is_shared(&jobs), link_bytes };
        if !total.is_total {
            return vec![total];
        }
        let mut own = BTreeMap::new();
        for job in jobs.clone().filter(|&job| (self.accounts[job] as usize) < MOST_LOADS) {
            let empty = || Loads { link_bytes: vec![[0; 2]; after.links.len()], ..Loads::default() };
            own.entry(self.accounts[job]).or_insert_with(empty).workloads.push(job);
        }
        for &Reading { account, link, side, bytes } in readings {
            own.entry(account).and_modify(|loads| loads.link_bytes[link.0 as usize][usize::from(side)] += bytes);
        }
        // A rank that is in only one of two groups does not wait for the other's workload.
        let overlaps = |pair: &[Job]| pair[0].stage == pair[1].stage || pair[0].group != pair[1].group;
        let is_at_once = !self.checked.flows.is_empty() || self.checked.job_set.jobs[jobs].windows(2).any(overlaps);
        own.into_values().chain(is_at_once.then_some(total)).collect()
    }
}
