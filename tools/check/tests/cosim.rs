//! A campaign keeps within a co-simulated node's offer, passes a sound member, and catches an unsound one.

use std::collections::BTreeSet;

use genz_check::campaign::{self, Rule, Subject};
use genz_lab::cosim::{Completion, Cosim, CosimNode, Feature, Input, Join, Offer, Output, Post, Time};
use genz_lab::{DataType, Kind, Op, Span};
use genz_wire::collective::{Collective, Descriptor, Head};
use genz_wire::{Header, MAX_PACKET, MAX_PAYLOAD, Packet};

/// A member that sums `u32`, with one segment on its way at a time.
#[derive(Clone, Default)]
struct Member {
    offer: Offer,
    /// A planted bug: it takes any response for the one that it awaits.
    ignores_segment: bool,
    join: Option<Join>,
    /// With the result so far.
    open: Option<(Post, Vec<u8>)>,
    poll_at: Time,
}

impl Member {
    fn new() -> Self {
        let mut offer = Offer::default();
        (offer.kinds, offer.types, offer.ops, offer.lanes) =
            (vec![Kind::AllReduce], vec![DataType::U32], vec![Op::Sum], 1);
        Self { offer, ..Self::default() }
    }

    /// Sends the segment whose result it lacks, or a poll for it.
    fn send(&mut self, now: Time, poll: bool, output: &mut Output) {
        let (Some(join), Some((post, result))) = (&self.join, &self.open) else { return };
        let (parent, segment) = (join.parent.unwrap(), (result.len() / MAX_PAYLOAD) as u32);
        let head = Head {
            header: Header { akey: join.akey, ..Header::new(join.address, parent.address) },
            kind: post.kind,
            poll,
            ch: post.ch,
            rspctxid: parent.context,
            reqctxid: join.context,
            epoch: join.epoch,
            group: join.group,
            collective: post.collective,
            segment,
            responders: 1,
            data_type: Some(post.data_type),
            op: Some(post.op),
            ..Head::default()
        };
        let mut descriptor = Descriptor::default();
        (descriptor.subject, descriptor.count) = (post.kind, post.count);
        descriptor.segments = post.input.len().div_ceil(MAX_PAYLOAD).max(1) as u32;
        let payload =
            if poll { &[1] } else { post.input[result.len()..].chunks(MAX_PAYLOAD).next().unwrap_or_default() };
        let mut space = [0; MAX_PACKET];
        let len = head.encode((segment == 0 && !poll).then_some(&descriptor), None, payload, &mut space);
        output.packets.push(space[..len].to_vec());
        self.poll_at = now + Span::from_ns(join.poll_ns);
    }

    fn receive(&mut self, now: Time, Collective { head, payload, .. }: Collective<'_>, output: &mut Output) {
        let (Some(join), Some((post, result))) = (&self.join, &mut self.open) else { return };
        let is_due = head.segment as usize == result.len() / MAX_PAYLOAD || self.ignores_segment;
        if !head.response
            || !is_due
            || (head.kind, head.epoch, head.collective) != (post.kind, join.epoch, post.collective)
        {
            return;
        }
        result.extend(if head.poll { &[] } else { payload });
        if head.poll || result.len() < post.output_bytes {
            return self.send(now, false, output);
        }
        let mut done = Completion::default();
        (done.group, done.collective, done.responders, done.ch) =
            (head.group, head.collective, head.responders, head.ch);
        done.output = result[..post.output_bytes].to_vec();
        output.completions.push(done);
        self.open = None;
    }
}

impl CosimNode for Member {
    fn offer(&self) -> Offer {
        self.offer.clone()
    }

    fn step(&mut self, now: Time, input: Input<'_>, output: &mut Output) -> Result<(), String> {
        match input {
            Input::Join(join) => self.join = Some(join.clone()),
            Input::Post(post) => {
                self.open = Some((post.clone(), Vec::new()));
                self.send(now, false, output);
            }
            Input::Wake => self.send(now, true, output),
            Input::Packet(bytes) => {
                let sound = Packet::new(bytes).and_then(|packet| packet.check_ecrc().and(Collective::parse(packet)));
                sound.into_iter().for_each(|packet| self.receive(now, packet, output));
            }
            _ => {}
        }
        output.wake = self.open.is_some().then_some(self.poll_at);
        Ok(())
    }
}

fn subject(node: &str, member: Member) -> Subject {
    Subject::with_cosims(vec![Cosim::new(node, move || member.clone())]).unwrap()
}

#[test]
fn a_sound_member_passes_and_its_packets_are_counted() {
    let mut subject = subject("e0", Member::new());
    subject.watches_packets = true;
    let findings = campaign::run(0..150, &subject, 2.try_into().unwrap(), |_, _| {});
    assert_eq!(findings.failures.first_key_value(), None);
    assert_eq!(findings.paths["kind all-reduce response"], 150);
    assert!(findings.paths["recovery repeated fan-in request"] > 10);
}

#[test]
fn a_member_that_takes_an_old_response_is_caught() {
    let subject = subject("e0", Member { ignores_segment: true, ..Member::new() });
    let rule = |seed| Some(campaign::check(&subject.scenario(seed).unwrap(), &subject).violation?.rule);
    assert!((0..150).filter_map(rule).any(|rule| rule == Rule::Right));
}

#[test]
fn each_feature_adds_its_own_trouble_to_scenarios_that_this_projects_nodes_pass() {
    let paths = |features: &[Feature]| {
        let mut offer = Offer::default();
        offer.features = features.to_vec();
        let subject = subject("a0", Member { offer, ..Member::default() });
        (0..120).flat_map(move |seed| {
            let result = campaign::check(&subject.scenario(seed).unwrap(), &Subject::default());
            assert_eq!(result.violation, None, "seed {seed}");
            result.paths
        })
    };
    let basic = BTreeSet::from_iter(paths(&[]));
    for (feature, path) in [
        (Feature::Groups, "setup several groups"),
        (Feature::Aborts, "end requested by accelerators"),
        (Feature::Mismatches, "end mismatch by accelerators"),
        (Feature::Timeouts, "end timeout by accelerators"),
        (Feature::Failures, "recovery from a link"),
        (Feature::Skew, "skew quorum by accelerators"),
        (Feature::Algorithms, "algorithm ring"),
    ] {
        assert!(paths(&[feature]).any(|reached| reached == path) && !basic.contains(path), "{feature:?}");
    }
}

#[test]
fn a_node_that_no_fabric_has_is_refused() {
    let refusal = subject("z9", Member::new()).scenario(0).unwrap_err();
    assert!(refusal.to_string().contains("work for z9"), "{refusal}");
}
