//! An endpoint's dealings with its programs: it turns their calls into commands, and events into replies.
//!
//! Each program has a session, and may use only the groups that the session has joined.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use genz_client::protocol::{Call, Reply, Summary, Verb};
use genz_client::{Error, ErrorKind};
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
    sleepers: BTreeSet<(Time, u64)>,
}

#[derive(Clone, Copy, Debug)]
struct OpenCall {
    session: u32,
    token: u64,
    is_join: bool,
}

#[derive(Debug)]
struct JoinedGroup {
    session: u32,
    entries: Vec<Time>,
}

impl SessionTable {
    pub fn handle_call(&mut self, now: Time, session: u32, Call { token, verb }: Call, input: Buffer, output: Buffer) {
        let is_answered = verb.is_answered();
        if let Some(group) =
            verb.group().filter(|id| self.groups.get(id).is_none_or(|joined| joined.session != session))
        {
            let reply = Reply::Failed(Error::refused(format_args!("this program is not in group {group}")));
            return self.replies.extend(is_answered.then_some(SessionReply { session, token, reply, output }));
        }
        let ticket = if is_answered {
            self.last_ticket += 1;
            self.open.insert(self.last_ticket, OpenCall { session, token, is_join: matches!(verb, Verb::Join { .. }) });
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
            Verb::Join { key, timeout, ranks } => self.request(Request::Join { ticket, key, timeout, ranks }),
            Verb::Release { group } => self.release(group),
            Verb::Post { group, ch, ahead, params, .. } => {
                self.note_entry(now, group);
                let post = Post { output, ch, ahead, ..Post::new(group, ticket, params, input) };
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
        match (self.open.get(&ticket), &result) {
            (Some(open), &Ok(group)) => {
                drop(self.groups.insert(group, JoinedGroup { session: open.session, entries: Vec::new() }))
            }
            (None, &Ok(group)) => self.request(Request::Release { group }),
            (_, Err(_)) => {}
        }
        self.finish(ticket, result.map(|group| Reply::Joined { group }).map_err(join_error), Buffer::default());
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
        let withdrawn = abandoned.filter(|(_, open)| open.is_join).map(|(ticket, _)| Request::Withdraw { ticket });
        self.events.extend(withdrawn.map(node::Event::Request));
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
            let entered = AttachEvent::Entered { group, times: joined.entries, is_last: true };
            self.events.push_back(node::Event::Host(entered));
            self.request(Request::Release { group });
        }
    }
}

fn join_error(error: JoinError) -> Error {
    match &error {
        JoinError::Refused(_) => Error::refused(error),
        JoinError::Missing(ranks) => Error::new(ErrorKind::Timeout, &error).with_missing(ranks.iter().collect()),
        JoinError::Dead(ranks) => Error::new(ErrorKind::Unreachable, &error).with_missing(ranks.iter().collect()),
        JoinError::Unconfirmed(_) => Error::new(ErrorKind::Unreachable, error),
    }
}
