//! The input and the output of a command that may stand in a pipeline.

use std::cell::RefCell;
use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::path::Path;

use genz_capture::ReadError;

use crate::failure::Failure;
use crate::output::note;

/// Why reading `path` stopped: status 1 if it broke off, and 2 if it is unusable.
pub fn read_failure(path: &Path, error: &ReadError) -> Failure {
    let message = format!("cannot read {}: {error}", input_name(path));
    if error.broke_off() { Failure::Run(message) } else { Failure::Usage(message) }
}

/// Standard output, which is written whenever the input is about to be waited for.
///
/// That keeps a pipeline prompt without a system call for each line.
#[derive(Default)]
pub struct LazyStdout(RefCell<Vec<u8>>, RefCell<Option<io::Error>>);

/// An input that empties an [`LazyStdout`] before each read.
pub struct FlushingInput<'a>(Box<dyn Read>, &'a LazyStdout);

impl LazyStdout {
    /// Opens `path`, where `-` is standard input.
    pub fn open_input(&self, path: &Path) -> Result<FlushingInput<'_>, Failure> {
        if !is_dash(path) {
            let file = File::open(path).map_err(|error| read_failure(path, &ReadError::Io(error)))?;
            return Ok(FlushingInput(Box::new(file), self));
        }
        if io::stdin().is_terminal() {
            note("reading from the terminal; end with Ctrl-D");
        }
        Ok(FlushingInput(Box::new(io::stdin()), self))
    }

    pub fn append(&self, write: impl FnOnce(&mut Vec<u8>)) -> Result<(), Failure> {
        write(&mut self.0.borrow_mut());
        if self.0.borrow().len() >= 1 << 16 { self.flush() } else { Ok(()) }
    }

    pub fn flush(&self) -> Result<(), Failure> {
        self.drain();
        self.1.take().map_or(Ok(()), |error| Err(Failure::output(error)))
    }

    /// Writes what is held. A failure is kept for [`LazyStdout::flush`] to report.
    fn drain(&self) -> bool {
        let (mut held, mut stdout) = (self.0.borrow_mut(), io::stdout().lock());
        if let Err(error) = stdout.write_all(&held).and_then(|()| stdout.flush()) {
            self.1.replace(Some(error));
        }
        held.clear();
        self.1.borrow().is_none()
    }
}

impl Read for FlushingInput<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if self.1.drain() { self.0.read(into) } else { Err(io::ErrorKind::BrokenPipe.into()) }
    }
}

pub fn is_dash(path: &Path) -> bool {
    path == Path::new("-")
}

pub fn input_name(path: &Path) -> String {
    if is_dash(path) { "standard input".to_owned() } else { path.display().to_string() }
}
