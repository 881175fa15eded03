//! Groups, and the collectives and messages of their members.

use std::borrow::Cow;
use std::fmt;
use std::sync::{Arc, Mutex};

use genz_collective::CollectiveParams;
use genz_endpoint::AbortTarget;
use genz_fabric::Span;
use genz_wire::collective::{Activate, Algorithm, Filter, Kind, Op, Skew, Transfer, Trigger};

use crate::element::Stored;
use crate::protocol::{BufferRange, Reply, Verb};
use crate::request::Collective;
use crate::session::{Session, lock};
use crate::{Element, Error, Message, Operator, Output, Request};

/// Members that run collectives together. All must post the same collectives, in the same order.
///
/// Clones are the same group. The fabric dissolves it once every member has dropped its clones and their requests.
#[derive(Clone)]
pub struct Group {
    membership: Arc<Membership>,
    options: Options,
}

/// How collectives are carried out. Members must agree on all but `ch` and `ahead`.
///
/// ```
/// # use {genz_client::Options, genz_wire::collective::Skew};
/// let mut options = Options::default();
/// (options.skew, options.quorum) = (Skew::TwoPhase, Some(15));
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Options {
    /// Accelerators, or which host algorithm.
    pub algorithm: Algorithm,
    /// Pieces of a pipelined broadcast. `None` leaves it to the algorithm.
    pub tiles: Option<u32>,
    /// How data moves.
    pub transfer: Transfer,
    /// What to do about late members.
    pub skew: Skew,
    /// How many ready members start the first phase. `None` is all but one.
    pub quorum: Option<u32>,
    /// How much longer to wait once the quorum is reached.
    pub grace: Span,
    /// When the second phase starts.
    pub late_trigger: Trigger,
    /// Who starts a solo collective.
    pub activate: Activate,
    /// Sets CH on this member's requests, so that their receivers run the [handler](Group::set_handler).
    pub ch: bool,
    /// Posts the collective without [entering](Request::enter) it, so that a solo one can run without this program.
    pub ahead: bool,
}

/// This member's place in a group, which it gives up when dropped.
struct Membership {
    session: Arc<Session>,
    timeout: Span,
    id: u32,
    rank: u32,
    ranks: Arc<[u32]>,
    handler: Mutex<Option<Handler>>,
}

type Handler = Arc<dyn Fn(Kind) + Send + Sync>;

impl Group {
    /// This member's rank in the group.
    pub fn rank(&self) -> u32 {
        self.membership.rank
    }

    /// How many members it has.
    pub fn size(&self) -> u32 {
        self.membership.ranks.len() as u32
    }

    /// Each member's rank on the fabric.
    pub fn ranks(&self) -> &[u32] {
        &self.membership.ranks
    }

    /// The same group, with other options for the collectives posted through this handle.
    #[must_use]
    pub fn with(&self, options: Options) -> Self {
        Self { membership: Arc::clone(&self.membership), options }
    }

    /// The same, with [`Options::ahead`] set.
    #[doc(hidden)]
    #[must_use]
    pub fn ahead(&self) -> Self {
        self.with(Options { ahead: true, ..self.options })
    }

    /// Makes a group of the members that give the same `color`, ordered by `key` and then by rank here.
    ///
    /// It is a collective. Its second half begins only when the request is waited for.
    pub fn split(&self, color: u32, key: i32) -> Request<Self> {
        let choices = self.with(Options::default()).all_gather(&[color.into(), i64::from(key)]);
        let membership = Arc::clone(&self.membership);
        Request::new(self.session(), async move {
            let choices = choices.await?;
            let mut chosen: Vec<_> = choices.chunks(2).zip(membership.ranks.iter()).collect();
            chosen.retain(|(choice, _)| choice[0] == i64::from(color));
            chosen.sort_by_key(|(choice, _)| choice[1]);
            let ranks = chosen.into_iter().map(|(_, &rank)| rank).collect();
            Self::join(&membership.session, membership.timeout, membership.id.into(), ranks).await
        })
    }

    /// Ends when every member has entered it.
    pub fn barrier(&self) -> Request<Output<u8>> {
        self.post(self.params::<u8>(Kind::Barrier, 0), 0, &[0u8; 0])
    }

    /// Gives everyone the root's `data`. At other members only its length counts.
    pub fn broadcast<T: Element>(&self, root: u32, data: &[T]) -> Request<Output<T>> {
        self.post(self.params::<T>(Kind::Broadcast, root), data.len(), data)
    }

    /// Gives each member its `count` elements of the root's `data`, which other members may leave empty.
    pub fn scatter<T: Element>(&self, root: u32, data: &[T], count: usize) -> Request<Output<T>> {
        self.post(self.params::<T>(Kind::Scatter, root), count, data)
    }

    /// Gives the root everyone's `data`, in rank order.
    pub fn gather<T: Element>(&self, root: u32, data: &[T]) -> Request<Output<T>> {
        self.post(self.params::<T>(Kind::Gather, root), data.len(), data)
    }

