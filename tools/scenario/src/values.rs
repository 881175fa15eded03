//! Settings' values as people write them, and back in a form that reads exactly.

use std::path::PathBuf;

use genz_fabric::{Span, limits, units};
use genz_wire::collective::{Activate, Algorithm, DataType, Filter, Kind, Op, Skew, Transfer, Trigger};
use serde_json::Value;

use crate::{
    Dissent, Execute, Flow, FlowControl, GroupSetting, Kill, Late, Lateness, LogGp, Model, Quorum, Routing, Slow,
};

/// A type with one written form.
pub(super) trait Text: Sized {
    fn read(text: &str) -> Result<Self, String>;
    fn show(&self) -> Value;
}

/// Whether a value asks for a setting to be left unset.
pub(super) fn is_none(text: &str) -> bool {
    ["none", "auto", "default"].iter().any(|word| text.trim().eq_ignore_ascii_case(word))
}

/// A time that reads back to the picosecond.
pub(crate) fn exact(span: Span) -> String {
    units::Duration(span).to_string()
}

/// Splits `WHAT@TIME`.
pub(super) fn moment<'a>(text: &'a str, example: &str) -> Result<(&'a str, Span), String> {
    let (what, at) =
        text.rsplit_once('@').ok_or_else(|| format!("{text:?} does not say when; write it as {example}"))?;
    Ok((what.trim(), Span::read(at)?))
}

/// Says that a word is not known, and suggests the nearest that is, or else lists them.
pub fn unknown<'a>(what: &str, word: &str, known: impl Iterator<Item = &'a str> + Clone) -> String {
    let word: String = word.chars().take(80).collect();
    match genz_fabric::text::nearest(&word, known.clone()) {
        Some(key) => format!("unknown {what} {word:?}; did you mean {key:?}?"),
        None => format!("unknown {what} {word:?}; the choices are {}", known.collect::<Vec<_>>().join(", ")),
    }
}

/// Ranks in runs, as `0-3,8`.
pub fn rank_list(ranks: &[u32]) -> String {
    let run = |run: &[u32]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    ranks.chunk_by(|&a, &b| a.checked_add(1) == Some(b)).map(run).collect::<Vec<_>>().join(",")
}

impl<T: Text> Text for Option<T> {
    fn read(text: &str) -> Result<Self, String> {
        if is_none(text) { Ok(None) } else { T::read(text).map(Some) }
    }

    fn show(&self) -> Value {
        self.as_ref().map_or(Value::Null, T::show)
    }
}

impl Text for String {
    fn read(text: &str) -> Result<Self, String> {
        Ok(text.trim().to_owned())
    }

    fn show(&self) -> Value {
        self.as_str().into()
    }
}

impl Text for PathBuf {
    fn read(text: &str) -> Result<Self, String> {
        if text.is_empty() { Err("the path is empty".into()) } else { Ok(text.into()) }
    }

    fn show(&self) -> Value {
        self.to_string_lossy().into()
    }
}

impl Text for bool {
    fn read(text: &str) -> Result<Self, String> {
        match text.trim().to_lowercase().as_str() {
            "true" | "yes" | "on" | "1" => Ok(true),
            "false" | "no" | "off" | "0" => Ok(false),
            _ => Err(format!("{text:?} is neither true nor false")),
        }
    }

    fn show(&self) -> Value {
        (*self).into()
    }
}

impl Text for Span {
    fn read(text: &str) -> Result<Self, String> {
        units::parse_span(text).map_err(|error| error.to_string())
    }

    fn show(&self) -> Value {
        exact(*self).into()
    }
}

macro_rules! numbers {
    ($($type:ty),+) => {$(
        impl Text for $type {
            fn read(text: &str) -> Result<Self, String> {
                let number = text.trim().parse().or_else(|_| units::parse_count(text)).map_err(|e| e.to_string())?;
                number.try_into().map_err(|_| format!("{} is more than the most, {}", text.trim(), Self::MAX))
            }

            fn show(&self) -> Value {
                (*self).into()
            }
        }
    )+};
}
numbers!(u8, u32, u64);

