//! Each setting, described once. Flags, scenario files, `--help` and a report's `settings` all come from these tables.

use serde_json::Value;

use crate::values::{self, Text, unknown};
use crate::{Abort, Error, Fault, Group, Lateness, Result, Scenario, Workload};

/// One key of a scenario file, which is also a flag.
pub struct Setting<T> {
    /// Its name, without dashes in front.
    pub key: &'static str,
    /// What stands for its value in help.
    pub value: &'static str,
    /// Whether it may be given many times. The value `none` then empties the list.
    pub repeats: bool,
    /// How many ranks its last value has listed, if it repeats. A few bytes can list a million.
    pub(super) last_ranks: fn(&T) -> usize,
    /// What it does.
    pub help: &'static str,
    /// Reads a value as people write it.
    pub set: Set<T>,
    /// The value in force, in a form that `set` reads. Null when it is not set.
    pub get: fn(&T) -> Value,
}

type Set<T> = fn(&mut T, &str) -> Result<(), String>;

impl<T> Setting<T> {
    const fn one(
        key: &'static str,
        value: &'static str,
        help: &'static str,
        set: Set<T>,
        get: fn(&T) -> Value,
    ) -> Self {
        Self { key, value, repeats: false, last_ranks: |_| 0, help, set, get }
    }

    const fn many(
        key: &'static str,
        value: &'static str,
        help: &'static str,
        set: Set<T>,
        get: fn(&T) -> Value,
    ) -> Self {
        Self { repeats: true, ..Self::one(key, value, help, set, get) }
    }
}

/// A setting that is one field, read and shown as that field's type is unless a module of [`values`] is named.
macro_rules! field {
    ($key:literal, $value:literal, $field:ident, $help:literal) => {
        Setting::one(
            $key,
            $value,
            $help,
            |target, text| Text::read(text).map(|value| target.$field = value),
            |target| target.$field.show(),
        )
    };
    ($key:literal, $value:literal, $field:ident as $form:ident, $help:literal) => {
        Setting::one(
            $key,
            $value,
            $help,
            |target, text| values::$form::read(text).map(|value| target.$field = value),
            |target| values::$form::show(&target.$field),
        )
    };
}

/// A setting that adds to a list.
macro_rules! list {
    ($key:literal, $value:literal, $field:ident, $help:literal) => {
        Setting::many(
            $key,
            $value,
            $help,
            |target, text| {
                if values::is_none(text) {
                    target.$field.clear();
                    return Ok(());
                }
                Text::read(text).map(|value| target.$field.push(value))
            },
            |target| target.$field.iter().map(Text::show).collect(),
        )
    };
}

/// A chance that holds on every link throughout.
macro_rules! everywhere {
    ($key:literal, $field:ident, $help:literal) => {
        Setting::one(
            $key,
            "CHANCE",
            $help,
            |scenario, text| values::chance::read(text).map(|chance| scenario.base_fault().$field = chance),
            |scenario| scenario.faults.iter().find(|fault| fault.is_base()).map_or(0.0, |f| f.$field).into(),
        )
    };
}

/// The fabric itself.
pub const FABRIC: &[Setting<Scenario>] = &[
    field!(
        "topology",
        "SHAPE",
        topology,
        "star:16, tree:4x8, clos:32x16x8, fat-tree:4, ring:8, mesh:4x4, torus:8x8, rail:8x4, or a .toml file with any graph"
    ),
    field!("ranks", "N", ranks, "Use only this many endpoints [default: all]"),
    field!("placement", "HOW", placement, "Which endpoints get the ranks: packed, spread, random, or a list"),
    field!("rate", "RATE", rate as rate, "Of each link [default: 100Gb/s; on namespaces, unshaped]"),
    field!("delay", "TIME", delay, "Of each link, one way [default: 500ns; on namespaces, none]"),
    field!("local-rate", "RATE", local_rate as rate, "Of the links inside a server [default: as the others]"),
    field!("local-delay", "TIME", local_delay, "Of the links inside a server [default: as the others]"),
    field!(
        "buffer",
        "SIZE",
        buffer as size,
        "Of each link's queue or, with credits, each input port [default: no limit, or enough]"
    ),
    field!(
        "flow-control",
        "HOW",
        flow_control,
        "What a full buffer does: drop packets, or make its sender wait for credit"
    ),
    field!("routing", "HOW", routing, "static, or adaptive, which moves idle flows of messages to emptier paths"),
    field!(
        "ecn",
        "SIZE",
        ecn as size,
        "The queue past which senders are told to slow down [default: half a buffer that drops]"
    ),
    field!(
        "accelerators",
        "WHICH",
        accelerators as accelerators,
        "Switches that have an accelerator: all, none, or a list [default: all]"
    ),
    field!("slots", "N", slots, "Segments that each accelerator can hold [default: enough for every group]"),
    field!("slot-fallback", "BOOL", slot_fallback, "Use a host algorithm where slots are so few that it is faster"),
    field!(
        "trees",
        "N",
        trees,
        "Aggregation trees that a group's all-reduces are spread over [default: as many as help]"
    ),
    field!("replicate", "BOOL", replicate, "Let switches copy multicast packets"),
    field!("mtu", "SIZE", mtu as mtu, "The longest Ethernet payload [default: the link's largest]"),
    field!("packets-per-frame", "N", packets_per_frame, "The most packets in one frame [default: all that fit]"),
    field!("retry", "TIME", retry, "How long a requester waits before it first polls [default: suits the fabric]"),
    field!("window", "N", window, "Segments in flight for each collective [default: suits the fabric]"),
    field!(
        "scramble",
        "SEED",
        scramble,
        "Give the group, its epoch, contexts, key and first collective values that all differ"
    ),
    field!("seed", "N", seed, "Decides the data, the faults, random placement and drawn lateness"),
    field!("capture", "FILE", capture, "Write every link's packets to this pcapng file"),
];

