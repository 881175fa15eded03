//! Who is who: the links of a capture, the names of its components, and each group's members.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use genz_capture::Frame;
use genz_collective::recovery::Announcement;
use genz_wire::GlobalId;

use super::explanation::{FanInTree, LinkLoad};

/// One direction of one link: an index into the loads.
pub(super) type LinkIndex = usize;

/// The low 16 bits of a group's id, which is all that a Write MSG has, and its first epoch.
pub(super) type GroupKey = (u16, u16);

#[derive(Default)]
pub(super) struct Nodes {
    /// In a capture of all of a host's interfaces, several links share a frame's `place`.
    indices: HashMap<(u32, Option<bool>), BTreeMap<String, LinkIndex>>,
    loads: Vec<LinkLoad>,
    /// Names that come second in a link's name, as only a switch's does.
    switches: BTreeSet<String>,
    /// The links where packets from one component to another have been seen, in the order that they pass them.
    paths: HashMap<(GlobalId, GlobalId), Vec<LinkIndex>>,
    /// Where each component's first packet was seen.
    first_links: HashMap<GlobalId, LinkIndex>,
    /// How many components are first seen on each link.
    sources: Vec<u32>,
    /// The names of the components at the ends of links, which is all that shows a switch's id.
    link_ends: HashMap<GlobalId, String>,
    /// For each epoch that a recovery began, the group's first.
    first_epochs: HashMap<GroupKey, u16>,
    /// By group id and sender: the epoch and the context of its latest request.
    contexts: HashMap<(u16, GlobalId), (u16, u32)>,
    pub accelerators: BTreeSet<GlobalId>,
    pub groups: BTreeMap<GroupKey, ObservedGroup>,
}

/// What has been learnt of a group from all of its collectives.
#[derive(Default)]
pub(super) struct ObservedGroup {
    /// Every component that sent or was sent one of its packets, and whether it has acted as only a member does.
    pub seen: BTreeMap<GlobalId, bool>,
    /// The ranks that packets have given away.
    pub ranks: BTreeMap<GlobalId, u32>,
    /// Where each node sends its fan-in.
    pub parents: BTreeMap<GlobalId, GlobalId>,
    /// The greatest responder count.
    pub size: u32,
    /// The epoch of its latest recovery.
    pub resumed: Option<u16>,
}

impl Nodes {
    /// Counts a packet of `frame` on its link.
    pub fn count(&mut self, frame: &Frame<'_>, bytes: usize) -> LinkIndex {
        let (links, name) = (self.indices.entry((frame.place, frame.outbound)).or_default(), frame.link.unwrap_or(""));
        let index = links.get(name).copied().unwrap_or_else(|| {
            links.insert(name.to_owned(), self.loads.len());
            let (from, to) = frame.ends().map(|(from, to)| (from.to_owned(), to.to_owned())).unzip();
            self.link_ends.extend(frame.hop.into_iter().flatten().zip(from.iter().chain(&to).cloned()));
            self.switches.extend(if frame.outbound == Some(true) { to.clone() } else { from.clone() });
            let link = frame.link.map_or_else(|| format!("interface {}", frame.place), str::to_owned);
            self.loads.push(LinkLoad { link, from, to, packets: 0, bytes: 0 });
            self.sources.push(0);
            self.loads.len() - 1
        });
        self.loads[index].packets += 1;
        self.loads[index].bytes += bytes as u64;
        index
    }

    /// Notes who has sent a request, and gives the group that this shows to have recovered, if it does.
    ///
    /// A member keeps its context through a recovery, and gets another in each new group (P23).
    pub fn note_context(&mut self, group: u16, epoch: u16, sender: GlobalId, context: u32) -> Option<GroupKey> {
        let (earlier, _) = self.contexts.insert((group, sender), (epoch, context)).filter(|last| last.1 == context)?;
        let is_new = !self.groups.contains_key(&(group, epoch)) && !self.first_epochs.contains_key(&(group, epoch));
        let key = Some(self.key(group, earlier)).filter(|_| is_new && epoch.wrapping_sub(earlier).cast_signed() > 0)?;
        self.first_epochs.insert((group, epoch), key.1);
        let observed = self.groups.entry(key).or_default();
        (observed.resumed, observed.parents) = (Some(epoch), BTreeMap::new());
        Some(key)
    }

