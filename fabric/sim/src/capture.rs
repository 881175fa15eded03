//! The simulator's capture: a frame for each packet, stamped when the far end of its link takes it.

use std::io;
use std::path::Path;

use genz_capture::{AtomicFile, Writer};
use genz_fabric::driver::{Error, Result};
use genz_fabric::topology::{LinkId, Topology};
use genz_wire::frame;

use crate::link_layer::Crossing;

pub(crate) struct CaptureWriter {
    writer: Writer<AtomicFile>,
    /// The capture's interface for each link. Links inside a switch have none.
    interfaces: Vec<Option<u32>>,
    frame: Vec<u8>,
    doing: String,
    /// Kept for [`CaptureWriter::check`], so that the path of a packet need not carry errors.
    failure: Option<io::Error>,
}

impl CaptureWriter {
    pub fn create(path: &Path, topology: &Topology) -> Result<Self> {
        let doing = format!("write the capture {}", path.display());
        let mut writer = Writer::new(AtomicFile::create(path).map_err(Error::io(&doing))?);
        let links = (0..).map(LinkId).zip(topology.links());
        let interfaces = links.map(|(id, link)| (!link.internal).then(|| writer.add_link(&topology.link_name(id))));
        Ok(Self { interfaces: interfaces.collect(), writer, frame: Vec::new(), doing, failure: None })
    }

    pub fn record(&mut self, topology: &Topology, link: LinkId, crossing: Crossing<'_>) {
        let (Some(interface), None) = (self.interfaces[link.0 as usize], &self.failure) else { return };
        self.frame.clear();
        self.frame.extend(frame::header(topology.mac(crossing.to), topology.mac(crossing.from)));
        self.frame.extend(crossing.packet);
        let outbound = topology.link(link).ends[0] == crossing.from;
        self.failure = self.writer.write(interface, crossing.at.as_ps(), outbound, &self.frame).err();
    }

    /// Fails if a write has, and goes on failing, so that a capture with a hole is never committed.
    pub fn check(&self) -> Result<()> {
        match &self.failure {
            Some(failure) => Err(Error::io(&self.doing)(io::Error::new(failure.kind(), failure.to_string()))),
            None => Ok(()),
        }
    }

    pub fn finish(self) -> Result<()> {
        self.check()?;
        self.writer.finish().and_then(AtomicFile::commit).map_err(Error::io(self.doing))
    }
}
