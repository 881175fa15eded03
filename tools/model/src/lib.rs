//! The plain sequential model that every run's results are checked against.
//!
//! It shares no code with the kernels, and looks at one element at a time.

mod floats;
mod integers;
mod numbers;
mod problem;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use genz_reduce::format_value;
use genz_wire::collective::{DataType, Filter, Kind, Op};

use crate::numbers::Numbers;
pub use crate::problem::Problem;

/// Judges the results of collectives that all have the same problem and inputs.
#[derive(Debug)]
pub struct Model<B> {
    problem: Problem,
    inputs: Vec<B>,
    /// The first right result of each recent collective, so that the other members' cost only a comparison.
    accepted: BTreeMap<ResultKey, Accepted>,
}

/// How a result differs from the model's.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Wrong {
    /// It has the wrong length.
    #[error("it has {found} bytes, not {expected}")]
    #[allow(missing_docs, reason = "the message describes the fields")]
    Length { found: usize, expected: usize },
    /// The first element that is wrong.
    #[error("element {index} is {found}, not {expected}")]
    #[allow(missing_docs, reason = "the message describes the fields")]
    Element { index: usize, found: String, expected: String },
    /// It is within the rounding bound, but another member got different bits.
    #[error("its bits differ from rank {0}'s")]
    Differs(u32),
    /// It is said to hold the data of a rank that the group lacks.
    #[error("it names rank {0} as a contributor, which is not a member")]
    Stranger(u32),
}

impl<B: AsRef<[u8]>> Model<B> {
    /// Takes every member's input, in rank order, each at least as long as [`Problem::input_len`] says.
    pub fn new(mut problem: Problem, inputs: Vec<B>) -> Self {
        problem.filter = problem.filter.filter(|_| matches!(problem.kind, Kind::MapReduce | Kind::AllMapReduce));
        Self { problem, inputs, accepted: BTreeMap::new() }
    }

    /// Checks a rank's result. A reduction is over `contributors`, or over everyone if that is `None`.
    ///
    /// Results with the same `collective` number must also have the same bits.
    pub fn check(&mut self, collective: u64, contributors: Option<&[u32]>, rank: u32, result: &[u8]) -> Checked {
        self.check_kind((collective, ResultKind::Final), contributors, rank, result)
    }

    /// Checks the result of a first phase.
    pub fn check_partial(&mut self, collective: u64, contributors: &[u32], rank: u32, result: &[u8]) -> Checked {
        self.check_kind((collective, ResultKind::Partial), Some(contributors), rank, result)
    }

    fn check_kind(&mut self, key: ResultKey, contributors: Option<&[u32]>, rank: u32, result: &[u8]) -> Checked {
        let (kind, members) = (self.problem.kind, self.inputs.len());
        let expected = self.problem.output_len(members, rank);
        if result.len() != expected {
            Err(Wrong::Length { found: result.len(), expected })
        } else if result.is_empty() {
            Ok(())
        } else if !self.problem.reduces() {
            self.check_moved(rank, result)
        } else if kind == Kind::ReduceScatter {
            let [start, end] = [rank, rank + 1].map(|to| self.problem.before(members, 0, to as usize));
            self.check_reduced(contributors, start..end, result)
        } else {
            self.check_shared(key, contributors, rank, result)
        }
    }

    fn check_moved(&self, rank: u32, result: &[u8]) -> Checked {
        let Problem { kind, root, data_type, .. } = self.problem;
        let (size, members, rank, mut start) = (data_type.size(), self.inputs.len(), rank as usize, 0);
        for source in
            if matches!(kind, Kind::Broadcast | Kind::Scatter) { root as usize..root as usize + 1 } else { 0..members }
        {
            let from = if matches!(kind, Kind::Scatter | Kind::AllToAll) {
                self.problem.before(members, source, rank)
            } else {
                0
            };
            let block = self.problem.block(members, source, rank);
            let [found, expected] = [&result[start * size..], &self.inputs[source].as_ref()[from * size..]]
                .map(|rest| &rest[..block * size]);
            if found != expected {
                let at = found.iter().zip(expected).take_while(|(a, b)| a == b).count() / size;
                let [found, expected] = [found, expected].map(|bytes| format_value(data_type, &bytes[at * size..]));
                return Err(Wrong::Element { index: start + at, found, expected });
            }
            start += block;
        }
        Ok(())
    }

    /// Checks a reduction whose whole result several members may get.
    fn check_shared(&mut self, key: ResultKey, contributors: Option<&[u32]>, rank: u32, result: &[u8]) -> Checked {
        let same = |known: &&Accepted| known.contributors.as_deref() == contributors && *known.result == *result;
        let elements = 0..self.problem.count;
        if let Some(first) = self.accepted.get(&key) {
            if same(&first) {
                return Ok(());
            }
            return self.check_reduced(contributors, elements, result).and(Err(Wrong::Differs(first.rank)));
        }
        let accepted = match self.accepted.values().rev().take(2).find(same) {
            Some(earlier) => Accepted { rank, ..earlier.clone() },
            None => {
                self.check_reduced(contributors, elements, result)?;
                Accepted { rank, contributors: contributors.map(Arc::from), result: result.into() }
            }
        };
        self.accepted.insert(key, accepted);
        while self.accepted.len() > (REMEMBERED_BYTES / result.len()).clamp(2, REMEMBERED) {
            self.accepted.pop_first();
        }
        Ok(())
    }

