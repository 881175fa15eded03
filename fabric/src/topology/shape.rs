//! The regular topologies: how they are written, wired and routed.
//!
//! Everything here counts switches from 0. Wiring and routing sit together because a route is the index of a
//! neighbour in the order that wiring gives.

use std::fmt;
use std::str::FromStr;

use serde::Deserialize;

use crate::limits;
use crate::rng::mix;
use crate::text::{self, Error};

/// A regular topology.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub enum Shape {
    /// The fan-out of each level from the root, ending with the endpoints on a leaf. A star has one level. Switches
    /// are numbered level by level.
    Tree(Vec<u32>),
    /// Every leaf is linked to every spine. The leaves are numbered first.
    Clos {
        /// Switches with endpoints.
        leaves: u32,
        /// Endpoints on each leaf.
        endpoints: u32,
        /// Switches without.
        spines: u32,
    },
    /// Three levels of switches with this many ports each, numbered edge, aggregation, core.
    FatTree(u32),
    /// A mesh, a torus or a ring, with a switch for each endpoint. They are numbered along the first dimension first.
    Grid {
        /// The length of each dimension: columns, then rows.
        sizes: Vec<u32>,
        /// Whether the ends of each dimension are joined.
        wraps: bool,
    },
    /// Servers with a switch inside each. Every endpoint also has a link to its rail, which joins those that have the
    /// same place in their servers. The servers' switches are numbered first, then the leaves, then the spines.
    Rail {
        /// How many servers there are.
        servers: u32,
        /// Endpoints in each, and so rails.
        endpoints: u32,
        /// The servers on one leaf of a rail.
        per_leaf: u32,
        /// Switches that join all the leaves. With none, each rail is one switch, linked to every other.
        spines: u32,
    },
}

impl Shape {
    /// The numbers of endpoints, switches, and links between switches.
    pub(super) fn counts(&self) -> (u64, u64, u64) {
        let product = |sizes: &[u32]| sizes.iter().fold(1u64, |product, &size| product.saturating_mul(size.into()));
        match *self {
            Self::Tree(ref fans) => {
                let switches = (0..fans.len()).fold(0u64, |sum, level| sum.saturating_add(product(&fans[..level])));
                (product(fans), switches, switches.saturating_sub(1))
            }
            Self::Clos { leaves, endpoints, spines } => {
                (product(&[leaves, endpoints]), u64::from(leaves) + u64::from(spines), product(&[leaves, spines]))
            }
            Self::Rail { servers, endpoints, per_leaf, spines } => {
                let leaves = product(&[servers.div_ceil(per_leaf.max(1)), endpoints]);
                let trunks = leaves.saturating_mul(if spines == 0 { leaves / 2 } else { spines.into() });
                (product(&[servers, endpoints]), leaves.saturating_add(u64::from(servers) + u64::from(spines)), trunks)
            }
            Self::FatTree(k) => (product(&[k, k / 2, k / 2]), product(&[5, k / 2, k / 2]), product(&[k, k, k / 2])),
            Self::Grid { ref sizes, .. } => {
                (product(sizes), product(sizes), product(sizes).saturating_mul(sizes.len() as u64))
            }
        }
    }

    /// Refuses a shape that is degenerate or over a limit, before anything is allocated for it.
    pub(super) fn check(&self) -> Result<(), Error> {
        let (endpoints, switches, trunks) = self.counts();
        match self {
            Self::FatTree(k) if k % 2 == 1 => return Err(Error::new(format!("{self} needs an even number of ports"))),
            Self::Tree(sizes) | Self::Grid { sizes, .. } => limits::LEVELS.check(sizes.len() as u64)?,
            _ => {}
        }
        if endpoints == 0
            || switches == 0
            || matches!(self, Self::Clos { spines: 0, .. } | Self::Rail { per_leaf: 0, .. })
        {
            return Err(Error::new(format!("every number in {self} must be at least 1")));
        }
        limits::ENDPOINTS.check(endpoints)?;
        limits::SWITCHES.check(switches)?;
        Ok(limits::TRUNKS.check(trunks)?)
    }

