//! Captures that no sound run makes. The command's own tests explain real ones.

use genz_capture::Reader;
use genz_check::explain::{Explainer, Explanation};
use genz_wire::collective::{Cause, CauseCode, Flow, Head, Kind};
use genz_wire::{MAX_PACKET, frame};

/// Explains a pcap file of one frame, whose last `cut` bytes were not captured.
fn explain(packets: &[u8], cut: usize) -> Explanation {
    let frame = [&frame::header([2; 6], [4; 6]), packets].concat();
    let kept = &frame[..frame.len() - cut];
    let headers = [0xa1b2_c3d4, 4 << 16 | 2, 0, 0, 9999, 1, 0, 0, kept.len() as u32, frame.len() as u32];
    let file = [headers.map(u32::to_le_bytes).as_flattened(), kept].concat();
    let (mut reader, mut explainer) = (Reader::new(&file[..]).unwrap(), Explainer::default());
    explainer.add(&reader.next_frame().unwrap().unwrap());
    explainer.finish()
}

/// A notice of a timeout that names the first rank of this piece of the bitmap.
fn timeout(segment: u32) -> Vec<u8> {
    let head = Head { kind: Kind::Abort, flow: Flow::Notice, segment, ..Head::default() };
    let mut space = [0; MAX_PACKET];
    let length = head.encode(None, Some(&Cause { code: CauseCode::Timeout, ..Cause::default() }), &[1], &mut space);
    space[..length].to_vec()
}

#[test]
fn ranks_that_no_group_can_have_are_left_out() {
    let explanation = explain(&[timeout(1), timeout(8000), timeout(u32::MAX)].concat(), 0);
    assert_eq!(explanation.collectives[0].abort.as_deref(), Some("timed out waiting for rank 2048"));
}

#[test]
fn a_bad_ecrc_is_damage_even_in_a_frame_that_was_cut() {
    let mut packets = timeout(0).repeat(2);
    packets[20] ^= 1;
    let explanation = explain(&packets, 8);
    assert_eq!(explanation.damaged, 1);
    assert!(explanation.caveats.iter().any(|caveat| caveat.starts_with("The snap length cut 1 ")));
}
