//! An endpoint's dealings with its programs: it turns their calls into commands, and events into replies.
//!
//! Each program has a session, and may use only the groups that the session has joined.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use genz_endpoint::{AbortTarget, Buffer, Command, Event, Post};
use genz_fabric::{Span, Time};
use serde::{Deserialize, Serialize};

use super::Error;
use super::protocol::{Call, Reply, Summary, Verb};

/// How many entry times go to the registrar together, since each event wakes the supervisor.
const ENTRIES_IN_A_BATCH: usize = 1024;

/// What an endpoint asks of the registrar, or tells it.
#[derive(Debug, Serialize, Deserialize)]
pub enum Petition {
    /// A program wants a group. The answer comes with this ticket.
    Join { ticket: u64, key: u64, timeout: Span, ranks: Vec<u32> },
    /// The program that asked for a group has gone.
    Withdraw { ticket: u64 },
    /// When the program entered its next collectives in a group.
    Entered { group: u32, times: Vec<Time> },
    /// The program has finished with a group.
    Release { group: u32 },
}

/// A reply on its way to a program.
#[derive(Debug, Serialize, Deserialize)]
pub struct Letter {
    pub session: u32,
    pub token: u64,
    pub reply: Reply,
    pub output: Buffer,
}

/// Its owner empties the three queues after each call.
#[derive(Debug, Default)]
pub struct Desk {
    pub commands: VecDeque<Command>,
    pub petitions: VecDeque<Petition>,
    pub letters: VecDeque<Letter>,
    /// Open operations, by the token that the endpoint knows them by.
    open: BTreeMap<u64, Open>,
    last_ticket: u64,
    seats: BTreeMap<u32, Seat>,
    sleepers: BTreeSet<(Time, u64)>,
}

#[derive(Clone, Copy, Debug)]
struct Open {
    session: u32,
    token: u64,
    is_join: bool,
}

#[derive(Debug)]
struct Seat {
    session: u32,
    entries: Vec<Time>,
}

impl Desk {
    pub fn handle_call(&mut self, now: Time, session: u32, Call { token, verb }: Call, input: Buffer, output: Buffer) {
        let is_answered = verb.is_answered();
        if let Some(group) = verb.group().filter(|id| self.seats.get(id).is_none_or(|seat| seat.session != session)) {
            let reply = Reply::Failed(Error::refused(format_args!("this program is not in group {group}")));
            return self.letters.extend(is_answered.then_some(Letter { session, token, reply, output }));
        }
        let ticket = if is_answered {
            self.last_ticket += 1;
            self.open.insert(self.last_ticket, Open { session, token, is_join: matches!(verb, Verb::Join { .. }) });
            self.last_ticket
        } else {
            // Tickets count from 1, so 0 names nothing.
            let is_meant = |open: &Open| (open.session, open.token) == (session, token);
            self.open.iter().find(|(_, open)| is_meant(open)).map_or(0, |(&ticket, _)| ticket)
        };
        match verb {
            Verb::Hello { .. } => {
                self.finish(ticket, Err(Error::refused("this program has said hello already")), output)
            }
            Verb::Join { key, timeout, ranks } => {
                self.petitions.push_back(Petition::Join { ticket, key, timeout, ranks })
            }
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

    /// Takes an event that ends or advances an operation, and gives back any other.
    pub fn handle_event(&mut self, event: Event) -> Option<Event> {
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
            other => return Some(other),
        };
        self.finish(ticket, result.map_err(Error::from_endpoint), output);
        None
    }

    /// Takes the registrar's answer to a [`Petition::Join`].
    pub fn handle_grant(&mut self, ticket: u64, result: Result<u32, Error>) {
        match (self.open.get(&ticket), &result) {
            (Some(open), &Ok(group)) => {
                drop(self.seats.insert(group, Seat { session: open.session, entries: Vec::new() }))
            }
            (None, &Ok(group)) => self.petitions.push_back(Petition::Release { group }),
            (_, Err(_)) => {}
        }
        self.finish(ticket, result.map(|group| Reply::Joined { group }), Buffer::default());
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
        self.petitions
            .extend(abandoned.filter(|(_, open)| open.is_join).map(|(ticket, _)| Petition::Withdraw { ticket }));
        self.sleepers.retain(|(_, ticket)| self.open.contains_key(ticket));
        let groups: Vec<_> = self.seats.iter().filter(|(_, seat)| seat.session == session).map(|(&id, _)| id).collect();
        groups.into_iter().for_each(|group| self.release(group));
    }

    fn finish(&mut self, ticket: u64, result: Result<Reply, Error>, output: Buffer) {
        let reply = result.unwrap_or_else(Reply::Failed);
        let open = if reply.is_last() { self.open.remove(&ticket) } else { self.open.get(&ticket).copied() };
        self.letters.extend(open.map(|Open { session, token, .. }| Letter { session, token, reply, output }));
    }

    fn note_entry(&mut self, now: Time, group: u32) {
        let Some(Seat { entries, .. }) = self.seats.get_mut(&group) else { return };
        entries.push(now);
        if entries.len() == ENTRIES_IN_A_BATCH {
            self.petitions.push_back(Petition::Entered { group, times: std::mem::take(entries) });
        }
    }

    fn release(&mut self, group: u32) {
        if let Some(seat) = self.seats.remove(&group) {
            self.petitions.extend([Petition::Entered { group, times: seat.entries }, Petition::Release { group }]);
        }
    }
}