macro_rules! words {
    ($($type:ty),+) => {$(
        impl Text for $type {
            fn read(text: &str) -> Result<Self, String> {
                text.parse().map_err(|error| format!("{error}"))
            }

            fn show(&self) -> Value {
                self.name().into()
            }
        }
    )+};
}
words!(Activate, Algorithm, DataType, Filter, Op, Skew, Transfer, Trigger);

/// Reads a kind that a user may run, which a control message is not.
pub fn parse_collective(text: &str) -> Result<Kind, String> {
    let collectives = Kind::ALL.iter().filter(|kind| !kind.is_control()).map(|kind| kind.name());
    let kind = text.parse().ok().filter(|kind: &Kind| !kind.is_control());
    kind.ok_or_else(|| unknown("collective", &text.to_lowercase(), collectives))
}

impl Text for Kind {
    fn read(text: &str) -> Result<Self, String> {
        parse_collective(text)
    }

    fn show(&self) -> Value {
        self.name().into()
    }
}

/// A choice between a few words.
macro_rules! choices {
    ($($type:ident, $what:literal: $($variant:ident $word:literal),+;)+) => {$(
        impl Text for $type {
            fn read(text: &str) -> Result<Self, String> {
                match text.trim().to_lowercase().as_str() {
                    $($word => Ok(Self::$variant),)+
                    other => Err(unknown($what, other, [$($word),+].into_iter())),
                }
            }

            fn show(&self) -> Value {
                match self {
                    $(Self::$variant => $word.into(),)+
                }
            }
        }
    )+};
}
choices! {
    Execute, "place": Offload "offload", Host "host";
    FlowControl, "flow control": Drop "drop", Credit "credit";
    Routing, "routing": Static "static", Adaptive "adaptive";
    Model, "model": Packet "packet", Flow "flow";
}

impl Text for (Filter, String) {
    fn read(text: &str) -> Result<Self, String> {
        let (test, value) = text.split_once(':').ok_or_else(|| format!("{text:?} is not a filter such as gt:5"))?;
        Ok((Filter::read(test)?, value.trim().to_owned()))
    }

    fn show(&self) -> Value {
        format!("{}:{}", self.0, self.1).into()
    }
}

impl Text for Quorum {
    fn read(text: &str) -> Result<Self, String> {
        let Some(share) = text.trim().strip_suffix('%') else { return u32::read(text).map(Self::Ranks) };
        let share = share.trim().parse().ok().filter(|&share| share > 0.0 && share <= 100.0);
        share.map(Self::Percent).ok_or_else(|| format!("{text:?} is not a share above 0% and up to 100%"))
    }

    fn show(&self) -> Value {
        match *self {
            Self::Ranks(ranks) => ranks.into(),
            Self::Percent(share) => format!("{share}%").into(),
        }
    }
}

impl Text for Kill {
    fn read(text: &str) -> Result<Self, String> {
        moment(text, "e3@2ms").map(|(node, at)| Self::new(node, at))
    }

    fn show(&self) -> Value {
        format!("{}@{}", self.node, exact(self.at)).into()
    }
}

impl Text for Flow {
    fn read(text: &str) -> Result<Self, String> {
        const EXAMPLE: &str = "e0:e5, or e0:e5=10MiB@1ms";
        let (text, start) = if text.contains('@') { moment(text, EXAMPLE)? } else { (text, Span::ZERO) };
        let (ends, bytes) = text.rsplit_once('=').unwrap_or((text, "none"));
        let (from, to) = ends.split_once(':').ok_or_else(|| format!("write a flow as {EXAMPLE}"))?;
        Ok(Self { bytes: size::read(bytes)?, start, ..Self::new(from.trim(), to.trim()) })
    }

