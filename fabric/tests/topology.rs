//! Topologies and their routes, through the public interface.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use genz_fabric::failures::Failures;
use genz_fabric::routes::Routes;
use genz_fabric::topology::{Accelerators, NodeKind, Placement, Topology};
use genz_fabric::units::Rate;
use genz_fabric::{NodeId, Span};

const SHAPES: &str = "star:1 star:5 tree:3x4 tree:2x1x3x2 clos:4x3x2 clos:1x2x2 fat-tree:2 fat-tree:4 fat-tree:6 \
    ring:1 ring:2 ring:6 mesh:3x2 mesh:1x4 torus:2x2 torus:4x5 torus:3x2x3";

const GRAPH: &str = r#"version = 1
switches = ["left", "right-1"]
endpoints = ["ann", "bob"]
rate = "10Gb/s"
links = [
    { ends = ["ann", "left"] },
    { ends = ["right-1", "bob"], rate = "25Gb/s", buffer = "64KiB" },
    { ends = ["left", "right-1"], delay = "2us", width = 2 },
]
"#;

fn routes(shape: &str) -> Arc<Routes> {
    Routes::new(Arc::new(Topology::parse(shape).unwrap()))
}

/// The same links, written out as a graph, so that they are routed by table.
fn as_graph(topology: &Topology) -> Arc<Routes> {
    let names = |nodes: &[NodeId]| nodes.iter().map(|&node| topology.name(node).to_owned()).collect::<Vec<_>>();
    let (switches, endpoints) = (names(topology.switches()), names(topology.endpoints()));
    let mut text = format!("version = 1\nswitches = {switches:?}\nendpoints = {endpoints:?}\n");
    for link in topology.links().iter().filter(|link| !link.internal) {
        text += &format!("[[link]]\nends = {:?}\n", names(&link.ends));
    }
    Routes::new(Arc::new(Topology::from_toml(&text).unwrap()))
}

fn distances(topology: &Topology, from: NodeId) -> Vec<usize> {
    let (mut hops, mut queue) = (vec![usize::MAX; topology.len()], VecDeque::from([(from, 0)]));
    while let Some((node, distance)) = queue.pop_front() {
        if distance < hops[node.0 as usize] {
            hops[node.0 as usize] = distance;
            queue.extend(topology.ports(node).iter().map(|port| (port.peer, distance + 1)));
        }
    }
    hops
}

#[test]
fn every_route_is_a_shortest_path_within_the_diameter() {
    for shape in SHAPES.split_whitespace() {
        for routes in [routes(shape), as_graph(routes(shape).topology())] {
            let topology = routes.topology();
            let nodes = || topology.endpoints().iter().chain(topology.accelerators()).copied();
            for from in nodes() {
                let hops = distances(topology, from);
                for to in nodes().filter(|&to| to != from) {
                    let path = routes.path(from, to).unwrap();
                    let time = path.iter().fold(Span::ZERO, |sum, port| sum + topology.link(port.link).crossing_time());
                    assert_eq!(path.len(), hops[to.0 as usize], "{shape} ({topology}): {from:?} to {to:?}");
                    assert!(path.len() as u32 <= topology.diameter_hops() && time <= topology.diameter_time());
                }
            }
        }
    }
}

#[test]
fn both_ends_of_every_link_agree() {
    for topology in SHAPES.split_whitespace().map(|shape| Topology::parse(shape).unwrap()) {
        for &node in topology.nodes() {
            assert_eq!(topology.node_at(topology.address(node)), Some(node));
            assert_eq!(topology.find(topology.name(node)), Some(node));
            for (index, port) in topology.ports(node).iter().enumerate() {
                let back = topology.ports(port.peer)[port.peer_port as usize];
                assert_eq!((back.peer, back.link, back.peer_port as usize), (node, port.link, index), "{topology}");
                assert_eq!(topology.link(port.link).ends[usize::from(port.side)], node);
                assert_eq!(topology.find_link(&topology.link_name(port.link)), Some(port.link));
            }
        }
    }
}