    /// The switch that an endpoint is on.
    pub(super) fn switch_of(&self, endpoint: u32) -> u32 {
        match *self {
            Self::Tree(ref fans) => {
                let (endpoints, switches, _) = self.counts();
                let fan = fans[fans.len() - 1];
                switches as u32 - endpoints as u32 / fan + endpoint / fan
            }
            Self::Clos { endpoints, .. } => endpoint / endpoints,
            Self::FatTree(k) => endpoint / (k / 2),
            Self::Grid { .. } => endpoint,
            Self::Rail { servers, endpoints, per_leaf, .. } => {
                servers + endpoint / endpoints / per_leaf * endpoints + endpoint % endpoints
            }
        }
    }

    /// The switch inside an endpoint's server, if it has one.
    pub(super) fn local_switch_of(&self, endpoint: u32) -> Option<u32> {
        if let Self::Rail { endpoints, .. } = *self { Some(endpoint / endpoints) } else { None }
    }

    /// How many links a link between two switches counts as.
    pub(super) fn trunk_width(&self) -> u32 {
        match *self {
            // Enough for every endpoint to send evenly to all the rails.
            Self::Rail { servers, endpoints, spines: 0, .. } => servers.div_ceil(endpoints),
            _ => 1,
        }
    }

    /// The switches next to one, in the order of its ports.
    pub(super) fn neighbours(&self, switch: u32) -> Vec<u32> {
        match *self {
            Self::Tree(ref fans) => {
                let at = TreeSwitch::of(fans, switch);
                let parent = (at.level > 0).then(|| {
                    let fan = fans[at.level - 1];
                    at.first - at.width / fan + at.index / fan
                });
                let children = if at.level + 1 < fans.len() { fans[at.level] } else { 0 };
                let first_child = at.first + at.width + at.index * children;
                parent.into_iter().chain(first_child..first_child + children).collect()
            }
            Self::Clos { leaves, spines, .. } if switch < leaves => (leaves..leaves + spines).collect(),
            Self::Clos { leaves, .. } => (0..leaves).collect(),
            Self::Rail { servers, .. } if switch < servers => Vec::new(),
            Self::Rail { servers, endpoints, spines: 0, .. } => {
                (servers..servers + endpoints).filter(|&other| other != switch).collect()
            }
            Self::Rail { servers, .. } => {
                self.rails().neighbours(switch - servers).into_iter().map(|at| servers + at).collect()
            }
            Self::FatTree(k) => {
                let (half, level) = (k / 2, k * k / 2);
                let row = |first: u32| first..first + half;
                match FatTreeSwitch::of(k, switch) {
                    FatTreeSwitch::Edge { pod, .. } => row(level + pod * half).collect(),
                    FatTreeSwitch::Aggregation { pod, plane } => {
                        row(pod * half).chain(row(2 * level + plane * half)).collect()
                    }
                    FatTreeSwitch::Core { plane, .. } => (0..k).map(|pod| level + pod * half + plane).collect(),
                }
            }
            Self::Grid { ref sizes, wraps } => {
                let mut neighbours: Vec<u32> = (dimensions(sizes).collect::<Vec<_>>().into_iter().rev())
                    .flat_map(|dim| [false, true].map(|forward| dim.step(switch, forward, wraps)))
                    .flatten()
                    .collect();
                // Around a dimension of two, both ways lead to the same switch.
                neighbours.dedup();
                neighbours
            }
        }
    }

    /// The Clos that a rail shape's leaves and spines form.
    fn rails(&self) -> Self {
        let Self::Rail { servers, endpoints, per_leaf, spines } = *self else { unreachable!("{self} has no rails") };
        Self::Clos { leaves: servers.div_ceil(per_leaf) * endpoints, endpoints: per_leaf, spines }
    }

