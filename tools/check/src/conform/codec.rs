//! Runs cases against a codec: this one, or any command that speaks the line formats of `decode` and `encode`.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};

use genz_capture::{Found, from_hex, json, to_hex};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use serde_json::{Map, Value, json};

use super::cases::{Case, Expected};
use super::report::Report;
use super::rules::Rule;

/// One direction of a codec: a line out for each line in, or why there is not.
pub trait LineCodec {
    /// Translates a batch of lines.
    fn translate(&self, lines: &[String]) -> Result<Vec<String>, String>;
}

/// A shell command that reads lines on standard input and writes lines on standard output.
#[derive(Clone, Debug)]
pub struct ShellCommand {
    /// For `sh -c`.
    pub command: String,
    /// The longest that one batch may take.
    pub timeout: Duration,
}

/// This program's own decoder, a line at a time.
pub fn own_decoder(line: &str) -> String {
    let bytes = from_hex(line).unwrap_or_default();
    let dissection = Found::new(&bytes).dissect();
    let mut text = b"{".to_vec();
    json::push_packet(&mut text, &dissection);
    let errors: Vec<String> = dissection.error().iter().map(ToString::to_string).collect();
    format!("{},\"errors\":{}}}", String::from_utf8_lossy(&text), json!(errors))
}

/// This program's own encoder, a line at a time.
pub fn own_encoder(line: &str) -> String {
    let object = serde_json::from_str(line).map_err(|error| error.to_string());
    object
        .and_then(|object| json::encode(&object, false))
        .map_or_else(|problem| problem, |packet| to_hex(&packet.bytes))
}

/// Checks a codec, or one half of it. Each rule's cases go in a batch of their own, so that a crash spoils only them.
pub fn check(
    subject: &str,
    cases: &[Case],
    decoder: Option<&dyn LineCodec>,
    encoder: Option<&dyn LineCodec>,
) -> Report {
    let mut report = Report::new(subject);
    for &rule in Rule::ALL {
        let cases: Vec<&Case> = cases.iter().filter(|case| case.rule == rule).collect();
        if cases.is_empty() {
            continue;
        }
        let decoded = match decoder {
            _ if rule == Rule::W11 => Vec::new(),
            Some(decoder) => decode(&mut report, rule, &cases, decoder),
            None => {
                report.skip(rule, "no decoder was given");
                Vec::new()
            }
        };
        let jobs = encoding_jobs(rule, &cases, decoded);
        let rule = if rule == Rule::W1 { Rule::W2 } else { rule };
        match encoder {
            _ if jobs.is_empty() => {}
            Some(encoder) => encode(&mut report, rule, &jobs, encoder),
            None => report.skip(rule, "no encoder was given"),
        }
    }
    report
}

impl<F: Fn(&str) -> String> LineCodec for F {
    fn translate(&self, lines: &[String]) -> Result<Vec<String>, String> {
        Ok(lines.iter().map(|line| self(line)).collect())
    }
}

impl LineCodec for ShellCommand {
    fn translate(&self, lines: &[String]) -> Result<Vec<String>, String> {
        let (status, out, errors) = self.run(lines).map_err(|error| error.to_string())?;
        let text = out.trim_start_matches('\u{feff}');
        let answers: Vec<String> = text.lines().filter(|line| !line.trim().is_empty()).map(str::to_owned).collect();
        // A decoder may exit with a failure because packets were damaged, so its lines count for more than its status.
        if answers.len() == lines.len() {
            return Ok(answers);
        }
        let stderr = errors.lines().last().map(|line| format!(": {line}")).unwrap_or_default();
        Err(format!("the command wrote {} lines for {} ({status}){stderr}", answers.len(), lines.len()))
    }
}