    /// Gives everyone everyone's `data`, in rank order.
    pub fn all_gather<T: Element>(&self, data: &[T]) -> Request<Output<T>> {
        self.post(self.params::<T>(Kind::AllGather, 0), data.len(), data)
    }

    /// Cuts `data` into a block for each member, and gives each its blocks in rank order.
    pub fn all_to_all<T: Element>(&self, data: &[T]) -> Request<Output<T>> {
        self.post(self.params::<T>(Kind::AllToAll, 0), data.len() / self.size() as usize, data)
    }

    /// Gives the root everyone's `data`, combined element by element.
    pub fn reduce<T: Element, O: Operator<T>>(&self, root: u32, data: &[T], op: O) -> Request<Output<O::Output>> {
        self.reduction(self.params::<T>(Kind::Reduce, root), data.len(), data, op)
    }

    /// As [`reduce`](Self::reduce), with the result to everyone.
    pub fn all_reduce<T: Element, O: Operator<T>>(&self, data: &[T], op: O) -> Request<Output<O::Output>> {
        self.reduction(self.params::<T>(Kind::AllReduce, 0), data.len(), data, op)
    }

    /// As [`reduce`](Self::reduce), with one block of the result to each member.
    pub fn reduce_scatter<T: Element, O: Operator<T>>(&self, data: &[T], op: O) -> Request<Output<O::Output>> {
        self.reduction(self.params::<T>(Kind::ReduceScatter, 0), data.len() / self.size() as usize, data, op)
    }

    /// As [`reduce`](Self::reduce), over the elements that pass a filter such as `(Filter::Gt, 5)`.
    pub fn map_reduce<T: Element, O: Operator<T>>(
        &self,
        root: u32,
        data: &[T],
        filter: (Filter, T),
        op: O,
    ) -> Request<Output<O::Output>> {
        self.reduction(filtered(self.params::<T>(Kind::MapReduce, root), filter), data.len(), data, op)
    }

    /// As [`map_reduce`](Self::map_reduce), with the result to everyone.
    pub fn all_map_reduce<T: Element, O: Operator<T>>(
        &self,
        data: &[T],
        filter: (Filter, T),
        op: O,
    ) -> Request<Output<O::Output>> {
        self.reduction(filtered(self.params::<T>(Kind::AllMapReduce, 0), filter), data.len(), data, op)
    }

    /// Ends, at every member, this member's oldest open collective or else the one that it would post next.
    pub fn abort(&self) {
        self.session().tell(0, Verb::Abort { group: self.membership.id, target: AbortTarget::Oldest });
    }

    /// Ends every collective that any member has posted. The group works afterwards.
    pub fn abort_all(&self) {
        self.session().tell(0, Verb::Abort { group: self.membership.id, target: AbortTarget::All });
    }

    /// Sets what runs, once, for each collective that completes here after a request with CH: when its result is taken.
    pub fn set_handler(&self, handler: impl Fn(Kind) + Send + Sync + 'static) {
        *lock(&self.membership.handler) = Some(Arc::new(handler));
    }

    /// Sends a message. Past 65,535 bytes, or when the receiver holds much from this member, it waits to be received.
    pub fn send<T: Element>(&self, to: u32, tag: u32, data: &[T]) -> Request<()> {
        let place = BufferRange { input_len: size_of_val(data), ..BufferRange::default() };
        let ticket = self.session().call(Verb::Send { group: self.membership.id, place, to, tag }, T::to_bytes(data));
        self.request(async move { ticket.answer().await.map(drop) })
    }

    /// Receives a message of up to `capacity` elements; `None` takes any sender or tag. It has no timeout.
    pub fn receive<T: Element>(&self, from: Option<u32>, tag: Option<u32>, capacity: usize) -> Request<Message<T>> {
        let place = BufferRange { output_len: capacity.saturating_mul(T::SIZE), ..BufferRange::default() };
        if let Err(exceeded) = genz_fabric::limits::VECTOR_BYTES.check(place.output_len as u64) {
            return self.refuse(exceeded);
        }
        let ticket = self.session().call(Verb::Receive { group: self.membership.id, place, from, tag }, Cow::default());
        self.request(async move {
            let (reply, mut bytes) = ticket.answer().await?;
            let Reply::Received(envelope) = reply else { return Err(reply.unexpected()) };
            let (from, len, name) = (envelope.from, envelope.len, T::DATA_TYPE);
            if len > place.output_len || len % T::SIZE != 0 {
                let message =
                    format!("rank {from} sent {len} bytes, which are not up to {capacity} elements of {name}");
                return Err(Error { rank: Some(from), ..Error::new(crate::ErrorKind::Mismatch, message) });
            }
            bytes.truncate(len);
            Ok(Message { from, tag: envelope.tag, data: T::from_bytes(bytes) })
        })
    }

