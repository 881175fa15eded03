//! The limits on what a user may ask for. Each is set above real use, and passing one is refused at once, by name.

use thiserror::Error;

/// A named upper bound.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limit {
    /// What is counted, in the plural.
    pub what: &'static str,
    /// The most that is allowed.
    pub max: u64,
}

/// Something asked for more than a [`Limit`] allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Error)]
#[error("{asked} {} is over the limit of {}", limit.what, limit.max)]
pub struct Exceeded {
    /// The limit that was passed.
    pub limit: Limit,
    /// How much was asked for.
    pub asked: u64,
}

impl Limit {
    /// Refuses more than the limit.
    pub fn check(self, asked: u64) -> Result<(), Exceeded> {
        if asked <= self.max { Ok(()) } else { Err(Exceeded { limit: self, asked }) }
    }
}

/// Endpoints in one topology, and so members of one group.
pub const ENDPOINTS: Limit = Limit { what: "endpoints", max: 1 << 20 };
/// Switches in one topology.
pub const SWITCHES: Limit = Limit { what: "switches", max: 1 << 16 };
/// Subnets: a subnet id has 16 bits.
pub const SUBNETS: Limit = Limit { what: "subnets", max: 1 << 16 };
/// Links between switches.
pub const TRUNKS: Limit = Limit { what: "links between switches", max: 1 << 22 };
/// Levels of a tree, or dimensions of a mesh or torus.
pub const LEVELS: Limit = Limit { what: "levels or dimensions", max: 32 };
/// Links of one endpoint.
pub const ENDPOINT_LINKS: Limit = Limit { what: "links of one endpoint", max: 16 };
/// How many links one link may count as.
pub const LINK_WIDTH: Limit = Limit { what: "parallel links in a link's width", max: 1 << 10 };
/// The length of a node's or a host's name.
pub const NAME_BYTES: Limit = Limit { what: "bytes in a name", max: 64 };
/// Nodes that one machine runs as processes.
pub const PROCESSES: Limit = Limit { what: "nodes on namespaces", max: 1 << 12 };
/// One rank's input or result.
pub const VECTOR_BYTES: Limit = Limit { what: "bytes in one rank's vector", max: 1 << 34 };
/// Packets in flight for one collective or to one peer.
pub const WINDOW: Limit = Limit { what: "packets in a window", max: 1 << 20 };
/// Groups on one fabric at one time.
pub const GROUPS: Limit = Limit { what: "groups", max: 1 << 16 };
/// The `count` of a collective: the wire has 32 bits for it.
pub const ELEMENTS: Limit = Limit { what: "elements in a count", max: u32::MAX as u64 };
/// Workloads in one scenario.
pub const WORKLOADS: Limit = Limit { what: "workloads", max: 1 << 12 };
/// The members of all of a scenario's groups, or of all its workloads, added up.
pub const LISTED_RANKS: Limit = Limit { what: "ranks in groups or workloads", max: 1 << 24 };
/// Faults in one scenario.
pub const FAULTS: Limit = Limit { what: "faults", max: 1 << 8 };
/// Iterations of one workload, over all rounds.
pub const ITERATIONS: Limit = Limit { what: "iterations", max: 1 << 40 };
/// Iterations of one workload that a rank keeps posted at once.
pub const OUTSTANDING: Limit = Limit { what: "outstanding collectives", max: 1 << 10 };
/// A topology, scenario, schedule or table of arrivals.
pub const FILE_BYTES: Limit = Limit { what: "bytes in a text file", max: 1 << 28 };
/// Runs in one sweep of `genz bench`.
pub const SWEEP_RUNS: Limit = Limit { what: "runs in a sweep", max: 1 << 20 };
/// Ranks times the pieces that each handles, in one collective by a host algorithm. It does not bind a ring.
pub const SCHEDULE_PIECES: Limit = Limit { what: "pieces in its ranks' schedules", max: 1 << 20 };
/// The same in a ring, whose schedule is made a leg at a time. That of 16,384 ranks just fits.
pub const RING_PIECES: Limit = Limit { what: "pieces in its ranks' schedules", max: 1 << 28 };
/// The steps of all the ranks in one collective by a custom algorithm. A ring of 1,024 ranks fits.
pub const CUSTOM_STEPS: Limit = Limit { what: "steps in a custom algorithm", max: 1 << 23 };
/// Trees that one group's all-reduces are striped over.
pub const TREES: Limit = Limit { what: "trees", max: 64 };
/// Collectives of one group that a member has posted, counted from its oldest unfinished one.
pub const OPEN_COLLECTIVES: Limit = Limit { what: "open collectives in a group", max: 1 << 12 };
/// The number of a group's first collective. The rest of the 64 bits is for those that follow.
pub const FIRST_COLLECTIVE: Limit = Limit { what: "collectives before a group's first", max: 1 << 63 };
/// Pieces of a pipelined schedule: the field has 24 bits.
pub const TILES: Limit = Limit { what: "tiles", max: (1 << 24) - 1 };
/// Background TCP flows in one scenario. Each has a port number, and half a mebibyte of buffers.
pub const FLOWS: Limit = Limit { what: "background flows", max: 1 << 12 };
/// The nodes of all the ranks of a trace, added up.
pub const TRACE_NODES: Limit = Limit { what: "nodes in a trace", max: 1 << 25 };
/// One record of a Chakra file.
pub const TRACE_RECORD_BYTES: Limit = Limit { what: "bytes in a record", max: 1 << 26 };
/// The computation of a trace, from its start to its end. The fabric's clock has room for 213 days.
pub const TRACE_HOURS: Limit = Limit { what: "hours of computation", max: 240 };