#[test]
fn no_two_flows_of_a_shift_share_a_link_of_a_full_fat_tree() {
    let shapes = ["fat-tree:4", "fat-tree:6", "clos:6x4x4"].map(routes);
    for routes in shapes.into_iter().flat_map(|routes| [as_graph(routes.topology()), routes]) {
        let size = routes.topology().endpoints().len() as u32;
        for shift in 1..size {
            let mut used = BTreeSet::new();
            for port in (0..size).flat_map(|from| routes.path(NodeId(from), NodeId((from + shift) % size)).unwrap()) {
                assert!(used.insert((port.link, port.side)), "{}, shift {shift}", routes.topology());
            }
        }
    }
}

#[test]
fn routes_go_around_failures_and_end_where_none_is_left() {
    let routes = routes("clos:2x1x3");
    let (spine, link) = (routes.topology().find("s2").unwrap(), |name| routes.topology().find_link(name).unwrap());
    let avoiding = |links: &[_]| {
        routes.avoiding(&Failures { nodes: [spine].into(), links: links.iter().map(|&name| link(name)).collect() })
    };
    let detour = avoiding(&["s1-s3"]);
    assert_eq!(detour.path(NodeId(0), NodeId(1)).unwrap()[1].link, link("s0-s4"));
    assert!(Arc::ptr_eq(&detour, &avoiding(&["s1-s3"])));
    assert_eq!(avoiding(&["s1-s3", "s0-s4"]).path(NodeId(0), NodeId(1)), None);
}

#[test]
fn a_large_fabric_has_a_subnet_for_each_switch() {
    for shape in ["tree:16x16x16", "star:5000"] {
        let routes = routes(shape);
        let topology = routes.topology();
        assert!(topology.nodes().iter().all(|&node| topology.node_at(topology.address(node)) == Some(node)));
        let homes = topology.nodes().iter().map(|&node| (topology.address(node).sid(), topology.switch_of(node)));
        let homes: BTreeSet<_> = homes.collect();
        assert_eq!(homes.len(), usize::from(homes.last().unwrap().0) + 1, "a subnet spans two switches");
        assert!(homes.len() > 1 && routes.path(NodeId(0), *topology.endpoints().last().unwrap()).is_some());
    }
}

#[test]
fn a_grid_orders_its_neighbours_and_widens_its_endpoints() {
    let mesh = Topology::parse("Mesh:3X3").unwrap();
    let names: Vec<_> = mesh.ports(mesh.find("s4").unwrap()).iter().map(|port| mesh.name(port.peer)).collect();
    assert_eq!(names, ["s1", "s7", "s3", "s5", "e4", "a4"]);
    let rates = ["e0-s0", "e4-s4", "s3-s4", "a4-s4"].map(|name| mesh.link(mesh.find_link(name).unwrap()).rate);
    assert_eq!(rates, [200, 400, 100, 800].map(Rate::from_gbps));
}

#[test]
fn a_file_gives_each_link_its_settings_however_it_was_saved() {
    let topology = Topology::from_toml(GRAPH).unwrap();
    let link = |name| *topology.link(topology.find_link(name).unwrap());
    assert_eq!((link("ann-left").rate, link("ann-left").delay_given), (Rate::from_gbps(10), false));
    assert_eq!((link("bob-right-1").rate, link("bob-right-1").buffer), (Rate::from_gbps(25), Some(65_536)));
    assert_eq!((link("left-right-1").rate, link("left-right-1").delay), (Rate::from_gbps(20), Span::from_us(2)));
    assert_eq!(Topology::from_toml(&format!("\u{feff}{}", GRAPH.replace('\n', "\r\n"))).unwrap(), topology);
}

