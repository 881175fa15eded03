//! The promises that the campaign checks.

use serde::Serialize;

/// A promise that a run can break.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Rule {
    /// The scenario runs, without a refusal or a panic.
    Runs,
    /// Results match the plain model, and members get the same bits.
    Right,
    /// The responder count is the number of contributors, and a first phase has its quorum.
    CountsOnce,
    /// Bits do not depend on faults or on the order of arrival.
    TreeOrder,
    /// Every collective ends exactly once at each living member, within its timeout.
    Ends,
    /// Every error has a cause in the scenario, and names it.
    Blames,
    /// Members agree on whether an accelerated collective was aborted.
    OneVerdict,
    /// A member that disagrees is found out.
    Mismatch,
    /// Nobody leaves a barrier before everyone has entered.
    Barrier,
    /// A completion handler runs once if CH is set, and otherwise not.
    Handlers,
    /// Nothing is sent again unless something was lost.
    NoNeedlessRetry,
    /// No node holds anything at the end.
    NoStateLeft,
    /// One seed gives one run.
    Repeats,
    /// The flow model's time is near the packet model's.
    ModelsAgree,
}

/// A broken promise.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Violation {
    /// Which.
    pub rule: Rule,
    /// How.
    pub detail: String,
}

/// Returns a [`Violation`] of the rule, with this detail, unless the condition holds.
macro_rules! require {
    ($holds:expr, $rule:ident, $($detail:tt)+) => {
        if !$holds {
            return Err(Violation { rule: Rule::$rule, detail: format!($($detail)+) });
        }
    };
}
pub(super) use require;

/// A scenario that is refused breaks [`Rule::Runs`].
impl From<genz_lab::Error> for Violation {
    fn from(error: genz_lab::Error) -> Self {
        Self { rule: Rule::Runs, detail: error.to_string() }
    }
}

impl std::fmt::Display for Violation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let rule = serde_json::to_value(self.rule).unwrap_or_default();
        write!(f, "{}: {}", rule.as_str().unwrap_or_default(), self.detail)
    }
}