    /// The next step of a shortest path between two different switches. Among paths of equal cost, `ecmp_key` chooses
    /// one, and in a grid the `source` address does too.
    ///
    /// Upward, folded Clos networks choose by destination ("D-mod-k"), under which no two flows of a shift
    /// permutation share a link. Hashing would make them collide, and lose about half of the bisection.
    #[inline]
    pub(crate) fn route(&self, from: u32, to: u32, ecmp_key: u32, source: u32) -> NextHop {
        debug_assert_ne!(from, to, "a switch delivers to its own nodes without a route");
        match *self {
            Self::Tree(ref fans) => {
                let (here, there) = (TreeSwitch::of(fans, from), TreeSwitch::of(fans, to));
                if there.level <= here.level {
                    return NextHop::Port(0);
                }
                let fan = fans[here.level];
                let child = there.index / (there.width / (here.width * fan));
                NextHop::Port(if child / fan == here.index { u32::from(here.level > 0) + child % fan } else { 0 })
            }
            Self::Clos { leaves, spines, .. } => NextHop::Port(match (from < leaves, to < leaves) {
                (true, true) => ecmp_key % spines,
                (true, false) => to - leaves,
                (false, true) => to,
                (false, false) => ecmp_key % leaves,
            }),
            Self::Rail { servers, .. } if from.min(to) < servers => NextHop::None,
            Self::Rail { servers, spines: 0, .. } => NextHop::Port(to - servers - u32::from(to > from)),
            // The endpoints on a leaf are a server's length apart, so it is their servers that take turns at the spines.
            Self::Rail { servers, endpoints, .. } => {
                self.rails().route(from - servers, to - servers, ecmp_key / endpoints + ecmp_key % endpoints, source)
            }
            Self::FatTree(k) => {
                NextHop::Port(FatTreeSwitch::of(k, from).port_toward(FatTreeSwitch::of(k, to), k, ecmp_key))
            }
            Self::Grid { ref sizes, wraps } => {
                let hash = mix(u64::from(source) << 32 | u64::from(ecmp_key));
                let open = || dimensions(sizes).filter(|dim| dim.position(from) != dim.position(to));
                let dim = if hash & 1 == 0 { open().next() } else { open().last() };
                let next = dim.and_then(|dim| dim.toward(from, to, wraps, hash & 2 == 0));
                NextHop::Switch(next.unwrap_or(to))
            }
        }
    }
}

/// Where a route goes next.
pub(crate) enum NextHop {
    /// Out of the port with this index.
    Port(u32),
    /// To this neighbour.
    Switch(u32),
    /// No links lead there.
    None,
}

const EXAMPLES: [(&str, &str); 8] = [
    ("star", "star:16"),
    ("tree", "tree:4x8"),
    ("clos", "clos:32x16x8"),
    ("fat-tree", "fat-tree:4"),
    ("ring", "ring:8"),
    ("mesh", "mesh:4x4"),
    ("torus", "torus:8x8"),
    ("rail", "rail:8x4"),
];

impl FromStr for Shape {
    type Err = Error;

    fn from_str(written: &str) -> Result<Self, Error> {
        let lower = written.to_lowercase();
        let (name, numbers) = lower.split_once(':').unwrap_or((&lower, ""));
        let name = name.trim().replace(['_', ' '], "-").replace("fattree", "fat-tree");
        let Some((_, example)) = EXAMPLES.into_iter().find(|&(known, _)| known == name) else {
            let examples = EXAMPLES.map(|(_, example)| example).join(", ");
            let hint = text::suggestion(&name, EXAMPLES.map(|(known, _)| known));
            return Err(Error::new(format!("{written:?} is not a topology like {examples} or a .toml file{hint}")));
        };
        let sizes: Result<Vec<u32>, _> = numbers.split(['x', '×', '*']).map(|size| size.trim().parse()).collect();
        let shape = match (name.as_str(), sizes.as_deref()) {
            ("star", Ok(sizes @ [_])) | ("tree", Ok(sizes)) => Self::Tree(sizes.to_vec()),
            ("clos", Ok(&[leaves, endpoints, spines])) => Self::Clos { leaves, endpoints, spines },
            ("rail", Ok(&[servers, endpoints])) => Self::Rail { servers, endpoints, per_leaf: servers, spines: 0 },
            ("rail", Ok(&[servers, endpoints, per_leaf, spines @ 1..=u32::MAX])) => {
                Self::Rail { servers, endpoints, per_leaf, spines }
            }
            ("fat-tree", Ok(&[k])) => Self::FatTree(k),
            ("ring", Ok(sizes @ [_])) | ("torus", Ok(sizes)) => Self::Grid { sizes: sizes.to_vec(), wraps: true },
            ("mesh", Ok(sizes)) => Self::Grid { sizes: sizes.to_vec(), wraps: false },
            _ => {
                let most = limits::ENDPOINTS.max;
                let remedy = format!("write it like {example}, within the limit of {most} endpoints");
                return Err(Error::new(format!("{written:?} is not a {name}; {remedy}")));
            }
        };
        shape.check().map(|()| shape)
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, sizes) = match *self {
            Self::Tree(ref fans) => (if fans.len() == 1 { "star" } else { "tree" }, fans.clone()),
            Self::Clos { leaves, endpoints, spines } => ("clos", vec![leaves, endpoints, spines]),
            Self::Rail { servers, endpoints, spines: 0, .. } => ("rail", vec![servers, endpoints]),
            Self::Rail { servers, endpoints, per_leaf, spines } => ("rail", vec![servers, endpoints, per_leaf, spines]),
            Self::FatTree(k) => ("fat-tree", vec![k]),
            Self::Grid { ref sizes, wraps: true } => (if sizes.len() == 1 { "ring" } else { "torus" }, sizes.clone()),
            Self::Grid { ref sizes, wraps: false } => ("mesh", sizes.clone()),
        };
        f.pad(&format!("{name}:{}", sizes.iter().map(u32::to_string).collect::<Vec<_>>().join("x")))
    }
}

