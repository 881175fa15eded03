//! Members and groups, on bytes. `genz/_group.py` adds the arrays.

use std::borrow::Cow;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use genz_client::Options;
use genz_collective::{CollectiveParams, Counts};
use genz_endpoint::Sizes;
use genz_fabric::units::parse_span;
use genz_lab::scenario::Workload;
use genz_lab::{Algorithm, DataType, Kind, Scenario, Span};
use genz_schedule::algorithms;
use pyo3::buffer::PyBuffer;
use pyo3::prelude::*;

use crate::errors;
use crate::recorder::{GroupLog, Recorder};
use crate::request::{Operation, Request};
use crate::simulation::Simulation;
use crate::waiting::Waiter;

/// The settings of a workload that a program may give a group.
const OPTIONS: [&str; 8] = ["algorithm", "tiles", "transfer", "skew", "quorum", "grace", "late_trigger", "activate"];

#[pyclass(frozen, module = "genz._native")]
pub struct Member {
    member: genz_client::Member,
    waiter: Arc<Waiter>,
    simulation: Option<Arc<Simulation>>,
    /// What `genz launch` asks for.
    algorithm: Algorithm,
    timeout: Option<String>,
    recorder: Option<Arc<Mutex<Recorder>>>,
}

#[pyclass(frozen, module = "genz._native")]
pub struct Group {
    group: genz_client::Group,
    waiter: Arc<Waiter>,
    settings: Workload,
    /// Whether the algorithm is the launcher's, which leaves to the accelerators what it does not offer.
    may_fall_back: bool,
    log: Option<Arc<GroupLog>>,
}

impl Member {
    pub fn simulated(member: genz_client::Member, waiter: Arc<Waiter>, simulation: Arc<Simulation>) -> Self {
        Self { waiter, simulation: Some(simulation), ..Self::new(member) }
    }

    fn new(member: genz_client::Member) -> Self {
        let (waiter, simulation, algorithm, timeout, recorder) = Default::default();
        Self { member, waiter, simulation, algorithm, timeout, recorder }
    }
}

#[pymethods]
impl Member {
    /// With no socket, it takes that and its other settings from the launcher. `clock` is the program's CPU clock.
    #[staticmethod]
    fn attach(py: Python<'_>, socket: Option<PathBuf>, clock: i32) -> PyResult<Self> {
        let attach =
            |socket| py.detach(|| genz_client::Member::attach_to(socket)).map_err(|it| errors::of_operation(&it));
        if let Some(socket) = socket {
            return attach(socket).map(Self::new);
        }
        let unset = || errors::input("GENZ_SOCKET is not set; start this program with `genz launch -- python PROGRAM`");
        let member = attach(std::env::var_os("GENZ_SOCKET").ok_or_else(unset)?.into())?;
        let algorithm =
            std::env::var("GENZ_ALGORITHM").ok().map(|name| name.parse()).transpose().map_err(errors::input)?;
        let recorder =
            std::env::var_os("GENZ_RECORD_FOLDER").map(|it| Recorder::create(it.as_ref(), member.rank(), clock));
        let (recorder, timeout) =
            (recorder.transpose()?.map(Mutex::new).map(Arc::new), std::env::var("GENZ_TIMEOUT").ok());
        Ok(Self { algorithm: algorithm.unwrap_or_default(), timeout, recorder, ..Self::new(member) })
    }

    #[getter]
    fn rank(&self) -> u32 {
        self.member.rank()
    }

    #[getter]
    fn size(&self) -> u32 {
        self.member.size()
    }

    #[getter]
    fn now_ns(&self) -> u64 {
        self.member.now().as_ns()
    }

    /// The timeout of a group that asks for this one.
    fn timeout_ns(&self, asked: &str) -> PyResult<u64> {
        Ok(parse_span(self.timeout.as_deref().unwrap_or(asked)).map_err(errors::input)?.as_ns())
    }

    /// No ranks stand for all.
    fn group(&self, py: Python<'_>, ranks: Option<Vec<u32>>, timeout: &str) -> PyResult<Group> {
        let member = self.member.with_timeout(Span::from_ns(self.timeout_ns(timeout)?));
        let mut joining = ranks.map_or_else(|| member.world(), |ranks| member.group(&ranks));
        let group = self.waiter.wait(py, None, |context| std::pin::Pin::new(&mut joining).poll(context))?;
        let group = group.map_err(|error| errors::of_operation(&error))?;
        let log = self.recorder.as_ref().map(|recorder| GroupLog::new(recorder, group.ranks()).map(Arc::new));
        let mut settings = Workload::new(Kind::Barrier);
        settings.algorithm = self.algorithm;
        Ok(Group { group, waiter: Arc::clone(&self.waiter), settings, may_fall_back: true, log: log.transpose()? })
    }

    fn pause(&self, py: Python<'_>, span: &str, is_computing: bool) -> PyResult<()> {
        let span = parse_span(span).map_err(errors::input)?;
        let mut pause = if is_computing { self.member.compute(span) } else { self.member.sleep(span) };
        let ended = self.waiter.wait(py, None, |context| std::pin::Pin::new(&mut pause).poll(context))?;
        ended.map_err(|error| errors::of_operation(&error))
    }

    /// Waits for a simulated program's first turn.
    fn begin(&self, py: Python<'_>) -> PyResult<()> {
        if self.simulation.is_some() {
            py.detach(|| self.waiter.await_turn());
        }
        self.waiter.check_open()
    }

