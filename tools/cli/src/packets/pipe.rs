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

/// A command's input, its output and its remarks. The output is written whenever the input is about to be waited for.
///
/// That keeps a pipeline prompt without a system call for each line.
pub struct Streams {
    /// What `-` stands for, if not standard input.
    input: RefCell<Option<Box<dyn Read>>>,
    output: RefCell<Box<dyn Write>>,
    held: RefCell<Vec<u8>>,
    error: RefCell<Option<io::Error>>,
    notes: Box<dyn Fn(String)>,
}

/// An input that empties the output of its [`Streams`] before each read.
pub struct FlushingInput<'a>(Box<dyn Read>, &'a Streams);

impl Streams {
    pub fn new(input: impl Read + 'static, output: impl Write + 'static, notes: impl Fn(String) + 'static) -> Self {
        let (input, output) = (RefCell::new(Some(Box::new(input) as _)), RefCell::new(Box::new(output) as _));
        Self { input, output, held: RefCell::default(), error: RefCell::default(), notes: Box::new(notes) }
    }

    pub fn standard() -> Self {
        Self { input: RefCell::default(), ..Self::new(io::empty(), io::stdout(), note) }
    }

    /// Opens `path`, where `-` is the input.
    pub fn open_input(&self, path: &Path) -> Result<FlushingInput<'_>, Failure> {
        if !is_dash(path) {
            let file = File::open(path).map_err(|error| read_failure(path, &ReadError::Io(error)))?;
            return Ok(FlushingInput(Box::new(file), self));
        }
        let standard = || {
            if io::stdin().is_terminal() {
                note("reading from the terminal; end with Ctrl-D");
            }
            Box::new(io::stdin()) as _
        };
        Ok(FlushingInput(self.input.take().unwrap_or_else(standard), self))
    }

    pub fn note(&self, text: impl Into<String>) {
        (self.notes)(text.into());
    }

    pub fn append(&self, write: impl FnOnce(&mut Vec<u8>)) -> Result<(), Failure> {
        write(&mut self.held.borrow_mut());
        if self.held.borrow().len() >= 1 << 16 { self.flush() } else { Ok(()) }
    }

    pub fn flush(&self) -> Result<(), Failure> {
        self.drain();
        self.error.take().map_or(Ok(()), |error| Err(Failure::output(error)))
    }

    /// Writes what is held. A failure is kept for [`Streams::flush`] to report.
    fn drain(&self) -> bool {
        let (mut held, mut output) = (self.held.borrow_mut(), self.output.borrow_mut());
        if let Err(error) = output.write_all(&held).and_then(|()| output.flush()) {
            self.error.replace(Some(error));
        }
        held.clear();
        self.error.borrow().is_none()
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
