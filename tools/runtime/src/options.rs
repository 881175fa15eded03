//! The options of a run that are no part of its scenario.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use genz_accelerator::Defect;
use genz_fabric::Time;
use genz_fabric::driver::Progress;

use crate::Partition;
use crate::cosim::Cosim;
use crate::tap::Tap;
use crate::workload::log::Observed;

/// What the `genz` command may add to a run.
#[derive(Default)]
pub struct RunOptions<'a> {
    /// A bug to plant in the accelerators.
    pub defect: Option<Defect>,
    /// Is shown every end of a collective.
    pub observer: Option<&'a mut dyn FnMut(Observed)>,
    /// Run only this machine's part, and report on its ranks.
    pub partition: Option<&'a Partition>,
    /// On namespaces, lets Ctrl-C and SIGTERM end the run in order, and gets the signal's number.
    pub signal: Option<Arc<AtomicUsize>>,
    /// In the simulator, makes it an error to be still running then.
    pub horizon: Option<Time>,
    /// Is told the fabric's time, many times a second.
    pub progress: Option<Progress>,
    /// In the simulator, who plays nodes in the place of this project's.
    pub cosims: &'a [Cosim],
    /// In the simulator, who watches nodes' packets.
    pub tap: Option<Tap>,
    /// Keep a history for pictures.
    pub draws: bool,
}