    pub fn key(&self, group: u16, epoch: u16) -> GroupKey {
        (group, self.first_epochs.get(&(group, epoch)).copied().unwrap_or(epoch))
    }

    /// The group of a packet of its tree. `None` if it has left that tree, so that nobody heeds the packet.
    pub fn current(&self, group: u16, epoch: u16) -> Option<GroupKey> {
        let key = self.key(group, epoch);
        self.groups.get(&key).and_then(|group| group.resumed).is_none_or(|latest| latest == epoch).then_some(key)
    }

    /// What an announcement says has failed.
    pub fn culprit(&self, Announcement { nodes, is_link, .. }: Announcement) -> String {
        let [one, other] = nodes.map(|id| self.link_ends.get(&id).cloned().unwrap_or_else(|| self.name(id)));
        match self.link_ends.contains_key(&nodes[0]) {
            _ if is_link => format!("{one}-{other}"),
            false if nodes[0] != nodes[1] => format!("the accelerator at {other}"),
            _ => one,
        }
    }

    /// How far along its path a packet is: 0 where it is first seen.
    pub fn hop(&mut self, src: GlobalId, dst: GlobalId, index: LinkIndex) -> usize {
        let path = self.paths.entry((src, dst)).or_default();
        path.iter().position(|&known| known == index).unwrap_or_else(|| {
            self.first_links.entry(src).or_insert_with(|| {
                self.sources[index] += 1;
                index
            });
            path.push(index);
            path.len() - 1
        })
    }

    /// The name of an endpoint, if its own link is in the capture.
    pub fn endpoint_name(&self, id: GlobalId) -> Option<&str> {
        let name = self
            .first_links
            .get(&id)
            .filter(|&&first| self.sources[first] == 1)
            .and_then(|&first| self.loads[first].from.as_deref());
        name.filter(|&name| !self.switches.contains(name) && !self.accelerators.contains(&id))
    }

    pub fn name(&self, id: GlobalId) -> String {
        let switch = self
            .first_links
            .get(&id)
            .and_then(|&first| self.loads[first].from.as_ref())
            .filter(|_| !self.is_one_link());
        match (self.endpoint_name(id), self.accelerators.contains(&id), switch) {
            (Some(name), ..) => name.to_owned(),
            (None, true, Some(switch)) => format!("the accelerator at {switch}"),
            (None, true, None) => format!("accelerator {id}"),
            (None, false, _) => format!("component {id}"),
        }
    }

    /// A group's members, in the order of their ids.
    pub fn members(&self, group: &ObservedGroup) -> Vec<GlobalId> {
        let is_member = |id, acted| !self.accelerators.contains(id) && (acted || self.endpoint_name(*id).is_some());
        group.seen.iter().filter(|&(id, &acted)| is_member(id, acted)).map(|(&id, _)| id).collect()
    }

    pub fn trees(&self) -> Vec<FanInTree> {
        let site = |id| self.loads[*self.first_links.get(id)?].from.clone();
        let trees = self.groups.iter().filter(|_| !self.is_one_link()).map(|(&(id, _), group)| FanInTree {
            group: id,
            edges: group.parents.iter().filter_map(|(child, parent)| site(child).zip(site(parent))).collect(),
        });
        trees.filter(|tree| !tree.edges.is_empty()).collect()
    }

    pub fn is_one_link(&self) -> bool {
        self.loads.iter().all(|load| load.link == self.loads[0].link)
    }

    /// Busiest first.
    pub fn loads(mut self) -> Vec<LinkLoad> {
        self.loads.sort_by_key(|load| std::cmp::Reverse(load.bytes));
        self.loads
    }
}