    fn show(&self) -> Value {
        let bytes = self.bytes.map(|bytes| format!("={bytes}")).unwrap_or_default();
        format!("{}:{}{bytes}@{}", self.from, self.to, exact(self.start)).into()
    }
}

impl Text for Dissent {
    fn read(text: &str) -> Result<Self, String> {
        let parts = text.split_once(':').and_then(|(rank, rest)| Some((rank, rest.split_once('=')?)));
        let (rank, (key, value)) =
            parts.ok_or_else(|| format!("{text:?} is not a rank and a setting, as 3:count=5"))?;
        Ok(Self::new(u32::read(rank)?, key.trim(), value.trim()))
    }

    fn show(&self) -> Value {
        format!("{}:{}={}", self.rank, self.key, self.value).into()
    }
}

impl Text for GroupSetting {
    fn read(text: &str) -> Result<Self, String> {
        let parts = text.split_once('=').and_then(|(place, value)| Some((place.rsplit_once(':')?, value)));
        let ((group, key), value) =
            parts.ok_or_else(|| format!("{text:?} is not a group and a setting, as dp:algorithm=ring"))?;
        Ok(Self::new(group.trim(), key.trim(), value.trim()))
    }

    fn show(&self) -> Value {
        format!("{}:{}={}", self.group, self.key, self.value).into()
    }
}

impl Text for Slow {
    fn read(text: &str) -> Result<Self, String> {
        let (who, by) =
            text.split_once('=').ok_or_else(|| format!("{text:?} is not ranks and a factor, as 3=1.05 or 1%=1.2"))?;
        let who = &*who.to_lowercase();
        let (who, among) = who.split_once(" of ").map_or((who, None), |(share, among)| (share, Some(among)));
        match (who.contains('%').then(|| Quorum::read(who)).transpose()?, among.map(ranks::read).transpose()?) {
            (Some(Quorum::Percent(share)), among) => {
                Ok(Self { ranks: among.unwrap_or_default(), ..Self::share(share, factor::read(by)?) })
            }
            (_, None) => Ok(Self::new(ranks::read(who)?, factor::read(by)?)),
            (_, Some(_)) => Err(format!("{who:?} is not a share, as in 25% of 0-15=1.2")),
        }
    }

    fn show(&self) -> Value {
        let who = match (self.percent < 100.0, self.ranks.is_empty()) {
            (true, true) => format!("{}%", self.percent),
            (true, false) => format!("{}% of {}", self.percent, ranks::text(&self.ranks)),
            (false, _) => ranks::text(&self.ranks),
        };
        format!("{who}={}", self.factor).into()
    }
}

impl Text for Late {
    fn read(text: &str) -> Result<Self, String> {
        let (who, by) = text.split_once('=').ok_or_else(|| format!("{text:?} is not ranks and a time, as 3=2ms"))?;
        Ok(Self { ranks: ranks::read(who)?, by: Lateness::read(by)? })
    }

    fn show(&self) -> Value {
        format!("{}={}", ranks::text(&self.ranks), self.by.show().as_str().unwrap_or_default()).into()
    }
}

impl Text for Lateness {
    fn read(text: &str) -> Result<Self, String> {
        let Some((name, rest)) = text.split_once(':') else { return Span::read(text).map(Self::Fixed) };
        match &*name.trim().to_lowercase() {
            "uniform" => {
                let (least, most) = rest.split_once("..").unwrap_or(("0", rest));
                let (least, most) = (Span::read(least)?, Span::read(most)?);
                let drawn = (least <= most).then_some(Self::Uniform(least, most));
                drawn.ok_or_else(|| "a uniform range has the lesser first, as uniform:1us..2ms".into())
            }
            "pareto" => {
                let (least, shape) = rest.split_once(':').unwrap_or((rest, "1.5"));
                let shape = shape.trim().parse().ok().filter(|&shape: &f64| shape > 0.0 && shape.is_finite());
                Ok(Self::Pareto(Span::read(least)?, shape.ok_or("a shape is above 0, as in pareto:10us:1.5")?))
            }
            "normal" => {
                let (mean, deviation) =
                    rest.split_once(':').ok_or("give the mean and the deviation, as normal:1ms:50us")?;
                Ok(Self::Normal(Span::read(mean)?, Span::read(deviation)?))
            }
            other => Err(unknown("distribution", other, ["uniform", "pareto", "normal"].into_iter())),
        }
    }

