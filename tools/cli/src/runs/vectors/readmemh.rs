//! Records as words of 32 bits. Each has a tag, a count of words and a time, and a tag of 0 follows the last.

use super::record::{Event, Record};

/// What stands for a parent that the tree root does not have.
const NOBODY: u32 = u32::MAX;

pub fn text(node: &str, records: &[Record]) -> String {
    let (mut text, mut total) = (String::new(), 1);
    for Record { at, event } in records {
        let ((tag, words), ps) = (encode(event), at.as_ps());
        text += &format!("// {} at {ps} ps\n", event.name());
        let head = [tag, words.len() as u32, (ps >> 32) as u32, ps as u32];
        for line in [&head[..]].into_iter().chain(words.chunks(8)) {
            text += &(Vec::from_iter(line.iter().map(|word| format!("{word:08x}"))).join(" ") + "\n");
        }
        total += head.len() + words.len();
    }
    format!("// The vectors of {node}, version 1: {total} words of 32 bits.\n{text}// end\n00000000\n")
}

fn encode(event: &Event) -> (u32, Vec<u32>) {
    match event {
        Event::Stimulus(packet) => (1, words(packet).collect()),
        Event::Expected(packet) => (2, words(packet).collect()),
        Event::Join { plan, vertex, .. } => {
            let ids = |vertex: u32| [plan.vertex(vertex).address.0, plan.vertex(vertex).context];
            let own = plan.vertex(*vertex);
            let group =
                [plan.id, plan.epoch.into(), plan.akey.into(), plan.window, plan.lanes, plan.first_collective as u32];
            let tree = [ids(*vertex), own.parent.map_or([NOBODY; 2], ids)];
            let tree = tree.into_iter().chain(own.children.iter().copied().map(ids));
            (3, group.into_iter().chain(tree.flatten()).collect())
        }
        Event::Leave { group } => (4, vec![*group]),
        Event::Post { group, collective, params, ch, input } => {
            let codes = [params.kind.code(), params.data_type.code(), params.op.code(), u8::from(*ch)].map(u32::from);
            let head = [*group, *collective].into_iter().chain(codes).chain([params.root, params.count]);
            (5, head.chain(counted(input)).collect())
        }
        Event::Done { group, collective, result } => {
            let (responders, output) = result.as_ref().map_or((0, &[][..]), |(count, output)| (*count, output));
            (6, [*group, *collective, responders].into_iter().chain(counted(output)).collect())
        }
    }
}

/// The number of bytes, and then the bytes.
fn counted(bytes: &[u8]) -> impl Iterator<Item = u32> {
    [bytes.len() as u32].into_iter().chain(words(bytes))
}

/// Little-endian, as on the wire.
fn words(bytes: &[u8]) -> impl Iterator<Item = u32> {
    bytes.chunks(4).map(|word| word.iter().rev().fold(0, |sum, &byte| sum << 8 | u32::from(byte)))
}
