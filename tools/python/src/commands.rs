//! The commands of `genz`, called as functions.

use std::ffi::OsString;
use std::io::{self, Cursor, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Mutex};

use genz_cli::embed::{self, Call, Failure, Value};
use genz_client::session::lock;
use nix::sys::signal::Signal;
use pyo3::prelude::*;

use crate::{algorithm, errors, waiting};

/// A keyword argument's value, as `genz/_flags.py` gives it.
#[derive(FromPyObject)]
pub enum Flag {
    Switch(bool),
    Words(Vec<String>),
}

/// A command, its positional argument and its flags.
#[derive(FromPyObject)]
pub struct Arguments(String, OsString, Vec<(String, Flag)>);

pub fn flags(flags: Vec<(String, Flag)>) -> Vec<(String, Value)> {
    let value = |flag| match flag {
        Flag::Switch(is_on) => Value::Switch(is_on),
        Flag::Words(words) => Value::Words(words),
    };
    flags.into_iter().map(|(keyword, flag)| (keyword, value(flag))).collect()
}

impl From<Arguments> for Call {
    fn from(Arguments(command, subject, given): Arguments) -> Self {
        Self { command, subject, flags: flags(given) }
    }
}

#[pyfunction]
pub fn main(program: Vec<OsString>, arguments: Vec<OsString>) -> u8 {
    genz_cli::main(&genz_cli::Invocation { program, arguments })
}

#[pyfunction]
pub fn keywords(command: &str) -> Vec<(String, String)> {
    embed::keywords(command)
}

#[pyfunction]
pub fn forks(call: Arguments) -> PyResult<bool> {
    Call::from(call).forks().map_err(errors::of_command)
}

#[pyfunction]
pub fn end_with_parent() -> PyResult<()> {
    nix::sys::prctl::set_pdeathsig(Signal::SIGKILL).map_err(errors::run)
}

/// A call that forks runs on this thread, which must be the only one. Any other can be interrupted.
#[pyfunction]
pub fn execute(
    py: Python<'_>,
    call: Arguments,
    algorithms: Vec<(String, Py<PyAny>)>,
    forks: bool,
) -> PyResult<Outcome> {
    let (call, raised, is_cancelled) = (Call::from(call), Arc::default(), Arc::new(AtomicBool::new(false)));
    let custom = |(name, function): (String, _)| algorithm::of_function(&name, function, Arc::clone(&raised));
    let customs = Vec::from_iter(algorithms.into_iter().map(custom));
    let cancelled = Arc::clone(&is_cancelled);
    // Unwinding leaves the simulator from any depth, and removes its unfinished files on the way.
    let progress = Arc::new(move |_| {
        if cancelled.load(Ordering::Relaxed) {
            std::panic::resume_unwind(Box::new(()));
        }
    });
    let work = move || call.execute(&customs, progress);
    let outcome = match forks {
        true => work(),
        false => waiting::in_background(py, work, || {
            is_cancelled.store(true, Ordering::Relaxed);
            lock(&raised).get_or_insert_with(|| errors::run("it was interrupted"));
        })?,
    };
    let raised = lock(&raised).take();
    raised.map_or_else(|| outcome.map(Outcome).map_err(errors::of_command), Err)
}

#[pyclass(frozen, module = "genz._native")]
pub struct Outcome(embed::Outcome);

#[pymethods]
impl Outcome {
    #[getter]
    fn json(&self) -> &str {
        &self.0.json
    }

    #[getter]
    fn text(&self) -> &str {
        &self.0.text
    }

    #[getter]
    fn warnings(&self) -> Vec<String> {
        self.0.warnings.clone()
    }

    fn html(&self, py: Python<'_>) -> String {
        py.detach(|| self.0.html())
    }
}

/// A running `decode` or `encode`. It gives whole lines as bytes and remarks as strings, and stays a little ahead.
#[pyclass(frozen, module = "genz._native")]
pub struct Pipe(Mutex<Receiver<Piped>>);

enum Piped {
    Lines(Vec<u8>),
    Note(String),
    End(Result<bool, Failure>),
}

struct LineSender(SyncSender<Piped>);

#[pymethods]
impl Pipe {
    #[new]
    fn new(call: Arguments, input: Vec<u8>) -> PyResult<Self> {
        let ((sender, receiver), call) = (mpsc::sync_channel(4), Call::from(call));
        let (lines, notes) = (LineSender(sender.clone()), sender.clone());
        let note = move |note| drop(notes.send(Piped::Note(note)));
        waiting::spawn(move || drop(sender.send(Piped::End(call.pipe(Cursor::new(input), lines, note)))))?;
        Ok(Self(Mutex::new(receiver)))
    }

    fn read<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        match waiting::receive(py, &self.0)? {
            Some(Piped::Lines(lines)) => Ok(Some(lines.into_pyobject(py)?)),
            Some(Piped::Note(note)) => Ok(Some(note.into_pyobject(py)?.into_any())),
            Some(Piped::End(Ok(false))) => Err(errors::run("some packets are damaged")),
            Some(Piped::End(Err(failure))) => Err(errors::of_command(failure)),
            Some(Piped::End(Ok(true))) | None => Ok(None),
        }
    }
}

impl Write for LineSender {
    fn write(&mut self, lines: &[u8]) -> io::Result<usize> {
        self.0.send(Piped::Lines(lines.into())).map(|()| lines.len()).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
