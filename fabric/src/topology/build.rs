//! Checks a [`Spec`] and turns it into a [`Topology`], in time linear in its size.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::OnceLock;

use genz_wire::GlobalId;
use serde::Deserialize;

use super::{
    Accelerators, DEFAULT_DELAY, DEFAULT_RATE, Error, Link, LinkId, LinkSpec, NodeEntry, NodeKind, Port, Shape, Spec,
    Topology, UNREACHABLE,
};
use crate::failures::Partitions;
use crate::units::Rate;
use crate::{NodeId, Span, limits, text};

const SUBNET_SIZE: usize = 1 << 12;

impl Spec {
    /// The version of the format that this release reads.
    pub const VERSION: u32 = 1;

    /// Reads the text of a topology file, and checks that it can be built.
    pub fn from_toml(text: &str) -> Result<Self, Error> {
        // The version comes first, since a newer file's unknown keys are not mistakes.
        #[derive(Deserialize)]
        struct Versioned {
            version: Option<u32>,
        }
        let missing = || Error::new(format!("a topology file must start with `version = {}`", Self::VERSION));
        check_version(text::from_toml::<Versioned>(text)?.version.ok_or_else(missing)?)?;
        let spec: Self = text::from_toml(text)?;
        spec.build().map_err(|error| error.locate(text))?;
        Ok(spec)
    }

    /// Checks the description and makes the topology.
    pub fn build(&self) -> Result<Topology, Error> {
        check_version(self.version.unwrap_or(Self::VERSION))?;
        let mut topology = name_nodes(self)?;
        mark_external(&mut topology, self)?;
        let listed = listed_links(&topology, self)?;
        let neighbours = neighbours(&mut topology, &listed)?;
        assign_hosts(&mut topology, self, &neighbours)?;
        add_links(&mut topology, &neighbours, &listed);
        measure(&mut topology);
        assign_addresses(&mut topology)?;
        Ok(topology)
    }
}

impl Topology {
    /// Builds a shape such as `tree:4x8`, with default links and an accelerator in every switch.
    pub fn parse(shape: &str) -> Result<Self, Error> {
        shape.parse::<Spec>()?.build()
    }

    /// Builds what the text of a topology file describes.
    pub fn from_toml(text: &str) -> Result<Self, Error> {
        Spec::from_toml(text)?.build()
    }
}

/// The links that the description lists, by their ends in rising order.
type ListedLinks<'a> = BTreeMap<[NodeId; 2], &'a LinkSpec>;

fn check_version(version: u32) -> Result<(), Error> {
    if version == Spec::VERSION {
        return Ok(());
    }
    Err(Error::new(format!("this genz reads topology version {}, not {version}; try a newer genz", Spec::VERSION)))
}

/// A topology that has its nodes and nothing else.
fn name_nodes(spec: &Spec) -> Result<Topology, Error> {
    let (endpoints, switches) = declared_names(spec)?;
    let accelerators = accelerator_names(&spec.accelerators, &switches)?;
    let (first_switch, first_accelerator) = (endpoints.len(), endpoints.len() + switches.len());
    let nodes: Vec<_> = (endpoints.into_iter().chain(switches).chain(accelerators))
        .map(|name| NodeEntry { name: name.into(), address: GlobalId(0), host: None, external: false })
        .collect();
    let topology = Topology {
        spec: spec.clone(),
        shape: spec.shape.clone(),
        ids: (0..nodes.len() as u32).map(NodeId).collect(),
        nodes,
        first_switch,
        first_accelerator,
        links: Vec::new(),
        ports: Vec::new(),
        first_port: Vec::new(),
        by_address: Vec::new(),
        first_in_subnet: Vec::new(),
        by_name: OnceLock::new(),
        diameter_hops: 0,
        diameter_time: Span::ZERO,
    };
    if spec.shape.is_none() {
        for pair in topology.by_name().windows(2) {
            let name = topology.name(pair[1]);
            if topology.name(pair[0]).eq_ignore_ascii_case(name) {
                return Err(Error::about(name, format!("two nodes are named {name:?}; rename one")));
            }
        }
    }
    Ok(topology)
}

