//! Files and linking, from bytes to a trace or to an error.

use std::fs;
use std::io::Write;

use genz_fabric::Span;
use genz_fabric::rng::Rng;
use genz_wire::collective::{DataType, Kind, Op};

use crate::chakra::{self, Device};
use crate::*;

const DEVICE: Device = Device { flops: 1_000_000_000_000, memory_rate: 8_000_000_000 };

fn compute(us: u64) -> Work {
    Work::Compute { span: Span::from_us(us), on_host: false }
}

fn collective(group: &str, kind: Kind, bytes: u64) -> Work {
    Work::Collective(Box::new(Call { group: Some(group.into()), kind, bytes, ..Call::default() }))
}

fn send(peer: u32, bytes: u64) -> Work {
    Work::Send(Message { peer, tag: 0, bytes })
}

fn receive(peer: u32) -> Work {
    Work::Receive(Message { peer, tag: 0, bytes: 0 })
}

/// Each node comes after the one before.
fn chain(works: impl IntoIterator<Item = Work>) -> Graph {
    let mut graph = Graph::default();
    works.into_iter().fold(None, |last, work| Some(graph.add("", work, last)));
    graph
}

fn link(graphs: &[Graph]) -> Result<Trace, String> {
    let pair = |name: &str| GroupDefinition { name: name.into(), kind: None, ranks: vec![0, 1] };
    let mut linker = Linker::new(graphs.len() as u32, vec![pair("a"), pair("b")]);
    graphs.iter().try_for_each(|graph| linker.add(graph))?;
    linker.finish()
}

fn everything() -> Graph {
    let (root, data_type, op) = (Some(1), Some(DataType::I64), Some(Op::Max));
    let call = Call {
        group: Some("7".into()),
        kind: Kind::Gather,
        bytes: 24,
        root,
        data_type,
        op,
        counts: vec![24],
        has_user_op: false,
    };
    let on_host = Work::Compute { span: Span::from_ns(1234), on_host: true };
    let mut graph = chain([compute(5), on_host, send(1, 9), receive(2), Work::Collective(Box::new(call))]);
    graph.groups.push(GroupDefinition { name: "7".into(), kind: Some("dp".into()), ranks: vec![2, 0] });
    graph
}

fn read(bytes: &[u8]) -> Result<Graph, String> {
    chakra::read(bytes, DEVICE, &mut Notes::default())
}

#[test]
fn a_graph_reads_back_plain_and_gzipped() {
    let bytes = chakra::write(&everything());
    let mut zipped = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    zipped.write_all(&bytes).unwrap();
    for file in [zipped.finish().unwrap(), bytes] {
        let mut graph = read(&file).unwrap();
        assert_eq!(graph.nodes.pop().unwrap().work, Work::Nothing);
        assert_eq!(graph, everything());
    }
}

/// A record of fields that are each a number, or else bytes.
fn record(fields: &[(u8, Result<u8, &[u8]>)]) -> Vec<u8> {
    let field = |&(tag, value): &(u8, Result<u8, &[u8]>)| match value {
        Ok(number) => vec![tag << 3, number],
        Err(bytes) => [&[tag << 3 | 2, bytes.len() as u8], bytes].concat(),
    };
    let body = Vec::from_iter(fields.iter().flat_map(field));
    [&[body.len() as u8], &body[..]].concat()
}

#[test]
fn what_other_writers_leave_out_is_assumed_and_noted() {
    let attribute = |name: &str, tag, number| record(&[(1, Err(name.as_bytes())), (tag, Ok(number))])[1..].to_vec();
    let file = [
        // No metadata, no id, and a control dependency on a node that depends on this one.
        record(&[(3, Ok(4)), (4, Ok(2)), (10, Err(&attribute("tensor_size", 11, 100)))]),
        record(&[(1, Ok(2)), (3, Ok(7)), (4, Ok(99)), (5, Ok(0)), (7, Ok(3))]),
        record(&[(1, Ok(1)), (3, Ok(5)), (5, Ok(2)), (5, Ok(98))]),
    ];
    let mut notes = Notes::default();
    let graph = chakra::read(&file.concat()[..], DEVICE, &mut notes).unwrap();
    let wrapper = Work::Compute { span: Span::from_us(3), on_host: true };
    let by_rates = Work::Compute { span: Span::from_ns(100), on_host: false };
    let nodes = Vec::from_iter(graph.nodes.into_iter().map(|node| (node.work, node.after)));
    assert_eq!(nodes, [(by_rates, vec![]), (Work::Nothing, vec![2]), (wrapper, vec![0])]);
    use Assumption::*;
    assert_eq!(
        [AbsentDependency, ControlDependency, HostWrapper, NoPeer, TimedByRates].map(|it| notes.count(it)),
        [1, 2, 1, 1, 1]
    );
}

#[test]
fn a_cut_or_damaged_file_gives_its_offset_and_never_panics() {
    let bytes = chakra::write(&everything());
    let errors = Vec::from_iter((0..bytes.len()).filter_map(|len| read(&bytes[..len]).err()));
    // A cut between two records leaves a whole file, and there are seven records.
    assert_eq!(errors.len(), bytes.len() - 6);
    assert!(errors.iter().all(|error| error.starts_with("at offset ")), "{errors:?}");
    assert!(read(&[0xff, 0xff, 0xff, 0xff, 0x7f]).unwrap_err().contains("over the limit"));
    let mut rng = Rng::new(1);
    for _ in 0..5000 {
        let mut damaged = bytes.clone();
        (0..3).for_each(|_| damaged[rng.below(bytes.len() as u64) as usize] = rng.next_u64() as u8);
        if let Ok(graph) = read(&damaged) {
            let mut linker = Linker::new(3, Vec::new());
            _ = linker.add_copies(0, &graph).and_then(|()| linker.finish());
        }
    }
}