    fn show(&self) -> Value {
        match *self {
            Self::Fixed(by) => exact(by).into(),
            Self::Uniform(least, most) => format!("uniform:{}..{}", exact(least), exact(most)).into(),
            Self::Pareto(least, shape) => format!("pareto:{}:{shape}", exact(least)).into(),
            Self::Normal(mean, deviation) => format!("normal:{}:{}", exact(mean), exact(deviation)).into(),
        }
    }
}

impl Text for LogGp {
    fn read(text: &str) -> Result<Self, String> {
        let wrong = || format!("{text:?} does not give all four parameters, in ns, as L=2500,o=1500,g=1000,G=6");
        let (mut given, mut eager_limit) = ([None; 5], None);
        for part in text.split(',') {
            let (name, value) =
                part.split_once('=').map(|(name, value)| (name.trim(), value.trim())).ok_or_else(wrong)?;
            if name.eq_ignore_ascii_case("S") {
                eager_limit = size::read(value)?;
                continue;
            }
            let names = [["L", "l"], ["o", "o"], ["g", "g"], ["G", "G"], ["O", "O"]];
            let index = names.iter().position(|names| names.contains(&name)).ok_or_else(wrong)?;
            let unit = if value.parse::<f64>().is_ok() { "ns" } else { "" };
            given[index] = Some(Span::read(&format!("{value}{unit}"))?);
        }
        // Without an `o`, an `O` is that in capitals.
        given[1] = given[1].or_else(|| given[4].take());
        let [Some(latency), Some(overhead), Some(gap), Some(gap_per_byte), per_byte] = given else {
            return Err(wrong());
        };
        Ok(Self { latency, overhead, gap, gap_per_byte, overhead_per_byte: per_byte.unwrap_or_default(), eager_limit })
    }

    fn show(&self) -> Value {
        let [l, o, g, big] = [self.latency, self.overhead, self.gap, self.gap_per_byte].map(exact);
        let per_byte = (self.overhead_per_byte > Span::ZERO).then(|| format!(",O={}", exact(self.overhead_per_byte)));
        let limit = self.eager_limit.map(|bytes| format!(",S={bytes}"));
        format!("L={l},o={o},g={g},G={big}{}{}", per_byte.unwrap_or_default(), limit.unwrap_or_default()).into()
    }
}

pub(super) mod rate {
    use super::*;

    pub fn read(text: &str) -> Result<Option<u64>, String> {
        if is_none(text) { Ok(None) } else { given_rate::read(text).map(Some) }
    }

    pub fn show(rate: &Option<u64>) -> Value {
        rate.map(|rate| units::Rate::from_bps(rate).to_string()).into()
    }
}

/// A rate that cannot be left unset.
pub(super) mod given_rate {
    use super::*;

    pub fn read(text: &str) -> Result<u64, String> {
        units::parse_rate(text).map(units::Rate::as_bps).map_err(|error| error.to_string())
    }

    pub fn show(bps: &u64) -> Value {
        rate::show(&Some(*bps))
    }
}

pub(super) mod flops {
    use super::*;

