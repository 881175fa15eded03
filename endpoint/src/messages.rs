//! The program's own messages while the offload engine has them, so that each gets an end if its group fails.

use std::collections::{BTreeMap, VecDeque};

use crate::{Buffer, Error, Event};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Send,
    Receive,
}

/// By group, then by a serial number that the engine knows them by. Programs' tokens need not be unique.
#[derive(Default)]
pub struct Messages {
    open: BTreeMap<(u32, u64), (Direction, u64)>,
    serial: u64,
}

impl Direction {
    pub fn failure(self, group: u32, token: u64, error: Error, buffer: Buffer) -> Event {
        match self {
            Self::Send => Event::Sent { group, token, result: Err(error), buffer },
            Self::Receive => Event::Received { group, token, result: Err(error), buffer },
        }
    }
}

impl Messages {
    /// Gives the message's serial number.
    pub fn open(&mut self, group: u32, direction: Direction, token: u64) -> u64 {
        self.serial += 1;
        self.open.insert((group, self.serial), (direction, token));
        self.serial
    }

    /// Gives the program's token, unless the message has been failed already.
    pub fn close(&mut self, group: u32, serial: u64) -> Option<u64> {
        self.open.remove(&(group, serial)).map(|(_, token)| token)
    }

    pub fn any_open(&self, group: u32) -> bool {
        self.open.range((group, 0)..=(group, u64::MAX)).next().is_some()
    }

    /// Ends all of a group's. Their buffers are not given back.
    pub fn fail(&mut self, group: u32, error: &Error, events: &mut VecDeque<Event>) {
        let open = self.open.extract_if((group, 0)..=(group, u64::MAX), |_, _| true);
        events.extend(
            open.map(|(_, (direction, token))| direction.failure(group, token, error.clone(), Buffer::default())),
        );
    }
}
