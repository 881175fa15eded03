//! A trace made ready for one workload: what each of its process groups posts.

use genz_collective::CollectiveParams;
use genz_fabric::limits;
use genz_fabric::text::plain_key;
use genz_scenario::{GroupSetting, Workload, settings, unknown};
use genz_schedule::algorithms;
use genz_trace::chakra::Device;
use genz_trace::{Collective, Files, Options, ProcessGroup, Trace};
use genz_wire::collective::{Algorithm, DataType, Kind, Op, Skew};

use super::posting::{Posting, params_of};

/// The settings that may differ between a trace's groups.
const GROUP_KEYS: [&str; 11] =
    ["algorithm", "tiles", "type", "op", "outstanding", "skew", "quorum", "grace", "late-trigger", "activate", "ahead"];

/// A workload's trace. Its rank r is member r of the workload's group.
pub struct TraceJob {
    /// As it was read, with notes on what the workload's settings could not apply to.
    pub trace: Trace,
    /// By process group.
    pub groups: Vec<GroupPostings>,
}

/// How one process group runs its collectives.
pub struct GroupPostings {
    /// In order.
    pub postings: Vec<Posting>,
    /// How many a member may have entered at once.
    pub outstanding: u32,
    /// How many it keeps posted before it enters them. That is 0 unless the skew mode is `solo`.
    pub ahead: u32,
}

impl TraceJob {
    /// Reads the workload's trace, for a group of so many.
    pub(super) fn load(workload: &Workload, files: &Files, ranks: u32) -> Result<Self, String> {
        let device = Device { flops: workload.flops, memory_rate: workload.memory_rate };
        let options = Options { ranks, groups: workload.groups.as_deref(), device };
        let mut trace = files.read(options).map_err(|error| error.to_string())?;
        limits::GROUPS.check(trace.groups.len() as u64).map_err(|error| error.to_string())?;
        if let Some(setting) =
            workload.in_group.iter().find(|setting| !trace.groups.iter().any(|group| applies(setting, group)))
        {
            let mut kinds = Vec::from_iter(trace.groups.iter().map(|group| &*group.kind));
            kinds.sort_unstable();
            kinds.dedup();
            return Err(format!(
                "in-group: {}",
                unknown("group, or kind of group,", &setting.group, kinds.into_iter())
            ));
        }
        let (mut groups, mut notes) = (Vec::new(), Vec::new());
        for group in &trace.groups {
            let workload = settings_in(workload, group).map_err(|why| format!("in-group: {why}"))?;
            let post = |(number, collective)| {
                posting(&workload, collective, group.ranks.len() as u32, &mut notes)
                    .map_err(|why| format!("{}: {why}", trace.describe(group.ranks[0], group.steps[0][number])))
            };
            let postings = group.collectives.iter().enumerate().map(post).collect::<Result<_, _>>()?;
            let ahead = if workload.skew == Skew::Solo { workload.ahead.max(workload.outstanding) } else { 0 };
            groups.push(GroupPostings { postings, outstanding: workload.outstanding, ahead });
        }
        trace.notes.extend(notes);
        Ok(Self { trace, groups })
    }
}

fn applies(setting: &GroupSetting, group: &ProcessGroup) -> bool {
    setting.group == group.name || setting.group.eq_ignore_ascii_case(&group.kind)
}

/// The workload as it is for one group.
fn settings_in(workload: &Workload, group: &ProcessGroup) -> Result<Workload, String> {
    let mut own = workload.clone();
    for GroupSetting { key, value, .. } in workload.in_group.iter().filter(|setting| applies(setting, group)) {
        let key = plain_key(key);
        let setting = settings::of_workload().find(|setting| setting.key == key && GROUP_KEYS.contains(&setting.key));
        let setting = setting.ok_or_else(|| unknown("setting of a group", &key, GROUP_KEYS.into_iter()))?;
        (setting.set)(&mut own, value)?;
    }
    limits::OUTSTANDING.check(own.outstanding.max(own.ahead).into()).map_err(|error| error.to_string())?;
    if own.outstanding == 0 { Err("outstanding must be at least 1".into()) } else { Ok(own) }
}

/// What the members post. Where a setting does not suit the collective, the nearest that does is taken, with a note.
fn posting(
    workload: &Workload,
    collective: &Collective,
    size: u32,
    notes: &mut Vec<String>,
) -> Result<Posting, String> {
    let Collective { kind, block_bytes, ref counts, root, data_type, op, has_user_op } = *collective;
    let mut note = |text: std::fmt::Arguments| {
        let text = text.to_string();
        if !notes.contains(&text) {
            notes.push(text);
        }
    };
    let mut params = CollectiveParams { kind, root, ..params_of(workload) };
    (params.data_type, params.op) = (data_type.unwrap_or(workload.data_type), op.unwrap_or(workload.op));
    if has_user_op {
        (params.data_type, params.op) = (DataType::U8, Op::Sum);
    } else if data_type.is_none() && params.reduces() {
        note(format_args!("reductions that name no type were taken as {} by {}", params.data_type, params.op));
    }
    let elements = |bytes: u64| {
        let count = bytes.div_ceil(params.data_type.size() as u64);
        limits::ELEMENTS.check(count).map(|()| count as u32).map_err(|error| error.to_string())
    };
    let counts = counts.iter().copied().map(elements).collect::<Result<Vec<_>, _>>()?;
    params.count = if kind == Kind::Barrier { 0 } else { elements(block_bytes)? };

    if params.skew != Skew::Wait && (!counts.is_empty() || (params.is_phased() && !params.reduces())) {
        note(format_args!(
            "{}{kind} has no skew mode {}, and waited",
            if counts.is_empty() { "" } else { "an uneven " },
            params.skew
        ));
        params.skew = Skew::Wait;
    }
    let (asked, is_accelerated) = (params.algorithm, algorithms::needs_accelerators(params.algorithm));
    if is_accelerated && has_user_op {
        note(format_args!("reductions with the program's own operator ran on hosts"));
        params.algorithm = Algorithm::Best;
    } else if algorithms::check(asked, kind, size, params.count).is_err() {
        params.algorithm = if is_accelerated { Algorithm::Accelerator } else { Algorithm::Best };
        note(format_args!("where {asked} cannot run {kind}, {} did", params.algorithm));
    }
    let posting = Posting::of_size(params, (!counts.is_empty()).then_some(counts), workload.quorum, size);
    posting.check(size).map(|()| posting)
}
