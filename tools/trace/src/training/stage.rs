//! One rank's graph: its blocks, taken forwards and backwards for each micro-batch in the pipeline's order.

use genz_fabric::Span;
use genz_wire::collective::{DataType, Kind, Op};

use super::model::VALUE_BYTES;
use super::{Parallelism, TrainingStep};
use crate::{Call, Graph, GroupDefinition, Message, Work};

/// Half of a layer, or an end of the model.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Block {
    Embedding,
    Attention(u32),
    FeedForward(u32),
    Output,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Pass {
    Forward,
    Backward,
}

/// A kind of process group, as an index into the graph's groups.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Axis {
    Tensor,
    Data,
    Expert,
    /// The copies that hold the same experts.
    ExpertData,
}

/// The parameters that one group of copies holds in common, as they are cut into buckets.
#[derive(Clone, Copy, Default)]
struct Buckets {
    /// The bytes of all of them.
    total: u64,
    /// Those that the pass has reached, and those that are in some collective.
    reached: u64,
    sent: u64,
    latest: Option<u32>,
}

struct Stage<'a> {
    step: &'a TrainingStep,
    rank: u32,
    blocks: Vec<Block>,
    graph: Graph,
    /// The node that the next computation must wait for.
    last: Option<u32>,
}

impl TrainingStep {
    /// One rank's part.
    pub fn graph(&self, rank: u32) -> Graph {
        let Parallelism { tp, pp, dp, ep, micro_batches, .. } = self.plan;
        let (number, layers) = (rank / (tp * dp), u64::from(self.model.layers));
        let [first, end] = [number, number + 1].map(|stage| (layers * u64::from(stage) / u64::from(pp)) as u32);
        let mut blocks = Vec::from_iter((number == 0).then_some(Block::Embedding));
        blocks.extend((first..end).flat_map(|layer| [Block::Attention(layer), Block::FeedForward(layer)]));
        blocks.extend((number + 1 == pp).then_some(Block::Output));

        // ASTRA-sim wants numbers for names, and keeps 0 for everyone.
        let shapes = [("tp", 1, tp), ("dp", tp, dp), ("ep", tp, ep), ("expert-dp", tp * ep, dp / ep)];
        let groups = (0..).zip(shapes).map(|(axis, (kind, stride, size))| {
            let first = rank - rank / stride % size * stride;
            let ranks = (0..size).map(|place| first + place * stride).collect();
            GroupDefinition { name: (1 + 4 * first + axis).to_string(), kind: Some(kind.into()), ranks }
        });
        let mut stage = Stage {
            step: self,
            rank,
            blocks,
            graph: Graph { nodes: Vec::new(), groups: groups.collect() },
            last: None,
        };

        // One forward, one backward, after as many forwards as there are stages to come.
        let lead = (pp - 1 - number).min(micro_batches);
        for turn in 0..micro_batches + lead {
            if turn < micro_batches {
                stage.pass(Pass::Forward, turn);
            }
            if turn >= lead {
                stage.pass(Pass::Backward, turn - lead);
            }
        }
        stage.graph.groups.retain(|group| group.ranks.len() > 1);
        stage.graph
    }
}

