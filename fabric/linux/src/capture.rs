//! Captures. Each process copies the frames that it sends, and the supervisor merges them in time order.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use genz_capture::{AtomicFile, Writer};
use genz_fabric::Time;
use genz_fabric::driver::{Error, Result};
use genz_fabric::topology::{LinkId, Port, Topology};
use serde::{Deserialize, Serialize};

use crate::Clock;

/// One frame as it crossed a link.
#[derive(Serialize, Deserialize)]
pub(crate) struct CapturedFrame {
    stamp: Stamp,
    #[serde(with = "serde_bytes")]
    frame: Vec<u8>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Stamp {
    time: Time,
    link: LinkId,
    /// Which of the link's ends sent it.
    side: u8,
}

/// A process's part: frames that it has not yet passed on.
pub(crate) struct FrameRecorder {
    clock: Clock,
    ports: Vec<Port>,
    pub records: Vec<CapturedFrame>,
}

impl FrameRecorder {
    pub fn new(clock: Clock, ports: &[Port]) -> Self {
        Self { clock, ports: ports.to_vec(), records: Vec::new() }
    }

    pub fn sent(&mut self, port: usize, frame: &[u8]) {
        self.add(port, self.ports[port].side, frame);
    }

    /// Only for a link whose other end is on another machine, and so is not recorded there for us.
    pub fn received(&mut self, port: usize, frame: &[u8]) {
        self.add(port, 1 - self.ports[port].side, frame);
    }

    fn add(&mut self, port: usize, side: u8, frame: &[u8]) {
        let stamp = Stamp { time: self.clock.now(), link: self.ports[port].link, side };
        self.records.push(CapturedFrame { stamp, frame: frame.to_vec() });
    }
}

/// The supervisor's part. Frames wait in an unnamed file in the order that they came, and only an index is sorted.
pub(crate) struct CaptureMerger {
    path: PathBuf,
    /// A pipe or a device, which must be opened only once. A file is made at the end, so that Ctrl-C leaves none.
    stream: Option<AtomicFile>,
    frames: BufWriter<File>,
    bytes: u64,
    /// Each frame's stamp, offset and length.
    index: Vec<(Stamp, u64, u32)>,
    /// A full disk ends the capture and not the fabric, so the error waits for [`CaptureMerger::finish`].
    failure: Option<io::Error>,
}

impl CaptureMerger {
    pub fn create(path: &Path) -> Result<Self> {
        let tried = AtomicFile::create(path).map_err(cannot_write(path))?;
        let stream = Some(tried).filter(|_| path.exists() && !path.is_file());
        // Beside the target if that can be, since the temporary folder is often in memory.
        let beside = path.parent().filter(|_| !path.starts_with("/dev")).map(|folder| Path::new(".").join(folder));
        let file = beside.and_then(|folder| tempfile::tempfile_in(folder).ok()).map_or_else(tempfile::tempfile, Ok);
        let frames = BufWriter::with_capacity(1 << 18, file.map_err(cannot_write(path))?);
        Ok(Self { path: path.to_owned(), stream, frames, bytes: 0, index: Vec::new(), failure: None })
    }

    pub fn add(&mut self, CapturedFrame { stamp, frame }: CapturedFrame) {
        if self.failure.is_none() {
            self.failure = self.frames.write_all(&frame).err();
            self.index.push((stamp, self.bytes, frame.len() as u32));
            self.bytes += frame.len() as u64;
        }
    }

    pub fn finish(self, topology: &Topology) -> Result<()> {
        let error = cannot_write(&self.path);
        self.merge(topology).map_err(error)
    }

    fn merge(mut self, topology: &Topology) -> io::Result<()> {
        self.failure.map_or(Ok(()), Err)?;
        let frames = self.frames.into_inner()?;
        let mut writer = Writer::new(self.stream.map_or_else(|| AtomicFile::create(&self.path), Ok)?);
        let interfaces: Vec<_> = (topology.links().iter().zip(0..))
            .map(|(link, id)| if link.internal { 0 } else { writer.add_link(&topology.link_name(LinkId(id))) })
            .collect();
        self.index.sort_by_key(|(stamp, ..)| stamp.time);
        let mut frame = Vec::new();
        for (Stamp { time, link, side }, offset, length) in self.index {
            frame.resize(length as usize, 0);
            frames.read_exact_at(&mut frame, offset)?;
            writer.write(interfaces[link.0 as usize], time.as_ps(), side == 0, &frame)?;
        }
        writer.finish()?.commit()
    }
}

fn cannot_write(path: &Path) -> impl FnOnce(io::Error) -> Error + use<> {
    Error::io(format!("write the capture {}", path.display()))
}
