//! Packets to text and back: `decode`, `encode`, and the Wireshark dissector.

mod decode;
mod encode;
mod filter;
mod records;
mod text;
mod values;

use std::cell::RefCell;
use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::path::{Path, PathBuf};

use genz_capture::{AtomicFile, ReadError};

use crate::failure::{Failure, Status, cannot_write};
use crate::output::{note, print};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show the Gen-Z packets in a capture, a hex dump, a hardware trace or on an interface
    ///
    /// The input is told by its content: pcap, pcapng, hex or an OHB trace, gzipped or not.
    /// Collective, LDM and encapsulation bodies are this project's own, and are labelled so.
    #[command(after_help = "Examples:
  genz decode run.pcapng
  genz decode run.pcapng --kind all-reduce --link e0-s0 --tree
  echo '8000001c 00000000 00000000 00a8691b' | genz decode - --json
  tcpdump -i any -U -w - ether proto 0x88b5 | genz decode -
  genz decode --interface e0-s0 --duration 5s")]
    Decode(decode::Arguments),
    /// Make packets from JSON, as hex or as a capture
    ///
    /// Reads what `genz decode --json` writes. Fields that are left out are 0, except that len, padcnt, pcrc, ecrc and
    /// the flags of optional parts are worked out. If those are given they are kept, with a warning if they are wrong.
    #[command(after_help = r#"Examples:
  echo '{"format": "Core64 Read", "fields": {"dcid": 5, "addr": "0x1000", "rdsize": 64}}' | genz encode
  genz decode run.pcapng --json | genz encode --recompute --capture copy.pcapng"#)]
    Encode(encode::Arguments),
    /// Write a Wireshark dissector for these packets, in Lua
    #[command(after_help = "Examples:
  genz dissector --output genz.lua
  tshark -X lua_script:genz.lua -r run.pcapng -Y 'genz.kind == \"all-reduce\"'

Wireshark loads it at every start from ~/.local/lib/wireshark/plugins/.")]
    Dissector {
        /// Write it to this file [default: standard output]
        #[arg(short, long, value_name = "FILE")]
        output: Option<PathBuf>,
    },
}

pub fn run(command: Command) -> Result<Status, Failure> {
    match command {
        Command::Decode(arguments) => decode::run(&arguments),
        Command::Encode(arguments) => encode::run(&arguments),
        Command::Dissector { output } => {
            let lua = genz_capture::dissector::lua();
            match output.filter(|path| !is_dash(path)) {
                Some(path) => {
                    AtomicFile::write(&path, lua).map_err(|error| Failure::Usage(cannot_write(&path, &error)))?
                }
                None => print(|out| out.write_all(lua.as_bytes()))?,
            }
            Ok(Status::Success)
        }
    }
}

/// Why reading `path` stopped: status 1 if it broke off, and 2 if it is unusable.
pub fn read_failure(path: &Path, error: &ReadError) -> Failure {
    let message = format!("cannot read {}: {error}", input_name(path));
    if error.broke_off() { Failure::Run(message) } else { Failure::Usage(message) }
}

/// Standard output, which is written whenever the input is about to be waited for.
///
/// That keeps a pipeline prompt without a system call for each line.
#[derive(Default)]
struct Output(RefCell<Vec<u8>>, RefCell<Option<io::Error>>);

/// An input that empties an [`Output`] before each read.
struct Prompt<'a>(Box<dyn Read>, &'a Output);

impl Output {
    /// Opens `path`, where `-` is standard input.
    fn prompted_by(&self, path: &Path) -> Result<Prompt<'_>, Failure> {
        if !is_dash(path) {
            let file = File::open(path).map_err(|error| read_failure(path, &ReadError::Io(error)))?;
            return Ok(Prompt(Box::new(file), self));
        }
        if io::stdin().is_terminal() {
            note("reading from the terminal; end with Ctrl-D");
        }
        Ok(Prompt(Box::new(io::stdin()), self))
    }

    fn append(&self, write: impl FnOnce(&mut Vec<u8>)) -> Result<(), Failure> {
        write(&mut self.0.borrow_mut());
        if self.0.borrow().len() >= 1 << 16 { self.flush() } else { Ok(()) }
    }

    fn flush(&self) -> Result<(), Failure> {
        self.drain();
        self.1.take().map_or(Ok(()), |error| Err(Failure::output(error)))
    }

    /// Writes what is held. A failure is kept for [`Output::flush`] to report.
    fn drain(&self) -> bool {
        let (mut held, mut stdout) = (self.0.borrow_mut(), io::stdout().lock());
        if let Err(error) = stdout.write_all(&held).and_then(|()| stdout.flush()) {
            self.1.replace(Some(error));
        }
        held.clear();
        self.1.borrow().is_none()
    }
}

impl Read for Prompt<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if self.1.drain() { self.0.read(into) } else { Err(io::ErrorKind::BrokenPipe.into()) }
    }
}

fn is_dash(path: &Path) -> bool {
    path == Path::new("-")
}

fn input_name(path: &Path) -> String {
    if is_dash(path) { "standard input".to_owned() } else { path.display().to_string() }
}
