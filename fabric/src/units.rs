//! Sizes, rates, times and chances as people write them.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, de};
use thiserror::Error;

use crate::Span;

/// Text that is not the quantity that was wanted.
#[derive(Clone, Debug, PartialEq, Eq, Error)]
#[error("{text:?} is not {wanted}")]
pub struct Error {
    text: String,
    wanted: &'static str,
}

/// Bits a second. Never zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Rate(u64);

/// A number of bytes that is read and written with its unit: `256KiB`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Size(pub u64);

/// A [`Span`] that is read and written with its unit, exactly: `500ns`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Duration(pub Span);

/// Reads bytes: `4096`, `256KiB`, `1.5 MB`. A bare `K`, `M` or `G` is binary, as in nccl-tests; `kB` and `MB` are decimal.
pub fn parse_size(text: &str) -> Result<u64, Error> {
    let size = || {
        let (number, unit) = split(text)?;
        let unit = unit.to_lowercase();
        let prefix = strip_any(&unit, &["bytes", "byte", "b"]);
        number.whole(multiplier(prefix.unwrap_or(&unit), if prefix.is_some() { 1000 } else { 1024 })?)
    };
    size().ok_or_else(|| error(text, "a size; write a whole number of bytes, such as 4096, 256KiB or 1.5MB"))
}

/// Reads a number of things: `1000`, `1_000`, `1e6`, `64K`. `K`, `M` and `G` are binary, as for sizes.
pub fn parse_count(text: &str) -> Result<u64, Error> {
    split(text)
        .and_then(|(number, unit)| number.whole(multiplier(&unit.to_lowercase(), 1024)?))
        .ok_or_else(|| error(text, "a count; write a whole number, such as 1000, 1e6 or 64K"))
}

/// Reads a rate: `100Gb/s`, `100Gbps`, `100G`, `12.5GB/s`. A capital `B` is bytes, except in an all-capital `GBPS`.
pub fn parse_rate(text: &str) -> Result<Rate, Error> {
    let rate = || {
        let (number, written) = split(text)?;
        let unit = written.to_lowercase();
        let amount = strip_any(&unit, &["/sec", "/s", "ps"]).unwrap_or(&unit);
        let capital_b = written.contains('B') && !written.ends_with("PS");
        let (prefix, bits) = (strip_any(amount, &["bits", "bit"]).map(|prefix| (prefix, 1)))
            .or_else(|| strip_any(amount, &["bytes", "byte"]).map(|prefix| (prefix, 8)))
            .or_else(|| amount.strip_suffix('b').map(|prefix| (prefix, if capital_b { 8 } else { 1 })))
            .or_else(|| (!amount.is_empty()).then_some((amount, 1)))?;
        number.rounded(multiplier(prefix, 1000)? * bits).filter(|&bps| bps > 0).map(Rate)
    };
    rate().ok_or_else(|| error(text, "a rate; write one above zero with its unit, such as 100Gb/s or 12.5GB/s"))
}

/// Reads a time: `500ns`, `2.5us`, `2.5 µs`, `1ms`, `30s`, `2min`. Only zero may go without a unit.
pub fn parse_span(text: &str) -> Result<Span, Error> {
    let span = parse_picoseconds(text).and_then(|ps| ps.try_into().ok()).map(Span::from_ps);
    span.ok_or_else(|| error(text, "a time; write one from 0 to 213 days with its unit, such as 500ns, 2.5us or 30s"))
}

/// Reads a time that may be too long for a [`Span`], such as one since 1970.
pub fn parse_picoseconds(text: &str) -> Option<u128> {
    let (number, unit) = split(text)?;
    let ps = match unit.to_lowercase().as_str() {
        "" if number.digits == 0 => 1,
        "ps" | "psec" | "picosecond" | "picoseconds" => 1,
        "ns" | "nsec" | "nanosecond" | "nanoseconds" => 1_000,
        "us" | "µs" | "μs" | "usec" | "µsec" | "μsec" | "microsecond" | "microseconds" => 1_000_000,
        "ms" | "msec" | "millisecond" | "milliseconds" => 1_000_000_000,
        "s" | "sec" | "secs" | "second" | "seconds" => PS_PER_SECOND,
        "min" | "mins" | "minute" | "minutes" => 60 * PS_PER_SECOND,
        "h" | "hour" | "hours" => 3_600 * PS_PER_SECOND,
        _ => return None,
    };
    number.rounded(ps)
}

