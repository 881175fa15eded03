//! Running one machine's share of a scenario, while other machines or other implementations run the rest.
//!
//! The machines have no channel but the fabric. Plans are a pure function of the scenario, so each works out the same
//! ones and gives its own nodes their parts. A peer that has not started yet looks like a lossy link, and is polled.

use genz_fabric::Span;
use genz_fabric::driver::{Driver, Stats};
use genz_fabric::topology::LinkId;

use super::{Checked, Conductor};
use crate::assembly::Station;
use crate::live::Share;
use crate::scenario::values::rank_list;
use crate::workload::player::Player;
use crate::{Error, Report, Result, Scenario};

/// How often a machine that is done looks whether the others still talk to it.
const GLANCE: Span = Span::from_ms(20);

/// Runs this machine's nodes of a scenario, and reports on its ranks.
pub fn run_share(scenario: &Scenario, share: &Share) -> Result<Report> {
    let mut checked = Checked::new(scenario)?;
    if checked.acts().len() > 1 {
        return Err(Error::input("`regroup` needs one manager for the whole fabric: use `genz run` or `genz sim`"));
    }
    let options = share.options(scenario, &checked.topology)?;
    let is_here = |rank: u32, nodes: &[_]| !options.elsewhere.contains(&nodes[rank as usize]);
    let ranks: Vec<_> = (0..checked.script.ranks).filter(|&rank| is_here(rank, &checked.nodes)).collect();
    checked.share = Some(options);
    let mut report = checked.ready(false)?.run(None, None)?;
    report.ranks.retain(|row| ranks.binary_search(&row.rank).is_ok());
    report.notes.push(match rank_list(&ranks) {
        list if list.is_empty() => "no rank runs on this machine, so no result was checked here".into(),
        list => format!("this is one machine's share of the run: ranks {list}, and what its nodes sent"),
    });
    Ok(report)
}

impl<D: Driver<Station<Player>>> Conductor<'_, D> {
    /// Keeps this machine's nodes up until nothing has left by its links for a while.
    ///
    /// A peer may still lack an answer that only they can give. Nodes with no rank among them first wait to be needed.
    pub(super) fn linger(&mut self) -> Result<()> {
        if self.tally.has_failed() || self.checked.share.as_ref().is_none_or(|share| share.uplinks.is_empty()) {
            return Ok(());
        }
        let timeout = self.checked.script.jobs.iter().map(|job| job.workload.timeout).max().unwrap_or_default();
        // A waiting peer polls at least 256 times in a timeout.
        let quiet = (timeout / 32).max(Span::from_ms(250));
        let (mut sent, mut since) = (0, self.fabric.driver.now());
        while self.fabric.driver.now() < since + if sent == 0 { timeout } else { quiet } {
            self.fabric.idle_until(self.fabric.driver.now() + GLANCE)?;
            let stats = self.fabric.driver.stats()?;
            if std::mem::replace(&mut sent, self.packets_sent_away(&stats)) != sent {
                since = self.fabric.driver.now();
            }
        }
        let has_ranks = self.ranks.keys().any(|&node| self.fabric.driver.runs(node));
        match sent {
            0 if !has_ranks => Err(Error::run(format_args!(
                "nothing came for this machine's nodes in {timeout}: start the others within --timeout, and check the links"
            ))),
            _ => Ok(()),
        }
    }

    fn packets_sent_away(&self, stats: &Stats) -> u64 {
        let uplinks = self.checked.share.iter().flat_map(|share| share.uplinks.keys());
        uplinks.flat_map(|&LinkId(link)| stats.links[link as usize]).map(|port| port.packets).sum()
    }
}
