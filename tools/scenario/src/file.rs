//! Scenario files: TOML whose keys are the flags, with `[[group]]`, `[[workload]]` and `[[fault]]` tables.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::Path;
use std::sync::Arc;

use genz_fabric::limits;
use genz_fabric::text::{Flaw, parse_toml, plain_key};
use genz_wire::collective::Kind;
use serde_json::Value;
use toml::Spanned;
use toml::de::{DeString, DeTable, DeValue};

use crate::origin::{Origin, Source};
use crate::settings::{self, FAULT, GROUP, Setting};
use crate::values::unknown;
use crate::{Fault, Group, Result, Scenario, Workload, files};

/// The newest format, which is also the one written. A file that names no version is of version 1.
const VERSION: u64 = 1;

type Item<'a> = Spanned<DeValue<'a>>;

impl Scenario {
    /// Reads a scenario file. The files that it reads are found from its own folder, and those that it writes from the
    /// working directory.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let mut scenario = read(Source { name: path.display().to_string(), text: files::read_text(path)? })?;
        scenario.find_files_from(path.parent().unwrap_or(Path::new("")));
        Ok(scenario)
    }

    /// Reads the text of a scenario file.
    pub fn from_toml(text: &str) -> Result<Self> {
        read(Source { name: "scenario".into(), text: text.trim_start_matches('\u{feff}').into() })
    }

    /// The text of a file that gives the same run. Settings at their defaults are left out.
    pub fn to_toml(&self) -> String {
        let mut text = format!("version = {VERSION}\n");
        write_table(&mut text, settings::of_scenario(), self, &Self::default());
        for group in &self.groups {
            text.push_str("\n[[group]]\n");
            write_table(&mut text, GROUP.iter(), group, &Group::default());
        }
        for workload in &self.workloads {
            text.push_str("\n[[workload]]\n");
            // No workload is a ping, so its collective is always written.
            write_table(&mut text, settings::of_workload(), workload, &Workload::new(Kind::Ping));
        }
        for fault in self.other_faults() {
            text.push_str("\n[[fault]]\n");
            write_table(&mut text, FAULT.iter(), fault, &Fault::default());
        }
        text
    }

    /// Every setting, for a report.
    #[doc(hidden)]
    pub fn settings(&self) -> BTreeMap<String, Value> {
        fn table<'a, T: 'a>(settings: impl Iterator<Item = &'a Setting<T>>, of: &T) -> Value {
            settings.map(|setting| (setting.key, (setting.get)(of))).collect()
        }
        let flags = settings::of_scenario().filter(|setting| setting.key != "fail-link");
        let tables = [
            ("group", self.groups.iter().map(|group| table(GROUP.iter(), group)).collect()),
            ("workload", self.workloads.iter().map(|workload| table(settings::of_workload(), workload)).collect()),
            ("fault", self.other_faults().map(|fault| table(FAULT.iter(), fault)).collect()),
        ];
        let all = flags.map(|setting| (setting.key, (setting.get)(self))).chain(tables);
        all.map(|(key, value)| (key.to_owned(), value)).collect()
    }

    /// The faults that `loss` and its like do not show.
    fn other_faults(&self) -> impl Iterator<Item = &Fault> {
        let base = self.faults.iter().position(Fault::is_base);
        self.faults.iter().enumerate().filter(move |&(index, _)| Some(index) != base).map(|(_, fault)| fault)
    }

    fn find_files_from(&mut self, folder: &Path) {
        if let Some(path) = self.topology_file() {
            self.topology = folder.join(path).to_string_lossy().into_owned();
        }
        for workload in &mut self.workloads {
            if let Some(path) = workload.counts_file() {
                workload.counts = Some(folder.join(path).to_string_lossy().into_owned());
            }
            let Workload { goal, trace, groups, arrivals, input, .. } = workload;
            for path in [goal, trace, groups, arrivals, input].into_iter().flatten() {
                *path = folder.join(&path);
            }
        }
    }

    /// The file that `topology` names, if it names one.
    #[doc(hidden)]
    pub fn topology_file(&self) -> Option<&Path> {
        let named = !self.topology.contains('\n') && self.topology.to_lowercase().ends_with(".toml");
        named.then(|| Path::new(&self.topology))
    }
}

