//! Which endpoint each rank runs on.

use std::collections::BTreeMap;
use std::str::FromStr;

use super::spec::split_list;
use super::{Error, NodeKind, Topology};
use crate::rng::Rng;
use crate::{NodeId, text};

/// A way to put ranks on endpoints.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Placement {
    /// Rank r on endpoint r.
    #[default]
    Packed,
    /// Dealt to the switches in turn, or evenly spaced if there are fewer ranks than switches.
    Spread,
    /// Drawn by the seed.
    Random,
    /// On these endpoints, each a name, a number or a range such as `4-7`.
    List(Vec<String>),
}

impl Topology {
    /// The endpoint of each rank. Without `ranks` there are as many as the placement has room for.
    pub fn place(&self, ranks: Option<usize>, placement: &Placement, seed: u64) -> Result<Vec<NodeId>, Error> {
        let mut nodes = match placement {
            Placement::Packed => self.endpoints().to_vec(),
            Placement::Spread => self.spread(ranks.unwrap_or(usize::MAX)),
            Placement::Random => {
                let mut nodes = self.endpoints().to_vec();
                Rng::new(seed).shuffle(&mut nodes);
                nodes
            }
            Placement::List(items) => self.listed(items)?,
        };
        let (ranks, room) = (ranks.unwrap_or(nodes.len()), nodes.len());
        if ranks == 0 {
            return Err(Error::new("there must be at least 1 rank"));
        }
        if ranks > room {
            let place = if matches!(placement, Placement::List(_)) { "placement" } else { "topology" };
            return Err(Error::new(format!("{ranks} ranks do not fit on the {room} endpoints of the {place}")));
        }
        nodes.truncate(ranks);
        Ok(nodes)
    }

    fn spread(&self, ranks: usize) -> Vec<NodeId> {
        let mut dealt = BTreeMap::<NodeId, usize>::new();
        let mut nodes = self.endpoints().to_vec();
        nodes.sort_by_cached_key(|&node| *dealt.entry(self.switch_of(node)).and_modify(|turn| *turn += 1).or_default());
        if ranks < dealt.len() { (0..ranks).map(|rank| nodes[rank * dealt.len() / ranks]).collect() } else { nodes }
    }

    fn listed(&self, items: &[String]) -> Result<Vec<NodeId>, Error> {
        let mut taken = vec![false; self.endpoints().len()];
        let mut nodes = Vec::new();
        for item in items {
            let [first, last] = self.endpoint_range(item)?;
            for node in (first.0..=last.0).map(NodeId) {
                if std::mem::replace(&mut taken[node.0 as usize], true) {
                    return Err(Error::about(item, format!("the placement lists {:?} twice", self.name(node))));
                }
                nodes.push(node);
            }
        }
        Ok(nodes)
    }

    fn endpoint_range(&self, item: &str) -> Result<[NodeId; 2], Error> {
        let one = |word: &str| {
            let node = self.find(word).or_else(|| word.trim().parse().ok().map(NodeId));
            node.filter(|&node| self.kind(node) == NodeKind::Endpoint)
        };
        let range = || item.split_once('-').and_then(|(first, last)| Some([one(first)?, one(last)?]));
        one(item).map(|node| [node; 2]).or_else(range).filter(|[first, last]| first <= last).ok_or_else(|| {
            let (count, hint) = (self.endpoints().len(), text::suggestion(item, ["packed", "spread", "random"]));
            let choices = format!("packed, spread, random, one of the {count} endpoints or a rising range of them");
            Error::about(item, format!("the placement {item:?} is not {choices}{hint}"))
        })
    }
}

impl FromStr for Placement {
    type Err = Error;

    /// Reads `packed`, `spread`, `random` or a list such as `e0,e4,8-11`.
    fn from_str(text: &str) -> Result<Self, Error> {
        Ok(match text.trim().to_lowercase().as_str() {
            "packed" => Self::Packed,
            "spread" => Self::Spread,
            "random" => Self::Random,
            _ => Self::List(split_list(text).ok_or_else(|| {
                Error::new("the placement is empty; write packed, spread, random or a list such as e0,e4,8-11")
            })?),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn place(ranks: Option<usize>, placement: &str, seed: u64) -> Result<Vec<u32>, String> {
        let nodes = Topology::parse("tree:4x2").unwrap().place(ranks, &placement.parse().unwrap(), seed);
        nodes.map(|nodes| nodes.iter().map(|node| node.0).collect()).map_err(|error| error.to_string())
    }

    #[test]
    fn each_placement_picks_its_endpoints() {
        assert_eq!(place(Some(3), "packed", 0).unwrap(), [0, 1, 2]);
        assert_eq!(place(Some(2), "Spread", 0).unwrap(), [0, 4]);
        assert_eq!(place(None, "spread", 0).unwrap(), [0, 2, 4, 6, 1, 3, 5, 7]);
        assert_eq!(place(None, "E7, 0, e2-e4", 0).unwrap(), [7, 0, 2, 3, 4]);
        assert_eq!(place(None, "random", 1), place(None, "random", 1));
        assert_ne!(place(None, "random", 1), place(None, "random", 2));
    }

    #[test]
    fn a_placement_that_cannot_be_kept_says_why() {
        for (ranks, placement, cause) in [
            (Some(9), "packed", "9 ranks do not fit on the 8"),
            (Some(0), "spread", "at least 1"),
            (None, "1,0-2", "\"e1\" twice"),
            (None, "s0", "one of the 8 endpoints"),
            (None, "0-4000000000", "one of the 8 endpoints"),
            (None, "sprad", "did you mean \"spread\""),
        ] {
            let error = place(ranks, placement, 0).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
    }
}
