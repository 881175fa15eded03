//! What a capture shows, in the words that the terminal and the page share.

use std::cmp::Reverse;

use genz_check::explain::{CollectiveSummary, Explanation, LinkLoad, Outcome};
use genz_wire::collective::{Algorithm, Skew};

use super::pictures::svg::time;
use crate::output::counted;

/// The columns of [`row`].
pub const COLUMNS: [&str; 9] =
    ["Group", "Id", "Collective", "Members", "Start", "Duration", "Came last", "Retries", "End"];

/// How many items a list shows.
pub const FEW: usize = 5;

/// The one or two sentences that a reader came for.
pub fn headline(explanation: &Explanation) -> String {
    let all = explanation.collectives.len();
    let ended = |outcome| explanation.collectives.iter().filter(|account| account.outcome == outcome).count();
    if all == 0 {
        return format!("No collective is among the {}.", counted(explanation.packets, "Gen-Z packet"));
    }
    let outcomes = [Outcome::Completed, Outcome::Aborted, Outcome::Failed, Outcome::Unfinished].into_iter();
    let ends: Vec<_> =
        outcomes.filter(|&end| ended(end) > 0).map(|end| format!("{} {}", ended(end), end.name())).collect();
    let (collectives, duration) = (counted(all as u64, "collective"), time(explanation.duration_ns as f64));
    let summary = format!("{collectives} in {duration}: {}.", ends.join(", "));
    let Some(worst) = explanation.stragglers.iter().max_by_key(|straggler| straggler.total_ns) else { return summary };
    let (member, times, mean) = (&worst.member, worst.times, time(worst.total_ns as f64 / worst.times as f64));
    match all {
        1 => format!("{summary} The last to come was {member}, {} late.", time(worst.total_ns as f64)),
        _ => format!("{summary} The longest wait was for {member}: last in {times} of them, {mean} late on average."),
    }
}

/// At most `most` collectives, in their own order: those that went wrong, then the slowest.
pub fn notable(explanation: &Explanation, most: usize) -> Vec<&CollectiveSummary> {
    let mut accounts: Vec<_> = explanation.collectives.iter().enumerate().collect();
    accounts.sort_by_key(|(_, account)| Reverse((account.outcome != Outcome::Completed, account.duration_ns)));
    accounts.truncate(most);
    accounts.sort_by_key(|&(place, _)| place);
    accounts.into_iter().map(|(_, account)| account).collect()
}

pub fn row(account: &CollectiveSummary) -> [String; 9] {
    let mut what = vec![account.kind.map_or("unknown", |kind| kind.name()).to_owned()];
    what.extend(account.op.map(|op| op.to_string()));
    what.extend(account.count.zip(account.data_type).map(|(count, data_type)| format!("{count}×{data_type}")));
    what.extend(account.algorithm.filter(|&used| used != Algorithm::Accelerator).map(|used| used.to_string()));
    what.extend(account.skew.filter(|&skew| skew != Skew::Wait).map(|skew| skew.to_string()));
    [
        account.group.to_string(),
        account.collective.to_string(),
        what.join(" "),
        account.members.to_string(),
        time(account.start_ns as f64),
        time(account.duration_ns as f64),
        account.last.as_ref().map_or("–".into(), |last| format!("{} by {}", last.member, time(last.by_ns as f64))),
        account.retries.to_string(),
        account.outcome.name().into(),
    ]
}

/// What went wrong in a collective, a sentence for each thing.
pub fn troubles(account: &CollectiveSummary) -> Vec<String> {
    let too_late = if account.outcome == Outcome::Completed { ", too late to stop it" } else { "" };
    let mut troubles: Vec<_> = account.abort.iter().map(|abort| format!("{abort}{too_late}")).collect();
    if !account.absent.is_empty() {
        troubles.push(format!("never seen to enter: {}", few(account.absent.iter().map(ToString::to_string))));
    }
    if !account.unanswered.is_empty() {
        let owed = account.unanswered.iter().map(|owed| format!("{} from {} to {}", owed.requests, owed.from, owed.to));
        troubles.push(format!("requests never answered: {}", few(owed)));
    }
    troubles
}

pub fn link_name(load: &LinkLoad) -> String {
    load.from.as_ref().zip(load.to.as_ref()).map_or(load.link.clone(), |(from, to)| format!("{from} → {to}"))
}

fn few(items: impl ExactSizeIterator<Item = String>) -> String {
    let more = items.len().saturating_sub(FEW);
    let more = (more > 0).then(|| format!("and {more} more"));
    items.take(FEW).chain(more).collect::<Vec<_>>().join(", ")
}