fn declared_names(spec: &Spec) -> Result<(Vec<String>, Vec<String>), Error> {
    match (&spec.shape, spec.endpoints.len(), spec.switches.len()) {
        (Some(shape), 0, 0) => {
            shape.check()?;
            let (endpoints, switches, _) = shape.counts();
            let numbered = |letter: char, count: u64| (0..count).map(|index| format!("{letter}{index}")).collect();
            Ok((numbered('e', endpoints), numbered('s', switches)))
        }
        (None, endpoints @ 1.., switches @ 1..) => {
            limits::ENDPOINTS.check(endpoints as u64)?;
            limits::SWITCHES.check(switches as u64)?;
            spec.endpoints.iter().chain(&spec.switches).try_for_each(|name| check_name(name))?;
            Ok((spec.endpoints.clone(), spec.switches.clone()))
        }
        _ => Err(Error::new("a topology needs either `shape`, or both `switches` and `endpoints`")),
    }
}

fn check_name(name: &str) -> Result<(), Error> {
    limits::NAME_BYTES.check(name.len() as u64).map_err(|exceeded| Error::about(name, exceeded.to_string()))?;
    if name.is_empty() || name.trim() != name || name.contains(char::is_control) {
        let rule = "it must not be empty, hold control characters, or start or end with a space";
        return Err(Error::about(name, format!("{name:?} cannot be a name: {rule}")));
    }
    Ok(())
}

fn accelerator_name(switch: &str) -> String {
    match switch.strip_prefix(['s', 'S']) {
        Some(number) if number.parse::<u32>().is_ok() => format!("a{number}"),
        _ => format!("{switch}.a"),
    }
}

/// The names of the chosen accelerators, in the order of their switches.
fn accelerator_names(chosen: &Accelerators, switches: &[String]) -> Result<Vec<String>, Error> {
    let Accelerators::Only(words) = chosen else {
        return Ok(switches.iter().map(|switch| accelerator_name(switch)).collect());
    };
    let by_name: BTreeMap<String, usize> = (switches.iter().enumerate())
        .flat_map(|(index, name)| [name.clone(), accelerator_name(name)].map(|key| (key.to_ascii_lowercase(), index)))
        .collect();
    let index_of = |word: &String| {
        let numbered = || word.parse().ok().filter(|&index| index < switches.len());
        by_name.get(&word.to_ascii_lowercase()).copied().or_else(numbered).ok_or_else(|| {
            let hint = text::suggestion(word, ["all", "none"].into_iter().chain(switches.iter().map(String::as_str)));
            Error::about(word, format!("there is no switch {word:?} to give an accelerator{hint}"))
        })
    };
    let indexes = words.iter().map(index_of).collect::<Result<BTreeSet<_>, _>>()?;
    Ok(indexes.into_iter().map(|index| accelerator_name(&switches[index])).collect())
}

fn mark_external(topology: &mut Topology, spec: &Spec) -> Result<(), Error> {
    for name in &spec.external {
        let node = topology.require(name)?;
        if topology.kind(node) == NodeKind::Switch {
            return Err(Error::about(name, format!("{name:?} is a switch; only other nodes can be external")));
        }
        topology.nodes[node.0 as usize].external = true;
    }
    Ok(())
}

fn listed_links<'a>(topology: &Topology, spec: &'a Spec) -> Result<ListedLinks<'a>, Error> {
    limits::TRUNKS.check(spec.links.len().saturating_sub(topology.len()) as u64)?;
    let mut listed = ListedLinks::new();
    for link in &spec.links {
        let [a, b] = link.ends.as_slice() else {
            return Err(Error::about_all(&link.ends, format!("a link has two ends, not {:?}", link.ends)));
        };
        let refuse = |why: &str| Err(Error::about_all(&link.ends, format!("the link from {a:?} to {b:?} {why}")));
        let mut ends = [topology.require(a)?, topology.require(b)?];
        ends.sort();
        limits::LINK_WIDTH.check(link.width.unwrap_or(1).into())?;
        if ends[0] == ends[1] {
            return refuse("must join two different nodes");
        } else if ends.iter().all(|&end| topology.kind(end) != NodeKind::Switch) {
            return refuse("needs a switch at one end");
        } else if link.width == Some(0) {
            return refuse("needs a width of at least 1");
        } else if listed.insert(ends, link).is_some() {
            return refuse("is listed twice; for parallel links, list it once with `width = 2`");
        }
    }
    Ok(listed)
}

