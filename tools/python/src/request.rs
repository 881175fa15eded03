//! An operation that has been posted, for which any number of threads may wait.

use std::pin::{Pin, pin};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use genz_client::session::lock;
use genz_client::{Message, Output};
use pyo3::buffer::PyBuffer;
use pyo3::prelude::*;

use crate::errors;
use crate::recorder::Logged;
use crate::waiting::Waiter;

pub enum Operation {
    Collective(genz_client::Request<Output<u8>>),
    Send(genz_client::Request<()>),
    Receive(genz_client::Request<Message<u8>>),
}

/// What is known of a result besides its bytes. Python gets it as a dict.
#[derive(Clone, Default, IntoPyObject)]
pub struct Summary {
    length: usize,
    responders: u32,
    contributors: Option<Vec<u32>>,
    overflow: bool,
    invalid: bool,
    source: Option<u32>,
    tag: Option<u32>,
}

#[pyclass(frozen, module = "genz._native")]
pub struct Request {
    state: Mutex<State>,
    waiter: Arc<Waiter>,
}

struct State {
    operation: Operation,
    logged: Option<Logged>,
    end: Option<Result<Summary, genz_client::Error>>,
    /// The result, until it is taken.
    bytes: Vec<u8>,
}

impl Request {
    pub fn new(operation: Operation, waiter: &Arc<Waiter>, logged: Option<Logged>) -> PyResult<Self> {
        waiter.check_open()?;
        logged.iter().for_each(Logged::resume);
        Ok(Self {
            state: Mutex::new(State { operation, logged, end: None, bytes: Vec::new() }),
            waiter: Arc::clone(waiter),
        })
    }
}

#[pymethods]
impl Request {
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Summary> {
        let timeout = timeout.and_then(|seconds| Duration::try_from_secs_f64(seconds.max(0.0)).ok());
        let end = self.waiter.wait(py, timeout, |context| lock(&self.state).poll(context))?;
        let summary = end.map_err(|error| errors::of_operation(&error))?;
        lock(&self.state).logged.take().map(|logged| logged.end(summary.source.zip(summary.tag))).transpose()?;
        Ok(summary)
    }

    /// Moves the result into a buffer of its length, the first time that it is called.
    fn take(&self, py: Python<'_>, into: PyBuffer<u8>) -> PyResult<()> {
        let bytes = std::mem::take(&mut lock(&self.state).bytes);
        if bytes.is_empty() { Ok(()) } else { into.copy_from_slice(py, &bytes) }
    }

    fn partial(&self, py: Python<'_>) -> PyResult<Option<(Summary, Vec<u8>)>> {
        let poll = |context: &mut Context| {
            let mut state = lock(&self.state);
            let has_ended = state.end.is_some();
            let Operation::Collective(request) = &mut state.operation else { return Poll::Ready(None) };
            match pin!(request.partial()).poll(context) {
                Poll::Pending if has_ended => Poll::Ready(None),
                other => other,
            }
        };
        Ok(self.waiter.wait(py, None, poll)?.map(split))
    }

    fn enter(&self) {
        if let Operation::Collective(request) = &lock(&self.state).operation {
            request.enter();
        }
    }

    fn abort(&self) {
        if let Operation::Collective(request) = &lock(&self.state).operation {
            request.abort();
        }
    }
}

impl State {
    fn poll(&mut self, context: &mut Context) -> Poll<Result<Summary, genz_client::Error>> {
        if let Some(end) = &self.end {
            return Poll::Ready(end.clone());
        }
        let received = |Message { from, tag, data, .. }: Message<u8>| {
            (Summary { length: data.len(), source: Some(from), tag: Some(tag), ..Summary::default() }, data)
        };
        let end = match &mut self.operation {
            Operation::Collective(request) => ready!(Pin::new(request).poll(context)).map(split),
            Operation::Send(request) => ready!(Pin::new(request).poll(context)).map(|()| Default::default()),
            Operation::Receive(request) => ready!(Pin::new(request).poll(context)).map(received),
        };
        let end = end.map(|(summary, bytes)| {
            self.bytes = bytes;
            summary
        });
        Poll::Ready(self.end.insert(end).clone())
    }
}

fn split(Output { data, responders, contributors, overflow, invalid, .. }: Output<u8>) -> (Summary, Vec<u8>) {
    (Summary { length: data.len(), responders, contributors, overflow, invalid, source: None, tag: None }, data)
}
