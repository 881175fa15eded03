//! An endpoint's dealings with its programs: it turns their calls into commands, and events into replies.
//!
//! Each program has a session, and may use only the groups that the session has joined.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use genz_client::protocol::{BY_TOKEN, Call, Reply, Summary, Verb};
use genz_client::{Error, ErrorKind};
use genz_collective::Counts;
use genz_endpoint::{AbortTarget, Buffer, Command, Event, Post};
use genz_fabric::Time;
use genz_manager::{JoinError, Request};
use serde::{Deserialize, Serialize};

use crate::node;

/// How many entry times go to the supervisor together, since each event wakes it.
const ENTRIES_IN_A_BATCH: usize = 1024;

/// What an endpoint tells the supervisor of its programs.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the variants describe their fields")]
pub enum AttachEvent {
    /// When a program entered its next collectives in a group, and whether it has now finished with the group.
    Entered { group: u32, times: Vec<Time>, is_last: bool },
    /// For the simulated program.
    Reply(SessionReply),
}

/// A reply on its way to a program, with the token of its call and the bytes of its result.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the type describes its fields")]
pub struct SessionReply {
    pub session: u32,
    pub token: u64,
    pub reply: Reply,
    pub output: Buffer,
}

/// Its owner empties the three queues after each call.
#[derive(Debug, Default)]
pub struct SessionTable {
    pub commands: VecDeque<Command>,
    pub events: VecDeque<node::Event<AttachEvent>>,
    pub replies: VecDeque<SessionReply>,
    /// Open operations, by the token that the endpoint knows them by.
    open: BTreeMap<u64, OpenCall>,
    last_ticket: u64,
    groups: BTreeMap<u32, JoinedGroup>,
    /// What became of each Join, by its session and the name that its token gives the group.
    joins: BTreeMap<(u32, u32), JoinState>,
    sleepers: BTreeSet<(Time, u64)>,
}

#[derive(Debug)]
enum JoinState {
    /// With the calls that wait for it, each with its time and its buffers.
    Open(Vec<(Time, Call, Buffer, Buffer)>),
    Joined(u32),
    Failed(Error),
}

#[derive(Clone, Copy, Debug)]
struct OpenCall {
    session: u32,
    token: u64,
    /// For a Join, how many members it asks for.
    members: Option<usize>,
}

#[derive(Debug)]
struct JoinedGroup {
    session: u32,
    /// Its key in [`SessionTable::joins`].
    name: Option<(u32, u32)>,
    size: usize,
    entries: Vec<Time>,
}

impl SessionTable {
    pub fn handle_call(&mut self, now: Time, session: u32, mut call: Call, input: Buffer, output: Buffer) {
        let (token, is_answered) = (call.token, call.verb.is_answered());
        if let Some(group) = call.verb.group() {
            let failure = match self.joins.get_mut(&(session, *group)) {
                Some(JoinState::Open(held)) => return held.push((now, call, input, output)),
                Some(JoinState::Failed(error)) => Some(error.clone()),
                state => {
                    if let Some(&mut JoinState::Joined(id)) = state {
                        *group = id;
                    }
                    let is_outside = self.groups.get(group).is_none_or(|joined| joined.session != session);
                    is_outside.then(|| Error::refused(format_args!("this program is not in group {group}")))
                }
            };
            if let Some(reply) = failure.map(Reply::Failed) {
                return self.replies.extend(is_answered.then_some(SessionReply { session, token, reply, output }));
            }
        }
        let verb = call.verb;
        let ticket = if is_answered {
            self.last_ticket += 1;
            let members = if let Verb::Join { ranks, .. } = &verb { Some(ranks.len()) } else { None };
            self.open.insert(self.last_ticket, OpenCall { session, token, members });
            self.last_ticket
        } else {
            // Tickets count from 1, so 0 names nothing.
            let is_meant = |open: &OpenCall| (open.session, open.token) == (session, token);
            self.open.iter().find(|(_, open)| is_meant(open)).map_or(0, |(&ticket, _)| ticket)
        };
        match verb {
            Verb::Hello { .. } => {
                self.finish(ticket, Err(Error::refused("this program has said hello already")), output)
            }
            Verb::Join { key, timeout, ranks } => {
                self.joins.extend(name_of(session, token).map(|name| (name, JoinState::Open(Vec::new()))));
                self.request(Request::Join { ticket, key, timeout, ranks });
            }
            Verb::Release { group } => self.release(group),
            Verb::Post { group, ch, ahead, uncounted, mut params, counts, .. } => {
                if !uncounted {
                    self.note_entry(now, group);
                }
                let size = self.groups[&group].size;
                let counts = counts.map(|counts| Arc::new(Counts::new(size, &counts)));
                (params.count, params.counts) = counts.as_ref().map_or((params.count, 0), |counts| counts.summary());
                let post = Post { output, ch, ahead, counts, ..Post::new(group, ticket, params, input) };
                self.commands.push_back(Command::Post(Box::new(post)));
            }
            Verb::Enter { group } => self.commands.push_back(Command::Enter { group, token: ticket }),
            Verb::Abort { group, target } => {
                let target = if let AbortTarget::Token(_) = target { AbortTarget::Token(ticket) } else { target };
                self.commands.push_back(Command::Abort { group, target });
            }
            Verb::Send { group, to, tag, .. } => {
                self.commands.push_back(Command::Send { group, token: ticket, to, tag, buffer: input });
            }
            Verb::Receive { group, from, tag, .. } => {
                self.commands.push_back(Command::Receive { group, token: ticket, from, tag, buffer: output });
            }
            Verb::Sleep { span, computing } => {
                self.sleepers.insert((now + span, ticket));
                self.commands.extend(computing.then_some(Command::Compute { until: now + span }));
            }
        }
    }

