//! Which packets `genz decode` shows.

use genz_wire::GlobalId;
use genz_wire::collective::{Acked, Kind};

use super::decoded::Decoded;

/// Each flag takes a list, of which one must match. A packet must pass all the flags that are given.
#[derive(clap::Args)]
#[command(next_help_heading = "Filters (each takes a list, such as 1,2)")]
pub struct PacketFilter {
    /// Only packets of this collective group, and their acknowledgments
    #[arg(long, value_name = "ID", value_delimiter = ',', value_parser = number)]
    group: Vec<u32>,
    /// Only packets with this collective id
    #[arg(long, value_name = "ID", value_delimiter = ',', value_parser = number)]
    collective: Vec<u32>,
    /// Only packets of this kind, such as all-reduce or abort
    #[arg(long, value_delimiter = ',', value_parser = parse_kind)]
    kind: Vec<Kind>,
    /// Only packets from or to this component: 5, 0x5, or 2:5 in subnet 2
    #[arg(long, value_name = "ID", value_delimiter = ',', value_parser = component)]
    component: Vec<GlobalId>,
    /// Only packets on this link, such as e0-s0, or on any link of this node, such as s0
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    link: Vec<String>,
}

impl PacketFilter {
    pub fn passes(&self, item: &Decoded<'_>) -> bool {
        any(&self.link, |wanted| item.frame.link.is_some_and(|link| is_link(wanted, link)))
            && any(&self.component, |&wanted| has_component(item, wanted))
            && (self.group.is_empty() && self.collective.is_empty() && self.kind.is_empty()
                || item.subject().is_some_and(|subject| self.passes_subject(subject)))
    }

    fn passes_subject(&self, subject: Acked) -> bool {
        any(&self.group, |&group| group == subject.group)
            && any(&self.collective, |&collective| collective == subject.collective)
            && any(&self.kind, |&kind| kind == subject.kind)
    }
}

fn any<T>(choices: &[T], matches: impl FnMut(&T) -> bool) -> bool {
    choices.is_empty() || choices.iter().any(matches)
}

fn is_link(wanted: &str, link: &str) -> bool {
    let same = |a: &str, b: &str| a.trim().eq_ignore_ascii_case(b);
    match (wanted.split_once('-'), link.split_once('-')) {
        _ if same(wanted, link) => true,
        (Some((a, b)), Some((first, second))) => same(a, second) && same(b, first),
        (None, Some((first, second))) => same(wanted, first) || same(wanted, second),
        (_, None) => false,
    }
}

/// By the fields, so that a packet that was cut short is found too.
fn has_component(item: &Decoded<'_>, wanted: GlobalId) -> bool {
    let number = |name| item.dissection.number(name);
    [("scid", "ssid"), ("dcid", "dsid"), ("mgid", "gmcp")].into_iter().any(|(cid, sid)| {
        number(cid) == Some(wanted.cid().into()) && number(sid).unwrap_or(0) == u64::from(wanted.sid())
    })
}

fn number(text: &str) -> Result<u32, String> {
    let text = text.trim().to_ascii_lowercase();
    let parsed = text.strip_prefix("0x").map_or_else(|| text.parse(), |digits| u32::from_str_radix(digits, 16));
    parsed.map_err(|_| "expected a number of up to 32 bits, such as 5 or 0x1f".to_owned())
}

fn component(text: &str) -> Result<GlobalId, String> {
    let parts = match text.split_once(':') {
        Some((sid, cid)) => number(sid).ok().zip(number(cid).ok()),
        None => number(text).ok().map(|id| (id >> 12, id & 0xfff)),
    };
    match parts {
        Some((sid @ 0..=0xffff, cid @ 0..=0xfff)) => Ok(GlobalId::new(sid as u16, cid as u16)),
        _ => Err("expected a component id such as 5, 0x5 or 2:5; to choose a node by its name, use --link".to_owned()),
    }
}

/// A packet's kind is a collective or a control message.
fn parse_kind(text: &str) -> Result<Kind, String> {
    text.parse().map_err(|_| genz_scenario::unknown("kind of packet", text, Kind::ALL.iter().map(|kind| kind.name())))
}
