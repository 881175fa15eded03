//! A Python function as a custom algorithm.

use std::sync::{Arc, Mutex};

use genz_client::session::lock;
use genz_lab::algorithm::{self, CustomAlgorithm, Mistake};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PySlice;

use crate::errors;

/// The first exception is left in `raised`, and the function is not called after that.
pub fn of_function(name: &str, function: Py<PyAny>, raised: Arc<Mutex<Option<PyErr>>>) -> CustomAlgorithm {
    CustomAlgorithm::new(name, move |builder| {
        let call = |py: Python<'_>| {
            let lent = Bound::new(py, ScheduleBuilder(builder.clone()))?;
            function.call1(py, (&lent,))?;
            std::mem::swap(builder, &mut lent.borrow_mut().0);
            Ok(())
        };
        if lock(&raised).is_none() {
            let Err(error) = Python::attach(call) else { return Ok(()) };
            *lock(&raised) = Some(error);
        }
        Err(Mistake::new("it raised an exception"))
    })
}

/// What reports call a function of this name.
#[pyfunction]
pub fn custom_name(name: &str) -> String {
    CustomAlgorithm::new(name, |_| Ok(())).name().into()
}

/// One rank's steps in a collective, which a custom algorithm lists.
///
/// Write them in the order in which one processor would take them. They run as early as their data allows. The nth
/// send to a rank pairs with that rank's nth receive from this one.
#[pyclass(module = "genz")]
pub struct ScheduleBuilder(algorithm::ScheduleBuilder);

/// A range of elements in a rank's input, output or scratch space. It can be sliced like a list.
#[pyclass(frozen, module = "genz")]
pub struct Region(algorithm::Region);

#[pymethods]
impl ScheduleBuilder {
    /// What the ranks are to compute, such as "all-reduce".
    #[getter]
    fn collective(&self) -> &'static str {
        self.0.collective().name()
    }

    /// Whose steps these are.
    #[getter]
    fn rank(&self) -> u32 {
        self.0.rank()
    }

    /// How many ranks there are.
    #[getter]
    fn size(&self) -> u32 {
        self.0.size()
    }

    /// The collective's root, or 0 if it has none.
    #[getter]
    fn root(&self) -> u32 {
        self.0.root()
    }

    /// What this rank gives. It cannot be written.
    #[getter]
    fn input(&self) -> Region {
        Region(self.0.input())
    }

    /// What this rank gets. The steps must fill it.
    #[getter]
    fn output(&self) -> Region {
        Region(self.0.output())
    }

    /// New working space of this many elements.
    fn scratch(&mut self, length: usize) -> PyResult<Region> {
        self.0.scratch(length).map(Region).map_err(errors::input)
    }

    /// Sends a region to a rank. The steps after it do not wait, unless they write that region.
    fn send(&mut self, to: i64, region: &Region) -> PyResult<()> {
        self.0.send(rank(to)?, region.0).map_err(errors::input)
    }

    /// Fills a region with the next message from a rank, which must be as long.
    fn receive(&mut self, source: i64, into: &Region) -> PyResult<()> {
        self.0.receive(rank(source)?, into.0).map_err(errors::input)
    }

    /// Combines the second region into the first, by the collective's operator.
    fn combine(&mut self, into: &Region, region: &Region) -> PyResult<()> {
        self.0.combine(into.0, region.0).map_err(errors::input)
    }

    /// Copies the second region into the first.
    fn copy(&mut self, into: &Region, region: &Region) -> PyResult<()> {
        self.0.copy(into.0, region.0).map_err(errors::input)
    }

    /// Holds all later steps until all earlier ones have ended. It changes when messages leave, and not the result.
    fn wait(&mut self) -> PyResult<()> {
        self.0.wait().map_err(errors::input)
    }

    fn _dump(&self) -> PyResult<Vec<u8>> {
        postcard::to_stdvec(&self.0).map_err(errors::run)
    }

    #[staticmethod]
    fn _load(dumped: &[u8]) -> PyResult<Self> {
        postcard::from_bytes(dumped).map(Self).map_err(errors::run)
    }

    fn _become(&mut self, other: &mut Self) {
        std::mem::swap(self, other);
    }
}

#[pymethods]
impl Region {
    /// It in this many pieces. The first are one element longer if it does not divide evenly.
    fn split(&self, parts: u32) -> PyResult<Vec<Self>> {
        if parts == 0 {
            return Err(errors::input("a region cannot be split into 0 parts"));
        }
        genz_fabric::limits::CUSTOM_STEPS.check(parts.into()).map_err(errors::input)?;
        Ok(self.0.split(parts).into_iter().map(Self).collect())
    }

    fn __len__(&self) -> usize {
        self.0.len()
    }

    fn __getitem__(&self, part: &Bound<'_, PySlice>) -> PyResult<Self> {
        let part = part.indices(self.0.len() as isize)?;
        if part.step != 1 {
            return Err(PyValueError::new_err("a region has no gaps, so a slice of one takes no step"));
        }
        let start = part.start as usize;
        self.0.slice(start..start + part.slicelength).map(Self).map_err(errors::input)
    }

    fn __repr__(&self) -> String {
        self.0.to_string()
    }
}

fn rank(number: i64) -> PyResult<u32> {
    number.try_into().map_err(|_| errors::input(format_args!("there is no rank {number}")))
}
