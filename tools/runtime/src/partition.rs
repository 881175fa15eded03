//! Which part of a topology this machine runs, and what carries the links that leave it.
//!
//! The machines have no channel but the fabric. Plans are a pure function of the scenario, so each works out the same
//! ones and gives its own nodes their parts. A peer that has not started yet looks like a lossy link, and is polled.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};

use genz_fabric::driver::Driver;
use genz_fabric::topology::{LinkId, NodeKind, Topology};
use genz_fabric::{NodeId, Span};
use genz_linux::{Options, Uplink};
use genz_scenario::{Error, Result, Scenario};

use crate::node::{Host, NodeRuntime};
use crate::{Runner, setup};

/// IANA's port for VXLAN.
const VXLAN_PORT: u16 = 4789;
/// Where Open MPI, MPICH and Slurm put a process's rank.
const RANK_VARIABLES: [&str; 4] = ["OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID"];

/// This machine's part of a fabric. The default is all of it, but for external nodes.
#[derive(Clone, Debug, Default)]
pub struct Partition {
    /// A node, a list of nodes, a host, or `auto`: the host with this machine's name, or else the launcher's rank.
    pub only: Option<String>,
    /// A link, and the interface of this machine that carries it.
    pub interfaces: Vec<(String, String)>,
    /// A link or a host, and the address to which VXLAN carries it.
    pub vxlans: Vec<(String, String)>,
}

/// Keeps this machine's nodes up until nothing has left by its links for a while.
///
/// A peer may still lack an answer that only they can give. Nodes with no rank among them first wait to be needed.
pub fn linger<H: Host>(
    runner: &mut Runner<H, impl Driver<NodeRuntime<H>>>,
    options: &Options,
    timeout: Span,
) -> Result<()> {
    if options.uplinks.is_empty() {
        return Ok(());
    }
    // A waiting peer polls at least 256 times in a timeout.
    let quiet = (timeout / 32).max(Span::from_ms(250));
    let (mut sent, mut since) = (0, runner.driver.now());
    while runner.driver.now() < since + if sent == 0 { timeout } else { quiet } {
        runner.run_until(runner.driver.now() + Span::from_ms(20))?;
        let links = runner.driver.stats()?.links;
        let total: u64 = options.uplinks.keys().flat_map(|link| links[link.0 as usize]).map(|port| port.packets).sum();
        if std::mem::replace(&mut sent, total) != total {
            since = runner.driver.now();
        }
    }
    if sent == 0 && !runner.manager.placement().iter().any(|&node| runner.driver.runs(node)) {
        return Err(Error::run(format_args!(
            "nothing came for this machine's nodes in {timeout}: start the others within --timeout, and check the links"
        )));
    }
    Ok(())
}

impl Partition {
    /// What the driver needs to run this share of the scenario's topology.
    pub fn options(&self, scenario: &Scenario, topology: &Topology) -> Result<Options> {
        let (here, by_host) = self.here(topology)?;
        let elsewhere: BTreeSet<_> = topology.nodes().iter().copied().filter(|node| !here.contains(node)).collect();
        // Each link that leaves this machine, with the node at its far end.
        let ports = here.iter().flat_map(|&node| topology.ports(node));
        let leaving = ports.filter(|port| !topology.link(port.link).internal && elsewhere.contains(&port.peer));
        let leaving: BTreeMap<_, _> = leaving.map(|port| (port.link, port.peer)).collect();

        let mut uplinks = BTreeMap::new();
        for (link, interface) in &self.interfaces {
            uplinks.insert(setup::link(topology, link)?, Uplink::Interface(interface.clone()));
        }
        let mut addresses = BTreeMap::new();
        for (name, address) in &self.vxlans {
            if let Some(host) = find_host(topology, name) {
                addresses.insert(host, address.as_str());
            } else {
                let link = setup::link(topology, name)?;
                uplinks.insert(link, vxlan(link, address)?);
            }
        }
        // The same command line goes to every machine, so what it says of other machines' links is no mistake.
        uplinks.retain(|link, _| leaving.contains_key(link));
        check_unshared(topology, &uplinks)?;
        for (&link, &peer) in &leaving {
            let is_split = by_host && !topology.is_external(peer);
            let address =
                topology.host(peer).and_then(|host| addresses.get(host).copied().or(is_split.then_some(host)));
            if let Some(address) = address.filter(|_| !uplinks.contains_key(&link)) {
                uplinks.insert(link, vxlan(link, address)?);
            }
        }
        Ok(Options { elsewhere, uplinks, ..setup::linux_options(scenario) })
    }

    /// The nodes to run, and whether they were chosen by host.
    fn here(&self, topology: &Topology) -> Result<(BTreeSet<NodeId>, bool)> {
        let ours = topology.nodes().iter().copied().filter(|&node| !topology.is_external(node));
        let Some(names) = &self.only else { return Ok((ours.collect(), false)) };
        if topology.find(names).is_none() && (names == "auto" || find_host(topology, names).is_some()) {
            let host = choose_host(topology, names, &|name| std::env::var(name).ok())?;
            return Ok((ours.filter(|&node| topology.host(node) == Some(host)).collect(), true));
        }
        Ok((names.split(',').map(|name| own_node(topology, name)).collect::<Result<_>>()?, false))
    }
}

