//! What a scenario's lateness and quorum come to in one run.

use genz_fabric::Span;
use genz_fabric::rng::Rng;

use crate::{Lateness, Quorum};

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
    }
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
    }
}
