//! What goes wrong in a seed's scenario.

use genz_collective::CollectiveParams;
use genz_fabric::topology::{NodeKind, Topology};
use genz_lab::scenario::{Abort, Dissent, Fault, Kill, Late, Workload};
use genz_lab::{Algorithm, DataType, Kind, Op, Scenario, Span};

use super::{Generator, TIMEOUT};

/// In the order in which they are added to a scenario.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Trouble {
    Timeout,
    Aborts,
    Mismatch,
    Flap,
    Failure,
}

impl Generator {
    /// Adds up to three. After a failure the survivors often make their groups again, and go on.
    pub(super) fn troubles(&mut self, scenario: &mut Scenario, topology: &Topology) {
        use Trouble::*;
        let odds = [[Timeout].as_slice(), &[Aborts; 4], &[Mismatch; 2], &[Flap; 2], &[Failure; 9]].concat();
        let mut troubles =
            Vec::from_iter((0..self.one_of(&[0, 0, 0, 1, 1, 1, 1, 2, 2, 3])).map(|_| self.one_of(&odds)));
        troubles.sort();
        troubles.dedup_by(|one, other| one == other && *one < Flap);
        scenario.recover = self.chance(if troubles.last() >= Some(&Flap) { 0.65 } else { 0.15 });
        if scenario.recover && self.chance(0.3) {
            // A manager that is this quick leaves packets of the old epoch on their way.
            (scenario.detect, scenario.replan) = (Span::ZERO, Span::from_ns(self.within(0, 300).into()));
            self.lengthen(scenario);
        } else if self.chance(0.7) {
            [scenario.detect, scenario.replan] = [(); 2].map(|()| self.moment() / self.one_of(&[1, 4, 1000]));
        }
        for &trouble in &troubles {
            match trouble {
                Timeout => self.timeout(scenario),
                Aborts => self.aborts(scenario),
                Mismatch => self.mismatch(scenario),
                Flap => self.flap(scenario, topology),
                Failure => self.failure(scenario, topology),
            }
        }
        if troubles.contains(&Failure) && self.chance(0.5) {
            let mut after = self.workload(&scenario.groups[0]);
            after.regroup = true;
            scenario.workloads.push(after);
        }
    }

    pub(super) fn link_faults(&mut self, scenario: &mut Scenario, topology: &Topology) {
        let mut fault = Fault::default();
        fault.loss = self.one_of(&[0.0, 0.01, 0.03, 0.1, 0.2]);
        fault.duplicate = self.one_of(&[0.0, 0.0, 0.02, 0.2]);
        fault.reorder = self.one_of(&[0.0, 0.0, 0.05, 0.3]);
        fault.corrupt = self.one_of(&[0.0, 0.0, 0.01, 0.05]);
        fault.link = self.maybe(0.15, |random| random.link(topology));
        if fault.loss + fault.corrupt > 0.04 || self.chance(0.3) {
            fault.until = Some(Span::from_us(self.within(20, 2500).into()));
        }
        scenario.faults.extend(Some(fault).filter(|fault| *fault != Fault::default()));
        if self.chance(0.1) {
            let mut outage = self.outage(topology);
            outage.until = Some(outage.from + Span::from_ns(1) + self.moment());
            scenario.faults.push(outage);
        }
        // A queue this short drops packets when several ports feed one.
        scenario.buffer = self.maybe(0.08, |random| random.one_of(&[1024, 4096]));
    }

    fn link(&mut self, topology: &Topology) -> String {
        let switch = self.one_of(topology.switches());
        let is_trunk = !topology.trunks(switch).is_empty() && self.chance(0.5);
        let ports = if is_trunk { topology.trunks(switch) } else { topology.ports(switch) };
        let links: Vec<_> = ports.iter().map(|port| port.link).filter(|&link| !topology.link(link).internal).collect();
        topology.link_name(self.one_of(&links))
    }

    fn outage(&mut self, topology: &Topology) -> Fault {
        let mut outage = Fault::default();
        (outage.link, outage.from, outage.down) = (Some(self.link(topology)), self.moment(), true);
        outage
    }

