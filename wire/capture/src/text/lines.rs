//! Lines of text as people save them: UTF-8, or UTF-16 with its byte-order mark, and any line ending.

use std::collections::VecDeque;
use std::io::Read;

use encoding_rs_io::DecodeReaderBytes;

use crate::buffer::{CAPACITY, ReadBuffer};
use crate::error::ReadError;

/// A stream of numbered lines, with a bounded look ahead. A line may be up to 1 MiB.
pub struct Lines<'a> {
    buffer: ReadBuffer<'a>,
    ahead: VecDeque<String>,
    ahead_bytes: usize,
    number: u64,
    after_return: bool,
}

impl<'a> Lines<'a> {
    /// Reads a stream, which need not be buffered.
    pub fn new(input: impl Read + 'a) -> Self {
        let buffer = ReadBuffer::new(DecodeReaderBytes::new(input));
        Self { buffer, ahead: VecDeque::new(), ahead_bytes: 0, number: 0, after_return: false }
    }

    /// The next line, without its ending.
    pub fn next_line(&mut self) -> Result<Option<String>, ReadError> {
        self.peek(0)?;
        let line = self.ahead.pop_front();
        self.ahead_bytes -= line.as_ref().map_or(0, |line| line.len() + 1);
        self.number += u64::from(line.is_some());
        Ok(line)
    }

    /// The number of the latest line, from 1.
    pub fn number(&self) -> u64 {
        self.number
    }

    /// A problem with the latest line.
    pub fn error(&self, problem: impl Into<String>) -> ReadError {
        ReadError::Text { line: self.number, problem: problem.into() }
    }

    /// The line that `skip` others come before. `None` past the end, or too far ahead.
    pub(crate) fn peek(&mut self, skip: usize) -> Result<Option<&str>, ReadError> {
        while self.ahead.len() <= skip && self.ahead_bytes < CAPACITY {
            let Some(line) = self.read()? else { break };
            self.ahead_bytes += line.len() + 1;
            self.ahead.push_back(line);
        }
        Ok(self.ahead.get(skip).map(String::as_str))
    }

    fn read(&mut self) -> Result<Option<String>, ReadError> {
        if std::mem::take(&mut self.after_return) && self.buffer.fill(1)?.starts_with(b"\n") {
            self.buffer.advance(1);
        }
        let mut length = 0;
        let ending = loop {
            let fresh = &self.buffer.fill(length + 1)?[length..];
            match fresh.iter().position(|byte| matches!(byte, b'\n' | b'\r')) {
                Some(at) => {
                    (length, self.after_return) = (length + at, fresh[at] == b'\r');
                    break 1;
                }
                None if length == CAPACITY => return Err(self.too_long()),
                None if fresh.is_empty() => break 0,
                None => length += fresh.len(),
            }
        };
        // Files that were joined have a mark at the start of each.
        let line = String::from_utf8_lossy(&self.buffer.advance(length + ending)[..length]);
        Ok((length + ending > 0).then(|| line.trim_start_matches('\u{feff}').to_owned()))
    }

    fn too_long(&self) -> ReadError {
        if self.buffer.held().contains(&0) {
            return ReadError::NotRecognised;
        }
        let line = self.number + self.ahead.len() as u64 + 1;
        ReadError::Text { line, problem: "it is longer than 1 MiB; put one packet on each line".to_owned() }
    }
}