fn read(source: Source) -> Result<Scenario> {
    let source = Arc::new(source);
    parse(&source).map_err(|(span, why)| source.point(span.start, why))
}

fn parse(source: &Arc<Source>) -> Result<Scenario, Flaw> {
    let text = &source.text;
    let document = parse_toml(text)?.into_inner();
    // A newer file is refused for its version, and not for some key that it has.
    document.get("version").map_or(Ok(()), check_version)?;

    let keys = |table: &DeTable| table.keys().map(|key| (key.get_ref().to_string(), key.span().start)).collect();
    let top: Vec<_> = keys(&document);
    // A workload has the keys at the top too, unless it has its own.
    let origin = |table: &Item, inherited: &[_]| {
        let own = table.get_ref().as_table().map_or(Vec::new(), keys);
        Origin::new(source, table.span().start, [&own[..], inherited].concat())
    };
    let mut scenario = Scenario::default();
    let mut common = Workload::new(Kind::Ping);
    let mut workloads = Vec::new();
    let mut faults = Vec::new();
    // A few bytes can list a million ranks.
    let mut listed = 0;
    let mut count_ranks = |ranks: usize, table: &Item| {
        listed += ranks as u64;
        limits::LISTED_RANKS.check(listed).map_err(|error| (table.span(), error.to_string()))
    };
    for (key, item) in &document {
        match key.get_ref().as_ref() {
            "version" => {}
            "topology" if item.get_ref().is_table() => scenario.topology = inline_topology(text, item)?,
            "workload" | "workloads" => workloads.extend(tables(item)?),
            "groups" if item.get_ref().is_str() => read_top_level(&mut scenario, &mut common, key, item)?,
            "group" | "groups" => {
                for table in tables(item)? {
                    let group =
                        read_table(GROUP.iter(), table, Group { origin: origin(table, &[]), ..Group::default() })?;
                    if group.name.is_empty() {
                        return Err((table.span(), "this group needs a `name`".into()));
                    }
                    count_ranks(group.ranks.len(), table)?;
                    scenario.groups.push(group);
                }
            }
            "fault" | "faults" => {
                for table in tables(item)? {
                    // A fault is known by its link.
                    let origin = origin(table, &[]).at("link");
                    faults.push(read_table(FAULT.iter(), table, Fault { origin, ..Fault::default() })?);
                }
            }
            _ => read_top_level(&mut scenario, &mut common, key, item)?,
        }
    }
    scenario.faults.append(&mut faults);

    let runs_something = |workload: &Workload| workload.collective != Kind::Ping || workload.is_from_file();
    if workloads.is_empty() && runs_something(&common) {
        let origin = Origin::new(source, 0, top.clone()).at("trace").at("goal").at("collective");
        scenario.workloads.push(Workload { origin, ..common.clone() });
    }
    for table in workloads {
        let workload =
            read_table(settings::of_workload(), table, Workload { origin: origin(table, &top), ..common.clone() })?;
        if !runs_something(&workload) {
            return Err((table.span(), "this workload needs a `collective`, a `goal` or a `trace`".into()));
        }
        let lists = workload.late.iter().map(|late| &late.ranks).chain(workload.slow.iter().map(|slow| &slow.ranks));
        count_ranks(lists.map(|ranks| ranks.len() + 1).sum(), table)?;
        scenario.workloads.push(workload);
    }
    for workload in scenario.workloads.iter_mut().filter(|workload| workload.collective == Kind::Ping) {
        workload.collective = Kind::default();
    }
    Ok(scenario)
}

