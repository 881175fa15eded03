//! Scenario files as earlier releases stored them. These tests may grow, and what they expect may not change.

use genz_fabric::Span;
use genz_wire::collective::{Activate, Algorithm, DataType, Filter, Kind, Op, Skew, Transfer, Trigger};

use crate::settings::{self, FAULT, GROUP};
use crate::*;

const EVERY_KEY: &str = include_str!("../tests/stored/v1-every-key.toml");
const DEFAULTS: &str = include_str!("../tests/stored/v1-defaults.toml");
const LATER_KEYS: &str = include_str!("../tests/stored/v1-trains-and-recovery.toml");
const PORT_KEYS: &str = include_str!("../tests/stored/v1-ports.toml");
const MODEL_KEY: &str = include_str!("../tests/stored/v1-model.toml");
const TRACE_KEYS: &str = include_str!("../tests/stored/v1-trace.toml");
const SCRAMBLE_KEY: &str = include_str!("../tests/stored/v1-scramble.toml");

#[test]
fn a_slow_share_of_some_ranks_is_written_whole() {
    let slow = vec![Slow { ranks: vec![0, 1, 2], ..Slow::share(50.0, 2.0) }];
    let scenario = Scenario::default().with(Workload { slow, ..Workload::new(Kind::Barrier) });
    assert_eq!(Scenario::from_toml(&scenario.to_toml().replace("% of", "% Of")).as_ref(), Ok(&scenario));
    assert_eq!(Scenario::from_toml(&scenario.to_toml()), Ok(scenario));
}

#[test]
fn every_key_is_in_a_stored_file() {
    let files = [EVERY_KEY, LATER_KEYS, PORT_KEYS, MODEL_KEY, TRACE_KEYS, SCRAMBLE_KEY]
        .map(|text| text.parse::<toml::Table>().unwrap());
    let has = |table: &str, key| {
        let mut tables = files.iter().filter_map(|file| file.get(table)?.as_array()).flatten();
        tables.any(|table| table.get(key).is_some())
    };
    for setting in settings::of_scenario() {
        assert!(files.iter().any(|file| file.contains_key(setting.key)), "{}", setting.key);
    }
    settings::of_workload().for_each(|setting| assert!(has("workload", setting.key), "{}", setting.key));
    GROUP.iter().for_each(|setting| assert!(has("group", setting.key), "{}", setting.key));
    FAULT.iter().for_each(|setting| assert!(has("fault", setting.key), "{}", setting.key));
}

