//! Max-min fair shares of links, solved again only for the flows that a change can touch.

use genz_fabric::routes::Hops;
use slab::Slab;
use smallvec::SmallVec;

/// Rates that differ by less than this factor count as equal.
const SLACK: f64 = 1.0 + 1e-9;

/// The flows, and the channels that they share. Rates are in any one unit.
pub(crate) struct MaxMin {
    flows: Slab<Share>,
    channels: Vec<Resource>,
    /// The channels whose flows have changed since the last solution.
    changed: Vec<u32>,
    /// Marks what a solution has reached, so that nothing needs clearing between them.
    round: u64,
    /// Kept for their memory.
    open: (Vec<u32>, Vec<u32>),
}

struct Share {
    /// Each channel, and what it carries for each unit of the flow's rate.
    loads: Hops<(u32, f64)>,
    /// The flow's own limit.
    cap: f64,
    round: u64,
    is_fixed: bool,
}

#[derive(Default)]
struct Resource {
    capacity: f64,
    users: SmallVec<[u32; 4]>,
    round: u64,
    /// During a solution: what the fixed flows have left, and the weight and number of the others.
    room: f64,
    weight: f64,
    unfixed: u32,
}

impl MaxMin {
    pub fn new(capacities: impl Iterator<Item = f64>) -> Self {
        let channels = capacities.map(|capacity| Resource { capacity, ..Resource::default() }).collect();
        Self { flows: Slab::new(), channels, changed: Vec::new(), round: 0, open: Default::default() }
    }

    /// Adds a flow, which must load at least one channel, and gives its number.
    pub fn insert(&mut self, loads: Hops<(u32, f64)>, cap: f64) -> u32 {
        let number = self.flows.vacant_key() as u32;
        loads.iter().for_each(|&(channel, _)| self.channels[channel as usize].users.push(number));
        self.changed.push(loads[0].0);
        self.flows.insert(Share { loads, cap, round: 0, is_fixed: false });
        number
    }

    pub fn remove(&mut self, number: u32) {
        for (channel, _) in self.flows.remove(number as usize).loads {
            let users = &mut self.channels[channel as usize].users;
            users.swap_remove(users.iter().position(|&user| user == number).expect("it uses its channels"));
            self.changed.extend((!users.is_empty()).then_some(channel));
        }
    }

    pub fn is_solved(&self) -> bool {
        self.changed.is_empty()
    }

    /// Gives `set` the rate of each flow that shares a channel, at any remove, with one that has come or gone.
    ///
    /// All rates rise together. When a channel is full or a flow is at its cap, those flows stay where they are.
    pub fn solve(&mut self, mut set: impl FnMut(u32, f64)) {
        let (mut flows, mut channels) = std::mem::take(&mut self.open);
        self.reach(&mut flows, &mut channels);
        while !flows.is_empty() {
            let level = |&channel: &u32| self.channels[channel as usize].level();
            let caps = flows.iter().map(|&flow| self.flows[flow as usize].cap);
            let rate = channels.iter().map(level).chain(caps).fold(f64::INFINITY, f64::min);
            for &channel in channels.iter().filter(|channel| level(channel) <= rate * SLACK) {
                self.channels[channel as usize]
                    .users
                    .iter()
                    .for_each(|&user| self.flows[user as usize].is_fixed = true);
            }
            flows.retain(|&number| {
                let flow = &mut self.flows[number as usize];
                flow.is_fixed |= flow.cap <= rate * SLACK;
                if flow.is_fixed {
                    for &(channel, weight) in &flow.loads {
                        let channel = &mut self.channels[channel as usize];
                        channel.room -= weight * rate;
                        (channel.weight, channel.unfixed) = (channel.weight - weight, channel.unfixed - 1);
                    }
                    set(number, rate);
                }
                !flow.is_fixed
            });
            channels.retain(|&channel| self.channels[channel as usize].unfixed > 0);
        }
        channels.clear();
        self.open = (flows, channels);
    }

    /// Finds the flows and channels that are linked to the changed ones, and gives those channels all their room.
    fn reach(&mut self, flows: &mut Vec<u32>, channels: &mut Vec<u32>) {
        self.round += 1;
        while let Some(number) = self.changed.pop() {
            let channel = &mut self.channels[number as usize];
            if std::mem::replace(&mut channel.round, self.round) == self.round || channel.users.is_empty() {
                continue;
            }
            (channel.room, channel.weight, channel.unfixed) = (channel.capacity, 0.0, channel.users.len() as u32);
            channels.push(number);
            for &user in &channel.users {
                let flow = &mut self.flows[user as usize];
                if std::mem::replace(&mut flow.round, self.round) != self.round {
                    flow.is_fixed = false;
                    flows.push(user);
                    self.changed.extend(flow.loads.iter().map(|&(channel, _)| channel));
                }
            }
        }
        for &(channel, weight) in flows.iter().flat_map(|&flow| &self.flows[flow as usize].loads) {
            self.channels[channel as usize].weight += weight;
        }
    }
}

impl Resource {
    /// The rate at which the flows that are not yet fixed would fill it.
    fn level(&self) -> f64 {
        self.room.max(0.0) / self.weight.max(f64::MIN_POSITIVE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rates(shares: &mut MaxMin) -> Vec<(u32, f64)> {
        let mut rates = Vec::new();
        shares.solve(|flow, rate| rates.push((flow, rate)));
        rates.sort_by_key(|&(flow, _)| flow);
        rates
    }

    #[test]
    fn what_one_flow_cannot_use_goes_to_the_others() {
        let mut shares = MaxMin::new([10.0, 4.0].into_iter());
        for (loads, cap) in [(vec![(0, 1.0), (1, 1.0)], 99.0), (vec![(1, 1.0)], 1.0), (vec![(0, 0.5)], 99.0)] {
            shares.insert(loads.into(), cap);
        }
        assert_eq!(rates(&mut shares), [(0, 3.0), (1, 1.0), (2, 14.0)]);
    }

    #[test]
    fn a_change_leaves_the_flows_of_other_channels_alone() {
        let mut shares = MaxMin::new([6.0, 8.0].into_iter());
        let flows = [0, 0, 1].map(|channel| shares.insert(vec![(channel, 1.0)].into(), f64::INFINITY));
        assert_eq!(rates(&mut shares), [(0, 3.0), (1, 3.0), (2, 8.0)]);
        shares.remove(flows[0]);
        assert_eq!(rates(&mut shares), [(1, 6.0)]);
    }
}