fn read_top_level(
    scenario: &mut Scenario,
    common: &mut Workload,
    key: &Spanned<DeString>,
    item: &Item,
) -> Result<(), Flaw> {
    let name = key.get_ref();
    if let Some(setting) = settings::of_scenario().find(|setting| setting.key == name) {
        return apply(setting, scenario, item);
    }
    if let Some(setting) = settings::of_workload().find(|setting| setting.key == name) {
        return apply(setting, common, item);
    }
    let keys = settings::of_scenario().map(|setting| setting.key);
    let keys = keys.chain(settings::of_workload().map(|setting| setting.key)).chain(["version", "workload", "fault"]);
    Err((key.span(), unknown("key", name, keys)))
}

fn check_version(item: &Item) -> Result<(), Flaw> {
    match scalar(item)?.parse() {
        Ok(1..=VERSION) => Ok(()),
        _ => Err((
            item.span(),
            format!("this genz reads scenarios of version {VERSION}; a later one needs a later genz"),
        )),
    }
}

fn one_or_many<'a, 'text>(item: &'a Item<'text>) -> Vec<&'a Item<'text>> {
    item.get_ref().as_array().map_or_else(|| vec![item], |array| array.iter().collect())
}

/// `[[name]]` any number of times, or `[name]` once.
fn tables<'a>(item: &'a Item<'a>) -> Result<Vec<&'a Item<'a>>, Flaw> {
    let all = one_or_many(item);
    match all.iter().find(|item| !item.get_ref().is_table()) {
        Some(other) => Err((other.span(), "this must be a table, with its name in [[double brackets]]".into())),
        None => Ok(all),
    }
}

fn read_table<T: 'static>(
    known: impl Iterator<Item = &'static Setting<T>> + Clone,
    table: &Item,
    mut target: T,
) -> Result<T, Flaw> {
    for (key, item) in table.get_ref().as_table().into_iter().flatten() {
        let name = key.get_ref();
        let Some(setting) = known.clone().find(|setting| setting.key == name) else {
            let why = match settings::of_scenario().any(|setting| setting.key == name) {
                true => format!("{name:?} belongs at the top of the file, before any table"),
                false => unknown("key", name, known.map(|setting| setting.key)),
            };
            return Err((key.span(), why));
        };
        apply(setting, &mut target, item)?;
    }
    Ok(target)
}

fn apply<T>(setting: &Setting<T>, target: &mut T, item: &Item) -> Result<(), Flaw> {
    let mut listed = 0;
    let mut set = |text: &str, at: &Item| {
        let read = (setting.set)(target, text).and_then(|()| {
            listed += (setting.last_ranks)(target) as u64;
            limits::LISTED_RANKS.check(listed).map_err(|error| error.to_string())
        });
        read.map_err(|why| (at.span(), format!("{}: {why}", setting.key)))
    };
    let parts = one_or_many(item);
    if setting.repeats {
        // A workload's own list replaces the one at the top of the file.
        set("none", item)?;
        return parts.into_iter().try_for_each(|part| set(&scalar(part)?, part));
    }
    set(&parts.into_iter().map(scalar).collect::<Result<Vec<_>, _>>()?.join(","), item)
}

fn scalar(item: &Item) -> Result<String, Flaw> {
    match item.get_ref() {
        DeValue::String(text) => Ok(text.to_string()),
        DeValue::Integer(number) => i128::from_str_radix(number.as_str(), number.radix())
            .map(|number| number.to_string())
            .map_err(|_| (item.span(), "this number is too large".into())),
        DeValue::Float(number) => Ok(number.as_str().to_owned()),
        DeValue::Boolean(value) => Ok(value.to_string()),
        other => Err((item.span(), format!("expected text or a number here, and found a {}", other.type_str()))),
    }
}

/// A `[topology]` table as the text of a topology file.
fn inline_topology(text: &str, item: &Item) -> Result<String, Flaw> {
    let document = text.parse::<toml::Table>().map_err(|error| (item.span(), error.message().to_owned()))?;
    let table = document.iter().find(|(name, _)| plain_key(name) == "topology");
    Ok(table.and_then(|(_, value)| value.as_table()).map(|table| format!("{table}\n")).unwrap_or_default())
}