    /// One of the workloads, and its group's members.
    fn any_workload<'a>(&mut self, scenario: &'a mut Scenario) -> (&'a mut Workload, &'a [u32]) {
        let nth = self.0.below(scenario.workloads.len() as u64) as usize;
        let workload = &mut scenario.workloads[nth];
        let group =
            scenario.groups.iter().find(|group| group.name == workload.group).expect("every workload has a group");
        (workload, &group.ranks)
    }

    fn aborts(&mut self, scenario: &mut Scenario) {
        for _ in 0..self.one_of(&[1, 1, 2, 4]) {
            let (workload, members) = self.any_workload(scenario);
            let abort = if self.chance(0.35) { Abort::all } else { Abort::one };
            workload.aborts.push(abort(self.one_of(members), self.moment()));
            // A scenario file lists them by kind, and must give the same scenario back.
            workload.aborts.sort_by_key(|abort| abort.all);
        }
    }

    fn mismatch(&mut self, scenario: &mut Scenario) {
        let (workload, members) = self.any_workload(scenario);
        let params = CollectiveParams::new(workload.collective, 0);
        let other_root = members.iter().find(|&&rank| Some(rank) != workload.root);
        let other_type = if workload.data_type == DataType::U32 { "i32" } else { "u32" };
        let has_data = params.kind != Kind::Barrier;
        let choices = [
            (has_data && workload.counts.is_none())
                .then(|| ("count", (workload.count + self.one_of(&[1, 100])).to_string())),
            (has_data && workload.op != Op::ReproSum).then(|| ("type", other_type.into())),
            params.reduces().then(|| ("op", if workload.op == Op::Min { "max" } else { "min" }.into())),
            other_root.filter(|_| params.is_rooted()).map(|root| ("root", root.to_string())),
            (workload.algorithm == Algorithm::Accelerator && workload.filter.is_none() && workload.counts.is_none())
                .then(|| ("collective", if params.kind == Kind::AllReduce { "reduce" } else { "all-reduce" }.into())),
        ];
        let choices: Vec<(&str, String)> = choices.into_iter().flatten().collect();
        if members.len() > 1 && !choices.is_empty() {
            let (key, value) = self.0.pick(&choices);
            workload.dissent.push(Dissent::new(self.one_of(members), *key, value));
        }
    }

    /// Takes one link down and up again, several times.
    fn flap(&mut self, scenario: &mut Scenario, topology: &Topology) {
        let mut outage = self.outage(topology);
        for _ in 0..self.within(2, 5) {
            let until = outage.from + Span::from_ns(1) + self.moment();
            outage.until = Some(until);
            scenario.faults.push(outage.clone());
            outage.from = until + Span::from_ns(1) + self.moment();
        }
    }

    /// Kills a node or cuts a link for good, or has a link lose everything while it stays up.
    fn failure(&mut self, scenario: &mut Scenario, topology: &Topology) {
        let serves = |switch| {
            scenario.accelerators.as_ref().is_none_or(|list| list.split(',').any(|name| name == topology.name(switch)))
        };
        let accelerators: Vec<_> =
            topology.accelerators().iter().copied().filter(|&node| serves(topology.switch_of(node))).collect();
        let switches = topology.switches();
        let hubs = Vec::from_iter(switches.iter().copied().filter(|&switch| {
            topology.ports(switch).iter().all(|port| topology.kind(port.peer) != NodeKind::Endpoint)
        }));
        let (hubs, endpoints) = (if hubs.is_empty() { switches } else { &hubs }, topology.endpoints());
        match self.one_of(&[endpoints, switches, hubs, &accelerators, &accelerators, &[], &[]]) {
            [] => {
                let mut fault = self.outage(topology);
                if self.chance(0.3) {
                    (fault.down, fault.loss) = (false, 1.0);
                }
                scenario.faults.push(fault);
            }
            nodes => scenario.kills.push(Kill::new(topology.name(self.one_of(nodes)), self.moment())),
        }
    }

    fn timeout(&mut self, scenario: &mut Scenario) {
        scenario.workloads.truncate(1);
        let (workload, members) = self.any_workload(scenario);
        workload.late.push(Late::fixed(self.one_of(members), TIMEOUT + TIMEOUT / 2));
        workload.iterations = 1;
    }
}