impl Stage<'_> {
    fn pass(&mut self, pass: Pass, batch: u32) {
        let (Parallelism { tp, dp, micro_batches, is_sharded, .. }, mut blocks) = (self.step.plan, self.blocks.clone());
        let mut neighbours =
            [self.rank.checked_sub(tp * dp), Some(self.rank + tp * dp).filter(|&next| next < self.step.ranks())];
        if pass == Pass::Backward {
            blocks.reverse();
            neighbours.reverse();
        }
        let (tag, bytes) = (u64::from(batch), self.activation_bytes());
        let (verb, cargo) = if pass == Pass::Forward { ("forward", "activations") } else { ("backward", "gradients") };
        if let Some(peer) = neighbours[0] {
            self.then(format!("receive {cargo} {batch}"), Work::Receive(Message { peer, tag, bytes }));
        }
        let mut buckets = [Buckets::default(); 4];
        blocks
            .iter()
            .map(|&block| self.parameter_bytes(block))
            .for_each(|(axis, bytes)| buckets[axis as usize].total += bytes);
        for block in blocks {
            let (axis, bytes) = self.parameter_bytes(block);
            let buckets = &mut buckets[axis as usize];
            buckets.reached += bytes;
            if is_sharded && (pass, batch) == (Pass::Forward, 0) {
                self.gather_parameters(axis, buckets);
            }
            self.block(block, pass, verb);
            if (pass, batch + 1) == (Pass::Backward, micro_batches) {
                self.reduce_gradients(axis, buckets);
            }
        }
        if let Some(peer) = neighbours[1] {
            // Nothing waits for it, or two stages that send to each other would deadlock.
            self.graph.add(format!("send {cargo} {batch}"), Work::Send(Message { peer, tag, bytes }), self.last);
        }
    }

    fn block(&mut self, block: Block, pass: Pass, verb: &str) {
        let (model, tokens) = (&self.step.model, self.step.tokens() as f64);
        let scores = 4.0 * f64::from(model.sequence) * f64::from(model.hidden);
        let shares = if let Block::FeedForward(layer) = block { self.token_shares(layer) } else { Vec::new() };
        let own_share = shares.get(self.place(Axis::Expert)).copied().unwrap_or(0);
        let (name, operations) = match block {
            Block::Embedding => ("embedding".into(), 0.0),
            Block::Attention(layer) => {
                (format!("attention {layer}"), tokens * (2.0 * model.attention_parameters() as f64 + scores))
            }
            Block::FeedForward(layer) => (
                format!("feed-forward {layer}"),
                (own_share * shares.len() as u64) as f64 * 2.0 * model.expert_parameters() as f64,
            ),
            Block::Output => ("output".into(), tokens * 2.0 * model.embedding_parameters() as f64),
        };
        let name = format!("{name} {verb}");
        let operations = operations * if pass == Pass::Forward { 1.0 } else { 2.0 } / f64::from(self.step.plan.tp);
        let span = Span::from_ns((operations / self.step.plan.flops as f64 * 1e9).min(1e15).round() as u64);
        let token_bytes = u64::from(model.hidden) * VALUE_BYTES;
        self.exchange(format!("{name}, dispatch"), shares.iter().map(|share| share * token_bytes).collect());
        self.then(name.clone(), if span > Span::ZERO { Work::Compute { span, on_host: false } } else { Work::Nothing });
        self.exchange(format!("{name}, combine"), vec![own_share * token_bytes; shares.len()]);
        // The ranks hold partial sums: of the block's result going forwards, and of its input's gradient going back.
        let has_partial_sums =
            !matches!((block, pass), (Block::Embedding, Pass::Backward) | (Block::Output, Pass::Forward));
        if let Some(call) =
            self.call(Axis::Tensor, Kind::AllReduce, self.activation_bytes()).filter(|_| has_partial_sums)
        {
            self.then(format!("{name}, sum"), Work::Collective(call));
        }
    }

    /// Each block waits for the bucket that completes its parameters. All are asked for at the step's start.
    fn gather_parameters(&mut self, axis: Axis, buckets: &mut Buckets) {
        let size = self.graph.groups[axis as usize].ranks.len() as u64;
        while size > 1 && buckets.sent < buckets.reached {
            let bytes = self.step.plan.bucket_bytes.min(buckets.total - buckets.sent);
            buckets.sent += bytes;
            let call = self.call(axis, Kind::AllGather, bytes.div_ceil(size * VALUE_BYTES) * VALUE_BYTES);
            buckets.latest = call.map(|call| self.graph.add("gather parameters", Work::Collective(call), None));
        }
        if let Some(gathered) = buckets.latest.take() {
            self.last =
                Some(self.graph.add("parameters ready", Work::Nothing, self.last.into_iter().chain([gathered])));
        }
    }

    /// A bucket goes as soon as it is full, and the backward pass does not wait for it.
    fn reduce_gradients(&mut self, axis: Axis, buckets: &mut Buckets) {
        let Parallelism { bucket_bytes, is_sharded, .. } = self.step.plan;
        loop {
            let bytes = bucket_bytes.min(buckets.total - buckets.sent);
            let call = self.call(axis, if is_sharded { Kind::ReduceScatter } else { Kind::AllReduce }, bytes);
            let Some(call) = call.filter(|_| bytes > 0 && buckets.sent + bytes <= buckets.reached) else { return };
            buckets.sent += bytes;
            self.graph.add("reduce gradients", Work::Collective(call), self.last);
        }
    }

    /// An all-to-all among the experts' ranks, in which this one sends these bytes.
    fn exchange(&mut self, name: String, counts: Vec<u64>) {
        if let Some(call) = self.call(Axis::Expert, Kind::AllToAll, counts.iter().sum()).filter(|_| !counts.is_empty())
        {
            self.then(name, Work::Collective(Box::new(Call { counts, op: None, ..*call })));
        }
    }

    /// How many of one micro-batch's tokens go to each rank of an expert group. The busiest changes with the layer.
    fn token_shares(&self, layer: u32) -> Vec<u64> {
        let (ranks, tokens) =
            (u64::from(self.step.plan.ep), self.step.tokens() * u64::from(self.step.model.experts_per_token));
        let most = ((tokens as f64 * self.step.plan.imbalance / ranks as f64).ceil() as u64).min(tokens);
        let mut shares = vec![most];
        shares.extend((1..ranks).map(|place| (tokens - most + place - 1) / (ranks - 1)));
        shares.rotate_right(layer as usize % ranks as usize);
        shares
    }

    /// This rank's part of a block's parameters, and the group of copies that hold the same part.
    fn parameter_bytes(&self, block: Block) -> (Axis, u64) {
        let TrainingStep { model, plan } = self.step;
        let (axis, parameters) = match block {
            Block::Embedding | Block::Output => (Axis::Data, model.embedding_parameters()),
            Block::Attention(_) => (Axis::Data, model.attention_parameters()),
            Block::FeedForward(_) => {
                let axis = if plan.ep > 1 { Axis::ExpertData } else { Axis::Data };
                (axis, model.expert_parameters() * u64::from(model.experts / plan.ep))
            }
        };
        (axis, parameters.div_ceil(plan.tp.into()) * VALUE_BYTES)
    }

    fn activation_bytes(&self) -> u64 {
        self.step.tokens() * u64::from(self.step.model.hidden) * VALUE_BYTES
    }

    fn place(&self, axis: Axis) -> usize {
        self.graph.groups[axis as usize].ranks.partition_point(|&member| member < self.rank)
    }

    /// `None` in a group of one.
    fn call(&self, axis: Axis, kind: Kind, bytes: u64) -> Option<Box<Call>> {
        let group = Some(&self.graph.groups[axis as usize]).filter(|group| group.ranks.len() > 1)?;
        let (group, data_type, op) = (Some(group.name.clone()), Some(DataType::Bf16), Some(Op::Sum));
        Some(Box::new(Call { group, kind, bytes, data_type, op, ..Call::default() }))
    }

    fn then(&mut self, name: String, work: Work) {
        self.last = Some(self.graph.add(name, work, self.last));
    }
}
