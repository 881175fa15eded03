//! What a campaign tests: this project's nodes, perhaps with a planted bug, or with someone else's among them.

use genz_accelerator::Defect;
use genz_lab::cosim::{Cosim, Offer};
use genz_lab::{Result, Scenario};
use genz_runtime::cosim::Lockstep;

use super::generate;

/// The default is this project's nodes as they are.
#[derive(Clone, Debug, Default)]
pub struct Subject {
    /// A bug to plant in this project's accelerators.
    pub defect: Option<Defect>,
    /// Whether the paths that packets show are counted too.
    pub watches_packets: bool,
    pub(super) cosims: Vec<Cosim>,
    offers: Vec<(String, Offer)>,
}

impl Subject {
    /// With a bug in the accelerators.
    pub fn planted(defect: Defect) -> Self {
        Self { defect: Some(defect), ..Self::default() }
    }

    /// With these in the place of this project's nodes. Each is started once here, for its offer.
    pub fn with_cosims(cosims: Vec<Cosim>) -> Result<Self> {
        let offer = |cosim: &Cosim| Ok((cosim.node().to_owned(), Lockstep::start(cosim)?.offer().clone()));
        Ok(Self { offers: cosims.iter().map(offer).collect::<Result<_>>()?, cosims, ..Self::default() })
    }

    /// The scenario of a seed. It gives each co-simulated node work, and only what that offers.
    pub fn scenario(&self, seed: u64) -> Result<Scenario> {
        if self.offers.is_empty() { Ok(generate::scenario(seed)) } else { generate::offered(seed, &self.offers) }
    }
}