/// What things cost in the simulator.
pub const COSTS: &[Setting<Scenario>] = &[
    field!("switch-latency", "TIME", switch_latency, "A switch's time to relay a packet"),
    field!("accelerator-latency", "TIME", accelerator_latency, "An accelerator's time to answer a packet"),
    field!("accelerator-rate", "RATE", accelerator_rate as rate, "How fast an accelerator combines [default: free]"),
    field!("host-reduce-rate", "RATE", host_reduce_rate as rate, "How fast an endpoint combines [default: free]"),
    field!(
        "overhead",
        "TIME",
        overhead,
        "An endpoint's time for one send or receive, and for posting or completing an accelerated collective"
    ),
    field!("match-time", "TIME", match_time, "An endpoint's time to match one message"),
    field!(
        "execute",
        "WHERE",
        execute,
        "What runs a schedule: offload, or host, where computation delays it [default: offload]"
    ),
    field!(
        "loggp",
        "L=,o=,g=,G=",
        loggp,
        "Make a star this LogGP machine, in ns: L=2500,o=1500,g=1000,G=6, and if wanted O=0,S=65535"
    ),
    field!("train-size", "SIZE", train_size as size, "Move packets in trains of up to this size [default: one by one]"),
];

/// What goes wrong, outside any `[[fault]]` table.
pub const FAULTS: &[Setting<Scenario>] = &[
    everywhere!("loss", loss, "Chance that a packet is lost, on each link"),
    everywhere!("duplicate", duplicate, "Chance that a packet arrives twice, on each link"),
    everywhere!("reorder", reorder, "Chance that a packet is held back for a bounded time, on each link"),
    everywhere!("corrupt", corrupt, "Chance that a bit of a packet flips, on each link"),
    list!("kill", "NODE@TIME", kills, "A node dies: e3@0ms, a1@2ms, s1@2ms"),
    Setting::many(
        "fail-link",
        "LINK@TIME",
        "A link carries nothing from then on: s0-s1@2ms",
        |scenario, text| {
            if values::is_none(text) {
                // An outage that ends, or one of every link, is not this setting's.
                scenario.faults.retain(|fault| !(fault.down && fault.link.is_some() && fault.until.is_none()));
                return Ok(());
            }
            let (link, from) = values::moment(text, "s0-s1@2ms")?;
            scenario.faults.push(Fault { link: Some(link.into()), from, down: true, ..Fault::default() });
            Ok(())
        },
        // It is shown among the `[[fault]]` tables.
        |_| Value::Null,
    ),
    field!("recover", "BOOL", recover, "Go on through the failure of a switch, an accelerator or a link"),
    field!("detect", "TIME", detect, "In the simulator, the time for a switch to report a dead link"),
    field!("replan", "TIME", replan, "In the simulator, the time for the manager to answer with new routes and plans"),
];

/// The run as a whole.
pub const RUN: &[Setting<Scenario>] = &[
    field!("rounds", "N", rounds, "How many times the whole list of workloads runs"),
    list!("flow", "FROM:TO", flows, "A TCP flow in the background: e0:e5, or with a size and a start, e0:e5=10MiB@1ms"),
    field!("verify", "BOOL", verify, "Check results against a plain sequential computation"),
    field!("timing-only", "BOOL", timing_only, "Leave out payloads, for simulations too large to hold in memory"),
    field!("model", "HOW", model, "In the simulator: packet, or flow, whose cost does not grow with the vector"),
];

