//! Data-parallel training with a straggler: `wait`, `two-phase` and `quorum`, compared on time and loss.
//!
//! Each rank fits one linear model to its own samples by gradient descent. In each step another rank is slow.
//!
//! - `wait` sums every gradient, and everyone idles until the straggler has its own.
//! - `two-phase` gives the punctual ranks their sum early. They use it for the work that follows a step, which here
//!   is judging the model, and then apply the exact sum. The model is the same as with `wait`.
//! - `quorum` goes on without the straggler, whose gradient is left out.
//!
//! ```text
//! cargo run -p genz-lab --example training            # in virtual time
//! cargo run -p genz-lab --example training -- veth    # on namespaces
//! ```

mod common;

use genz_lab::program::{Error, Member, Options, launch};
use genz_lab::scenario::Driver;
use genz_lab::{Op, Scenario, Skew, Span};

const FEATURES: usize = 32;
const SAMPLES_PER_RANK: usize = 64;
const STEPS: u32 = 24;
const LEARNING_RATE: f32 = 0.3;

/// What a gradient takes, what judging the model takes, and how much longer the straggler's gradient takes.
const GRADIENT_TIME: Span = Span::from_ms(2);
const JUDGING_TIME: Span = Span::from_ms(4);
const STRAGGLE: Span = Span::from_ms(12);

type Sample = ([f32; FEATURES], f32);

fn main() -> std::process::ExitCode {
    common::main(compare)
}

fn compare(driver: Driver) -> Result<(), Box<dyn std::error::Error>> {
    let mut scenario = Scenario::new("tree:2x4");
    scenario.driver = driver;
    println!("driver {driver}\n{:<12}{:>14}{:>12}", "skew", "time", "loss");
    for skew in [Skew::Wait, Skew::TwoPhase, Skew::Quorum] {
        let results = launch(&scenario, |member| train(member, skew))?;
        let (time, loss) = results.into_iter().collect::<Result<Vec<_>, _>>()?[0];
        println!("{skew:<12}{time:>14}{loss:>12.6}");
        if loss.is_nan() || loss > 0.1 {
            return Err("the model has not converged".into());
        }
    }
    Ok(())
}

/// Gives the time until every rank had finished, and the mean squared error over all samples.
async fn train(member: Member, skew: Skew) -> Result<(Span, f32), Error> {
    let world = member.world().await?;
    let mut options = Options::default();
    (options.skew, options.quorum, options.grace) = (skew, Some(world.size() - 1), Span::from_us(100));
    let skewed = world.with(options);
    let (samples, mut model) = (samples(world.rank()), [0.0; FEATURES]);
    let start = member.now();

    for step in 0..STEPS {
        let is_slow = step * 3 % world.size() == world.rank();
        member.compute(if is_slow { GRADIENT_TIME + STRAGGLE } else { GRADIENT_TIME }).await?;
        let mut request = skewed.all_reduce(&gradient(&model, &samples), Op::Sum);
        // Whoever has a partial sum can judge now, and not after the straggler.
        let has_judged = request.partial().await.is_some();
        if has_judged {
            member.compute(JUDGING_TIME).await?;
        }
        let sum = request.await?;
        // The straggler leaves the judging to the others, in every mode.
        if !has_judged && !is_slow {
            member.compute(JUDGING_TIME).await?;
        }
        let contributors = if skew == Skew::Quorum { sum.contributors.as_ref().map(Vec::len) } else { None };
        let scale = LEARNING_RATE / contributors.unwrap_or(world.size() as usize) as f32;
        model.iter_mut().zip(sum.iter()).for_each(|(weight, slope)| *weight -= scale * slope);
    }

    let squares: f32 = samples.iter().map(|sample| miss(&model, sample).powi(2)).sum();
    let total = world.all_reduce(&[squares], Op::Sum).await?[0];
    Ok((member.now() - start, total / (SAMPLES_PER_RANK as u32 * world.size()) as f32))
}

fn miss(model: &[f32; FEATURES], (features, label): &Sample) -> f32 {
    model.iter().zip(features).map(|(weight, feature)| weight * feature).sum::<f32>() - label
}

fn gradient(model: &[f32; FEATURES], samples: &[Sample]) -> [f32; FEATURES] {
    let mut gradient = [0.0; FEATURES];
    for sample in samples {
        let share = 2.0 * miss(model, sample) / samples.len() as f32;
        gradient.iter_mut().zip(&sample.0).for_each(|(slope, feature)| *slope += share * feature);
    }
    gradient
}

/// Noisy samples of one hidden model, different for each rank.
fn samples(rank: u32) -> Vec<Sample> {
    let mut state = u64::from(rank) + 1;
    let mut draw = move || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 40) as f32 / (1 << 23) as f32 - 1.0
    };
    let hidden = std::array::from_fn(|index| (index as f32).sin());
    let sample = |_| {
        let features = std::array::from_fn(|_| draw());
        (features, miss(&hidden, &(features, 0.0)) + 0.2 * draw())
    };
    (0..SAMPLES_PER_RANK).map(sample).collect()
}

#[test]
fn it_converges_under_both_drivers() {
    common::test(compare);
}
