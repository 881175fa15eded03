//! One machine's part of a fabric whose supervisor is on another.
//!
//! Each node's channel is a TCP connection straight to the supervisor, so nothing here stands between them.

use std::io;
use std::net::TcpStream;
use std::sync::Arc;

use genz_fabric::NodeId;
use genz_fabric::driver::Config;
use genz_fabric::routes::Routes;
use genz_fabric::topology::Topology;

use crate::error::{Error, Explain};
use crate::event_loop::ProcessSetup;
use crate::ipc::IpcChannel;
use crate::launch::ProcessTree;
use crate::layout::{Layout, Options};
use crate::message::FromInit;
use crate::{Clock, LinuxNode, process};

/// The processes of this machine's nodes. Dropping it ends them.
pub struct RemotePart(ProcessTree);

impl RemotePart {
    /// Starts the nodes that `options` leaves to this machine. `connect` gives each its connection to the supervisor.
    pub fn start<N: LinuxNode>(
        topology: Arc<Topology>,
        config: &Config,
        options: &Options,
        clock: Clock,
        mut connect: impl FnMut(NodeId) -> io::Result<TcpStream>,
        make: impl FnMut(NodeId) -> N,
    ) -> Result<Self, Error> {
        let layout = Layout::new(&topology, config, options)?;
        process::raise_file_limit();
        let channels = layout.nodes.iter().map(|&node| IpcChannel::new(connect(node)?)).collect::<io::Result<_>>();
        let setup =
            ProcessSetup { routes: Routes::new(topology), config, clock, layout: &layout, shares_supervisor: true };
        setup.launch(channels.context("reach the manager")?, make).map(Self)
    }

    /// Why the nodes could not be started, if that is known.
    pub fn failure(&mut self) -> Option<Error> {
        self.0.lifeline.fill();
        std::iter::from_fn(|| self.0.lifeline.pop().ok()?).find_map(|message| match message {
            FromInit::Failed(error) => Some(error),
            FromInit::Exited { .. } => None,
        })
    }
}
