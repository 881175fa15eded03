//! Scenarios for co-simulated nodes: the usual ones, cut down to what those nodes offer.

use genz_collective::{CollectiveParams, GroupPlan};
use genz_fabric::rng::Rng;
use genz_fabric::topology::{NodeKind, Topology};
use genz_lab::cosim::{Feature, Offer};
use genz_lab::scenario::{Group, Lateness, Model, Workload};
use genz_lab::{Algorithm, Error, Result, Scenario, Skew, Transfer};
use genz_reduce::Reduction;
use genz_runtime::CheckedScenario;

use super::{Generator, TIMEOUT, scenario};

/// How many scenarios a seed may draw to find one that suits its nodes.
const DRAWS: usize = 2000;
/// The features that the protocol of co-simulation lets a member show.
const OF_MEMBERS: [Feature; 3] = [Feature::Groups, Feature::Encapsulation, Feature::Algorithms];

/// The first scenario that the seed draws in which each of these nodes has a place within its limits.
pub fn offered(seed: u64, offers: &[(String, Offer)]) -> Result<Scenario> {
    let mut random = Generator(Rng::new(seed));
    let mut draw = || {
        let mut drawn = Some(scenario(random.0.below(1 << 53))).filter(|drawn| drawn.model == Model::Packet)?;
        let topology = Topology::parse(&drawn.topology).expect("the shapes are all valid");
        for (node, offer) in offers {
            random.narrow(&mut drawn, offer, topology.kind(topology.find(node)?) == NodeKind::Endpoint);
        }
        suits(&drawn, offers).then_some(drawn)
    };
    (0..DRAWS).find_map(|_| draw()).ok_or_else(|| {
        let names = Vec::from_iter(offers.iter().map(|(node, _)| &**node)).join(" and ");
        Error::input(format_args!(
            "none of {DRAWS} fabrics has work for {names} within the offer; most have the accelerator a0 and the member e0"
        ))
    })
}

fn suits(scenario: &Scenario, offers: &[(String, Offer)]) -> bool {
    let Ok(mut checked) = CheckedScenario::new(scenario) else { return false };
    checked.has_strangers = true;
    let Ok(plans) = checked.plans() else { return false };
    offers.iter().all(|(node, offer)| {
        let fits = |plan: &GroupPlan| {
            let (_, vertex) = plan.vertices().find(|&(number, _)| plan.name(number).eq_ignore_ascii_case(node))?;
            let is_within = vertex.children.len() <= offer.children as usize
                && plan.window <= offer.window
                && plan.lanes <= offer.lanes;
            Some(is_within && (plan.is_accelerated() || offer.features.contains(&Feature::Algorithms)))
        };
        let places = Vec::from_iter(plans.iter().filter_map(|(_, plan)| fits(plan)));
        let is_offered = checked.job_set.jobs.iter().all(|job| offer.lacks(&job.posting.params).is_none());
        is_offered && !places.is_empty() && !places.contains(&false)
    })
}

impl Generator {
    fn narrow(&mut self, scenario: &mut Scenario, offer: &Offer, is_member: bool) {
        let lacks = |feature| !offer.features.contains(&feature) || is_member && !OF_MEMBERS.contains(&feature);
        scenario.train_size = None;
        if offer.window < u32::MAX {
            scenario.window = Some(scenario.window.unwrap_or(u32::MAX).min(offer.window).min(64));
        }
        if lacks(Feature::Groups) {
            scenario.groups.truncate(1);
        }
        if lacks(Feature::Encapsulation) {
            scenario.groups.iter_mut().for_each(|group| group.encapsulate = false);
        }
        if lacks(Feature::Algorithms) {
            (scenario.trees, scenario.slots, scenario.slot_fallback) = Default::default();
        }
        if lacks(Feature::Failures) {
            (scenario.kills, scenario.recover) = Default::default();
            scenario.faults.retain(|fault| !fault.down && fault.loss < 1.0);
        }
        for workload in &mut scenario.workloads {
            self.narrow_data(workload, offer);
            workload.outstanding = workload.outstanding.min(offer.lanes);
            if lacks(Feature::Groups) {
                (workload.group, workload.concurrent) = (Group::ALL.into(), false);
            }
            if lacks(Feature::Algorithms) {
                (workload.algorithm, workload.transfer, workload.tiles) =
                    (Algorithm::Accelerator, Transfer::Inline, None);
            }
            if lacks(Feature::Algorithms) || lacks(Feature::Groups) || is_member {
                workload.counts = None;
            }
            if lacks(Feature::Skew) {
                workload.skew = Skew::Wait;
            }
            if lacks(Feature::Aborts) {
                workload.aborts.clear();
            }
            if lacks(Feature::Mismatches) {
                workload.dissent.clear();
            }
            if lacks(Feature::Timeouts) {
                workload.late.retain(|late| !matches!(late.by, Lateness::Fixed(by) if by >= TIMEOUT));
            }
        }
    }

    /// Draws the collective, its type and its operator again, unless they are offered.
    fn narrow_data(&mut self, workload: &mut Workload, offer: &Offer) {
        let Workload { collective, data_type, op, .. } = *workload;
        if offer.lacks(&CollectiveParams { data_type, op, ..CollectiveParams::new(collective, 0) }).is_none() {
            return;
        }
        (workload.dissent, workload.counts) = Default::default();
        if !offer.kinds.contains(&collective) {
            workload.collective = self.one_of(&offer.kinds);
        }
        let is_filtered = workload.collective.is_filtered();
        workload.filter = workload.filter.take().filter(|_| is_filtered);
        let pairs = offer.types.iter().flat_map(|&data_type| offer.ops.iter().map(move |&op| (data_type, op)));
        let pairs = Vec::from_iter(pairs.filter(|&(data_type, op)| Reduction::new(data_type, op, None).is_ok()));
        if !pairs.is_empty() {
            (workload.data_type, workload.op) = self.one_of(&pairs);
        }
    }
}