/// A workload's settings that are also flags. As flags, or at the top of a file, they apply to every workload.
pub const WORKLOAD: &[Setting<Workload>] = &[
    field!("type", "TYPE", data_type, "u8 to u256, i8 to i256, f8e4m3, f8e5m2, f16, bf16, f32, f64 or f128"),
    field!(
        "op",
        "OP",
        op,
        "sum, avg, product, min, max, and, or, xor, land, lor, lxor, count, minloc, maxloc or repro-sum"
    ),
    field!("filter", "TEST:VALUE", filter, "The elements that a map-reduce takes: eq, ne, lt, le, gt or ge, as gt:5"),
    field!("root", "RANK", root, "The root [default: the group's first rank]"),
    field!("count", "N", count, "Elements for each rank"),
    field!("counts", "FILE", counts, "Each rank's own count, or a matrix of them for an all-to-all, as CSV"),
    field!("ch", "BOOL", ch, "Set CH on the requests, which calls each receiver's completion handler"),
    Setting::one(
        "algorithm",
        "NAME",
        "accelerator, ring, binomial, recursive-doubling, double-tree, dissemination, direct, multitree, \
         multicast-chain, rabenseifner, hierarchical, hierarchical-accelerator, nvls, or best, the fastest on hosts",
        |workload, text| Text::read(text).map(|named| (workload.algorithm, workload.custom) = (named, None)),
        |workload| workload.algorithm_name().into(),
    ),
    field!(
        "tiles",
        "N",
        tiles,
        "Pieces of a pipelined broadcast, or of each share of a ring [default: suits the length]"
    ),
    field!("transfer", "HOW", transfer, "How data moves: inline, read, write or ldm"),
    field!("iterations", "N", iterations, "Timed collectives. A rank enters the next when it has finished the last"),
    field!("warmup", "N", warmup, "Untimed collectives that come first [default: 3 when iterating]"),
    field!("outstanding", "N", outstanding, "How many iterations a rank keeps posted at once"),
    field!("timeout", "TIME", timeout, "The longest that a rank stays in one collective"),
    Setting::one(
        "compute",
        "TIME",
        "Computation before each iteration: 1ms, or drawn, as uniform:1ms..2ms, normal:1ms:50us or pareto:1ms:3",
        |workload, text| {
            (workload.compute, workload.drawn_compute) = match Text::read(text)? {
                Lateness::Fixed(span) => (span, None),
                drawn => (genz_fabric::Span::ZERO, Some(drawn)),
            };
            Ok(())
        },
        |workload| workload.drawn_compute.unwrap_or(Lateness::Fixed(workload.compute)).show(),
    ),
    field!(
        "compute-scale",
        "X",
        compute_scale as factor,
        "Multiplies every computation's time. 0 leaves only communication"
    ),
    field!("overlap", "TIME", overlap, "Computation between posting each iteration and waiting for it"),
    field!("input", "DIR", input, "Rank r's data is DIR/r.bin, raw little-endian [default: seeded data]"),
    field!("output", "DIR", output, "Rank r's result goes to DIR/r.bin, and a partial one to DIR/r.partial.bin"),
    list!("dissent", "RANK:KEY=VALUE", dissent, "That rank posts it with one setting changed: 3:count=5"),
    aborts::<false>("abort", "That rank then aborts its collective: 2@1ms"),
    aborts::<true>("all-abort", "That rank then aborts all of its group's open collectives: 2@1ms"),
];

/// More such settings, for late members.
pub const SKEW: &[Setting<Workload>] = &[
    Setting {
        last_ranks: |workload| workload.late.last().map_or(0, |late| late.ranks.len()),
        ..list!(
            "late",
            "RANKS=TIME",
            late,
            "Those ranks enter each iteration late: 3=2ms, 0-7=uniform:0..1ms, all=pareto:10us:1.5"
        )
    },
    Setting {
        last_ranks: |workload| workload.slow.last().map_or(0, |slow| slow.ranks.len()),
        ..list!(
            "slow",
            "RANKS=X",
            slow,
            "Their computation takes that many times as long: 3=1.05, or 1%=1.2 for a seeded share"
        )
    },
    field!("arrivals", "FILE", arrivals, "A CSV file of measured arrivals"),
    field!("skew", "MODE", skew, "What to do about late members: wait, two-phase, quorum or solo"),
    field!("quorum", "N", quorum, "Ready ranks that start the first phase, or a share: 90% [default: all but one]"),
    field!("grace", "TIME", grace, "How much longer to wait once the quorum is reached"),
    field!("late-trigger", "WHEN", late_trigger, "Start a second phase when all the late ranks are ready, or for any"),
    field!("activate", "WHO", activate, "Who starts a solo collective: any, or root"),
    field!("ahead", "N", ahead, "How many iterations of a solo collective a rank keeps posted before it enters them"),
];

