//! Algorithms that work in levels: `hierarchical`, `hierarchical-accelerator` and Rabenseifner's.
//!
//! At each level the ranks form teams. A team sums the vector by a ring, leaving a share at each member, and the members
//! that hold the same share go on to the next level with it. Then the results come back the same way. In `hierarchical`
//! the teams are servers, then leaf switches, then all that are left. In Rabenseifner's they are pairs, which is
//! recursive halving and then doubling. A member of a small team holds several shares, so any group size works.

use std::collections::BTreeMap;
use std::ops::Range;

use genz_collective::Split;
use genz_wire::collective::Algorithm;

use super::builder::{Builder, Data, Links};
use super::call::{Call, Pattern, nth_part, output};

/// A ring's schedule grows with its length, so a team of over twice this many is cut into even teams of at most this many.
const TEAM: usize = 16;

/// The levels, which all ranks share.
struct Hierarchy {
    first: Level,
    /// The ranks in the order of the shares that their blocks end up as.
    order: Vec<u32>,
}

struct Level {
    teams: Vec<Vec<u32>>,
    /// Each rank's team, and its place there.
    places: BTreeMap<u32, (usize, usize)>,
    shares: Vec<Share>,
}

struct Share {
    id: usize,
    /// The part of [`Hierarchy::order`] whose blocks it has.
    blocks: Range<usize>,
    next: Next,
}

/// Who takes a share on once each team has summed it.
enum Next {
    Nobody,
    Level(Level),
    Subgroup(u32),
}

pub(super) fn run(call: &Call, builder: &mut Builder) {
    let hierarchy = call.plan.shared.get((call.algorithm, call.members.cloned()), || Hierarchy::new(call));
    if call.pattern == Pattern::AllReduce {
        let whole = 0..call.bytes();
        Walk { call, starts: Vec::new(), store: Data { region: output(whole.clone()), after: None } }.level(
            builder,
            &hierarchy.first,
            whole.clone(),
            call.input.part(whole),
            true,
        );
        return;
    }
    // The blocks are put in an order in which every share is one run of bytes.
    let mut starts = vec![0];
    hierarchy.order.iter().for_each(|&rank| starts.push(starts[starts.len() - 1] + call.block(rank).len()));
    let (whole, places) =
        (0..starts[starts.len() - 1], Vec::from_iter(starts.windows(2).map(|edges| edges[0]..edges[1])));
    let mut store = Data { region: builder.scratch(whole.len()), after: None };
    let blocks = || hierarchy.order.iter().map(|&rank| call.block(rank)).zip(places.iter().cloned());
    if call.pattern == Pattern::ReduceScatter {
        let copies = Vec::from_iter(
            blocks().map(|(block, place)| builder.copy(call.input.part(block), store.part(place).region)),
        );
        store = builder.join(store.region, copies);
    }
    let gathered = Walk { call, starts, store }.level(builder, &hierarchy.first, whole, store, false);
    if call.pattern == Pattern::AllGather {
        blocks().for_each(|(block, place)| _ = builder.copy(gathered.part(place), output(block)));
    }
}

/// One rank's way through the levels.
struct Walk<'a> {
    call: &'a Call<'a>,
    /// Where each of [`Hierarchy::order`] begins in the store, unless it is an all-reduce.
    starts: Vec<usize>,
    /// Where results are put together.
    store: Data,
}

