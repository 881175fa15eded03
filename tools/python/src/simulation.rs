//! The programs of one simulation, which end together.

use std::sync::{Arc, Mutex};

use genz_client::session::lock;

use crate::waiting::Waiter;

/// Each program's waiter, and whether the simulation is to end.
#[derive(Default)]
pub struct Simulation(Mutex<(Vec<Arc<Waiter>>, bool)>);

impl Simulation {
    /// Ends every program at its next operation. The capture goes as far as they came.
    pub fn end(&self) {
        let (waiters, is_ended) = &mut *lock(&self.0);
        *is_ended = true;
        waiters.iter().for_each(Waiter::end);
    }

    /// The waiter of one more program, unless it is to end.
    pub fn add(&self) -> Option<Arc<Waiter>> {
        let ((waiters, is_ended), waiter) = (&mut *lock(&self.0), Arc::new(Waiter::simulated()));
        waiters.push(Arc::clone(&waiter));
        (!*is_ended).then_some(waiter)
    }
}