    fn check_reduced(&self, contributors: Option<&[u32]>, elements: Range<usize>, result: &[u8]) -> Checked {
        let ranks = contributors.map_or_else(|| (0..self.inputs.len() as u32).collect(), <[u32]>::to_vec);
        let input =
            |rank| self.inputs.get(rank as usize).map(|input| (rank, input.as_ref())).ok_or(Wrong::Stranger(rank));
        let inputs = ranks.into_iter().map(input).collect::<Result<Vec<_>, _>>()?;
        let columns = Columns { problem: &self.problem, inputs, elements, result };
        match self.problem.data_type {
            DataType::F128 => columns.check(&floats::Floats::quad()),
            data_type if data_type.is_float() => columns.check(&floats::Floats::narrow(data_type)),
            data_type => columns.check(&integers::Integers::new(data_type)),
        }
    }
}

type Checked = Result<(), Wrong>;
/// A collective, and which of its results.
type ResultKey = (u64, ResultKind);

/// How many collectives' results are kept for comparison, and about how many bytes of them.
const REMEMBERED: usize = 256;
const REMEMBERED_BYTES: usize = 64 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum ResultKind {
    Partial,
    Final,
}

#[derive(Clone, Debug)]
struct Accepted {
    rank: u32,
    contributors: Option<Arc<[u32]>>,
    result: Arc<[u8]>,
}

/// Part of a reduction's result, with the inputs that went into it.
struct Columns<'a> {
    problem: &'a Problem,
    inputs: Vec<(u32, &'a [u8])>,
    elements: Range<usize>,
    result: &'a [u8],
}

impl Columns<'_> {
    fn check<N: Numbers>(&self, numbers: &N) -> Checked {
        let size = self.problem.data_type.size();
        let filter = self.problem.filter.map(|(filter, reference)| (filter, numbers.read(&reference)));
        let (mut ranks, mut values) = (Vec::new(), Vec::new());
        for (index, (element, found)) in
            self.elements.clone().zip(self.result.chunks(self.problem.output_size())).enumerate()
        {
            ranks.clear();
            values.clear();
            for &(rank, input) in &self.inputs {
                let value = numbers.read(&input[element * size..]);
                if filter.is_none_or(|(filter, reference)| passes(filter, value, reference)) {
                    ranks.push(rank);
                    values.push(value);
                }
            }
            let wrong = |expected| Wrong::Element { index, found: self.problem.format(found), expected };
            self.verify(numbers, &ranks, &values, found).map_err(wrong)?;
        }
        Ok(())
    }

    fn verify<N: Numbers>(&self, numbers: &N, ranks: &[u32], values: &[N::Value], found: &[u8]) -> Result<(), String> {
        let extreme = match self.problem.op {
            Op::Count if found == (values.len() as u64).to_le_bytes() => return Ok(()),
            Op::Count => return Err(values.len().to_string()),
            Op::MinLoc => Op::Min,
            Op::MaxLoc => Op::Max,
            op => return numbers.verify(op, values, numbers.read(found)),
        };
        let best = numbers.read(found);
        numbers.verify(extreme, values, best)?;
        let holders = ranks.iter().zip(values).filter(|&(_, &value)| numbers.identical(value, best));
        let lowest = holders.map(|(&rank, _)| rank).min().unwrap_or(u32::MAX);
        if found.ends_with(&lowest.to_le_bytes()) { Ok(()) } else { Err(format!("at rank {lowest}")) }
    }
}