/// Every node's neighbours, in the order of its ports.
fn neighbours(topology: &mut Topology, listed: &ListedLinks<'_>) -> Result<Vec<Vec<NodeId>>, Error> {
    let mut lists = vec![Vec::new(); topology.len()];
    let switches = topology.switches();
    if let Some(shape) = &topology.shape {
        for (index, switch) in (0..).zip(switches) {
            lists[switch.0 as usize] = shape.neighbours(index).into_iter().map(|at| switches[at as usize]).collect();
        }
        for endpoint in topology.endpoints() {
            let own = [shape.switch_of(endpoint.0)].into_iter().chain(shape.local_switch_of(endpoint.0));
            lists[endpoint.0 as usize].extend(own.map(|index| switches[index as usize]));
        }
    }
    let mut accelerators = topology.accelerators().iter().peekable();
    for &switch in switches {
        let name = accelerator_name(topology.name(switch));
        if let Some(accelerator) = accelerators.next_if(|&&next| topology.name(next) == name) {
            lists[accelerator.0 as usize].push(switch);
        }
    }
    for &[a, b] in listed.keys() {
        let (node, switch) = if topology.kind(b) == NodeKind::Switch { (a, b) } else { (b, a) };
        if topology.spec.shape.is_some() || topology.kind(node) == NodeKind::Accelerator {
            if lists[node.0 as usize].contains(&switch) {
                continue;
            }
            // A link that the shape lacks makes its routes wrong.
            topology.shape = None;
        }
        lists[node.0 as usize].push(switch);
        if topology.kind(node) == NodeKind::Switch {
            lists[switch.0 as usize].push(node);
        }
    }
    for &node in topology.endpoints().iter().chain(topology.accelerators()) {
        let (kind, name, own) = (topology.kind(node), topology.name(node), lists[node.0 as usize].clone());
        if own.is_empty() || kind == NodeKind::Accelerator && own.len() > 1 {
            let (kind, count) = (kind.name(), own.len());
            return Err(Error::about(name, format!("{kind} {name:?} has {count} links; it needs one, to its switch")));
        }
        limits::ENDPOINT_LINKS.check(own.len() as u64).map_err(|exceeded| Error::about(name, exceeded.to_string()))?;
        own.into_iter().for_each(|switch| lists[switch.0 as usize].push(node));
    }
    put_uplinks_first(topology, &mut lists)?;
    Ok(lists)
}

/// Checks that one connected set of switches reaches every endpoint, and makes each one's first link lead there.
///
/// Endpoints never relay, so without such a set some could not talk. Other sets, such as a server's switch, serve a few.
fn put_uplinks_first(topology: &Topology, lists: &mut [Vec<NodeId>]) -> Result<(), Error> {
    let mut partitions = Partitions::apart(topology);
    for &switch in topology.switches() {
        let trunks = lists[switch.0 as usize].iter().filter(|&&peer| topology.kind(peer) == NodeKind::Switch);
        trunks.for_each(|&peer| _ = partitions.join(topology, [switch, peer]));
    }
    let part = |switch: &NodeId| partitions.root(topology, *switch);
    let mut reached = BTreeMap::<u32, usize>::new();
    for list in &lists[..topology.endpoints().len()] {
        BTreeSet::from_iter(list.iter().map(part)).into_iter().for_each(|part| *reached.entry(part).or_default() += 1);
    }
    let main = lists[0].iter().min_by_key(|switch| Reverse(reached[&part(switch)])).copied().unwrap_or_default();
    let mut stray = topology.switches().iter().copied().find(|switch| !reached.contains_key(&part(switch)));
    for list in &mut lists[..topology.endpoints().len()] {
        list.sort_by_key(|switch| part(switch) != part(&main));
        stray = stray.or((part(&list[0]) != part(&main)).then_some(list[0]));
    }
    stray.map_or(Ok(()), |stray| {
        let (first, name) = (topology.name(main), topology.name(stray));
        let why = "add one, since endpoints relay nothing";
        Err(Error::about(
            name,
            format!("the topology is disconnected: no links lead from {first:?} to {name:?}; {why}"),
        ))
    })
}