    /// Reads operations a second: `400T`, `400 TFLOP/s` or `4e14`.
    pub fn read(text: &str) -> Result<u64, String> {
        let lower = text.trim().to_lowercase();
        let number = lower.trim_end_matches("/s").trim_end_matches("flops").trim_end_matches("flop");
        let mut prefixes =
            "kmgtp".chars().zip(1..).filter_map(|(letter, power)| Some((number.strip_suffix(letter)?, power)));
        let (digits, power) = prefixes.next().unwrap_or((number, 0));
        let rate = digits.trim().parse::<f64>().map(|number| (number * 1000f64.powi(power)).round());
        let rate = rate.ok().filter(|rate| (1e6..1e19).contains(rate));
        rate.map(|rate| rate as u64)
            .ok_or_else(|| format!("{text:?} is not a device's rate, such as 400TFLOP/s or 4e14"))
    }

    pub fn show(flops: &u64) -> Value {
        format!("{}TFLOP/s", *flops as f64 / 1e12).into()
    }
}

pub(super) mod factor {
    use super::*;

    pub fn read(text: &str) -> Result<f64, String> {
        let factor =
            text.trim().trim_end_matches(['x', '×']).parse().ok().filter(|factor| (0.0..=1e6).contains(factor));
        factor.ok_or_else(|| format!("{text:?} is not a factor from 0 to a million, such as 1.2"))
    }

    pub fn show(factor: &f64) -> Value {
        (*factor).into()
    }
}

pub(super) mod size {
    use super::*;

    pub fn read(text: &str) -> Result<Option<u64>, String> {
        if is_none(text) {
            return Ok(None);
        }
        units::parse_size(text).map(Some).map_err(|error| error.to_string())
    }

    pub fn show(size: &Option<u64>) -> Value {
        size.show()
    }
}

pub(super) mod mtu {
    use super::*;

    pub fn read(text: &str) -> Result<Option<u32>, String> {
        size::read(text)?
            .map(|bytes| bytes.try_into().map_err(|_| format!("{text} is too long for a frame")))
            .transpose()
    }

    pub fn show(mtu: &Option<u32>) -> Value {
        mtu.show()
    }
}

pub(super) mod chance {
    use super::*;

    pub fn read(text: &str) -> Result<f64, String> {
        units::parse_chance(text).map_err(|error| error.to_string())
    }

    pub fn show(chance: &f64) -> Value {
        (*chance).into()
    }
}

/// `all`, which is the empty list, or ranks and ranges with an optional step: `0-6:2,9`.
pub(super) mod ranks {
    use super::*;

    pub fn read(text: &str) -> Result<Vec<u32>, String> {
        if text.trim() == "*" || text.trim().eq_ignore_ascii_case("all") {
            return Ok(Vec::new());
        }
        let mut ranks = Vec::new();
        for part in text.split(',') {
            let number = |digits: &str| {
                digits.trim().parse::<u32>().map_err(|_| format!("{text:?} is not a list of ranks such as 0-3,8"))
            };
            let (range, step) = part.split_once(':').unwrap_or((part, "1"));
            let (first, last) = range.split_once(['-', '–']).unwrap_or((range, range));
            let (first, last, step) = (number(first)?, number(last)?, number(step)?.max(1) as usize);
            if last < first {
                return Err(format!("the range {} runs backwards", range.trim()));
            }
            if ranks.len() + (last - first) as usize / step >= limits::ENDPOINTS.max as usize {
                return Err(format!("the list is past the limit of {} endpoints", limits::ENDPOINTS.max));
            }
            ranks.extend((first..=last).step_by(step));
        }
        Ok(ranks)
    }

    pub fn text(ranks: &[u32]) -> String {
        if ranks.is_empty() { "all".into() } else { rank_list(ranks) }
    }

    pub fn show(ranks: &[u32]) -> Value {
        text(ranks).into()
    }
}

/// Here `none` is a value of its own.
pub(super) mod accelerators {
    use super::*;

    pub fn read(text: &str) -> Result<Option<String>, String> {
        Ok(Some(if text.trim().is_empty() { "none" } else { text.trim() }.to_owned()))
    }

    pub fn show(which: &Option<String>) -> Value {
        which.show()
    }
}