fn passes<V: PartialOrd>(filter: Filter, value: V, reference: V) -> bool {
    match filter {
        Filter::Eq => value == reference,
        Filter::Ne => value != reference,
        Filter::Lt => value < reference,
        Filter::Le => value <= reference,
        Filter::Gt => value > reference,
        Filter::Ge => value >= reference,
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use genz_reduce::{Reduction, fill_seeded, parse_value};

    use super::*;

    fn problem(kind: Kind, data_type: DataType, op: Op, count: usize) -> Problem {
        Problem { kind, data_type, op, filter: None, root: 1, count, counts: None }
    }

    /// What the kernels give, combining in a tree from the last rank down.
    fn by_kernels(reduction: &Reduction, inputs: &[Vec<u8>], count: usize) -> Vec<u8> {
        let mut parts = std::collections::VecDeque::new();
        for (rank, input) in inputs.iter().enumerate() {
            parts.push_front(vec![0; count * reduction.carried_size()]);
            reduction.lift(rank as u32, input, &mut parts[0]);
        }
        while parts.len() > 1 {
            let mut acc = parts.pop_front().unwrap();
            reduction.combine(&mut acc, &parts.pop_front().unwrap());
            parts.push_back(acc);
        }
        let mut output = vec![0; count * reduction.output_size()];
        reduction.finish(inputs.len() as u32, &parts[0], &mut output);
        output
    }

    /// Seeded values, any bits at all, or only the edges of the type.
    fn input(data_type: DataType, style: usize, rank: u32, count: usize) -> Vec<u8> {
        let mut bytes = vec![0; count * data_type.size()];
        fill_seeded(if style == 0 { data_type } else { DataType::U8 }, 9, rank, &mut bytes);
        if style == 2 {
            let edges = ["0", "-0", "1", "-1", "inf", "-inf", "nan", "6e4", "3e38", "-3e38", "1e308", "1e-40"];
            let edges: Vec<_> = edges.iter().filter_map(|text| parse_value(data_type, text).ok()).collect();
            for element in bytes.chunks_mut(data_type.size()) {
                element.copy_from_slice(&edges[element[0] as usize % edges.len()][..data_type.size()]);
            }
        }
        bytes
    }

    #[test]
    fn the_kernels_agree_with_it_on_every_type_operator_and_filter() {
        let count = 150;
        let mut filters = Filter::ALL.iter().cycle();
        for (&data_type, &op) in DataType::ALL.iter().flat_map(|t| Op::ALL.iter().map(move |op| (t, op))) {
            for (style, members) in [(0, 1), (0, 9), (1, 2), (1, 5), (2, 2), (2, 4), (2, 3)] {
                let filter = filters.next().map(|&filter| (filter, [0; 32])).filter(|_| members % 2 == 1);
                let Ok(reduction) = Reduction::new(data_type, op, filter) else { continue };
                let inputs: Vec<_> = (0..members).map(|rank| input(data_type, style, rank, count)).collect();
                let result = by_kernels(&reduction, &inputs, count);
                let problem = Problem { filter, ..problem(Kind::AllMapReduce, data_type, op, count) };
                assert_eq!(
                    Model::new(problem.clone(), inputs).check(0, None, 0, &result),
                    Ok(()),
                    "{problem:?}, style {style}"
                );
            }
        }
    }

    #[test]
    fn a_missing_contribution_is_caught_for_every_type() {
        for &data_type in DataType::ALL.iter() {
            for op in [Op::Sum, Op::Product, Op::Min, Op::MaxLoc, Op::Count, Op::Xor, Op::ReproSum] {
                let Ok(reduction) = Reduction::new(data_type, op, None) else { continue };
                let inputs: Vec<_> = (0..3).map(|rank| input(data_type, 0, rank, 40)).collect();
                let result = by_kernels(&reduction, &inputs[..2], 40);
                let mut model = Model::new(problem(Kind::AllReduce, data_type, op, 40), inputs);
                assert_eq!(model.check_partial(0, &[0, 1], 0, &result), Ok(()));
                assert!(matches!(model.check(0, None, 0, &result), Err(Wrong::Element { .. })), "{op} {data_type}");
            }
        }
    }

    #[test]
    fn members_must_get_the_same_bits_within_the_bound() {
        let inputs = [1f32, 1e-7, 1e-7].map(f32::to_le_bytes).to_vec();
        let ulps = |n: u32| (1f32.to_bits() + n).to_le_bytes();
        let mut model = Model::new(problem(Kind::AllReduce, DataType::F32, Op::Sum, 1), inputs.clone());
        assert_eq!(model.check(0, None, 2, &ulps(2)), Ok(()));
        assert_eq!(model.check(0, None, 0, &ulps(1)), Err(Wrong::Differs(2)));
        assert_eq!(model.check(1, None, 0, &ulps(1)), Ok(()));
        assert!(model.check(2, None, 0, &ulps(4)).is_err());
        assert_eq!(model.check(3, Some(&[7]), 0, &ulps(1)), Err(Wrong::Stranger(7)));

        let mut model = Model::new(problem(Kind::AllReduce, DataType::F32, Op::ReproSum, 1), inputs);
        assert!(model.check(0, None, 0, &ulps(1)).is_err());
        assert_eq!(model.check(0, None, 0, &ulps(2)), Ok(()));
    }

    #[test]
    fn each_collective_moves_the_right_blocks() {
        let cases: [(Kind, [&[u8]; 2]); 8] = [
            (Kind::Barrier, [&[], &[]]),
            (Kind::Broadcast, [&[10], &[10]]),
            (Kind::Scatter, [&[10], &[20]]),
            (Kind::Gather, [&[], &[1, 10]]),
            (Kind::AllGather, [&[1, 10], &[1, 10]]),
            (Kind::Reduce, [&[], &[11]]),
            (Kind::ReduceScatter, [&[11], &[22]]),
            (Kind::AllToAll, [&[1, 10], &[2, 20]]),
        ];
        for (kind, results) in cases {
            let mut model = Model::new(problem(kind, DataType::U8, Op::Sum, 1), vec![[1, 2], [10, 20]]);
            for (rank, result) in (0..).zip(results) {
                assert_eq!(model.check(0, None, rank, result), Ok(()), "{kind}");
                assert!(model.check(0, None, rank, &vec![99; result.len().max(1)]).is_err(), "{kind}");
            }
        }
    }
}
