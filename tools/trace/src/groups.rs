//! Process groups: the file that defines them, and which group a rank means by a name.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;

use genz_scenario::{Error, Result};

use crate::{GroupDefinition, ProcessGroup};

/// The name of the group of all ranks, unless the trace gives it to another.
const EVERYONE: &str = "0";

/// Reads a groups file, such as `{"1": [0, 1]}`.
pub(crate) fn load(path: &Path) -> Result<Vec<GroupDefinition>> {
    let groups: BTreeMap<String, Vec<u32>> = serde_json::from_str(&genz_scenario::read_text(path)?).map_err(|why| {
        Error::input(format_args!(r#"{}: {why}; a groups file is like {{"1": [0, 1], "2": [2, 3]}}"#, path.display()))
    })?;
    Ok(groups
        .into_iter()
        .map(|(name, ranks)| GroupDefinition { name: name.trim().into(), kind: None, ranks })
        .collect())
}

/// The groups of a trace, each made when a collective first names it.
#[derive(Default)]
pub(crate) struct GroupTable {
    pub ranks: u32,
    /// From a groups file. They go before what the ranks' own files say.
    pub given: HashMap<String, GroupDefinition>,
    /// Where every rank runs one rank's graph: that rank.
    pub model_rank: Option<u32>,
    pub groups: Vec<ProcessGroup>,
    /// By name and first member, since copies of a rank may mean different groups by one name.
    numbers: HashMap<(String, Option<u32>), u32>,
    /// By group and rank.
    places: HashMap<(u32, u32), u32>,
}

impl GroupTable {
    /// The group that `rank` means by a name, and the rank's place in it. `own` is what its file says of that name.
    pub fn find(&mut self, rank: u32, name: Option<&str>, own: Option<&GroupDefinition>) -> Result<(u32, u32), String> {
        let everyone = GroupDefinition::default();
        let definition = match (name, name.and_then(|name| self.given.get(name)).or(own)) {
            (_, Some(definition)) => definition,
            (None | Some(EVERYONE), None) => &everyone,
            (Some(name), None) => return Err(format!("nothing says who is in group {name:?}; give a `groups` file")),
        };
        let moved = self
            .model_rank
            .filter(|_| !definition.ranks.is_empty())
            .and_then(|model| moved(&definition.ranks, model, rank));
        let ranks = moved.as_ref().unwrap_or(&definition.ranks);
        let key = (definition.name.clone(), ranks.first().copied());
        let number = *self.numbers.entry(key).or_insert(self.groups.len() as u32);
        if number as usize == self.groups.len() {
            let ranks = if ranks.is_empty() { Vec::from_iter(0..self.ranks) } else { ranks.clone() };
            let name = if definition.name.is_empty() { EVERYONE } else { &definition.name }.to_owned();
            if let Some(absent) = ranks.iter().find(|&&member| member >= self.ranks) {
                return Err(format!("group {name:?} has rank {absent}, and there is no file for that rank"));
            } else if BTreeSet::from_iter(&ranks).len() < ranks.len() {
                return Err(format!("group {name:?} has a rank twice"));
            }
            self.places.extend((0..).zip(&ranks).map(|(place, &member)| ((number, member), place)));
            let kind = definition.kind.clone().unwrap_or_else(|| shape(&ranks, self.ranks));
            let steps = vec![Vec::new(); ranks.len()];
            self.groups.push(ProcessGroup { name, kind, ranks, steps, collectives: Vec::new() });
        }
        let group = &self.groups[number as usize];
        if own.is_some() && !ranks.is_empty() && *ranks != group.ranks {
            return Err(format!("another rank's file gives group {:?} other members", group.name));
        }
        let place =
            self.places.get(&(number, rank)).ok_or_else(|| format!("rank {rank} is not in group {:?}", group.name))?;
        Ok((number, *place))
    }
}

/// The distance between neighbours, if it is the same throughout.
fn stride(ranks: &[u32]) -> Option<u32> {
    let stride = ranks.get(1).map_or(Some(1), |second| second.checked_sub(ranks[0]))?;
    (stride > 0 && ranks.windows(2).all(|pair| pair[0].checked_add(stride) == Some(pair[1]))).then_some(stride)
}

/// The group that is to `rank` as this one is to `model`, where groups of its shape tile the ranks.
fn moved(ranks: &[u32], model: u32, rank: u32) -> Option<Vec<u32>> {
    let (stride, size) =
        (stride(ranks).filter(|_| ranks.contains(&model) && !ranks.contains(&rank))?, ranks.len() as u32);
    let first = rank - rank / stride % size * stride;
    (0..size).map(|place| first.checked_add(place * stride)).collect()
}

/// A name for groups like this one.
fn shape(ranks: &[u32], everyone: u32) -> String {
    match (ranks.len(), stride(ranks)) {
        (size, _) if size == everyone as usize => "all".into(),
        (size, Some(1)) => format!("{size} neighbours"),
        (size, Some(stride)) => format!("{size} ranks {stride} apart"),
        (size, None) => format!("{size} ranks"),
    }
}