/// Reads a probability: `0.01`, `1e-3`, `1%`.
pub fn parse_chance(text: &str) -> Result<f64, Error> {
    let (number, whole) = text.trim().strip_suffix('%').map_or((text, 1.0), |number| (number, 100.0));
    (number.trim().parse::<f64>().ok().map(|value| value / whole))
        .filter(|chance| (0.0..=1.0).contains(chance))
        .ok_or_else(|| error(text, "a chance; write one from 0 to 1, such as 0.01 or 1%"))
}

impl Rate {
    /// This many bits a second, or one if that is zero.
    pub const fn from_bps(bps: u64) -> Self {
        Self(if bps == 0 { 1 } else { bps })
    }

    /// This many gigabits a second.
    pub const fn from_gbps(gbps: u64) -> Self {
        Self::from_bps(gbps.saturating_mul(1_000_000_000))
    }

    /// In bits a second.
    pub const fn as_bps(self) -> u64 {
        self.0
    }

    /// How long this many bytes take.
    pub fn time_for(self, bytes: u64) -> Span {
        Span::from_ps(saturate(u128::from(bytes) * 8 * PS_PER_SECOND / u128::from(self.0)))
    }

    /// How many bytes pass in `span`.
    pub fn bytes_in(self, span: Span) -> u64 {
        saturate(u128::from(span.as_ps()) * u128::from(self.0) / (8 * PS_PER_SECOND))
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_decimal(f, self.0, &["b/s", "kb/s", "Mb/s", "Gb/s", "Tb/s"])
    }
}

impl fmt::Display for Duration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.as_ps() {
            0 => f.pad("0ns"),
            ps => write_decimal(f, ps, &["ps", "ns", "us", "ms", "s"]),
        }
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let step = if self.0 == 0 { 0 } else { (self.0.trailing_zeros() / 10).min(4) };
        f.pad(&format!("{}{}", self.0 >> (10 * step), ["B", "KiB", "MiB", "GiB", "TiB"][step as usize]))
    }
}

/// Gives a quantity its `FromStr`, and reads it from a file in the same way.
macro_rules! written_as_text {
    ($($quantity:ty: $parse:expr;)*) => {$(
        impl FromStr for $quantity {
            type Err = Error;
            fn from_str(text: &str) -> Result<Self, Error> {
                $parse(text)
            }
        }

        impl<'de> Deserialize<'de> for $quantity {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                deserializer.deserialize_any(QuantityVisitor)?.parse().map_err(de::Error::custom)
            }
        }
    )*};
}

written_as_text! {
    Rate: parse_rate;
    Size: |text| parse_size(text).map(Size);
    Duration: |text| parse_span(text).map(Duration);
}

const PS_PER_SECOND: u128 = 1_000_000_000_000;

/// Takes a string, or a number that was written without quotes.
struct QuantityVisitor;

impl de::Visitor<'_> for QuantityVisitor {
    type Value = String;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a number, or one with its unit in quotes")
    }

    fn visit_str<E>(self, text: &str) -> Result<String, E> {
        Ok(text.to_owned())
    }

    fn visit_i64<E>(self, number: i64) -> Result<String, E> {
        Ok(number.to_string())
    }

    fn visit_u64<E>(self, number: u64) -> Result<String, E> {
        Ok(number.to_string())
    }

    fn visit_f64<E>(self, number: f64) -> Result<String, E> {
        Ok(number.to_string())
    }
}

/// `digits` times ten to the `exponent`. Floats would make `0.3ms` a picosecond short.
#[derive(Clone, Copy)]
struct Decimal {
    digits: u128,
    exponent: i32,
}

impl Decimal {
    /// The number of `unit`s as a numerator and a denominator.
    fn fraction(self, unit: u128) -> Option<(u128, u128)> {
        let power = 10u128.checked_pow(self.exponent.unsigned_abs())?;
        let scaled = self.digits.checked_mul(unit)?;
        Some(if self.exponent < 0 { (scaled, power) } else { (scaled.checked_mul(power)?, 1) })
    }

    fn whole(self, unit: u128) -> Option<u64> {
        let (above, below) = self.fraction(unit)?;
        (above % below == 0).then(|| (above / below).try_into().ok())?
    }

    fn rounded<T: TryFrom<u128>>(self, unit: u128) -> Option<T> {
        let (above, below) = self.fraction(unit)?;
        (above.checked_add(below / 2)? / below).try_into().ok()
    }
}