#[test]
fn what_would_hang_is_named() {
    let [a, b] = ["a", "b"].map(|group| collective(group, Kind::AllReduce, 8));
    let mut cyclic = chain([compute(1), compute(1)]);
    cyclic.nodes[0].after.push(1);
    let (longer, gather) = (collective("a", Kind::AllReduce, 16), collective("a", Kind::AllGather, 8));
    for (graphs, wanted) in [
        ([cyclic, chain([])], "a cycle: node 0 waits for node 1, which waits for the first"),
        (
            [chain([a.clone(), gather.clone()]), chain([gather, a.clone()])],
            "number 1 is all-gather of 8 bytes at rank 1",
        ),
        ([chain([a.clone(), longer.clone()]), chain([longer, a.clone()])], "in different orders"),
        (
            [chain([a.clone(), b.clone()]), chain([b, a.clone()])],
            r#"rank 0's node 0 (all-reduce in group "a") waits for rank 1's node 1"#,
        ),
        ([chain([a.clone(), a.clone()]), chain([a])], r#"rank 1 never enters collective 2 of group "a""#),
        ([chain([receive(1), send(1, 8)]), chain([receive(0), send(0, 8)])], "(receive from rank 1) waits for"),
        ([chain([send(1, 8)]), chain([])], "is never received"),
        ([chain([]), chain([receive(0)])], "nothing is sent"),
        ([chain([send(2, 8)]), chain([])], "no file for that rank"),
        ([chain([collective("c", Kind::Barrier, 0)]), chain([])], "nothing says who is in group"),
    ] {
        let error = link(&graphs).unwrap_err();
        assert!(error.contains(wanted), "{error}");
    }
}

#[test]
fn a_long_send_is_buffered_only_where_it_must_be() {
    let is_buffered = |other: [Work; 2]| {
        let trace = link(&[chain([send(1, 1 << 20), receive(1)]), chain(other)]).unwrap();
        (matches!(trace.programs[0].steps[0].action, Action::Send { is_buffered: true, .. }), trace.notes.len())
    };
    assert_eq!(is_buffered([receive(0), send(0, 1 << 20)]), (false, 0));
    assert_eq!(is_buffered([send(0, 1 << 20), receive(0)]), (true, 1));
}

#[test]
fn members_sizes_become_blocks_and_counts() {
    let agreed = |kind, sizes: [u64; 2]| {
        let trace = link(&sizes.map(|bytes| chain([collective("a", kind, bytes)]))).unwrap();
        let Collective { block_bytes, counts, .. } = trace.groups[0].collectives[0].clone();
        if counts.is_empty() { vec![block_bytes] } else { counts }
    };
    assert_eq!(agreed(Kind::AllGather, [64, 64]), [64]);
    assert_eq!(agreed(Kind::ReduceScatter, [64, 64]), [32]);
    assert_eq!(agreed(Kind::Broadcast, [0, 64]), [64]);
    assert_eq!(agreed(Kind::AllToAll, [64, 8]), [32, 32, 4, 4]);
}

#[test]
fn copies_of_one_rank_get_groups_of_the_same_shape() {
    let mut graph =
        chain([collective("1", Kind::Barrier, 0), collective("0", Kind::Barrier, 0), send(1, 8), receive(7)]);
    graph.groups.push(GroupDefinition { name: "1".into(), kind: None, ranks: vec![0, 2] });
    let mut linker = Linker::new(8, Vec::new());
    linker.add_copies(0, &graph).unwrap();
    let groups = Vec::from_iter(
        linker.finish().unwrap().groups.into_iter().map(|it| format!("{} {:?}", it.kind, &it.ranks[..2])),
    );
    assert_eq!(groups[..3], ["2 ranks 2 apart [0, 2]", "all [0, 1]", "2 ranks 2 apart [1, 3]"]);
    assert_eq!(groups[3..], ["2 ranks 2 apart [4, 6]", "2 ranks 2 apart [5, 7]"]);
}

#[test]
fn a_folder_names_the_file_that_is_missing_or_damaged() {
    let folder = tempfile::tempdir().unwrap();
    let graphs =
        |ranks| (0..ranks).map(move |rank| chain([send((rank + 1) % ranks, 8), receive((rank + ranks - 1) % ranks)]));
    let read = || {
        let files = Files::find(folder.path())?;
        files.read(Options { ranks: files.ranks(), groups: None, device: DEVICE }).map(|trace| trace.programs.len())
    };
    let file = |rank| folder.path().join(format!("job.{rank}.et"));
    for ranks in [6, 4] {
        Files::write(folder.path(), "job", graphs(ranks)).unwrap();
    }
    assert_eq!((read(), Files::find(&file(2)).unwrap().ranks()), (Ok(4), 4));
    let fails_with = |wanted: &str| assert!(read().unwrap_err().to_string().contains(wanted), "{:?}", read());
    fs::write(file(2), &fs::read(file(2)).unwrap()[..20]).unwrap();
    fails_with("job.2.et: at offset 8: the file is cut short");
    fs::remove_file(file(3)).unwrap();
    fails_with("from job.3.et on");
    fs::remove_file(file(1)).unwrap();
    fails_with("job.1.et is missing");
}