#[test]
fn an_accelerator_leaves_its_switch_when_it_is_linked_external_or_elsewhere() {
    let text = "version = 1\nshape = 'tree:4x1'\naccelerators = [0, 's1', 'a2', 's3']\nexternal = ['a2']\n\
        links = [{ ends = ['a1', 's1'] }]\nhosts = { one = ['s0', 's1', 's2', 's3'], two = ['s4', 'a3'] }";
    let topology = Topology::from_toml(text).unwrap();
    let inside = topology.accelerators().iter().map(|&node| topology.link(topology.uplink(node).link).internal);
    assert_eq!(inside.collect::<Vec<_>>(), [true, false, false, false]);
    assert_eq!([NodeId(0), NodeId(3)].map(|node| topology.host(node)), [Some("one"), Some("two")]);
    assert_eq!(topology.kind(topology.find("a3").unwrap()), NodeKind::Accelerator);
    assert_eq!(topology.accelerator_of(topology.find("s4").unwrap()), None);
}

#[test]
fn a_bad_file_is_refused_with_its_line_and_cause() {
    for (good, bad, expected) in [
        ("version = 1", "", "must start with `version = 1`"),
        ("version = 1", "version = 2\nnovel = 1", "version 1, not 2"),
        ("delay", "dealy", "line 8: unknown key `dealy`; did you mean `delay`?"),
        ("\"2us\"", "2", "line 8: \"2\" is not a time"),
        ("[\"ann\", \"left\"]", "[\"ann\", \"lfet\"]", "line 6: the topology has no node named \"lfet\"; did you mean"),
        ("\"ann\", \"bob\"", "\"ann\", \"bob\", \"Left\"", "two nodes are named"),
        ("{ ends = [\"left\", \"right-1\"]", "# ", "line 2: the topology is disconnected"),
        ("{ ends = [\"ann\", \"left\"]", "# ", "line 3: endpoint \"ann\" has 0 links"),
        ("[\"ann\", \"left\"]", "[\"ann\", \"bob\"]", "line 6: the link from \"ann\" to \"bob\" needs a switch"),
        (
            "[\"ann\", \"left\"]",
            "[\"right-1\", \"left\"]",
            "line 8: the link from \"left\" to \"right-1\" is listed twice",
        ),
        ("[\"ann\", \"left\"]", "[\"ann\"]", "a link has two ends"),
        ("rate = \"10Gb/s\"", "hosts = { a = [\"left\"] }", "\"right-1\" has no host"),
        ("rate = \"10Gb/s\"", "accelerators = {}", "expected a word in quotes, or an array"),
        ("rate = \"10Gb/s\"", "shape = \"star:2\"", "either `shape`"),
    ] {
        let error = Topology::from_toml(&GRAPH.replace(good, bad)).unwrap_err().to_string();
        assert!(error.contains(expected), "{bad}: {error}");
    }
    assert!((0..GRAPH.len() - 1).all(|len| Topology::from_toml(&GRAPH[..len]).is_err()));
}

#[test]
fn a_bad_shape_is_refused_before_it_is_built() {
    for (shape, expected) in [
        ("taurus:4x4", "did you mean \"torus\"?"),
        ("clos:4x4", "like clos:32x16x8"),
        ("star", "like star:16"),
        ("tree:4x0", "at least 1"),
        ("clos:2x2x0", "at least 1"),
        ("fat-tree:5", "even"),
        ("tree:99999x99999x99999x99999x99999", "endpoints is over the limit"),
        ("torus:1000x1000", "switches is over the limit"),
    ] {
        let error = Topology::parse(shape).unwrap_err().to_string();
        assert!(error.contains(expected), "{shape}: {error}");
    }
}

#[test]
fn a_list_with_nothing_in_it_is_refused() {
    for text in ["", " , "] {
        assert!(text.parse::<Accelerators>().unwrap_err().message.contains("write all, none"));
        assert!(text.parse::<Placement>().unwrap_err().message.contains("write packed, spread"));
    }
}