impl TryFrom<String> for Shape {
    type Error = Error;
    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}

/// A switch of a tree: number `index` of the `width` on its level, which starts at switch `first`.
struct TreeSwitch {
    level: usize,
    first: u32,
    width: u32,
    index: u32,
}

impl TreeSwitch {
    fn of(fans: &[u32], switch: u32) -> Self {
        let (mut level, mut first, mut width) = (0, 0, 1);
        while switch >= first + width {
            first += width;
            width *= fans[level];
            level += 1;
        }
        Self { level, first, width, index: switch - first }
    }
}

/// A switch of a fat tree. The aggregation switches of one plane, one from each pod, share that plane's cores.
#[derive(Clone, Copy)]
enum FatTreeSwitch {
    Edge { pod: u32, index: u32 },
    Aggregation { pod: u32, plane: u32 },
    Core { plane: u32, index: u32 },
}

impl FatTreeSwitch {
    fn of(k: u32, switch: u32) -> Self {
        let (row, column) = (switch / (k / 2), switch % (k / 2));
        match row {
            _ if row < k => Self::Edge { pod: row, index: column },
            _ if row < 2 * k => Self::Aggregation { pod: row - k, plane: column },
            _ => Self::Core { plane: row - 2 * k, index: column },
        }
    }

    fn port_toward(self, to: Self, k: u32, ecmp_key: u32) -> u32 {
        use FatTreeSwitch::{Aggregation, Core, Edge};
        let half = k / 2;
        let (any_down, any_up) = (ecmp_key % half, half + ecmp_key / half % half);
        match (self, to) {
            (Edge { .. }, Edge { .. }) => ecmp_key % half,
            (Edge { .. }, Aggregation { plane, .. } | Core { plane, .. }) => plane,
            (Aggregation { pod, .. }, Edge { pod: theirs, index }) if pod == theirs => index,
            (Aggregation { .. }, Edge { .. }) => any_up,
            (Aggregation { plane, .. }, Aggregation { plane: theirs, .. }) if plane == theirs => any_up,
            (Aggregation { plane, .. }, Core { plane: theirs, index }) if plane == theirs => half + index,
            (Aggregation { .. }, _) => any_down,
            (Core { .. }, Edge { pod, .. } | Aggregation { pod, .. }) => pod,
            (Core { .. }, Core { .. }) => ecmp_key % k,
        }
    }
}

/// One dimension of a grid.
#[derive(Clone, Copy)]
struct Dimension {
    size: u32,
    stride: u32,
}

fn dimensions(sizes: &[u32]) -> impl Iterator<Item = Dimension> {
    sizes.iter().scan(1, |next, &size| Some(Dimension { size, stride: std::mem::replace(next, *next * size) }))
}

impl Dimension {
    fn position(self, switch: u32) -> u32 {
        switch / self.stride % self.size
    }

    fn step(self, switch: u32, forward: bool, wraps: bool) -> Option<u32> {
        let here = self.position(switch);
        let there = (here + if forward { 1 } else { self.size - 1 }) % self.size;
        let exists = there != here && (wraps || (there > here) == forward);
        exists.then(|| switch - here * self.stride + there * self.stride)
    }

    fn toward(self, from: u32, to: u32, wraps: bool, forward_on_tie: bool) -> Option<u32> {
        let (here, there) = (self.position(from), self.position(to));
        let ahead = (there + self.size - here) % self.size;
        let forward = if wraps { 2 * ahead < self.size + u32::from(forward_on_tie) } else { there > here };
        self.step(from, forward, wraps)
    }
}