/// Splits text into its leading number and its unit.
fn split(text: &str) -> Option<(Decimal, &str)> {
    let text = text.trim();
    let end = text.find(|c: char| !matches!(c, '0'..='9' | '.' | '_' | 'e' | 'E' | '+' | '-')).unwrap_or(text.len());
    let number = text[..end].replace('_', "");
    let (mantissa, exponent) = number.split_once(['e', 'E']).unwrap_or((&number, "0"));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let exponent = exponent.parse::<i32>().ok()?.checked_sub(fraction.len().try_into().ok()?)?;
    Some((Decimal { digits: format!("{whole}{fraction}").parse().ok()?, exponent }, text[end..].trim_start()))
}

/// What a lower-case prefix multiplies by. `plain` is the base of one without an `i`.
fn multiplier(prefix: &str, plain: u128) -> Option<u128> {
    if prefix.is_empty() {
        return Some(1);
    }
    let (letter, base) = prefix.strip_suffix('i').map_or((prefix, plain), |letter| (letter, 1024));
    ["k", "m", "g", "t"].into_iter().zip(1..).find(|&(known, _)| known == letter).map(|(_, power)| base.pow(power))
}

fn strip_any<'a>(text: &'a str, suffixes: &[&str]) -> Option<&'a str> {
    suffixes.iter().find_map(|suffix| text.strip_suffix(suffix))
}

/// Writes `value` exactly, in the largest of `units` that it fills. Each unit is a thousand of the one before.
fn write_decimal(f: &mut fmt::Formatter<'_>, value: u64, units: &[&str]) -> fmt::Result {
    let step = (value.max(1).ilog10() as usize / 3).min(units.len() - 1);
    let size = 1000u64.pow(step as u32);
    let digits = format!("{}.{:0places$}", value / size, value % size, places = 3 * step);
    f.pad(&format!("{}{}", digits.trim_end_matches('0').trim_end_matches('.'), units[step]))
}

fn saturate(value: u128) -> u64 {
    value.try_into().unwrap_or(u64::MAX)
}

fn error(text: &str, wanted: &'static str) -> Error {
    Error { text: text.chars().take(60).collect(), wanted }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn usual_spellings_agree() {
        for text in ["1MiB", "1M", "1m", " 1 mib ", "1024KiB", "1_048_576", "1048576 bytes", "1048.576kB"] {
            assert_eq!(parse_size(text), Ok(1 << 20), "{text}");
        }
        for text in ["100Gb/s", "100Gbps", "100GBPS", "100gbps", "100G", "100 Gbit/s", "12.5GB/s", "0.1Tb/s"] {
            assert_eq!(parse_rate(text), Ok(Rate::from_gbps(100)), "{text}");
        }
        for text in ["2.5us", "2.5µs", "2.5 μs", "2.5US", "2500ns", "0.0025ms", "2.5e-6s", "+2.5 usec"] {
            assert_eq!(parse_span(text), Ok(Span::from_ns(2_500)), "{text}");
        }
        assert_eq!((parse_span("0"), parse_count("1e3"), parse_chance("5 %")), (Ok(Span::ZERO), Ok(1000), Ok(0.05)));
    }

    #[test]
    fn nonsense_and_ambiguity_are_refused() {
        for text in ["", ".", "-1", "1.5", "1,000", "1e99", "1e-2147483648", "nan", "1 parsec", "1.2.3", "9€", "1iB"]
        {
            assert!(parse_size(text).is_err() && parse_count(text).is_err(), "{text}");
            assert!(parse_rate(text).is_err() && parse_span(text).is_err(), "{text}");
        }
        assert!(parse_rate("0Gb/s").is_err() && parse_rate("100").is_err() && parse_span("5").is_err());
        assert!(["1.01", "-0.1", "nan", "101%"].iter().all(|text| parse_chance(text).is_err()));
    }

    #[test]
    fn what_is_displayed_reads_back_exactly() {
        for value in [1, 10, 999, 1_000, 1_024, 12_500_000_000, 3 << 30, u64::MAX] {
            let time = Duration(Span::from_ps(value));
            assert_eq!(time.to_string().parse(), Ok(time));
            assert_eq!(Rate(value).to_string().parse(), Ok(Rate(value)));
            assert_eq!(Size(value).to_string().parse(), Ok(Size(value)));
        }
    }
}
