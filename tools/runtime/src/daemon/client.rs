//! The client's side of the control socket.

use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use genz_scenario::{Error, Result};
use nix::sys::signal::{Signal, kill};
use serde::de::DeserializeOwned;

use super::RuntimeDir;
use super::control::{Envelope, Request, VERSION, line, parse_answer};

/// Longer than the supervisor itself waits for a node, with time to write out a large capture.
const ANSWER_TIME: Duration = Duration::from_secs(180);
/// How often a client that waits looks whether the supervisor has been stopped.
const STOP_CHECK: Duration = Duration::from_millis(200);
/// A supervisor that has not even taken a request to go down by now is killed.
const DOWN_TIME: Duration = Duration::from_secs(5);

impl RuntimeDir {
    /// Asks the supervisor, and gives its answer.
    pub fn ask<T: DeserializeOwned>(&self, request: Request) -> Result<T> {
        let mut connection = self.send(request).map_err(|error| self.unreachable(&error))?;
        self.read_answer(&mut connection, ANSWER_TIME).map_err(|error| self.unreachable(&error))?
    }

    /// Ends the fabric in whatever state it is, and gives whether there was anything to end.
    pub fn down(&self) -> Result<bool> {
        if !self.exists() {
            return Ok(false);
        }
        let answer = self.send(Request::Down).and_then(|mut connection| {
            self.read_answer::<()>(&mut connection, DOWN_TIME)?.map_err(io::Error::other)?;
            self.read_answer::<()>(&mut connection, ANSWER_TIME)
        });
        if let Ok(outcome) = answer {
            return outcome.map(|()| true);
        }
        // Its nodes die with it, so killing it cleans up all but the folder.
        let deadline = Instant::now() + DOWN_TIME;
        while let Some(supervisor) = self.supervisor().filter(|pid| pid.as_raw() > 0 && Instant::now() < deadline) {
            let _ = kill(supervisor, Signal::SIGKILL);
            std::thread::sleep(Duration::from_millis(5));
        }
        self.lock().map(|_| true)
    }

    fn send(&self, request: Request) -> io::Result<BufReader<UnixStream>> {
        self.check_running()?;
        let mut stream = UnixStream::connect(self.control_socket())?;
        stream.write_all(&line(&Envelope { version: VERSION, request })?)?;
        Ok(BufReader::new(stream))
    }

    fn read_answer<T: DeserializeOwned>(
        &self,
        from: &mut BufReader<UnixStream>,
        within: Duration,
    ) -> io::Result<Result<T>> {
        let deadline = Instant::now() + within;
        from.get_ref().set_read_timeout(Some(STOP_CHECK))?;
        while from.fill_buf().is_err_and(|error| error.kind() == ErrorKind::WouldBlock) && Instant::now() < deadline {
            self.check_running()?;
        }
        from.get_ref().set_read_timeout(Some(deadline.saturating_duration_since(Instant::now()).max(STOP_CHECK)))?;
        parse_answer(from)
    }

    /// A supervisor that has been stopped would never answer.
    fn check_running(&self) -> io::Result<()> {
        match self.supervisor().filter(|pid| genz_linux::is_stopped(pid.as_raw().cast_unsigned())) {
            Some(pid) => {
                Err(io::Error::other(format!("its supervisor is stopped, and `kill -CONT {pid}` lets it go on")))
            }
            None => Ok(()),
        }
    }

    fn unreachable(&self, error: &io::Error) -> Error {
        let name = self.name();
        let down = format!("`genz down --name {name}`");
        match (self.exists(), self.supervisor()) {
            (true, Some(_)) if error.kind() == ErrorKind::NotFound => {
                Error::run(format_args!("the fabric {name} is still starting"))
            }
            (true, Some(_)) => Error::run(format_args!("the fabric {name} does not answer: {error}. {down} ends it")),
            (true, None) => Error::run(format_args!(
                "the supervisor of {name} has died, and its nodes with it. {down} clears its files"
            )),
            (false, _) => {
                let others: Vec<_> = Self::all().unwrap_or_default().iter().map(|dir| dir.name().to_owned()).collect();
                let hint = if others.is_empty() {
                    "`genz up` starts one".to_owned()
                } else {
                    format!("--name can be {}", others.join(", "))
                };
                Error::input(format_args!("no fabric named {name} is up: {hint}"))
            }
        }
    }
}