    /// Takes an event that ends or advances an operation.
    pub fn handle_event(&mut self, event: Event) {
        let (ticket, result, output) = match event {
            Event::Partial { token, contributors, output, .. } => {
                let responders = contributors.len();
                let summary =
                    Summary { responders, contributors: Some(contributors.iter().collect()), ..Summary::default() };
                (token, Ok(Reply::Partial(summary)), output)
            }
            Event::Completed(completion) => {
                let result = completion.result.map(|outcome| {
                    Reply::Completed(Summary {
                        responders: outcome.responders,
                        overflow: outcome.overflow,
                        invalid: outcome.invalid,
                        call_handler: outcome.call_handler,
                        contributors: outcome.contributors.map(|ranks| ranks.iter().collect()),
                    })
                });
                (completion.token, result, completion.output)
            }
            Event::Sent { token, result, .. } => (token, result.map(|()| Reply::Done), Buffer::default()),
            Event::Received { token, result, buffer, .. } => (token, result.map(Reply::Received), buffer),
            Event::Suspended { .. } | Event::TreeBroken { .. } | Event::GroupFailed { .. } => {
                unreachable!("these go to the manager")
            }
        };
        self.finish(ticket, result.map_err(Error::from_endpoint), output);
    }

    /// Takes the manager's answer to a [`Request::Join`].
    pub fn handle_answer(&mut self, ticket: u64, result: Result<u32, JoinError>) {
        let Some(&OpenCall { session, token, members }) = self.open.get(&ticket) else {
            return result.into_iter().for_each(|group| self.request(Request::Release { group }));
        };
        let (result, name, size) = (result.map_err(join_error), name_of(session, token), members.unwrap_or(0));
        self.groups
            .extend(result.iter().map(|&group| (group, JoinedGroup { session, name, size, entries: Vec::new() })));
        let before = name
            .and_then(|name| self.joins.insert(name, result.clone().map_or_else(JoinState::Failed, JoinState::Joined)));
        self.finish(ticket, result.map(|group| Reply::Joined { group }), Buffer::default());
        if let Some(JoinState::Open(held)) = before {
            held.into_iter().for_each(|(at, call, input, output)| self.handle_call(at, session, call, input, output));
        }
    }

    pub fn handle_timeout(&mut self, now: Time) {
        while let Some(&(_, ticket)) = self.sleepers.first().filter(|&&(at, _)| at <= now) {
            self.sleepers.pop_first();
            self.finish(ticket, Ok(Reply::Done), Buffer::default());
        }
    }

    pub fn deadline(&self) -> Option<Time> {
        self.sleepers.first().map(|&(at, _)| at)
    }

    /// A program has gone. What it had posted runs on, since the other members may be counting on it.
    pub fn close_session(&mut self, session: u32) {
        let abandoned = self.open.extract_if(.., |_, open| open.session == session);
        let withdrawn =
            abandoned.filter(|(_, open)| open.members.is_some()).map(|(ticket, _)| Request::Withdraw { ticket });
        self.events.extend(withdrawn.map(node::Event::Request));
        self.joins.retain(|&(owner, _), _| owner != session);
        self.sleepers.retain(|(_, ticket)| self.open.contains_key(ticket));
        let groups: Vec<_> =
            self.groups.iter().filter(|(_, joined)| joined.session == session).map(|(&id, _)| id).collect();
        groups.into_iter().for_each(|group| self.release(group));
    }

    fn request(&mut self, request: Request) {
        self.events.push_back(node::Event::Request(request));
    }

    fn finish(&mut self, ticket: u64, result: Result<Reply, Error>, output: Buffer) {
        let reply = result.unwrap_or_else(Reply::Failed);
        let open = if reply.is_last() { self.open.remove(&ticket) } else { self.open.get(&ticket).copied() };
        self.replies.extend(open.map(|OpenCall { session, token, .. }| SessionReply { session, token, reply, output }));
    }

    fn note_entry(&mut self, now: Time, group: u32) {
        let Some(JoinedGroup { entries, .. }) = self.groups.get_mut(&group) else { return };
        entries.push(now);
        if entries.len() == ENTRIES_IN_A_BATCH {
            let times = std::mem::take(entries);
            self.events.push_back(node::Event::Host(AttachEvent::Entered { group, times, is_last: false }));
        }
    }

    fn release(&mut self, group: u32) {
        if let Some(joined) = self.groups.remove(&group) {
            // A later Join may have used the token again.
            if let Some(name) =
                joined.name.filter(|name| matches!(self.joins.get(name), Some(&JoinState::Joined(id)) if id == group))
            {
                self.joins.remove(&name);
            }
            let entered = AttachEvent::Entered { group, times: joined.entries, is_last: true };
            self.events.push_back(node::Event::Host(entered));
            self.request(Request::Release { group });
        }
    }
}

fn name_of(session: u32, token: u64) -> Option<(u32, u32)> {
    Some((session, u32::try_from(token).ok()?.checked_add(BY_TOKEN)?))
}

fn join_error(error: JoinError) -> Error {
    match &error {
        JoinError::Refused(_) => Error::refused(error),
        JoinError::Missing(ranks) => Error::new(ErrorKind::Timeout, &error).with_missing(ranks.iter().collect()),
        JoinError::Dead(ranks) => Error::new(ErrorKind::Unreachable, &error).with_missing(ranks.iter().collect()),
        JoinError::Unconfirmed(_) => Error::new(ErrorKind::Unreachable, error),
    }
}