/// More such settings, for a trace.
pub const TRACE: &[Setting<Workload>] = &[
    field!("groups", "FILE", groups, r#"The process groups, as JSON: {"1": [0, 1]}"#),
    list!(
        "in-group",
        "GROUP:KEY=VALUE",
        in_group,
        "A setting for one process group, or one kind of them: dp:algorithm=ring"
    ),
    field!("flops", "RATE", flops as flops, "Of a device, for computations that have num_ops and no duration"),
    field!(
        "memory-rate",
        "RATE",
        memory_rate as given_rate,
        "Of a device, for those that have tensor_size and no duration"
    ),
];

/// The keys of a `[[workload]]` table that are not flags.
const PLACE: &[Setting<Workload>] = &[
    field!("name", "NAME", name, "What the report calls it"),
    field!("collective", "NAME", collective, "What to run"),
    field!("goal", "FILE", goal, "A GOAL schedule to run in place of a collective"),
    field!("trace", "PATH", trace, "A folder of Chakra files to run in place of a collective"),
    field!("group", "NAME", group, "Who runs it"),
    field!("concurrent", "BOOL", concurrent, "Run at once with the workload before"),
    field!("regroup", "BOOL", regroup, "First make the groups again, without the nodes and links that have failed"),
];

/// The keys of a `[[group]]` table.
pub const GROUP: &[Setting<Group>] = &[
    field!("name", "NAME", name, "What workloads call it"),
    field!("ranks", "RANKS", ranks as ranks, "Its members"),
    field!("tenant", "N", tenant, "Its access key"),
    field!("encapsulate", "BOOL", encapsulate, "Its members know no accelerator"),
    field!("first-collective", "N", first_collective, "The number of its first collective"),
];

/// The keys of a `[[fault]]` table.
pub const FAULT: &[Setting<Fault>] = &[
    field!("link", "LINK", link, "One link [default: every link]"),
    field!("from", "TIME", from, "When it starts"),
    field!("until", "TIME", until, "When it stops [default: never]"),
    field!("loss", "CHANCE", loss as chance, "Chance that a packet is lost"),
    field!("duplicate", "CHANCE", duplicate as chance, "Chance that a packet arrives twice"),
    field!("reorder", "CHANCE", reorder as chance, "Chance that a packet is held back"),
    field!("corrupt", "CHANCE", corrupt as chance, "Chance that a bit flips"),
    field!("down", "BOOL", down, "The link carries nothing"),
];

/// Every setting of a scenario as a whole.
pub fn of_scenario() -> impl Iterator<Item = &'static Setting<Scenario>> + Clone {
    [FABRIC, COSTS, FAULTS, RUN].into_iter().flatten()
}

/// Every setting of a workload.
pub fn of_workload() -> impl Iterator<Item = &'static Setting<Workload>> + Clone {
    [PLACE, WORKLOAD, SKEW, TRACE].into_iter().flatten()
}

impl Scenario {
    /// Changes one setting as its flag would: `set("late", "3=2ms")`. A workload's setting applies to every workload
    /// that is there already. One that may be repeated adds to its list, which the value `none` empties.
    pub fn set(&mut self, key: &str, value: &str) -> Result<()> {
        let key = genz_fabric::text::plain_key(key);
        let outcome = if let Some(setting) = of_scenario().find(|setting| setting.key == key) {
            (setting.set)(self, value)
        } else if let Some(setting) = of_workload().find(|setting| setting.key == key) {
            self.workloads.iter_mut().try_for_each(|workload| (setting.set)(workload, value))
        } else {
            let keys = of_scenario().map(|setting| setting.key).chain(of_workload().map(|setting| setting.key));
            return Err(Error::Input(unknown("setting", &key, keys)));
        };
        outcome.map_err(|why| Error::input(format_args!("{key}: {why}")))
    }

    fn base_fault(&mut self) -> &mut Fault {
        let index = self.faults.iter().position(Fault::is_base).unwrap_or_else(|| {
            self.faults.insert(0, Fault::default());
            0
        });
        &mut self.faults[index]
    }
}

impl Fault {
    /// Whether this is what `loss` and its like set: every link, all the time.
    pub(super) fn is_base(&self) -> bool {
        self.link.is_none() && self.from == genz_fabric::Span::ZERO && self.until.is_none() && !self.down
    }
}