    /// Groups with the same ranks are told apart by `key`, and then by the order in which they are asked for.
    pub(crate) fn join(session: &Arc<Session>, timeout: Span, key: u64, ranks: Arc<[u32]>) -> Request<Self> {
        let ticket = session.call(Verb::Join { key, timeout, ranks: ranks.clone() }, Cow::default());
        Request::new(session, async move {
            let (reply, session) = (ticket.answer().await?.0, Arc::clone(&ticket.session));
            let Reply::Joined { group: id } = reply else { return Err(reply.unexpected()) };
            let search = || ranks.iter().take_while(|&&rank| rank != session.rank).count() as u32;
            let rank = if ranks.get(session.rank as usize) == Some(&session.rank) { session.rank } else { search() };
            let membership = Arc::new(Membership { session, timeout, id, rank, ranks, handler: Mutex::default() });
            Ok(Self { membership, options: Options::default() })
        })
    }

    fn session(&self) -> &Arc<Session> {
        &self.membership.session
    }

    /// A request that keeps the group alive until it has its result.
    fn request<T: Send + 'static>(
        &self,
        result: impl Future<Output = Result<T, Error>> + Send + 'static,
    ) -> Request<T> {
        let membership = Arc::clone(&self.membership);
        Request::new(self.session(), async move {
            let _membership = membership;
            result.await
        })
    }

    fn refuse<T: Send + 'static>(&self, why: impl fmt::Display) -> Request<T> {
        self.request(std::future::ready(Err(Error::refused(why))))
    }

    /// The parameters that this handle's options give a collective. Its count is left at 0.
    #[doc(hidden)]
    pub fn params<T: Element>(&self, kind: Kind, root: u32) -> CollectiveParams {
        let Options { algorithm, tiles, transfer, skew, quorum, grace, late_trigger, activate, .. } = self.options;
        CollectiveParams {
            data_type: T::DATA_TYPE,
            root,
            algorithm,
            tiles: tiles.unwrap_or(0),
            transfer,
            skew,
            quorum: quorum.unwrap_or((self.size() - 1).max(1)),
            grace,
            trigger: late_trigger,
            activate,
            ..CollectiveParams::new(kind, 0)
        }
    }

    fn reduction<T: Element, O: Operator<T>>(
        &self,
        params: CollectiveParams,
        count: usize,
        data: &[T],
        op: O,
    ) -> Request<Output<O::Output>> {
        let (op, is_plain) = (op.op(), std::any::TypeId::of::<O>() == std::any::TypeId::of::<Op>());
        if is_plain && matches!(op, Op::Count | Op::MinLoc | Op::MaxLoc) {
            return self.refuse(format_args!("`{op}` gives another type than it takes; use `program::{op:?}`"));
        }
        self.post(CollectiveParams { op, ..params }, count, data)
    }

    fn post<T: Element, U: Stored>(&self, params: CollectiveParams, count: usize, data: &[T]) -> Request<Output<U>> {
        let (kind, (gives, gets)) = (params.kind, params.blocks(self.rank(), self.size()));
        let Ok(params) = u32::try_from(count).map(|count| CollectiveParams { count, ..params }) else {
            return self.refuse(format_args!("{count} elements are more than the {} of one block", u32::MAX));
        };
        if gives > 0 && data.len() != gives as usize * count {
            let len = data.len();
            return self
                .refuse(format_args!("{kind} needs an equal block for each of {gives} ranks, and got {len} elements"));
        }
        self.post_bytes(params, None, T::to_bytes(&data[..gives as usize * count]), gets as usize * count * U::SIZE)
    }

    /// Posts a collective whose type is known only at run time. The endpoint checks the lengths.
    #[doc(hidden)]
    pub fn post_bytes<U: Stored>(
        &self,
        params: CollectiveParams,
        counts: Option<Vec<u32>>,
        input: Cow<[u8]>,
        output_len: usize,
    ) -> Request<Output<U>> {
        let (kind, place) = (params.kind, BufferRange { offset: 0, input_len: input.len(), output_len });
        let (group, Options { ch, ahead, .. }) = (self.membership.id, self.options);
        let ticket = Arc::new(
            self.session().call(Verb::Post { group, place, ch, ahead, uncounted: false, params, counts }, input),
        );
        let collective = Collective { group, ticket: Arc::clone(&ticket), decode: Output::decode };
        let membership = Arc::clone(&self.membership);
        let result = async move {
            let answer = ticket.answer().await?;
            let handler = lock(&membership.handler).clone();
            if let (Reply::Completed(summary), Some(handler)) = (&answer.0, handler)
                && summary.call_handler
            {
                handler(kind);
            }
            Output::decode(answer)
        };
        Request::new(self.session(), result).of_collective(collective)
    }
}

fn filtered<T: Element>(params: CollectiveParams, (filter, value): (Filter, T)) -> CollectiveParams {
    let mut reference = [0; 32];
    value.store(&mut reference[..T::SIZE]);
    CollectiveParams { filter: Some((filter, reference)), ..params }
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.session.tell(0, Verb::Release { group: self.id });
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group").field("rank", &self.rank()).field("size", &self.size()).finish_non_exhaustive()
    }
}