    /// Says that a simulated program has returned or, which ends the others, has failed.
    fn end(&self, has_failed: bool) {
        match &self.simulation {
            Some(simulation) if has_failed => simulation.end(),
            Some(_) => self.waiter.end(),
            None => {}
        }
    }
}

/// What a collective is, but for its group's options: its kind, type, operator, filter, root and count.
#[derive(FromPyObject)]
pub struct Collective(String, String, String, Option<String>, u32, u64);

#[pymethods]
impl Group {
    #[getter]
    fn rank(&self) -> u32 {
        self.group.rank()
    }

    #[getter]
    fn ranks(&self) -> Vec<u32> {
        self.group.ranks().into()
    }

    fn options(&self, given: Vec<(String, String)>) -> PyResult<Self> {
        let mut scenario = Scenario::default().with(self.settings.clone());
        for (key, value) in &given {
            if !OPTIONS.contains(&&**key) {
                return Err(errors::input(genz_scenario::unknown("option", key, OPTIONS.into_iter())));
            }
            scenario.set(key, value).map_err(errors::input)?;
        }
        let (settings, mut options) = (scenario.workloads.swap_remove(0), Options::default());
        let Workload { tiles, transfer, skew, grace, late_trigger, activate, quorum, .. } = settings;
        (options.tiles, options.transfer, options.skew, options.grace) = (tiles, transfer, skew, grace);
        (options.late_trigger, options.activate) = (late_trigger, activate);
        options.quorum = Some(genz_scenario::quorum_size(quorum, self.group.size()));
        let may_fall_back = self.may_fall_back && given.iter().all(|(key, _)| key != "algorithm");
        let (group, waiter, log) = (self.group.with(options), Arc::clone(&self.waiter), self.log.clone());
        Ok(Self { group, waiter, settings, may_fall_back, log })
    }

    fn post(&self, what: Collective, counts: Option<Vec<u32>>, data: PyBuffer<u8>, ahead: bool) -> PyResult<Request> {
        let (rank, size, mut params) = (self.group.rank(), self.group.size(), self.params(&what)?);
        let table = counts.as_deref().map(|counts| Counts::new(size as usize, counts));
        (params.count, params.counts) = table.as_ref().map_or((params.count, 0), Counts::summary);
        let sizes = Sizes::of(&params, table.as_ref(), rank, size).map_err(errors::input)?;
        let input = if sizes.input == 0 { &[] } else { bytes(&data)? };
        let group = if ahead { Cow::Owned(self.group.ahead()) } else { Cow::Borrowed(&self.group) };
        let logged = self.log.as_ref().map(|log| log.collective(&params, table.as_ref(), rank, sizes.input));
        let posted = group.post_bytes(params, counts, input.into(), sizes.output);
        Request::new(Operation::Collective(posted), &self.waiter, logged.transpose()?)
    }

    fn send(&self, to: u32, tag: u32, data: PyBuffer<u8>) -> PyResult<Request> {
        let logged = self.log.as_ref().map(|log| log.message('s', Some(to), Some(tag), data.len_bytes()));
        Request::new(Operation::Send(self.group.send(to, tag, bytes(&data)?)), &self.waiter, logged.transpose()?)
    }

    fn receive(&self, source: Option<u32>, tag: Option<u32>, capacity: usize) -> PyResult<Request> {
        let logged = self.log.as_ref().map(|log| log.message('r', source, tag, capacity));
        Request::new(Operation::Receive(self.group.receive(source, tag, capacity)), &self.waiter, logged.transpose()?)
    }

    fn abort(&self, all: bool) {
        if all { self.group.abort_all() } else { self.group.abort() }
    }
}

impl Group {
    fn params(&self, Collective(kind, data_type, op, filter, root, count): &Collective) -> PyResult<CollectiveParams> {
        let (kind, data_type): (Kind, DataType) =
            (kind.parse().map_err(errors::input)?, data_type.parse().map_err(errors::input)?);
        genz_fabric::limits::ELEMENTS.check(*count).map_err(errors::input)?;
        let filter = filter.as_ref().map(|text| {
            let mut scenario = Scenario::default().with(Workload::new(kind));
            scenario.set("filter", text).map_err(errors::input)?;
            let parse =
                |(filter, value): (_, String)| genz_reduce::parse_value(data_type, &value).map(|value| (filter, value));
            scenario.workloads[0].filter.take().map(parse).transpose().map_err(errors::input)
        });
        let asked = self.settings.algorithm;
        Ok(CollectiveParams {
            data_type,
            op: op.parse().map_err(errors::input)?,
            count: *count as u32,
            filter: filter.transpose()?.flatten(),
            algorithm: if self.may_fall_back && !algorithms::offers(asked, kind) {
                Algorithm::Accelerator
            } else {
                asked
            },
            ..self.group.params::<u8>(kind, *root)
        })
    }
}

fn bytes(buffer: &PyBuffer<u8>) -> PyResult<&[u8]> {
    match buffer.len_bytes() {
        0 => Ok(&[]),
        _ if !buffer.is_c_contiguous() => Err(errors::input("the buffer has gaps")),
        // SAFETY: Python keeps these bytes in place until `buffer` is dropped. They are only copied, with the GIL held.
        len => Ok(unsafe { std::slice::from_raw_parts(buffer.buf_ptr().cast(), len) }),
    }
}