fn assign_hosts(topology: &mut Topology, spec: &Spec, neighbours: &[Vec<NodeId>]) -> Result<(), Error> {
    if spec.hosts.is_empty() {
        return Ok(());
    }
    for (index, (host, names)) in (0..).zip(&spec.hosts) {
        check_name(host)?;
        for name in names {
            let node = topology.require(name)?;
            if topology.nodes[node.0 as usize].host.replace(index).is_some() {
                return Err(Error::about(name, format!("{name:?} is listed twice under `hosts`")));
            }
        }
    }
    if let Some(&switch) = topology.switches().iter().find(|&&switch| topology.entry(switch).host.is_none()) {
        let name = topology.name(switch);
        return Err(Error::about(name, format!("switch {name:?} has no host; list every switch under `hosts`")));
    }
    for (index, list) in neighbours.iter().enumerate() {
        topology.nodes[index].host = topology.nodes[index].host.or_else(|| topology.entry(list[0]).host);
    }
    Ok(())
}

/// Makes links and ports. Accelerators come last, when the rates that their ports must match are known.
fn add_links(topology: &mut Topology, neighbours: &[Vec<NodeId>], listed: &ListedLinks<'_>) {
    let mut total = 0;
    for list in neighbours {
        topology.first_port.push(total);
        total += list.len() as u32;
    }
    topology.first_port.push(total);
    topology.ports = vec![Port::default(); total as usize];

    // The far port of each link whose lower node has been visited, waiting for the higher one.
    let mut waiting: Vec<Vec<Port>> = vec![Vec::new(); neighbours.len()];
    for (node, list) in (0..).map(NodeId).zip(neighbours) {
        let arrived = std::mem::take(&mut waiting[node.0 as usize]);
        for (index, &peer) in (0..).zip(list) {
            let at = (topology.first_port[node.0 as usize] + index) as usize;
            if let Ok(found) = arrived.binary_search_by_key(&peer, |port| port.peer) {
                let port = arrived[found];
                topology.ports[at] = port;
                topology.ports[(topology.first_port[peer.0 as usize] + port.peer_port) as usize].peer_port = index;
            } else {
                let link = make_link(topology, [node, peer], neighbours, listed.get(&[node, peer]).copied());
                let (id, side) = (LinkId(topology.links.len() as u32), u8::from(link.ends[0] != node));
                topology.links.push(link);
                topology.ports[at] = Port { peer, link: id, side, peer_port: 0 };
                waiting[peer.0 as usize].push(Port { peer: node, link: id, side: 1 - side, peer_port: index });
            }
        }
    }
}

fn make_link(topology: &Topology, ends: [NodeId; 2], neighbours: &[Vec<NodeId>], own: Option<&LinkSpec>) -> Link {
    let [low, high] = ends;
    let to_accelerator = topology.kind(high) == NodeKind::Accelerator;
    let apart = || topology.is_external(high) || topology.entry(high).host != topology.entry(low).host;
    let ends = if to_accelerator { [high, low] } else { ends };
    if to_accelerator && own.is_none() && !apart() {
        return internal_link(topology, ends);
    }
    let in_grid = matches!(topology.spec.shape, Some(Shape::Grid { .. })) && topology.kind(low) == NodeKind::Endpoint;
    let trunks = || neighbours[high.0 as usize].partition_point(|&peer| topology.kind(peer) == NodeKind::Switch);
    let usual_width = match &topology.spec.shape {
        _ if in_grid => trunks().max(1) as u32,
        Some(shape) if topology.kind(low) == NodeKind::Switch && !to_accelerator => shape.trunk_width(),
        _ => 1,
    };
    let width = own.and_then(|own| own.width).unwrap_or(usual_width);
    // A server's switch is an endpoint's second, and has no way out.
    let is_local = topology.kind(low) == NodeKind::Endpoint && neighbours[low.0 as usize][0] != high && trunks() == 0;
    let rate = own.and_then(|own| own.rate).or(topology.spec.local_rate.filter(|_| is_local)).or(topology.spec.rate);
    let delay =
        own.and_then(|own| own.delay).or(topology.spec.local_delay.filter(|_| is_local)).or(topology.spec.delay);
    Link {
        ends,
        rate: Rate::from_bps(rate.unwrap_or(DEFAULT_RATE).as_bps().saturating_mul(width.into())),
        delay: delay.map_or(DEFAULT_DELAY, |delay| delay.0),
        buffer: own.and_then(|own| own.buffer).or(topology.spec.buffer).map(|size| size.0),
        width,
        internal: false,
        rate_given: rate.is_some(),
        delay_given: delay.is_some(),
    }
}