#[test]
fn every_key_keeps_its_meaning() {
    let (ns, ms) = (Span::from_ns, Span::from_ms);
    let even =
        Group { tenant: 3, encapsulate: true, first_collective: 4_294_967_000, ..Group::new("even", [10, 0, 2, 4]) };
    let goal = Workload {
        goal: Some("ping-pong.goal".into()),
        count: 7,
        quorum: Some(Quorum::Ranks(3)),
        ..Workload::new(Kind::default())
    };
    let down = |link: &str, from| Fault { link: Some(link.into()), from, down: true, ..Fault::default() };
    let expected = Scenario {
        ranks: Some(12),
        placement: "spread".into(),
        rate: Some(100_000_000_000),
        delay: Some(ns(2500)),
        buffer: Some(256 << 10),
        accelerators: Some("s0,s4".into()),
        slots: Some(1024),
        replicate: false,
        mtu: Some(9000),
        packets_per_frame: Some(3),
        retry: Some(ms(1)),
        window: Some(32),
        seed: u64::MAX,
        capture: Some("run.pcapng".into()),
        switch_latency: ns(150),
        accelerator_latency: ns(250),
        accelerator_rate: Some(3_200_000_000_000),
        host_reduce_rate: Some(400_000_000_000),
        overhead: ns(500),
        match_time: ns(20),
        execute: Some(Execute::Host),
        loggp: Some(LogGp {
            latency: ns(2500),
            overhead: ns(1500),
            gap: ns(1000),
            gap_per_byte: Span::from_ps(40),
            ..LogGp::default()
        }),
        kills: vec![Kill::new("e3", ms(2)), Kill::new("a4", ns(1000))],
        rounds: 2,
        flows: vec![Flow::new("e0", "e5"), Flow { bytes: Some(10 << 20), start: ms(1), ..Flow::new("e1", "e6") }],
        verify: false,
        timing_only: true,
        groups: vec![even],
        workloads: vec![everything(), goal],
        faults: vec![
            Fault { loss: 0.01, duplicate: 0.02, reorder: 0.03, corrupt: 0.04, ..Fault::default() },
            down("s0-s4", ms(3)),
            Fault { until: Some(ms(2)), loss: 0.1, duplicate: 0.2, reorder: 0.3, corrupt: 0.4, ..down("s1-s5", ms(1)) },
        ],
        ..Scenario::new("clos:4x4x2")
    };
    assert_eq!(Scenario::from_toml(EVERY_KEY).as_ref(), Ok(&expected));
    assert_eq!(Scenario::from_toml(&expected.to_toml()), Ok(expected));
    let Scenario { train_size, recover, detect, replan, .. } = Scenario::from_toml(LATER_KEYS).unwrap();
    assert_eq!((train_size, recover, detect, replan), (Some(4096), true, Span::from_us(2), Span::from_ms(1)));
    let expected = Scenario {
        local_rate: Some(3_600_000_000_000),
        local_delay: Some(ns(100)),
        flow_control: FlowControl::Credit,
        routing: Routing::Adaptive,
        ecn: Some(8192),
        slot_fallback: true,
        trees: Some(2),
        workloads: vec![Workload { counts: Some("3,0,5,1".into()), ..Workload::new(Kind::Gather) }],
        ..Scenario::new("rail:2x2")
    };
    assert_eq!(Scenario::from_toml(PORT_KEYS), Ok(expected));
    assert_eq!(Scenario::from_toml(MODEL_KEY).unwrap().model, Model::Flow);
    assert_eq!(Scenario::from_toml(SCRAMBLE_KEY).unwrap().scramble, Some(7));
    let expected = Scenario::default().with(Workload {
        trace: Some("step".into()),
        groups: Some("groups.json".into()),
        in_group: vec![GroupSetting::new("dp", "algorithm", "ring")],
        flops: 250_000_000_000_000,
        memory_rate: 16_000_000_000_000,
        drawn_compute: Some(Lateness::Normal(ms(1), Span::from_us(50))),
        compute_scale: 0.5,
        slow: vec![Slow::new([3, 4], 1.05), Slow::share(1.0, 1.2)],
        ..Workload::new(Kind::default())
    });
    assert_eq!(Scenario::from_toml(TRACE_KEYS).as_ref(), Ok(&expected));
    assert_eq!(Scenario::from_toml(&expected.to_toml()), Ok(expected));
}

#[test]
fn a_key_that_is_left_out_keeps_its_default() {
    assert_eq!(Scenario::from_toml(DEFAULTS).unwrap(), Scenario::from_toml("collective = 'all-reduce'").unwrap());
}

fn everything() -> Workload {
    let (us, ms) = (Span::from_us, Span::from_ms);
    Workload {
        name: "everything".into(),
        group: "even".into(),
        concurrent: true,
        regroup: true,
        data_type: DataType::I64,
        op: Op::MinLoc,
        filter: Some((Filter::Gt, "-5".into())),
        root: Some(2),
        count: 1000,
        ch: true,
        algorithm: Algorithm::DoubleTree,
        tiles: Some(5),
        transfer: Transfer::Ldm,
        iterations: 10,
        warmup: Some(1),
        outstanding: 2,
        timeout: ms(2000),
        compute: us(50),
        overlap: us(5),
        input: Some("in".into()),
        output: Some("out".into()),
        dissent: vec![Dissent::new(4, "count", "5")],
        aborts: vec![Abort::one(2, ms(1)), Abort::all(0, ms(2))],
        late: vec![
            Late::fixed(2, ms(2)),
            Late::new([0, 4], Lateness::Uniform(Span::ZERO, ms(1))),
            Late::new([], Lateness::Pareto(us(10), 1.5)),
        ],
        arrivals: Some("arrivals.csv".into()),
        skew: Skew::TwoPhase,
        quorum: Some(Quorum::Percent(90.0)),
        grace: us(7),
        late_trigger: Trigger::Any,
        activate: Activate::Root,
        ahead: 8,
        ..Workload::new(Kind::MapReduce)
    }
}
