//! How a test ends, and the comparisons that decide it.

use std::fmt::{Debug, Display};

use genz_wire::collective::Flow;

use super::pdu::{Difference, Pdu};
use crate::conform::{Report, Rule};

const DESCRIPTOR: &str = "ds root subject last rv count segments quorum algorithm skew transfer tiles trigger activate grace counts reference";

/// Why a test did not pass.
pub enum Stop {
    /// The test's own rule is broken, or the one named here.
    Broken(Option<Rule>, String),
    NotChecked(String),
    /// The node has shown no sign of the test's feature, which this says.
    Unseen(String),
}

pub type TestResult<T = ()> = Result<T, Stop>;

impl From<String> for Stop {
    fn from(why: String) -> Self {
        Self::Broken(None, why)
    }
}

impl Stop {
    /// Says what had been done to the node.
    pub fn after(self, what: impl Display) -> Self {
        match self {
            Self::Broken(rule, why) => Self::Broken(rule, format!("after {what}, {why}")),
            other => other,
        }
    }

    /// Takes a failure for the absence of the test's feature.
    pub fn unseen(self) -> Self {
        match self {
            Self::Broken(_, why) => Self::Unseen(why),
            other => other,
        }
    }

    /// Blames this rule, if no other has been.
    pub fn under(self, rule: Rule) -> Self {
        match self {
            Self::Broken(None, why) => Self::Broken(Some(rule), why),
            other => other,
        }
    }
}

/// Passes if a field of the packet has the value that is due.
pub fn same<T: PartialEq + Debug>(pdu: &Pdu, field: &str, found: T, due: T) -> TestResult {
    let difference = || Difference::new(field, format_args!("{found:?}"), format_args!("{due:?}"));
    if found == due { Ok(()) } else { Err(pdu.seen.blame(pdu, difference()).into()) }
}

/// Passes if the packet has every field that `due` has.
pub fn equal(found: &Pdu, due: &Pdu) -> TestResult {
    found.differences(due).first().map_or(Ok(()), |difference| Err(found.seen.blame(found, difference).into()))
}

/// Passes if the packet has this payload.
pub fn carries(pdu: &Pdu, payload: &[u8]) -> TestResult {
    equal(pdu, &Pdu { payload: payload.into(), ..pdu.clone() })
}

/// Leaves a test out, with the reason, unless it can be made.
pub fn needs(holds: bool, why: &str) -> TestResult {
    if holds { Ok(()) } else { Err(Stop::NotChecked(why.into())) }
}

/// Compares every field, and blames the rule that each belongs to, or else `rule`. Gives whether `rule` was kept.
pub fn judge(report: &mut Report, rule: Rule, found: &Pdu, due: &Pdu) -> bool {
    let differences = found.differences(due);
    let rule_of = |difference: &Difference| match &*difference.field {
        _ if due.head.flow == Flow::Notice => rule,
        "contributors" | "responders" => Rule::S2,
        "ch" => Rule::P8,
        field if DESCRIPTOR.split(' ').any(|own| own == field) => Rule::S6,
        _ => rule,
    };
    let is_data = due.head.flow != Flow::Notice;
    let concerned =
        [(rule, true), (Rule::S2, is_data), (Rule::S6, is_data && due.descriptor.is_some()), (Rule::P8, due.head.ch)];
    for (each, is_shown) in concerned {
        match differences.iter().find(|difference| rule_of(difference) == each) {
            Some(difference) => report.fail(each, found.seen.blame(found, difference)),
            None if is_shown => report.record(each, Ok(())),
            None => {}
        }
    }
    differences.iter().all(|difference| rule_of(difference) != rule)
}
