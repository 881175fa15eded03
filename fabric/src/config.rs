//! The settings that both drivers take.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::Span;
use crate::units::Rate;

/// How to run a topology.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    /// Decides every fault.
    pub seed: u64,
    /// The faults that every link starts with. Links inside a switch never have any.
    pub faults: Faults,
    /// What the simulator charges for relaying and combining.
    pub costs: Costs,
    /// Where to write a pcapng of every link.
    pub capture: Option<PathBuf>,
    /// The MTU of the Linux driver's links, if not its own choice.
    pub mtu: Option<u32>,
    /// The most packets that the Linux driver puts in a frame, if not as many as fit.
    pub packets_per_frame: Option<u32>,
    /// The longest train that nodes write in the simulator. Without it they write single packets.
    pub train_bytes: Option<u32>,
    /// Whether switches copy multicast packets.
    pub replicate: bool,
    /// The length of queue past which a switch sets ECN, if not half of a buffer that drops.
    pub ecn_bytes: Option<u64>,
    /// Whether a link's buffer is at the far switch's input, and its sender waits for credit rather than drop.
    pub credit: bool,
    /// Whether nodes may ask for [flows](crate::flow). Only the simulator has them.
    pub flows: bool,
    /// Whether the simulator may give a node's report up to one link's delay late, which lets it run much faster.
    pub looks_ahead: bool,
    /// With adaptive routing, the time in which a switch forgets half of a port's load.
    pub adaptive: Option<Span>,
}

/// The chance of each fault, for each packet on a link.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Faults {
    /// It never arrives.
    pub loss: f64,
    /// It arrives twice.
    pub duplicate: f64,
    /// It is held for a bounded time while others pass.
    pub reorder: f64,
    /// One of its bits is flipped.
    pub corrupt: f64,
    /// The link has failed and carries nothing.
    pub down: bool,
}

/// The simulator's costs. The default is that everything is free.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Costs {
    /// Added once each time that a packet enters a switch from outside.
    pub switch_latency: Span,
    /// Added each time that a packet enters an accelerator.
    pub accelerator_latency: Span,
    /// How fast an accelerator takes packet bytes in, if slower than its port.
    pub accelerator_rate: Option<Rate>,
    /// Makes the links LogGP's. Switches cut through, only payload takes time, and messages take none, since their
    /// endpoints charge for them.
    pub loggp: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            seed: 0,
            faults: Faults::default(),
            costs: Costs::default(),
            capture: None,
            mtu: None,
            packets_per_frame: None,
            train_bytes: None,
            replicate: true,
            ecn_bytes: None,
            credit: false,
            flows: false,
            looks_ahead: false,
            adaptive: None,
        }
    }
}

impl Faults {
    /// Whether anything can go wrong.
    pub fn any(&self) -> bool {
        *self != Self::default()
    }
}