impl ShellCommand {
    /// Files stand in for pipes, so that no order of reading and writing can deadlock.
    fn run(&self, lines: &[String]) -> io::Result<(ExitStatus, String, String)> {
        const MOST_OUTPUT: u64 = 64 << 20;
        let [mut input, out, errors] = [tempfile::tempfile()?, tempfile::tempfile()?, tempfile::tempfile()?];
        input.write_all((lines.join("\n") + "\n").as_bytes())?;
        input.rewind()?;
        let mut shell = Command::new("sh");
        shell.args(["-c", &self.command]).stdin(input).stdout(out.try_clone()?).stderr(errors.try_clone()?);
        let (mut child, start) = (shell.process_group(0).spawn()?, Instant::now());
        let fault = loop {
            match child.try_wait()? {
                Some(status) => return Ok((status, contents(out, MOST_OUTPUT)?, contents(errors, MOST_OUTPUT)?)),
                None if start.elapsed() > self.timeout => break format!("did not end within {:?}", self.timeout),
                None if out.metadata()?.len() + errors.metadata()?.len() > MOST_OUTPUT => {
                    break "wrote over 64 MiB".into();
                }
                None => std::thread::sleep(Duration::from_millis(2)),
            }
        };
        killpg(Pid::from_raw(child.id().cast_signed()), Signal::SIGKILL)?;
        child.wait()?;
        Err(io::Error::other(format!("the command {fault}")))
    }
}

fn contents(mut file: File, most: u64) -> io::Result<String> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.take(most).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// Decodes the cases, and gives the decoder's lines.
fn decode(report: &mut Report, rule: Rule, cases: &[&Case], decoder: &dyn LineCodec) -> Vec<String> {
    let lines: Vec<String> = cases.iter().map(|case| to_hex(&case.bytes)).collect();
    let answers = decoder.translate(&lines).inspect_err(|why| report.fail(rule, format!("decoding: {why}")));
    let answers = answers.unwrap_or_default();
    for (case, answer) in cases.iter().zip(&answers) {
        report.record(rule, check_answer(case, answer).map_err(|why| format!("{}: {why}", case.name)));
    }
    answers
}

fn check_answer(case: &Case, answer: &str) -> Result<(), String> {
    let read: Map<String, Value> = serde_json::from_str(answer).map_err(|_| format!("not a JSON object: {answer}"))?;
    let member = |name: &str| read.get(name).unwrap_or(&Value::Null);
    let error = &member("errors")[0];
    let (format, fields) = match &case.expected {
        Expected::Bad(kind) if error.as_str().is_some_and(|error| error.starts_with(kind)) => return Ok(()),
        Expected::Bad(kind) if error.is_null() => return Err(format!("no error was reported, and {kind} was due")),
        Expected::Bad(kind) => return Err(format!("the error is {error}, and {kind} was due")),
        Expected::Good { .. } if !error.is_null() => return Err(format!("a good packet has the error {error}")),
        Expected::Good { format, fields } => (format, fields),
    };
    if member("format") != format {
        return Err(format!("the format is {}", member("format")));
    }
    if case.rule == Rule::W10 && member("layout") != "project" {
        return Err(format!("the layout is {}, and \"project\" was due", member("layout")));
    }
    match fields.iter().find(|&(name, due)| !same(&member("fields")[name], due)) {
        Some((name, due)) => Err(format!("{name} is {}, and {due} was due", member("fields")[name])),
        None => Ok(()),
    }
}

/// Hex may be in either case, and a wide number may have leading zeros.
fn same(found: &Value, due: &Value) -> bool {
    let plain = |text: &str| match text.to_ascii_lowercase() {
        lower if lower.starts_with("0x") => format!("0x{}", lower[2..].trim_start_matches('0')),
        lower => lower,
    };
    found == due || found.as_str().zip(due.as_str()).is_some_and(|(found, due)| plain(found) == plain(due))
}

/// What the encoder is given for each case. Reserved bits and unknown bodies have no agreed names, so for those it is
/// given what the decoder wrote.
fn encoding_jobs<'a>(rule: Rule, cases: &[&'a Case], decoded: Vec<String>) -> Vec<(&'a Case, String)> {
    if matches!(rule, Rule::W8 | Rule::W9) {
        return cases.iter().copied().zip(decoded).collect();
    }
    let job = |&case: &&'a Case| {
        let Expected::Good { format, fields } = &case.expected else { return None };
        let mut fields = fields.clone();
        fields.retain(|name, _| rule == Rule::W11 || !json::DERIVED.contains(&name.as_str()));
        Some((case, json!({ "format": format, "fields": fields }).to_string()))
    };
    cases.iter().filter_map(job).collect()
}