fn own_node(topology: &Topology, name: &str) -> Result<NodeId> {
    let node = topology.require(name).map_err(|error| match topology.hosts().collect::<Vec<_>>().join(", ") {
        hosts if hosts.is_empty() => Error::input(error),
        hosts => Error::input(format_args!("{error} (its hosts are {hosts})")),
    })?;
    if topology.is_external(node) {
        return Err(Error::input(format_args!("{name} is external: someone else's implementation runs it")));
    }
    if topology.kind(node) == NodeKind::Accelerator && topology.link(topology.uplink(node).link).internal {
        let switch = topology.name(topology.switch_of(node));
        return Err(Error::input(format_args!(
            "{name} is inside {switch}: run that, or give {name} a link of its own"
        )));
    }
    Ok(node)
}

fn find_host<'a>(topology: &'a Topology, name: &str) -> Option<&'a str> {
    topology.hosts().find(|host| host.eq_ignore_ascii_case(name))
}

/// This process's rank in its job, by the environment that `variable` reads.
pub(crate) fn launchers_rank(variable: &dyn Fn(&str) -> Option<String>) -> Option<u32> {
    RANK_VARIABLES.iter().find_map(|name| variable(name)?.parse().ok())
}

fn choose_host<'a>(topology: &'a Topology, name: &str, variable: &dyn Fn(&str) -> Option<String>) -> Result<&'a str> {
    let hosts = topology.hosts().collect::<Vec<_>>().join(", ");
    if hosts.is_empty() {
        return Err(Error::input(
            "the topology is not split among hosts: name a node to run, or give its file a `hosts` table",
        ));
    }
    if let Some(host) = find_host(topology, name) {
        return Ok(host);
    }
    let machine = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
    let machine = machine.trim();
    let by_name = find_host(topology, machine).or_else(|| find_host(topology, machine.split('.').next()?));
    let rank = launchers_rank(variable);
    by_name.or_else(|| topology.hosts().nth(rank? as usize)).ok_or_else(|| {
        Error::input(match rank {
            Some(rank) => {
                format!("this is process {rank} of the job, and the hosts are only {hosts}: start one process for each")
            }
            None => format!("this machine, {machine}, is none of {hosts}: name its host in place of `auto`"),
        })
    })
}

/// Frames do not say which link they are on, so two links on one interface would each hear the other's.
fn check_unshared(topology: &Topology, uplinks: &BTreeMap<LinkId, Uplink>) -> Result<()> {
    let mut users = BTreeMap::new();
    for (&link, uplink) in uplinks {
        if let Uplink::Interface(name) = uplink
            && let Some(other) = users.insert(name, link)
        {
            let [one, other] = [other, link].map(|link| topology.link_name(link));
            return Err(Error::input(format_args!("{one} and {other} cannot share {name}: use VLANs or --vxlan")));
        }
    }
    Ok(())
}

fn vxlan(link: LinkId, address: &str) -> Result<Uplink> {
    let literal = address.parse::<IpAddr>().map(|ip| SocketAddr::new(ip, VXLAN_PORT)).or_else(|_| address.parse());
    let remote = literal.or_else(|_| {
        let found =
            if address.contains(':') { address.to_socket_addrs() } else { (address, VXLAN_PORT).to_socket_addrs() };
        // Both ends must choose the same family.
        found.ok().and_then(|found| found.min_by_key(SocketAddr::is_ipv6)).ok_or_else(|| {
            Error::input(format_args!("cannot find the address of {address}: give it, as in --vxlan HOST=192.0.2.7"))
        })
    })?;
    Ok(Uplink::Vxlan { remote, vni: link.0 + 1 })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn topology() -> Topology {
        Topology::from_toml("version = 1\nshape = 'tree:2x2'\nhosts = { alpha = ['s0', 's1'], beta = ['s2'] }").unwrap()
    }

    fn pairs(text: &str) -> Vec<(String, String)> {
        text.split(' ').filter_map(|pair| pair.split_once('=')).map(|(key, value)| (key.into(), value.into())).collect()
    }

    #[test]
    fn both_hosts_take_one_command_line_and_agree_on_the_link() {
        let uplinks = |host: &str| {
            let share = Partition {
                only: Some(host.into()),
                vxlans: pairs("alpha=192.0.2.1 beta=192.0.2.2"),
                ..Partition::default()
            };
            share.options(&Scenario::default(), &topology()).unwrap().uplinks.into_iter().collect::<Vec<_>>()
        };
        let link = topology().find_link("s0-s2").unwrap();
        let to = |remote: &str| [(link, Uplink::Vxlan { remote: remote.parse().unwrap(), vni: link.0 + 1 })];
        assert_eq!(uplinks("Alpha"), to("192.0.2.2:4789"));
        assert_eq!(uplinks("beta"), to("192.0.2.1:4789"));
    }

    #[test]
    fn a_launchers_rank_chooses_the_host() {
        let topology = topology();
        let chosen =
            |rank: &str| choose_host(&topology, "auto", &|name| (name == "SLURM_PROCID").then(|| rank.to_owned()));
        assert_eq!(chosen("1"), Ok("beta"));
        assert!(chosen("2").unwrap_err().to_string().contains("one process for each"));
        assert!(chosen("").unwrap_err().to_string().contains("in place of `auto`"));
    }

    #[test]
    fn mistakes_are_named() {
        for (node, interfaces, words) in [
            ("a1", "", "inside s1"),
            ("s9", "", "no node"),
            ("s1", "e0-s2=eth0", "no link"),
            ("s1", "e0-s1=eth0 e1-s1=eth0", "cannot share eth0"),
        ] {
            let share = Partition { only: Some(node.into()), interfaces: pairs(interfaces), ..Partition::default() };
            let error = share.options(&Scenario::default(), &topology()).unwrap_err().to_string();
            assert!(error.contains(words), "{error}");
        }
    }
}
