//! Turns a sweep's rows into curves, with the setting that was swept as their horizontal axis.

use std::collections::{BTreeMap, BTreeSet};

use genz_fabric::units::{parse_chance, parse_rate, parse_size, parse_span};

use super::row::Row;
use super::sweep::{LATENESS, Setting};
use crate::analysis::pictures::{Curves, SweepPoint, size};

/// Size goes on the axis if any curve has several. Otherwise the setting with the most values does, and one that is
/// a number comes before one that is not.
pub fn of(rows: &[Row]) -> Curves {
    let mut curves = BTreeSet::new();
    let has_sizes = !rows.iter().all(|row| curves.insert(&row.series));
    let settings = rows.first().map_or(&[][..], |row| &row.settings);
    let merit = |&nth: &usize| {
        let values = BTreeSet::from_iter(rows.iter().map(|row| &row.settings[nth].value)).len();
        (values > 1, numbers(rows, nth).is_some(), values)
    };
    let swept = (0..settings.len()).max_by_key(merit).filter(|nth| !has_sizes && merit(nth).0);
    let numbers = swept.and_then(|nth| numbers(rows, nth));
    let point = |(index, row): (usize, &Row)| {
        let others = row.settings.iter().enumerate().filter(|&(nth, _)| Some(nth) != swept);
        let series = Vec::from_iter(others.map(|(_, setting)| &*setting.label)).join(", ");
        SweepPoint {
            series: if series.is_empty() { row.collective.into() } else { series },
            value: swept.map_or_else(|| size(row.size as f64), |nth| row.settings[nth].value.clone()),
            number: if swept.is_some() { numbers.as_ref().map(|all| all[index]) } else { Some(row.size as f64) },
            time_ns: row.median_ns as f64,
            p99_ns: row.p99_ns as f64,
            bus_bandwidth: row.busbw,
        }
    };
    let setting = match swept.map(|nth| &*settings[nth].key) {
        Some("topology") if numbers.is_some() => "Topology, by its number of ranks".into(),
        Some(key) => key.chars().take(1).flat_map(char::to_uppercase).chain(key.chars().skip(1)).collect(),
        None => "Size".into(),
    };
    Curves { setting, points: rows.iter().enumerate().filter(|(_, row)| row.is_good()).map(point).collect() }
}

/// Each row's value of a setting as a number, if they all are numbers and tell the values apart.
fn numbers(rows: &[Row], nth: usize) -> Option<Vec<f64>> {
    let mut values = BTreeMap::new();
    let number = |row: &Row| {
        let Setting { key, value, .. } = &row.settings[nth];
        let number = match &**key {
            "topology" => row.ranks as f64,
            LATENESS if value.eq_ignore_ascii_case("none") => 0.0,
            // `3=1ms` is as much a time as `1ms` is.
            LATENESS if !value.contains('+') => quantity(value.rsplit('=').next()?)?,
            _ => quantity(value)?,
        };
        (*values.entry(number.to_bits()).or_insert_with(|| value.clone()) == *value).then_some(number)
    };
    rows.iter().map(number).collect()
}

fn quantity(text: &str) -> Option<f64> {
    (text.parse().ok().filter(|number: &f64| number.is_finite() && *number >= 0.0))
        .or_else(|| parse_chance(text).ok())
        .or_else(|| parse_span(text).ok().map(|span| span.as_ps() as f64))
        .or_else(|| parse_size(text).ok().map(|bytes| bytes as f64))
        .or_else(|| parse_rate(text).ok().map(|rate| rate.as_bps() as f64))
}