/// A port inside a switch, as fast as all its others together.
fn internal_link(topology: &Topology, ends: [NodeId; 2]) -> Link {
    let ports = topology.ports(ends[1]);
    let others = || ports[..ports.len() - 1].iter().map(|port| topology.link(port.link));
    Link {
        ends,
        rate: Rate::from_bps(others().fold(0, |sum, link| link.rate.as_bps().saturating_add(sum))),
        delay: Span::ZERO,
        buffer: None,
        width: others().fold(0, |sum, link| link.width.saturating_add(sum)),
        internal: true,
        rate_given: false,
        delay_given: false,
    }
}

/// Bounds the diameter by twice the eccentricity of one switch in each connected set.
fn measure(topology: &mut Topology) {
    let switches = topology.switches();
    let (mut is_seen, mut trunk_hops) = (vec![false; switches.len()], 0);
    for (index, &start) in switches.iter().enumerate().filter(|&(_, &start)| !topology.trunks(start).is_empty()) {
        if !is_seen[index] {
            let hops = topology.hops_from(start, |_| true);
            let reached = hops.iter().zip(&mut is_seen).filter(|&(&hops, _)| hops != UNREACHABLE);
            let (count, farthest) = reached.fold((0, 0), |(count, farthest), (&hops, is_seen)| {
                *is_seen = true;
                (count + 1, hops.max(farthest))
            });
            trunk_hops = trunk_hops.max((2 * farthest).min(count - 1));
        }
    }
    let slowest = |trunk: bool| {
        let links = topology.links.iter().filter(|link| (topology.kind(link.ends[0]) == NodeKind::Switch) == trunk);
        links.map(Link::crossing_time).max().unwrap_or_default()
    };
    topology.diameter_time = slowest(true) * trunk_hops.into() + slowest(false) * 2;
    topology.diameter_hops = trunk_hops + 2;
}

/// A fabric that fits in one subnet has its node ids as component ids. In a larger one each switch starts a subnet
/// for itself and the nodes on it, so that other switches can route by subnet alone.
fn assign_addresses(topology: &mut Topology) -> Result<(), Error> {
    let blocks: Vec<Vec<NodeId>> = if topology.len() <= SUBNET_SIZE {
        vec![topology.ids.clone()]
    } else {
        let of = |node| topology.switch_of(node);
        let attached = |switch| {
            topology.ports(switch)[topology.trunks(switch).len()..]
                .iter()
                .map(|port| port.peer)
                .filter(move |&node| of(node) == switch)
        };
        topology.switches().iter().map(|&switch| attached(switch).chain([switch]).collect()).collect()
    };
    limits::SUBNETS.check(blocks.iter().map(|block| block.len().div_ceil(SUBNET_SIZE) as u64).sum())?;
    for (sid, subnet) in (0..).zip(blocks.iter().flat_map(|block| block.chunks(SUBNET_SIZE))) {
        topology.first_in_subnet.push(topology.by_address.len() as u32);
        topology.by_address.extend(subnet);
        for (cid, node) in (0..).zip(subnet) {
            topology.nodes[node.0 as usize].address = GlobalId(sid << 12 | cid);
        }
    }
    topology.first_in_subnet.push(topology.by_address.len() as u32);
    Ok(())
}