fn write_table<T: 'static>(text: &mut String, known: impl Iterator<Item = &'static Setting<T>>, of: &T, default: &T) {
    for setting in known {
        let value = (setting.get)(of);
        if value != (setting.get)(default) {
            // TOML's integers stop at 2^63, and a seed does not.
            let value = toml::Value::try_from(&value).unwrap_or_else(|_| value.to_string().into());
            let _ = writeln!(text, "{} = {value}", setting.key);
        }
    }
}

#[cfg(test)]
mod tests {
    use genz_fabric::Span;

    use super::*;

    const FULL: &str = r#"
version = 1
seed = "18446744073709551615"
topology = "clos:4x4x2"
rate = "12.5Gb/s"
delay = "2.5ns"
loggp = "L=2500,o=1500,g=1000,G=0.04"
loss = 0.01
kill = ["e3@2ms", "a1@1us"]
count = 7
late = "1=1ms"

[[group]]
name = "even \"ones\""
ranks = [4, 2, "6-8"]
tenant = 3
encapsulate = true

[[workload]]
collective = "barrier"

[[workload]]
collective = "all-map-reduce"
filter = "gt:5"
late = ["0-3=uniform:0..1ms", "all=pareto:10us:1.5"]
quorum = "90%"
all-abort = "2@1ms"
concurrent = true
dissent = "3:count=5"

[[fault]]
link = "s0-s4"
from = "1ms"
until = "2ms"
down = true
"#;

    #[test]
    fn the_top_of_the_file_gives_every_workload_its_defaults() {
        let scenario = Scenario::from_toml(FULL).unwrap();
        let [first, second] = &scenario.workloads[..] else { panic!("two workloads") };
        assert_eq!((first.count, second.count, first.late.len(), second.late.len()), (7, 7, 1, 2));
        assert_eq!(scenario.groups[0].ranks, [4, 2, 6, 7, 8]);
        assert_eq!((scenario.faults[0].loss, scenario.faults[1].until), (0.01, Some(Span::from_ms(2))));
    }

    #[test]
    fn what_is_written_reads_back_the_same() {
        let scenario = Scenario::from_toml(FULL).unwrap();
        assert_eq!(Scenario::from_toml(&scenario.to_toml()), Ok(scenario));
    }

    #[test]
    fn other_ways_of_saving_read_alike() {
        let saved = format!("\u{feff}{}", FULL.replace("all-abort", "All_Abort").replace('\n', "\r\n"));
        assert_eq!(Scenario::from_toml(&saved), Scenario::from_toml(FULL));
    }

    #[test]
    fn an_error_points_at_its_line() {
        for (text, expected) in [
            ("seed = 1\n\ntopolgy = 'star:2'", "scenario:3: unknown key \"topolgy\"; did you mean \"topology\"?"),
            ("[[workload]]\ncollective = 'alreduce'", "scenario:2: collective: unknown collective \"alreduce\"; did"),
            ("[[workload]]\ncollective = 'barrier'\nloss = 0.1", "scenario:3: \"loss\" belongs at the top"),
            ("\n[[workload]]\ncount = 1", "scenario:2: this workload needs a `collective`"),
            ("novelty = 1\nversion = 2", "scenario:2: this genz reads scenarios of version 1"),
            ("seed = 1\nSeed = 2", "scenario:2: \"seed\" is given twice"),
            (&format!("late = [{}]", "'0-999999=1ms',".repeat(9999)), "scenario:1: late: 17000000 ranks in"),
            ("seed = 1\ndelay = 2ms", "scenario:2: "),
            (&format!("seed = {}", "[".repeat(100_000)), "scenario:1: "),
        ] {
            let message = Scenario::from_toml(text).unwrap_err().to_string();
            assert!(message.starts_with(expected), "{message}");
        }
        for pasted in ["seed = 1\nloss =\u{a0}0.1", "seed = 1\nloss\u{a0}= 0.1", "seed = 1\n\u{a0}loss = 0.1"] {
            let message = Scenario::from_toml(pasted).unwrap_err().to_string();
            assert!(message.starts_with("scenario:2: ") && message.contains("has U+00A0"), "{message}");
        }
    }
}
