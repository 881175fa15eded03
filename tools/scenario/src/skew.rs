//! What a scenario's lateness, slow ranks and quorum come to in one run.

use std::collections::BTreeMap;

use genz_fabric::Span;
use genz_fabric::rng::Rng;

use crate::{Lateness, Quorum, Slow};

/// How many of a group's `size` members make a quorum. By default, all but one.
pub fn quorum_size(quorum: Option<Quorum>, size: u32) -> u32 {
    let ranks = match quorum {
        None => size - 1,
        Some(Quorum::Ranks(ranks)) => ranks,
        Some(Quorum::Percent(share)) => (share * f64::from(size) / 100.0).ceil() as u32,
    };
    ranks.clamp(1, size)
}

/// How late a rank is in one iteration.
pub fn draw_lateness(lateness: Lateness, rng: &mut Rng) -> Span {
    match lateness {
        Lateness::Fixed(by) => by,
        Lateness::Uniform(least, most) => least + Span::from_ps(rng.below((most - least).as_ps().saturating_add(1))),
        Lateness::Pareto(least, shape) => {
            // The tail is cut, so that one draw cannot run off the end of the fabric's clock.
            let factor = (1.0 - rng.unit()).powf(-1.0 / shape).min(1e6);
            Span::from_ps((least.as_ps() as f64 * factor) as u64)
        }
        Lateness::Normal(mean, deviation) => {
            // The Box-Muller transform.
            let standard = (-2.0 * (1.0 - rng.unit()).ln()).sqrt() * (std::f64::consts::TAU * rng.unit()).cos();
            Span::from_ps((mean.as_ps() as f64 + deviation.as_ps() as f64 * standard) as u64)
        }
    }
}

/// The members that are slow, each with how many times as long it takes.
pub fn slow_ranks(slow: &[Slow], members: &[u32], rng: &mut Rng) -> BTreeMap<u32, f64> {
    let mut factors = BTreeMap::new();
    for Slow { ranks, percent, factor } in slow {
        let mut ranks = if ranks.is_empty() { members } else { ranks }.to_vec();
        rng.shuffle(&mut ranks);
        ranks.truncate((percent * ranks.len() as f64 / 100.0).ceil() as usize);
        ranks.into_iter().for_each(|rank| *factors.entry(rank).or_insert(1.0) *= factor);
    }
    factors
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sorted_draws(lateness: Lateness) -> Vec<u64> {
        let mut rng = Rng::new(7);
        let mut draws: Vec<_> = (0..20_000).map(|_| draw_lateness(lateness, &mut rng).as_ns()).collect();
        draws.sort_unstable();
        draws
    }

    #[test]
    fn draws_follow_their_distributions() {
        let uniform = sorted_draws(Lateness::Uniform(Span::from_us(1), Span::from_us(3)));
        assert!(uniform[0] >= 1000 && uniform[19_999] <= 3000 && uniform[10_000].abs_diff(2000) < 30);
        // With shape 2, a quarter lie above twice the least, and a hundredth above ten times.
        let pareto = sorted_draws(Lateness::Pareto(Span::from_us(1), 2.0));
        assert!(pareto[0] >= 1000 && pareto[15_000].abs_diff(2000) < 50 && pareto[19_800].abs_diff(10_000) < 1000);
        // One deviation above the mean lie 15.9%.
        let normal = sorted_draws(Lateness::Normal(Span::from_us(1), Span::from_ns(500)));
        assert!(normal[0] == 0 && normal[10_000].abs_diff(1000) < 15 && normal[16_827].abs_diff(1500) < 20);
    }

    #[test]
    fn a_share_of_slow_ranks_is_rounded_up_and_factors_multiply() {
        let members = Vec::from_iter(0..250);
        let factors = slow_ranks(&[Slow::share(1.0, 1.5), Slow::new([], 2.0)], &members, &mut Rng::new(1));
        assert_eq!([2.0, 3.0].map(|wanted| factors.values().filter(|&&it| it == wanted).count()), [247, 3]);
    }
}
