//! The outcome of a conformance run, by rule, as text and as JUnit XML.

use std::collections::BTreeMap;
use std::fmt::{self, Write};

use super::rules::Rule;

/// The failures of one rule that are spelled out.
const EXAMPLES: usize = 5;

/// What was found of each rule that applies to the subject.
#[derive(Clone, Debug, Default)]
pub struct Report {
    subject: String,
    findings: BTreeMap<Rule, Finding>,
}

/// What was found of one rule.
#[derive(Clone, Debug, Default)]
pub struct Finding {
    /// Checks that passed.
    pub passed: u64,
    /// Checks that failed.
    pub failed: u64,
    /// The first few failures.
    pub examples: Vec<String>,
    /// Why some or all of its checks were not made.
    pub skipped: Option<String>,
}

impl Report {
    /// An empty report on `subject`.
    pub fn new(subject: impl Into<String>) -> Self {
        Self { subject: subject.into(), findings: BTreeMap::new() }
    }

    /// Records one check.
    pub fn record(&mut self, rule: Rule, outcome: Result<(), String>) {
        self.check(rule, outcome.is_ok(), outcome.err().unwrap_or_default());
    }

    /// Records one check that failed.
    pub fn fail(&mut self, rule: Rule, why: impl fmt::Display) {
        self.check(rule, false, why);
    }

    /// Records one check, and describes it only if it is among the first to fail.
    pub fn check(&mut self, rule: Rule, holds: bool, why: impl fmt::Display) {
        let finding = self.findings.entry(rule).or_default();
        *if holds { &mut finding.passed } else { &mut finding.failed } += 1;
        if !holds && finding.examples.len() < EXAMPLES {
            finding
                .examples
                .push(Vec::from_iter(why.to_string().splitn(2, "\nframe ").map(printable)).join("\nframe "));
        }
    }

    /// Records that checks of a rule could not be made.
    pub fn skip(&mut self, rule: Rule, why: &str) {
        self.findings.entry(rule).or_default().skipped.get_or_insert_with(|| why.to_owned());
    }

    /// What was found of a rule, if it applies.
    pub fn finding(&self, rule: Rule) -> Option<&Finding> {
        self.findings.get(&rule)
    }

    /// Whether a check of this rule has failed.
    pub fn is_broken(&self, rule: Rule) -> bool {
        self.finding(rule).is_some_and(|found| found.failed > 0)
    }

    /// The rules that were broken.
    pub fn broken(&self) -> Vec<Rule> {
        self.findings.iter().filter(|(_, finding)| finding.failed > 0).map(|(&rule, _)| rule).collect()
    }

    /// One test case for each rule.
    pub fn junit(&self) -> String {
        let (tests, failures, skipped) = (self.findings.len(), self.broken().len(), self.unchecked());
        let counts = format!(r#"tests="{tests}" failures="{failures}" errors="0" skipped="{skipped}""#);
        let mut xml = format!("<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites {counts}>\n");
        let _ = writeln!(xml, r#"  <testsuite name="genz conform: {}" {counts}>"#, escape(&printable(&self.subject)));
        for (rule, finding) in &self.findings {
            let examples = escape(&finding.examples.join("\n"));
            let inside = match &finding.skipped {
                _ if finding.failed > 0 => format!(r#"<failure message="{}">{examples}</failure>"#, finding.tally()),
                Some(why) if finding.passed == 0 => format!(r#"<skipped message="{}"/>"#, escape(why)),
                _ => String::new(),
            };
            let name = escape(&format!("{rule} {}", rule.text()));
            let _ = writeln!(xml, r#"    <testcase classname="genz.conform" name="{name}">{inside}</testcase>"#);
        }
        xml + "  </testsuite>\n</testsuites>\n"
    }

    fn unchecked(&self) -> usize {
        self.findings.values().filter(|finding| finding.passed + finding.failed == 0).count()
    }
}

impl Finding {
    fn tally(&self) -> String {
        format!("{} of {} failed", self.failed, self.passed + self.failed)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Conformance of {}\n", printable(&self.subject))?;
        for (rule, finding) in &self.findings {
            let (status, tally) = match (finding.failed, finding.passed) {
                (0, 0) => ("skip", String::new()),
                (0, passed) => ("pass", format!(" ({passed})")),
                _ => ("FAIL", format!(" ({})", finding.tally())),
            };
            writeln!(f, "{status}  {rule:<4} {}{tally}", rule.text())?;
            finding
                .examples
                .iter()
                .flat_map(|example| example.lines())
                .try_for_each(|example| writeln!(f, "           {example}"))?;
            finding.skipped.iter().try_for_each(|why| writeln!(f, "           not checked: {why}"))?;
        }
        let (broken, unchecked) = (self.broken().len(), self.unchecked());
        let kept = self.findings.len() - broken - unchecked;
        writeln!(f, "\nRules kept: {kept}, broken: {broken}, not checked: {unchecked}")
    }
}

/// Messages quote what the subject said, which neither a terminal nor XML can take as it comes.
fn printable(text: &str) -> String {
    const LONGEST: usize = 400;
    let clean = |c: char| if c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}') { ' ' } else { c };
    text.chars().take(LONGEST).map(clean).chain(text.chars().nth(LONGEST).map(|_| '…')).collect()
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn junit_counts_rules_and_keeps_the_subjects_text_as_text() {
        let mut report = Report::new("\"a\" & b");
        report.record(Rule::W1, Ok(()));
        report.record(Rule::W2, Err("</failure>\x1b".to_owned()));
        report.skip(Rule::P6, "two children");
        let xml = report.junit();
        assert!(
            xml.contains(r#"name="genz conform: &quot;a&quot; &amp; b" tests="3" failures="1" errors="0" skipped="1""#)
        );
        assert!(xml.contains(r#"<failure message="1 of 1 failed">&lt;/failure&gt; </failure>"#));
    }
}
