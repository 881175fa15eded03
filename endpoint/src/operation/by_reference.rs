//! Data by reference: the members exchange references, move their blocks, and meet at a barrier.

use std::mem::take;

use genz_collective::CollectiveParams;
use genz_wire::collective::{Kind, Transfer};

use super::state::{AgreedParams, ByReference, EngineState, Operation};
use crate::Buffer;
use crate::memory::{Access, Block, Reference, Remote};
use crate::shared::OpContext;
use crate::stream::StreamSpec;

impl Operation {
    /// Registers the buffer that others will reach, and sends its reference to those who will.
    pub(super) fn exchange_references(
        &mut self,
        cx: &mut OpContext,
        agreed: &AgreedParams,
        input: Buffer,
        mut output: Buffer,
    ) {
        let (spec, params) = (self.spec(cx, agreed), agreed.params);
        if let Some((from, to)) = spec.blocks().between(cx.rank, cx.rank) {
            output.copy_from(to.start, &input, from.start, from.len());
        }
        let access = if params.transfer == Transfer::Write { Access::Write } else { Access::Read };
        let (exposed, kept) = if access == Access::Write { (output, input) } else { (input, output) };
        let exposed = cx.shared.registry.register(cx.plan, access, exposed);
        self.reference = Some(Box::new(ByReference { exposed, access, moved: false }));
        self.give_back_unexposed(kept);
        let pattern = match (params.kind, access) {
            (Kind::Broadcast | Kind::Scatter, Access::Read) | (Kind::Gather, Access::Write) => Kind::Broadcast,
            (Kind::Broadcast | Kind::Scatter | Kind::Gather, _) => Kind::Gather,
            _ => Kind::AllGather,
        };
        let references = CollectiveParams { kind: pattern, ..params }.blocks(cx.rank, cx.plan.size()).1;
        let (source, sink) =
            (exposed.to_bytes().to_vec().into(), Buffer::zeroed(references as usize * Reference::BYTES, false));
        self.run_stream(cx, StreamSpec { last: false, pattern, block: Reference::BYTES, source, sink, ..spec });
    }

    pub(super) fn move_blocks(&mut self, cx: &mut OpContext, agreed: &AgreedParams, references: &Buffer) {
        let (params, bytes) = (agreed.params, self.spec(cx, agreed).block);
        let state = self.reference.as_mut().expect("references were exchanged");
        state.moved = true;
        let (me, size, writes) = (cx.rank, cx.plan.size(), state.access == Access::Write);
        let (references, _) = references.bytes().unwrap_or_default().as_chunks();
        let block = |peer: u32| {
            let blocks = params.layout(None, params.data_type.size());
            let places = if writes { blocks.between(me, peer) } else { blocks.between(peer, me) };
            let (here, there) = places.map(|(source, sink)| if writes { (source, sink) } else { (sink, source) })?;
            let base = Reference::from_bytes(*references.get(if references.len() == 1 { 0 } else { peer as usize })?);
            let there = Reference { address: base.address.wrapping_add(there.start as u64), ..base };
            Some(Block { peer, there, here: here.start })
        };
        // Each starts with its next rank, so that not all turn to the same one at once.
        let blocks = match references.len() {
            1 => block(params.root).filter(|_| me != params.root).into_iter().collect(),
            _ => (1..size).filter_map(|step| block((me + step) % size)).collect(),
        };
        let post = self.lender().expect("work begins only after the post");
        let buffer = take(if writes { &mut post.input } else { &mut post.output });
        self.engine =
            EngineState::Remote(Box::new(Remote::new(params.transfer, me, cx.collective, blocks, bytes, buffer)));
    }

    pub(super) fn give_back_unexposed(&mut self, buffer: Buffer) {
        match self.reference.as_deref() {
            Some(ByReference { access: Access::Write, .. }) => self.give_back(Some(buffer), None),
            _ => self.give_back(None, Some(buffer)),
        }
    }

    /// Closes the registered buffer, if there is one, to the others again (P21).
    pub(super) fn withdraw(&mut self, cx: &mut OpContext) {
        let Some(state) = self.reference.take() else { return };
        let buffer = Some(cx.shared.registry.deregister(state.exposed));
        match state.access {
            Access::Read => self.give_back(buffer, None),
            Access::Write => self.give_back(None, buffer),
        }
    }
}
