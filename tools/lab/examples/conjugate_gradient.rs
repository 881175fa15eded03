//! Solves Poisson's equation on a line by conjugate gradients, with the unknowns shared out among the ranks.
//!
//! Each step swaps one value with each neighbour and makes two 8-byte all-reduces, so its time is nearly all latency.
//! The same program runs through the accelerators and by recursive doubling.
//!
//!     cargo run -p genz-lab --example conjugate_gradient            # in virtual time
//!     cargo run -p genz-lab --example conjugate_gradient -- veth    # on namespaces

mod common;

use genz_lab::program::{Error, Group, Member, Options, launch};
use genz_lab::scenario::Driver;
use genz_lab::{Algorithm, Op, Scenario, Span};

const UNKNOWNS_PER_RANK: usize = 16;
const TOLERANCE: f64 = 1e-10;

struct Solution {
    steps: u32,
    time: Span,
    /// The furthest that any unknown is from the exact solution, as a share of that solution's peak.
    error: f64,
}

fn main() -> std::process::ExitCode {
    common::main(compare)
}

fn compare(driver: Driver) -> Result<(), Box<dyn std::error::Error>> {
    let mut scenario = Scenario::new("tree:2x4");
    scenario.driver = driver;
    println!("driver {driver}\n{:<20}{:>6}{:>14}{:>10}", "all-reduce", "steps", "time", "error");
    for algorithm in [Algorithm::Accelerator, Algorithm::RecursiveDoubling] {
        let solutions = launch(&scenario, |member| solve(member, algorithm))?;
        let Solution { steps, time, error } = solutions.into_iter().collect::<Result<Vec<_>, _>>()?.swap_remove(0);
        println!("{algorithm:<20}{steps:>6}{time:>14}{error:>10.1e}");
        if error.is_nan() || error > 1e-9 {
            return Err("the solution is wrong".into());
        }
    }
    Ok(())
}

/// Solves −u″ = 1 with u = 0 at both ends.
async fn solve(member: Member, algorithm: Algorithm) -> Result<Solution, Error> {
    let mut options = Options::default();
    options.algorithm = algorithm;
    let world = member.world().await?.with(options);
    let start = member.now();

    let mut x = [0.0; UNKNOWNS_PER_RANK];
    let mut residual = vec![1.0; UNKNOWNS_PER_RANK];
    let mut direction = residual.clone();
    let mut norm = dot(&world, &residual, &residual).await?;
    let (unknowns, mut steps) = (UNKNOWNS_PER_RANK * world.size() as usize, 0);
    while norm.sqrt() > TOLERANCE && steps < 2 * unknowns as u32 {
        let product = laplacian(&world, &direction).await?;
        let length = norm / dot(&world, &direction, &product).await?;
        x.iter_mut().zip(&direction).for_each(|(x, d)| *x += length * d);
        residual.iter_mut().zip(&product).for_each(|(r, p)| *r -= length * p);
        let previous = std::mem::replace(&mut norm, dot(&world, &residual, &residual).await?);
        direction.iter_mut().zip(&residual).for_each(|(d, r)| *d = r + norm / previous * *d);
        steps += 1;
    }
    let time = member.now() - start;

    let exact = |point: usize| (point * (unknowns + 1 - point)) as f64 / 2.0;
    let points = world.rank() as usize * UNKNOWNS_PER_RANK + 1..;
    let worst = x.iter().zip(points).map(|(x, point)| (x - exact(point)).abs()).fold(0.0, f64::max);
    Ok(Solution { steps, time, error: world.all_reduce(&[worst], Op::Max).await?[0] / exact(unknowns / 2) })
}

async fn dot(world: &Group, a: &[f64], b: &[f64]) -> Result<f64, Error> {
    let mine: f64 = a.iter().zip(b).map(|(a, b)| a * b).sum();
    Ok(world.all_reduce(&[mine], Op::Sum).await?[0])
}

/// The second difference, negated. The values just beyond this rank's share come from its neighbours.
async fn laplacian(world: &Group, u: &[f64]) -> Result<Vec<f64>, Error> {
    let neighbours = [world.rank().checked_sub(1), Some(world.rank() + 1).filter(|&rank| rank < world.size())];
    let swaps = neighbours.into_iter().zip([u[0], u[u.len() - 1]]).map(|(neighbour, edge)| {
        neighbour.map(|rank| (world.send(rank, 0, &[edge]), world.receive::<f64>(Some(rank), None, 1)))
    });
    // Collecting posts all four operations before any is awaited.
    let mut beyond = [0.0; 2];
    for (value, swap) in beyond.iter_mut().zip(swaps.collect::<Vec<_>>()) {
        if let Some((sent, received)) = swap {
            sent.await?;
            *value = received.await?.data[0];
        }
    }
    let padded = [&beyond[..1], u, &beyond[1..]].concat();
    Ok(padded.windows(3).map(|u| 2.0 * u[1] - u[0] - u[2]).collect())
}

#[test]
fn it_converges_under_both_drivers() {
    common::test(compare);
}