fn encode(report: &mut Report, rule: Rule, jobs: &[(&Case, String)], encoder: &dyn LineCodec) {
    let lines: Vec<String> = jobs.iter().map(|job| job.1.clone()).collect();
    let answers = encoder.translate(&lines).inspect_err(|why| report.fail(rule, format!("encoding: {why}")));
    for ((case, _), answer) in jobs.iter().zip(answers.unwrap_or_default()) {
        let outcome =
            from_hex(&answer).map_err(|_| format!("not hex: {answer}")).and_then(|bytes| compare(&bytes, &case.bytes));
        report.record(rule, outcome.map_err(|why| format!("{}: {why}", case.name)));
    }
}

fn compare(found: &[u8], due: &[u8]) -> Result<(), String> {
    match found.iter().zip(due).position(|(found, due)| found != due) {
        _ if found.len() != due.len() => Err(format!("encoded as {} bytes, and {} were due", found.len(), due.len())),
        Some(at) => Err(format!("byte {at} is encoded as {:#04x}, and {:#04x} was due", found[at], due[at])),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::super::cases::built_in;
    use super::*;

    fn broken(decoder: impl Fn(&str) -> String, encoder: impl Fn(&str) -> String) -> Vec<Rule> {
        check("a test", &built_in(), Some(&decoder), Some(&encoder)).broken()
    }

    #[test]
    fn this_codec_keeps_every_rule() {
        let report = check("this codec", &built_in(), Some(&own_decoder), Some(&own_encoder));
        assert_eq!(report.broken(), [], "{report}");
        assert!(
            Rule::ALL.iter().take_while(|&&rule| rule != Rule::W12).all(|&r| report.finding(r).unwrap().passed > 0)
        );
    }

    #[test]
    fn each_broken_codec_is_caught_by_its_rule() {
        let rewriting = |from, to| broken(|line| own_decoder(line).replace(from, to), own_encoder);
        // W8's round trip feeds the encoder what the decoder wrote.
        assert_eq!(rewriting("\"gtcsid\"", "\"other\""), [Rule::W1, Rule::W8]);
        assert_eq!(rewriting("\"pcrc: ", "\"ecrc: "), [Rule::W3]);
        assert_eq!(rewriting("\"errors\":[\"ecrc", "\"notes\":[\"ecrc"), [Rule::W4]);
        assert_eq!(rewriting("\"truncated: ", "\"ecrc: "), [Rule::W5]);
        assert_eq!(rewriting("\"malformed: padcnt", "\"fine: padcnt"), [Rule::W6]);
        assert_eq!(rewriting("\"unsupported: the meaning of ms", "\"malformed"), [Rule::W7]);
        assert_eq!(rewriting("\"reserved0\":3", "\"reserved0\":0"), [Rule::W8]);
        assert_eq!(rewriting("Atomic1 CAS", "unknown"), [Rule::W9]);
        assert_eq!(rewriting("\"project\"", "\"gen-z-1.1\""), [Rule::W10]);
        assert_eq!(broken(own_decoder, |line| own_encoder(&line.replace("\"er\":1", "\"er\":0"))), [Rule::W2]);
        let mending = |line: &str| to_hex(&json::encode(&serde_json::from_str(line).unwrap(), true).unwrap().bytes);
        assert_eq!(broken(own_decoder, mending), [Rule::W11]);
    }

    #[test]
    fn a_command_that_fails_or_hangs_says_so() {
        let run = |command: &str, ms| {
            ShellCommand { command: command.into(), timeout: Duration::from_millis(ms) }.translate(&["a".into()])
        };
        assert_eq!(run("cat", 10_000), Ok(vec!["a".to_owned()]));
        assert_eq!(
            run("echo oops >&2; exit 3", 10_000).unwrap_err(),
            "the command wrote 0 lines for 1 (exit status: 3): oops"
        );
        assert_eq!(run("sleep 60", 20).unwrap_err(), "the command did not end within 20ms");
    }
}
