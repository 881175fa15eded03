//! The critical path through collectives, from when each rank entered and left them.

use std::collections::BTreeMap;

use super::model::{Band, Leg, Stay};

/// Sets the path of bands that ran together. It goes back from the last to finish, each time to whoever entered last.
pub fn trace(bands: &mut [Band]) {
    let mut by_collective = BTreeMap::<_, Vec<Stay>>::new();
    let mut by_row = BTreeMap::<_, Vec<(usize, Stay)>>::new();
    for (band, stay) in bands.iter().enumerate().flat_map(|(nth, band)| band.stays.iter().map(move |&it| (nth, it))) {
        by_collective.entry((band, stay.collective)).or_default().push(stay);
        by_row.entry(stay.row).or_default().push((band, stay));
    }
    by_row.values_mut().for_each(|stays| stays.sort_by_key(|(_, stay)| stay.done_ns));
    let start_ns = by_collective.values().flatten().map(Stay::began_ns).min().unwrap_or(0);
    let mut next = by_row.values().rev().filter_map(|stays| stays.last()).max_by_key(|(_, stay)| stay.done_ns).copied();
    while let Some((band, stay)) = next {
        // A rank that came only as this one left, or later, did not hold it up.
        let partners = by_collective[&(band, stay.collective)].iter().filter(|other| other.entered_ns < stay.done_ns);
        let last = partners.max_by_key(|other| (other.entered_ns, other.row == stay.row)).unwrap_or(&stay);
        let own = &by_row[&last.row];
        let earlier = own.partition_point(|(_, it)| it.done_ns <= last.began_ns() && it.done_ns < stay.done_ns);
        next = own[..earlier].last().copied();
        bands[band].path.extend([
            Leg { row: stay.row, from_ns: last.entered_ns, to_ns: stay.done_ns },
            Leg { row: last.row, from_ns: next.map_or(start_ns, |(_, it)| it.done_ns), to_ns: last.entered_ns },
        ]);
    }
    for band in bands {
        band.path.retain(|leg| leg.from_ns < leg.to_ns);
        band.path.reverse();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_path_passes_through_whoever_entered_each_collective_last() {
        let stay =
            |(collective, row, entered_ns, done_ns)| Stay { row, collective, entered_ns, done_ns, ..Stay::default() };
        let stays = [(0, 0, 0, 12), (0, 1, 10, 12), (1, 0, 30, 35), (1, 1, 12, 36)].map(stay).into();
        let mut bands = [Band { stays, ..Band::default() }];
        trace(&mut bands);
        let path = Vec::from_iter(bands[0].path.iter().map(|leg| (leg.row, leg.from_ns, leg.to_ns)));
        assert_eq!(path, [(1, 0, 10), (0, 10, 12), (0, 12, 30), (1, 30, 36)]);
    }
}