/// The setting for a workload's All-Aborts, or for its Aborts. They share one list.
const fn aborts<const ALL: bool>(key: &'static str, help: &'static str) -> Setting<Workload> {
    Setting::many(
        key,
        "RANK@TIME",
        help,
        |workload, text| {
            if values::is_none(text) {
                workload.aborts.retain(|abort| abort.all != ALL);
                return Ok(());
            }
            let (rank, at) = values::moment(text, "2@1ms")?;
            workload.aborts.push(Abort { rank: Text::read(rank)?, at, all: ALL });
            Ok(())
        },
        |workload| {
            let aborts = workload.aborts.iter().filter(|abort| abort.all == ALL);
            aborts.map(|abort| format!("{}@{}", abort.rank, values::exact(abort.at))).collect()
        },
    )
}

#[cfg(test)]
mod tests {
    use genz_fabric::Span;
    use genz_wire::collective::{DataType, Filter, Kind};

    use super::*;
    use crate::{Late, Quorum};

    fn with(settings: &[(&str, &str)]) -> Result<Scenario> {
        let mut scenario = Scenario::default().with(Workload::new(Kind::AllReduce));
        settings.iter().try_for_each(|(key, value)| scenario.set(key, value))?;
        Ok(scenario)
    }

    #[test]
    fn values_are_read_as_people_write_them() {
        let scenario = with(&[
            ("Rate", "100Gbps"),
            ("switch_latency", "2.5µs"),
            ("buffer", "1MiB"),
            ("type", "Float64"),
            ("count", "1M"),
            ("iterations", "1e6"),
            ("filter", "GT:-5"),
            ("quorum", "90%"),
            ("loss", "1%"),
            ("late", "3=2ms"),
            ("late", "0-4:2,9 = uniform:1us..2us"),
        ])
        .unwrap();
        assert_eq!((scenario.rate, scenario.buffer), (Some(100_000_000_000), Some(1 << 20)));
        assert_eq!((scenario.switch_latency, scenario.faults[0].loss), (Span::from_ns(2500), 0.01));
        let workload = &scenario.workloads[0];
        assert_eq!((workload.data_type, workload.count, workload.iterations), (DataType::F64, 1 << 20, 1_000_000));
        assert_eq!(workload.filter, Some((Filter::Gt, "-5".into())));
        assert_eq!(workload.quorum, Some(Quorum::Percent(90.0)));
        let drawn = Late::new([0, 2, 4, 9], Lateness::Uniform(Span::from_us(1), Span::from_us(2)));
        assert_eq!(workload.late, [Late::fixed(3, Span::from_ms(2)), drawn]);
    }

    #[test]
    fn none_empties_a_list_and_unsets_a_value() {
        let cleared = with(&[("late", "1=1ms"), ("root", "2"), ("late", "none"), ("root", "none")]);
        assert_eq!(cleared, with(&[]));
    }

    #[test]
    fn emptying_the_failed_links_keeps_an_outage_that_ends() {
        let outage = "[[fault]]\nlink = 's0-s1'\ndown = true\nuntil = '1ms'";
        let mut scenario = Scenario::from_toml(&format!("fail-link = 's0-s2@1ms'\n{outage}")).unwrap();
        scenario.set("fail-link", "none").unwrap();
        assert_eq!(Ok(scenario), Scenario::from_toml(outage));
    }

    #[test]
    fn a_bad_value_is_shown_how_to_be_written() {
        for (key, value, hint) in [
            ("lsos", "1", r#"did you mean "loss"?"#),
            ("late", "3", "3=2ms"),
            ("late", "5-2=1ms", "runs backwards"),
            ("late", "0-4000000000=1ms", "limit"),
            ("late", "1=uniform:2ms..1ms", "the lesser first"),
            ("late", "1=pareto:1ms:0", "above 0"),
            ("slow", "3", "1%=1.2"),
            ("slow", "3=-1", "factor"),
            ("compute", "normal:1ms", "normal:1ms:50us"),
            ("flops", "400", "400TFLOP/s"),
            ("in-group", "algorithm=ring", "dp:algorithm=ring"),
            ("kill", "e3", "e3@2ms"),
            ("filter", "5", "gt:5"),
            ("quorum", "150%", "100%"),
            ("loggp", "L=1,o=2", "L=2500,o=1500,g=1000,G=6"),
            ("collective", "ping", "all-reduce"),
            ("count", "-1", "is not"),
        ] {
            let message = with(&[(key, value)]).unwrap_err().to_string();
            assert!(message.contains(hint), "{key} {value}: {message}");
        }
    }
}