impl Walk<'_> {
    /// Takes these `bytes` of the vector, of which this rank has `own`, through a level and all those after it.
    /// The store may be used as working space only if `own` is elsewhere.
    fn level(&self, builder: &mut Builder, level: &Level, bytes: Range<usize>, own: Data, is_apart: bool) -> Data {
        let (call, (team, place)) = (self.call, level.places[&self.call.me]);
        let (team, mut results) = (&level.teams[team], Vec::new());
        let (previous, next) = (team[(place + team.len() - 1) % team.len()], team[(place + 1) % team.len()]);
        for (index, share) in level.shares.iter().enumerate() {
            let piece = match call.pattern {
                Pattern::AllReduce => nth_part(bytes.clone(), call.element_size, index, level.shares.len()),
                _ if share.blocks.is_empty() => continue,
                _ => self.starts[share.blocks.start]..self.starts[share.blocks.end],
            };
            if piece.is_empty() && index > 0 && call.pattern == Pattern::AllReduce {
                continue;
            }
            let (owner, stored) = (team[index % team.len()], self.store.part(piece.clone()).region);
            let mut data = own.part(piece.start - bytes.start..piece.end - bytes.start);
            if call.pattern != Pattern::AllGather {
                let chain = Links::new((call.me != owner).then_some(next), (previous != owner).then_some(previous));
                data = builder.up(share.id, &chain, data, is_apart.then_some(stored));
            }
            if call.me == owner {
                data = match (&share.next, call.pattern) {
                    (Next::Level(next), _) => self.level(builder, next, piece, data, false),
                    (&Next::Subgroup(group), _) => builder.all_reduce(group, data),
                    (Next::Nobody, Pattern::AllGather) => call.input.part(0..piece.len()),
                    (Next::Nobody, Pattern::ReduceScatter) => builder.copy(data, output(0..piece.len())),
                    (Next::Nobody, _) => data,
                };
            }
            if call.pattern != Pattern::ReduceScatter {
                let chain = Links::new((call.me != owner).then_some(previous), (next != owner).then_some(next));
                results.push(builder.down(share.id, &chain, data, stored));
            }
        }
        builder.join(self.store.part(bytes).region, results)
    }
}

impl Hierarchy {
    fn new(call: &Call) -> Self {
        let (mut order, mut ids, ring) = (Vec::new(), 0..usize::MAX, call.ring());
        let first = match call.plan.split.as_deref().filter(|_| call.algorithm == Algorithm::HierarchicalAccelerator) {
            Some(Split { teams, subgroups, .. }) => {
                let share = |(id, group)| Share { id, blocks: 0..0, next: Next::Subgroup(group) };
                Level::new(teams.clone(), subgroups.iter().map(|subgroup| subgroup.id).enumerate().map(share).collect())
            }
            None => Level::grow(call, &ring.ranks, ring.ranks.clone(), &mut order, &mut ids),
        };
        Self { first, order }
    }
}

impl Level {
    fn new(teams: Vec<Vec<u32>>, shares: Vec<Share>) -> Self {
        let places = teams
            .iter()
            .enumerate()
            .flat_map(|(team, ranks)| (0..ranks.len()).map(move |place| (ranks[place], (team, place))));
        Self { places: places.collect(), teams, shares }
    }

    /// The level of these `ranks`, with all those after it. The blocks of `owners` pass through it.
    fn grow(call: &Call, ranks: &[u32], owners: Vec<u32>, order: &mut Vec<u32>, ids: &mut Range<usize>) -> Self {
        let mut level = Self::new(teams(call, ranks), Vec::new());
        let mut owners_of = vec![Vec::new(); level.teams.iter().map(Vec::len).max().unwrap_or(0)];
        owners.into_iter().for_each(|rank| owners_of[level.places[&rank].1].push(rank));
        for (index, owners) in owners_of.into_iter().enumerate() {
            let (id, start) = (ids.next().unwrap_or(0), order.len());
            let next = if level.teams.len() == 1 {
                order.extend(owners);
                Next::Nobody
            } else {
                let holders = Vec::from_iter(level.teams.iter().map(|team| team[index % team.len()]));
                Next::Level(Self::grow(call, &holders, owners, order, ids))
            };
            level.shares.push(Share { id, blocks: start..order.len(), next });
        }
        level
    }
}

/// Cuts ranks, which are in ring order, into teams.
fn teams(call: &Call, ranks: &[u32]) -> Vec<Vec<u32>> {
    if call.algorithm == Algorithm::Rabenseifner {
        return ranks.chunks(2).map(<[u32]>::to_vec).collect();
    }
    let node = |rank: &u32| call.plan.vertex(*rank).node;
    let by_server = Vec::from_iter(ranks.chunk_by(|a, b| {
        call.topology.server_of(node(a)).is_some_and(|server| Some(server) == call.topology.server_of(node(b)))
    }));
    let by_switch =
        Vec::from_iter(ranks.chunk_by(|a, b| call.topology.switch_of(node(a)) == call.topology.switch_of(node(b))));
    let teams = [by_server, by_switch].into_iter().find(|teams| teams.len() < ranks.len()).unwrap_or(vec![ranks]);
    teams
        .into_iter()
        .flat_map(|team| {
            team.chunks(if team.len() > 2 * TEAM { team.len().div_ceil(team.len().div_ceil(TEAM)) } else { team.len() })
        })
        .map(<[u32]>::to_vec)
        .collect()
}
